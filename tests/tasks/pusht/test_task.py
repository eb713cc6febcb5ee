import math

import numpy as np
import pytest
import torch

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.models.augmentation import Batch
from diffusion_policy.models.augmentation.state import STATE_NOISE
from diffusion_policy.models.network import output_of
from diffusion_policy.tasks.catalogue import make_task, task_for_data
from diffusion_policy.tasks.pusht import scene as transforms
from pusht_sim import PushTEnv

START = np.array([150.0, 215.0, 250.0, 230.0, 0.4])
ACTIONS = np.linspace((170.0, 225.0), (300.0, 270.0), 12)


def reflected(name, values, actions=ACTIONS):
    return [transforms.reflected(key, torch.from_numpy(each)).numpy() for key, each in [(name, values), ("", actions)]]


def replay(start, actions):
    env = PushTEnv(render_action=False)
    env.reset(options={"state": start})
    steps = [(*env.step(action)[:2], env.render()) for action in actions]
    return tuple(map(np.stack, zip(*steps, strict=True)))


def test_a_mirrored_demonstration_is_what_the_simulator_does_from_the_mirrored_start():
    states, rewards, frames = replay(START, ACTIONS)
    assert np.abs(states[-1, 2:4] - START[2:4]).max() > 20 and rewards.max() > 0.1
    mirrored_states, mirrored_rewards, mirrored_frames = replay(*reflected("state", START))
    np.testing.assert_allclose(reflected("state", states)[0], mirrored_states, atol=0.01)
    np.testing.assert_allclose(reflected("agent_pos", states[:, :2])[0], mirrored_states[:, :2], atol=0.01)
    np.testing.assert_allclose(rewards, mirrored_rewards, atol=1e-4)
    # Shapes are drawn at whole pixels, so their edges differ a little.
    error = np.abs(reflected("image", frames[:, None])[0][:, 0] - mirrored_frames.astype(float)).mean()
    assert error < 1.5
    assert error < np.abs(frames - mirrored_frames.astype(float)).mean() / 3


@pytest.mark.parametrize(
    ("options", "symmetric"),
    [
        ({}, True),
        ({"goal_pose": [200, 312, math.pi / 4]}, True),
        ({"goal_pose": [256, 256, 5 * math.pi / 4]}, True),
        ({"goal_pose": [200, 200, math.pi / 4]}, False),
        ({"goal_pose": [256, 256, 3 * math.pi / 4]}, False),
        ({"block_cog": [10, 45]}, False),
    ],
)
def test_the_mirror_is_declared_only_where_it_holds(options, symmetric):
    assert bool(make_task("pusht", options).adviser.transforms()) == symmetric


def test_training_mirrors_only_for_a_goal_on_the_diagonal(train_tiny, pusht_zarr, history):
    def chunks(**changes):
        return train_tiny(pusht_zarr, preset="state", **changes).policy.predict(history, seed=0)

    assert not np.array_equal(chunks(symmetry=True), chunks(symmetry=False))
    elsewhere = {"goal_pose": [200, 200, 0]}
    np.testing.assert_array_equal(*(chunks(symmetry=symmetry, env_kwargs=elsewhere) for symmetry in (True, False)))


@pytest.mark.parametrize(
    ("change", "recognised"),
    [
        (lambda columns: columns, True),
        (lambda columns: {key: columns[key] for key in ("state", "action")}, True),
        (lambda columns: columns | {"state": columns["state"][:, :2]}, True),
        (lambda columns: columns | {"state": columns["state"] / 512}, False),
        (lambda columns: columns | {"action": columns["state"][:, :3]}, False),
        (lambda columns: columns | {"wrist": columns["img"]}, False),
    ],
    ids=["whole", "no frames", "position only", "metres", "three actions", "two cameras"],
)
def test_pusht_is_recognised_by_its_layout(pusht_episodes, write_demos, caplog, change, recognised):
    caplog.set_level("INFO", "diffusion_policy")
    with open_source(write_demos([change(pusht_episodes[0])])) as source:
        assert (task_for_data(source, None, {}) is not None) == recognised == ("Recognised Push-T" in caplog.text)
        assert task_for_data(source, "none", {}) is None


@pytest.mark.parametrize(("turns", "factor", "recognised"), [(-1, 1, True), (3, 1, True), (0, 180 / math.pi, False)])
def test_an_angle_may_be_unwrapped_but_not_in_degrees(write_demos, pusht_episodes, turns, factor, recognised):
    states = [each["state"] * [1, 1, 1, 1, factor] + [0, 0, 0, 0, turns * math.tau] for each in pusht_episodes]
    data = [each | {"state": state} for each, state in zip(pusht_episodes, states, strict=True)]
    with open_source(write_demos(data)) as source:
        task = task_for_data(source, None, {}, {})
        assert (task is not None) == recognised
        if task:
            read = task.layout(source, images=False).observations["state"].read(source)
            np.testing.assert_allclose(read, np.concatenate([each["state"] for each in pusht_episodes]), atol=1e-4)


def test_the_mirror_leaves_the_state_noise_and_any_batch_of_stored_features_alone():
    def mirrored(history):
        batch = Batch(history, torch.zeros(2, 4, 2), torch.zeros(2, 4), slice(0, 2), torch.zeros(1), None)
        transforms.Mirror()(batch)
        return {name: float(values.max()) for name, values in [*history.items(), ("actions", batch.actions)]}

    assert mirrored({"agent_pos": torch.zeros(2, 2, 2), STATE_NOISE: torch.zeros(2, 2)}) == {
        "agent_pos": 512,
        STATE_NOISE: 0,
        "actions": 512,
    }
    assert set(mirrored({"agent_pos": torch.zeros(2, 2, 2), output_of(0): torch.zeros(2, 96)}).values()) == {0}
