"""The default recipe is one recipe: smooth in the data and the budget, and true to its flags."""

from itertools import pairwise

import numpy as np
import pytest

from diffusion_policy.training.recipes.arm import Resources, choose_for_arm
from diffusion_policy.training.recipes.presets import Choices

SIZES = ("mlp.width", "mlp.blocks", "encoder.view_size", "encoder.whole_size", "encoder.channels", "batch_size")


def chosen(episodes=50, length=300, tasks=1, gpu=False, **given):
    choices = Choices(given, "arm")
    choose_for_arm(choices, Resources(np.full(episodes, length), tasks, 30.0, True, False, 1, gpu))
    return choices.values | choices.given


def test_one_more_episode_changes_no_kind_and_no_size_by_much():
    recipes = [chosen(episodes) for episodes in range(2, 260)]
    for fewer, more in pairwise(recipes):
        assert {name: value for name, value in fewer.items() if isinstance(value, str | bool)} == {
            name: value for name, value in more.items() if isinstance(value, str | bool)
        }
        assert all(1 <= more[name] / fewer[name] <= 1.5 for name in SIZES)
        assert 0 <= fewer["stage.blur"] - more["stage.blur"] < 0.1


@pytest.mark.parametrize("more", [{"minutes": 600}, {"minutes": 5, "gpu": True}])
def test_more_time_or_a_gpu_buys_a_larger_network(more):
    small, large = chosen(minutes=5), chosen(**more)
    assert all(large[name] >= small[name] for name in SIZES)
    assert large["mlp.width"] > small["mlp.width"] and large["encoder.whole_size"] > small["encoder.whole_size"]


def test_a_budget_above_the_default_decays_the_weights_more_unless_the_data_is_plentiful_or_the_user_has_chosen():
    assert "stored_decay" not in chosen() | chosen(minutes=2) | chosen(minutes=20, weight_decay=0.5)
    assert 1 < chosen(minutes=5.5)["stored_decay"] < 1.2 < chosen(minutes=10)["stored_decay"]
    assert chosen(1000, minutes=600)["stored_decay"] < 1.5 < chosen(minutes=600)["stored_decay"]


def test_one_horizon_leaves_the_other_as_it_was():
    assert chosen(action_horizon=10)["pred_horizon"] == chosen()["pred_horizon"] > 40
    assert chosen(action_horizon=100)["pred_horizon"] > 100
    assert chosen(pred_horizon=8)["action_horizon"] == 3


def test_many_episodes_shorten_only_the_part_of_a_chunk_that_is_not_executed():
    dozens, hundreds, thousands = (chosen(episodes) for episodes in (50, 200, 5000))
    assert dozens["action_horizon"] == hundreds["action_horizon"] == thousands["action_horizon"]
    assert dozens["pred_horizon"] > hundreds["pred_horizon"] > thousands["pred_horizon"]
    assert thousands["pred_horizon"] > 1.3 * thousands["action_horizon"]


def test_a_wording_for_each_episode_is_one_task():
    assert chosen(12, tasks=12)["stage.blur"] == chosen(12)["stage.blur"] > 0.5


@pytest.fixture(scope="module")
def turning(write_demos):
    angles = np.random.default_rng(0).normal(0, 0.2, (4, 30, 3)).cumsum(1).astype(np.float32)
    return write_demos([{"turn": each[:-1], "action": each[1:, :1]} for each in angles])


def test_a_longer_history_is_read_and_the_default_one_is_not(train_tiny, turning):
    def reads_the_oldest(policy):
        history = np.zeros((2, policy.spec.obs_horizon, 3), np.float32)
        history[1, 0] = 0.3
        first, second = policy.predict({"turn": history}, seed=[0, 0])
        return not np.allclose(first, second, atol=1e-7)

    assert reads_the_oldest(train_tiny(turning, preset="arm", obs_horizon=3).policy)
    assert not reads_the_oldest(train_tiny(turning, preset="arm").policy)


def test_an_observed_rotation_reads_the_same_a_full_turn_later(train_tiny, turning):
    policy = train_tiny(turning, preset="arm", rotations="turn=axis-angle", relative_actions=False).policy
    history = np.float32([[[0, 0, 0.5]] * 2, [[0, 0, 0.5 - 2 * np.pi]] * 2])
    first, second = policy.condition({"turn": history})
    assert first == pytest.approx(second, abs=1e-4)


def test_flow_matching_leaves_no_noise_in_a_chunk_that_is_wider_than_the_mlp(write_demos, train_tiny):
    ramp = np.linspace(0, 1, 40, dtype=np.float32)[:, None]
    data = write_demos([{"clock": ramp, "action": np.sin(3 * ramp + np.arange(12, dtype=np.float32))}] * 4)
    settings = {"steps": 400, "batch_size": 64, "learning_rate": 1e-2, "prefix": False, "set": {"mlp.width": 32}}
    policy = train_tiny(data, preset="arm", objective="flow", **settings).policy
    chunks = policy.predict({"clock": np.tile(ramp[None, 10:12], (16, 1, 1))}, seed=0)
    assert chunks.std(0).mean() < 0.1
