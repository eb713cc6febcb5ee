import json
import math
from itertools import product

import numpy as np
import pytest

from diffusion_policy.evaluation.comparison import compare, mcnemar_p_value, sign_flip_p_value
from diffusion_policy.evaluation.result import summarise, write_result
from diffusion_policy.evaluation.rollout import Episode


def result(scores, first_seed=0, **protocol):
    episodes = [Episode(first_seed + n, float(score), bool(score > 0.8), 9) for n, score in enumerate(scores)]
    return summarise(episodes, {"env": "pusht", **protocol})


@pytest.mark.parametrize(("only_a", "only_b"), [(0, 0), (0, 6), (9, 3), (5, 5), (400, 470)])
def test_mcnemars_p_value_is_the_binomial_tail(only_a, only_b):
    total = only_a + only_b
    extreme = sum(math.comb(total, k) for k in range(total + 1) if abs(2 * k - total) >= abs(only_a - only_b))
    assert mcnemar_p_value(only_a, only_b) == pytest.approx(extreme / 2**total)


def test_the_sign_flip_test_approaches_the_exact_one():
    differences = np.random.default_rng(0).normal(0.4, 1, 10)
    sums = np.abs(np.array(list(product([-1, 1], repeat=10))) @ differences)
    assert sign_flip_p_value(differences) == pytest.approx(np.mean(sums >= abs(differences.sum()) - 1e-9), abs=0.015)


def test_pairing_finds_a_gain_that_the_two_intervals_hide():
    difficulty = np.random.default_rng(0).uniform(0, 0.7, 60)
    a, b = result(difficulty), result(difficulty[10:] + 0.01, first_seed=10)
    assert a.score_interval[1] > b.score_interval[0]
    outcome = compare(a, b)
    assert (outcome.episodes, outcome.score.significant, outcome.success_rate.significant) == (50, True, False)
    assert outcome.score.interval == pytest.approx((0.01, 0.01)) and "left out: 10" in outcome.notes[0]


def test_the_command_reads_results_however_they_were_saved_and_refuses_unlike_ones(command, tmp_path):
    results = {
        "a": result([0.1] * 20),
        "b": result([0.9] * 20),
        "far": result([0.5], 99),
        "other": result([1], env="x"),
    }
    for name, content in results.items():
        (tmp_path / name / "eval").mkdir(parents=True)
        write_result(content, tmp_path / name / "eval")
    assert command("compare", "a", "b/eval").out.count("B is better by more than noise") == 2
    assert command("compare", "a", "a/eval/eval.json").out.count("within noise") == 3
    (tmp_path / "bom.json").write_text((tmp_path / "b/eval/eval.json").read_text(), "utf-8-sig", newline="\r\n")
    assert json.loads(command("compare", "bom.json", "a", "--json").out)["success_rate"]["difference"] == -1
    (tmp_path / "cut.json").write_text('{"format_version": 1, "sco')
    for other, cause in [
        ("far", "no seed in common"),
        ("other", "different tasks"),
        ("no", "no eval"),
        ("cut.json", "damaged"),
    ]:
        done = command("compare", "a", other)
        assert done.status == 2 and cause in done.err


def test_lengths_are_compared_by_seed():
    slow, quick = (summarise([Episode(n, 1.0, True, 10 * n + more) for n in range(20)], {}) for more in (8, 5))
    length = compare(slow, quick).mean_length
    assert (length.difference, length.interval, length.significant) == (-3, (-3, -3), True)
