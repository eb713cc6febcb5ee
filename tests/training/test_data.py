import numpy as np
import pytest
import torch

from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.split import BatchOrder, split_episodes


def rows(segments):
    return [row for start, stop in segments for row in range(start, stop)]


def test_whole_episodes_are_held_out_whatever_the_seed():
    ends = np.cumsum(np.arange(20, 60))
    split = split_episodes(ends, Settings(holdout=0.1, seed=0))
    assert (len(split.training), len(split.held_out)) == (36, 4)
    assert sorted(rows(split.training) + rows(split.held_out)) == list(range(ends[-1]))
    assert set(split.held_out.flat) <= {0, *ends}
    fewer = split_episodes(ends, Settings(holdout=0.1, seed=1, max_episodes=5))
    assert (len(fewer.training), rows(fewer.held_out)) == (5, rows(split.held_out))


@pytest.mark.parametrize("episodes", [1, 3])
def test_with_few_episodes_the_end_of_each_is_held_out(episodes):
    ends = 200 * np.arange(1, episodes + 1)
    split = split_episodes(ends, Settings(holdout=0.1))
    assert sorted(split.held_out.tolist()) == [[end - 20, end] for end in ends]
    assert sorted(rows(split.training) + rows(split.held_out)) == list(range(ends[-1]))
    assert len(rows(split_episodes(ends, Settings(holdout=0)).training)) == ends[-1]


@pytest.mark.parametrize("length", [50, 100])
def test_a_few_episodes_still_give_an_action_error(train_tiny, write_demos, length):
    values = np.random.default_rng(0).normal(size=(3, length, 2)).astype(np.float32)
    run = train_tiny(write_demos([{"x": episode, "action": episode} for episode in values]))
    assert run.metrics[-1].get("action_error", 0) > 0


def test_held_out_episodes_reach_neither_the_statistics_nor_the_weights(train_tiny, write_demos):
    values = np.random.default_rng(0).normal(size=(10, 20, 2)).astype(np.float32)
    changed = values.copy()
    changed[split_episodes(20 * np.arange(1, 11), Settings(holdout=0.2)).held_out[:, 0] // 20] += 1000
    first, second = (
        train_tiny(write_demos([{"x": episode, "action": episode.round() * 2} for episode in data]), holdout=0.2)
        for data in (values, changed)
    )
    torch.testing.assert_close(first.policy.network.state_dict(), second.policy.network.state_dict(), atol=0, rtol=0)
    assert first.metrics[-1]["action_error"] < 100 < second.metrics[-1]["action_error"]


def test_a_constant_dimension_is_named_and_does_no_harm(train_tiny, write_demos, caplog):
    values = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    values[:, 1] = 700
    run = train_tiny(write_demos([{"joints": values, "action": values[:, 1:]}]))
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert any("joints" in warning and "[1]" in warning for warning in warnings)
    assert any("action" in warning and "[0]" in warning for warning in warnings)
    assert np.abs(run.policy.predict({"joints": values[None, :2]}, seed=0)[..., 0] - 700).max() < 5


@pytest.mark.parametrize("batch_size", [3, 30])
def test_each_pass_shows_every_window_once_and_any_step_can_be_recomputed(batch_size):
    order = BatchOrder(10, batch_size, seed=0)
    batches = [order(step) for step in range(10)]
    passes = torch.cat(batches).reshape(-1, 10)
    assert (passes.sort().values == torch.arange(10)).all()
    assert not torch.equal(passes[0], passes[1])
    assert torch.equal(BatchOrder(10, batch_size, seed=0)(6), batches[6])
