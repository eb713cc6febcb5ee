import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers

from pusht_sim import PushTEnv, PushTVectorEnv
from pusht_sim.geometry import GOAL_POSE

STILL = np.full((2, 2), 30.0)
SOLVED_AND_NOT = np.array([[30, 30, *GOAL_POSE], [30, 30, 250, 250, 1.0]])


def test_the_state_id_steps_like_a_vector_of_reference_environments():
    arguments = {"goal_pose": (240, 260, 1.0), "max_episode_steps": 5}
    ours = gymnasium.make_vec("pusht_sim/PushT-v0", 6, **arguments)
    reference = gymnasium.make_vec("pusht_sim/PushT-v0", 6, "sync", **arguments)
    assert isinstance(ours, PushTVectorEnv)
    assert (ours.observation_space, ours.action_space) == (reference.observation_space, reference.action_space)
    np.testing.assert_allclose(ours.reset(seed=7)[0], reference.reset(seed=7)[0], atol=1e-9)
    for actions in np.random.default_rng(0).uniform(150, 350, (5, 6, 2)):
        (*found, info), (*expected, expected_info) = ours.step(actions), reference.step(actions)
        for one, other in zip([*found, *info.values()], [*expected, *map(expected_info.get, info)], strict=True):
            assert one.dtype == other.dtype
            np.testing.assert_allclose(one, other, atol=1e-4)
    assert found[3].all()


def test_the_image_id_observes_the_reference_pictures():
    ours = gymnasium.make_vec("pusht_sim/PushTImage-v0", 3, render_mode="rgb_array")
    observation, _ = ours.reset(seed=[4, 2, 9])
    expected, _ = gymnasium.make_vec("pusht_sim/PushTImage-v0", 3, "sync").reset(seed=[4, 2, 9])
    np.testing.assert_array_equal(observation["image"], np.rint(expected["image"].transpose(0, 2, 3, 1) * 255))
    np.testing.assert_array_equal(observation["agent_pos"], expected["agent_pos"])
    np.testing.assert_array_equal(ours.render(), observation["image"])
    assert observation in ours.observation_space
    assert ours.observation_space.sample() in ours.observation_space
    assert ours.observation_space == gymnasium.vector.utils.batch_space(ours.single_observation_space, 3)


def test_an_ended_episode_restarts_on_the_next_step():
    envs = PushTVectorEnv(2, max_episode_steps=3)
    envs.reset(seed=0, options={"state": SOLVED_AND_NOT})
    states, rewards, terminated, truncated, infos = zip(*(envs.step(STILL) for _ in range(5)), strict=True)
    assert np.argwhere(terminated).tolist() == [[0, 0]]
    assert np.argwhere(truncated).tolist() == [[2, 1], [4, 0]]
    assert (rewards[0][0], rewards[1][0], rewards[3][1]) == (1, 0, 0)
    assert [info["is_success"][0] for info in infos[:2]] == [True, False]
    np.testing.assert_allclose(states[0], SOLVED_AND_NOT)
    np.testing.assert_allclose(states[2][1], SOLVED_AND_NOT[1])
    assert min(*states[1][0, :2], *states[3][1, :2]) >= 50


def test_later_starts_are_new_and_follow_from_the_rows_own_seed():
    def starts(seeds):
        envs = PushTVectorEnv(len(seeds), max_episode_steps=1)
        first = envs.reset(seed=seeds)[0]
        restarts = [envs.step(np.zeros((len(seeds), 2)))[0] for _ in range(4)][1::2]
        return np.array([first, *restarts, envs.reset()[0]])

    together = starts([1, 2, 3])
    np.testing.assert_array_equal(together[:, 1:2], starts([2]))
    assert len(np.unique(together[..., 4])) == 12
    partly_seeded = starts([None, 2])
    np.testing.assert_array_equal(partly_seeded[:, 1], together[:, 1])
    assert not np.array_equal(partly_seeded[:, 0], starts([None, 2])[:, 0])


