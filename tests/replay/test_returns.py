import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusion_policy.errors import UserError
from diffusion_policy.replay import n_step

some_episodes = st.lists(st.tuples(st.lists(st.floats(-5, 5), max_size=7), st.booleans()), max_size=5)


def step_by_step(episodes, n, discount):
    first = 0
    for rewards, terminated in episodes:
        acted = len(rewards) if terminated else len(rewards) - 1
        for start in range(acted):
            total, factor, step = 0.0, 1.0, start
            while step < acted and step - start < n:
                total, factor, step = total + factor * rewards[step], factor * discount, step + 1
            over = step == len(rewards)
            yield first + start, total, first + step - over, 0.0 if over else factor
        first += len(rewards)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(some_episodes, st.integers(1, 9), st.floats(0, 1))
def test_it_agrees_with_a_plain_loop(episodes, n, discount):
    rewards = [reward for episode, _ in episodes for reward in episode]
    result = n_step(rewards, [len(episode) for episode, _ in episodes], [flag for _, flag in episodes], n, discount)
    expected = np.reshape(list(step_by_step(episodes, n, discount)), (-1, 4))
    np.testing.assert_allclose(np.stack(result, 1), expected, atol=1e-5)


def test_a_time_out_bootstraps_from_its_last_step_whose_reward_is_not_read():
    result = n_step([1, 2, np.nan, 4, 8, 16], [3, 3], [False, True], 2, 0.5)
    assert result.starts.tolist() == [0, 1, 3, 4, 5]
    assert result.returns.tolist() == [2, 2, 8, 16, 16]
    assert result.ends.tolist() == [2, 2, 5, 5, 5]
    assert result.discounts.tolist() == [0.25, 0.5, 0.25, 0, 0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lengths": [1, 1]}, "add up to 2"),
        ({"lengths": [4, -1]}, "least being -1"),
        ({"terminated": [True]}, "shape"),
        ({"rewards": [[1, 2, 3]]}, "shape"),
        ({"rewards": [np.nan, 2, 3]}, "NaN"),
        ({"n": 0}, "n is 0"),
        ({"discount": 1.1}, "discount"),
    ],
)
def test_mistakes_are_named(changes, words):
    arguments = {"rewards": [1, 2, 3], "lengths": [1, 2], "terminated": [True, False], "n": 2, "discount": 0.9}
    with pytest.raises(UserError, match=words):
        n_step(**arguments | changes)
