import numpy as np
import pytest

from diffusion_policy import UserError
from diffusion_policy.runtime.predictor import draw_noise, plan_seed


def test_a_row_has_numpys_noise_for_its_own_seed():
    expected = [np.random.default_rng(seed).standard_normal((4, 2), dtype=np.float32) for seed in (7, 3, 7)]
    np.testing.assert_array_equal(draw_noise(np.array([7, 3, 7]), 3, (4, 2)), expected)
    np.testing.assert_array_equal(draw_noise(7, 1, (4, 2)), expected[:1])


def test_rows_differ_under_one_seed_and_calls_differ_under_none():
    assert len(np.unique(draw_noise(0, 5, (1,)))) == 5
    assert not np.array_equal(draw_noise(None, 1, (8,)), draw_noise(None, 1, (8,)))


@pytest.mark.parametrize("seed", [-1, 1.5, "a", [1, -2], [1, 2, 3]])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(UserError, match="seed"):
        draw_noise(seed, 2, (1,))


def test_no_two_plans_share_a_seed():
    episodes = np.array([0, 1, 2, 100_000, 2**32 - 1], np.uint32)
    assert len({plan_seed(episode, plan) for episode in episodes for plan in range(300)}) == 1500
