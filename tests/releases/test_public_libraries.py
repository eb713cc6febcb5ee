"""The notebooks' functions, the replay buffers and the Push-T simulators still work as version 0.1.0 documents them."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest

import diffusion_policy
import pusht_sim

PUSHT = Path(__file__).parents[1] / "fixtures/v1/pusht.zarr.zip"


def test_the_functions_of_the_authors_notebooks():
    from diffusion_policy.datasets.windows import window_rows

    indices = diffusion_policy.create_sample_indices(np.array([3]), 3, pad_before=1, pad_after=1)
    windows = [diffusion_policy.sample_sequence({"row": np.arange(3)}, 3, *index)["row"].tolist() for index in indices]
    assert windows == window_rows([3], 3, 1, 1).tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 2]]
    values = np.array([[0.0], [1.0], [4.0]])
    stats = diffusion_policy.get_data_stats(values)
    assert diffusion_policy.normalize_data(values, stats).ravel().tolist() == [-1, -0.5, 1]
    assert diffusion_policy.unnormalize_data(np.zeros((1, 1)), stats).item() == 2
    item = diffusion_policy.PushTImageDataset(PUSHT, pred_horizon=16, obs_horizon=2, action_horizon=8)[0]
    assert [item[key].shape for key in ("image", "agent_pos", "action")] == [(2, 3, 96, 96), (2, 2), (16, 2)]


def test_the_replay_library(tmp_path):
    from diffusion_policy.replay import ProportionalBuffer, SumTree, n_step

    buffer, copy = (ProportionalBuffer(2, alpha=1, beta=1, epsilon=0, seed=0) for _ in range(2))
    buffer.update(buffer.add({"x": np.arange(2)}, errors=np.ones(2)), np.array([1.0, 3.0]))
    buffer.save(tmp_path / "replay.npz")
    copy.load(tmp_path / "replay.npz")
    copy.restore(copy.state())
    batch = copy.sample(4, progress=0.5)
    assert (len(copy), copy.capacity, batch.items["x"].tolist(), batch.ids.tolist()) == (2, 2, *[[0, 1, 1, 1]] * 2)
    assert batch.weights == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3])
    assert n_step(np.ones(2), np.array([2]), np.array([True]), 2, 0.5).returns.tolist() == [1.5, 1]
    tree = SumTree(4)
    tree.update(np.array([1, 3]), np.array([2.0, 5.0]))
    assert (tree.total, tree.minimum, tree.find(np.array([2.5])).tolist(), tree.values[1]) == (7, 2, [3], 2)


def test_the_simulators_agree_on_a_start_and_on_its_picture():
    from pusht_sim.batch import Batch
    from pusht_sim.drawing import draw
    from pusht_sim.geometry import GOAL_POSE

    env, envs = gymnasium.make("pusht_sim/PushTImage-v0"), gymnasium.make_vec("pusht_sim/PushT-v0", 2)
    image, state = env.reset(seed=7)[0]["image"], env.unwrapped.state
    np.testing.assert_allclose(np.moveaxis(image, 0, -1) * 255, draw(state, GOAL_POSE, 96), atol=1e-3)
    info = env.step([256.0, 300.0])[-1]
    assert info.keys() >= {"pos_agent", "vel_agent", "block_pose", "goal_pose", "coverage", "is_success", "n_contacts"}
    assert isinstance(envs.unwrapped, pusht_sim.PushTVectorEnv)
    batch = Batch(1, GOAL_POSE, True)
    batch.reset([7])
    np.testing.assert_allclose([envs.reset(seed=6)[0][1], batch.states()[0]], [state, state], atol=1e-6)
