import numpy as np
import pytest

from diffusion_policy.evaluation.statistics import bootstrap_interval, paired_ratio, wilson_interval


@pytest.mark.parametrize(
    ("successes", "trials", "expected"),
    [(0, 10, (0, 0.2775)), (10, 10, (0.7225, 1)), (5, 10, (0.2366, 0.7634)), (81, 263, (0.2553, 0.3662))],
)
def test_wilsons_interval_has_its_known_values(successes, trials, expected):
    assert wilson_interval(successes, trials) == pytest.approx(expected, abs=1e-4)


def test_the_bootstrap_of_many_scores_is_the_normal_interval():
    scores = np.random.default_rng(0).uniform(size=500)
    margin = 1.96 * scores.std() / np.sqrt(500)
    assert bootstrap_interval(scores) == pytest.approx(scores.mean() + np.array([-margin, margin]), abs=0.1 * margin)
    assert bootstrap_interval(scores) == bootstrap_interval(scores)


def test_the_bootstrap_usually_covers_the_mean_of_skewed_scores(monkeypatch):
    monkeypatch.setattr("diffusion_policy.evaluation.statistics.RESAMPLES", 300)
    intervals = [bootstrap_interval(scores) for scores in np.random.default_rng(0).beta(2, 0.5, (150, 60))]
    assert 0.88 <= np.mean([low <= 0.8 <= high for low, high in intervals]) <= 0.99


def test_one_episode_claims_nothing():
    assert bootstrap_interval([0.9]) == (0, 1)


@pytest.mark.parametrize(("episodes", "table_value"), [(4, 3.1824), (6, 2.5706), (31, 2.0423)])
def test_a_ratios_interval_is_students_t_times_the_standard_error(episodes, table_value):
    errors = np.arange(1.0, episodes + 1)
    ratio = paired_ratio(errors, np.ones(episodes), np.arange(episodes))
    standard_error = errors.std(ddof=1) / np.sqrt(episodes) / errors.mean()
    assert np.log(ratio.interval[1] / ratio.value) / standard_error == pytest.approx(table_value, abs=1e-4)
