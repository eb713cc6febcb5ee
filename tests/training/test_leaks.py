import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.datasets.identity import find_copies
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.split import Holdout, rows_of, split_episodes


@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("marked", [False, True])
def test_no_step_is_both_trained_on_and_held_out(count, marked):
    """Each step has a value of its own. The second dataset holds the first's episodes, whole or trimmed."""
    random = np.random.default_rng(count)
    first = list(np.arange(50.0 * count).reshape(count, 50))
    second = [first[each][random.choice([0, 9]) : random.choice([47, 50])] for each in random.permutation(count)]
    values, ends = np.concatenate(first + second), np.cumsum([len(each) for each in first + second])
    holdout = Holdout(validation=[count] if marked else [])
    split = split_episodes(ends, Settings(holdout=0.2), holdout, copies=find_copies([values[:, None]], ends))
    training, held_out = values[rows_of(split.training)], values[rows_of(split.held_out)]
    assert len(held_out) and not set(training) & set(held_out)
    assert len(training) + sum(np.isin(values, held_out)) == len(values)
    assert not marked or set(second[0]) <= set(held_out)


def test_training_on_overlapping_datasets_says_so_and_leaves_an_episode_unseen(
    train_tiny, write_demos, arm_episodes, arm_zarr, caplog
):
    run = train_tiny([arm_zarr, write_demos(arm_episodes[::-1])], observe="joints")
    assert "Episodes [10, 11, 12, 13, 14] and 5 more repeat the actions and states of [9, 8, 7, 6, 5]" in caplog.text
    assert len(run.policy.config.trained_on) == 9
    assert diffusion_policy.evaluate_on_data(run.out, arm_zarr, progress=False).held_out


def test_a_task_number_that_meant_something_else_in_training_is_refused(train_tiny, write_demos):
    def dataset(text, seed):
        actions = np.random.default_rng(seed).normal(size=(2, 20, 1))
        return write_demos([{"task_index": np.zeros(20, int), "action": each} for each in actions], tasks={"0": text})

    first, second = dataset("open", 0), dataset("close", 1)
    policy = train_tiny([first, second], observe="task_index").policy
    assert diffusion_policy.evaluate_on_data(policy, first, progress=False).windows
    with pytest.raises(diffusion_policy.DataError, match=r"task_index 0 is 'close'.*trained on 'open'"):
        diffusion_policy.evaluate_on_data(policy, second, progress=False)