def test_without_autoreset_only_masked_rows_restart():
    envs = PushTVectorEnv(2, autoreset_mode=AutoresetMode.DISABLED, max_episode_steps=3)
    assert envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED
    assert PushTVectorEnv(1).metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    envs.reset(options={"state": SOLVED_AND_NOT})
    envs.step(STILL)
    terminated = envs.step(STILL)[2]
    states, info = envs.reset(seed=[8, 9], options={"reset_mask": terminated})
    np.testing.assert_allclose(states, [PushTEnv(legacy=True).reset(seed=8)[0], SOLVED_AND_NOT[1]])
    assert info["_coverage"].tolist() == [True, False]
    assert envs.step(STILL)[3].tolist() == [False, True]


@pytest.mark.parametrize("obs", ["state", "image"])
def test_results_are_the_callers_to_keep(obs):
    def arrays(result):
        return [array for part in result for array in (part.values() if isinstance(part, dict) else [part])]

    envs = PushTVectorEnv(2, obs)
    kept = arrays(envs.reset(seed=0)) + arrays(envs.step(STILL))
    copies = [array.copy() for array in kept]
    envs.step(STILL + 400)
    envs.reset(options={"state": SOLVED_AND_NOT})
    envs.step(STILL)
    np.testing.assert_equal(kept, copies)


def test_gymnasiums_vector_wrappers():
    envs = PushTVectorEnv(2, max_episode_steps=2)
    envs = wrappers.RescaleAction(wrappers.NormalizeObservation(envs), -1.0, 1.0)
    envs = wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(envs))
    envs.reset(seed=0)
    infos = [envs.step(np.zeros((2, 2)))[4] for _ in range(5)]
    assert ["episode" in info[1] for info in infos] == [False, True, False, False, True]
    assert infos[4][1]["episode"]["l"] == 2
    assert infos[0][0].keys() == {"coverage", "is_success"}
    grey = wrappers.GrayscaleObservation(
        wrappers.TransformObservation(
            images := PushTVectorEnv(2, "image"),
            lambda observation: observation["image"],
            images.observation_space["image"],
            images.single_observation_space["image"],
        )
    )
    assert grey.reset(seed=0)[0].shape == (2, 96, 96)


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_envs": 0},
        {"num_envs": 2.5},
        {"obs": "pixels"},
        {"goal_pose": (1, 2)},
        {"max_episode_steps": 0},
        {"autoreset_mode": AutoresetMode.SAME_STEP},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        PushTVectorEnv(**{"num_envs": 2, **arguments})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda envs: envs.step([1, 2]), r"shape \(2, 2\)"),
        (lambda envs: envs.step("left"), "must be numbers"),
        (lambda envs: envs.step([[1, 2], [np.nan, 2]]), "finite; row 1"),
        (lambda envs: envs.reset(seed=[1]), "one seed for each"),
        (lambda envs: envs.reset(seed=-1), "0 or more"),
        (lambda envs: envs.reset(seed=[1.5, 2]), "whole numbers"),
        (lambda envs: envs.reset(seed=1.5), "whole number"),
        (lambda envs: envs.reset(options={"states": SOLVED_AND_NOT}), "options are"),
        (lambda envs: envs.reset(options={"state": SOLVED_AND_NOT[0]}), r"shape \(2, 5\)"),
        (lambda envs: envs.reset(options={"state": SOLVED_AND_NOT * 4}), "block x must be in"),
        (lambda envs: envs.reset(options={"reset_mask": [0, 1]}), "booleans"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(call, message):
    envs = PushTVectorEnv(2)
    states, _ = envs.reset(seed=0)
    with pytest.raises(ValueError, match=message):
        call(envs)
    np.testing.assert_array_equal(envs.state, states)


def test_every_episode_must_start_first():
    envs = PushTVectorEnv(2)
    for call in (lambda: envs.step(STILL), envs.render, lambda: envs.reset(options={"reset_mask": [True, False]})):
        with pytest.raises(gymnasium.error.ResetNeeded):
            call()


def test_a_new_process_compiles_nothing_and_imports_no_torch():
    PushTVectorEnv(1, "image").reset()
    script = """
import sys, pusht_sim
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    pusht_sim.PushTVectorEnv(1, "image").reset()
assert not recorder.buffer and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
