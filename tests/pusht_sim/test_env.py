import copy
import gc
import math
import os
import subprocess
import sys
import tracemalloc
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from pusht_sim import PushTEnv, PushTImageEnv
from pusht_sim.drawing import draw
from pusht_sim.geometry import GOAL_POSE

IDS = ["pusht_sim/PushT-v0", "pusht_sim/PushTImage-v0"]
# The pusher is above the middle of an upright block's bar.
ABOVE_BAR = (256.0, 150.0, 256.0, 200.0, 0.0)


def restored(state, kind=PushTEnv, **kwargs):
    env = kind(**kwargs)
    env.reset(options={"state": state})
    return env


@pytest.mark.parametrize("env_id", IDS)
def test_gymnasiums_checker_passes(env_id):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_env(gymnasium.make(env_id, render_mode="rgb_array").unwrapped)
    messages = [str(warning.message) for warning in caught]
    assert not [text for text in messages if "`seed`" not in text and "symmetric and normalized" not in text]


@pytest.mark.parametrize("env_id", IDS)
def test_registered_environments_follow_the_protocol(env_id):
    env = gymnasium.make(env_id)
    env.reset(seed=100000)
    assert np.array_equal(env.unwrapped.state, PushTEnv(legacy=True).reset(seed=100000)[0])
    assert [env.step(np.zeros(2))[3] for _ in range(300)] == [False] * 299 + [True]


def test_importing_is_light_and_running_is_silent_and_headless():
    script = """
import os, sys, pusht_sim
assert not {"pygame", "pymunk", "shapely", "cv2"} & set(sys.modules)
pusht_sim.PushTImageEnv().reset(seed=0)
assert "torch" not in sys.modules and not sys.modules["pygame"].display.get_init()
assert "SDL_VIDEODRIVER" not in os.environ
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SDL_", "PYGAME_", "DISPLAY"))}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


@pytest.mark.parametrize("seed", [0, 7, np.int64(100000)])
def test_seeded_starts(seed):
    random = np.random.RandomState(seed)
    positions = [random.randint(*bounds) for bounds in [(50, 450)] * 2 + [(100, 400)] * 2]
    angle = (random.randn() * math.tau - math.pi) % math.tau
    start = np.array([*positions, angle])
    swing = (0, 0, 45 * math.sin(angle), 45 - 45 * math.cos(angle), 0)
    assert PushTEnv().reset(seed=seed)[0] == pytest.approx(start)
    assert PushTEnv(legacy=True).reset(seed=seed)[0] == pytest.approx(start + swing)
    assert PushTEnv(legacy=True, block_cog=(0, 0)).reset(seed=seed)[0] == pytest.approx(start)


def test_unseeded_resets_after_a_seeded_one_differ_and_repeat():
    first, second = PushTEnv(), PushTEnv()
    starts = [first.reset(seed=3)[0], first.reset()[0], first.reset()[0]]
    second.seed(3)
    assert np.array_equal([second.reset()[0] for _ in range(3)], starts)
    assert len(np.unique(starts, axis=0)) == 3


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("state", [(100, 120, 300, 310, 2.5), (256, 205, 256, 200, 0.3), (0, 512, 10, 10, 6)])
def test_restoring_then_observing_returns_the_state(legacy, state):
    assert PushTEnv(legacy, reset_to_state=state).reset(seed=1)[0] == pytest.approx(state, abs=1e-9)
    assert restored(state, PushTImageEnv, legacy=legacy).state == pytest.approx(state, abs=1e-9)


def test_an_episode_does_not_depend_on_the_one_before():
    env = PushTEnv(reset_to_state=ABOVE_BAR)
    runs = []
    for _ in range(2):
        env.reset()
        runs.append([env.step((270, y))[0] for y in range(180, 300, 10)])
    assert np.array_equal(*runs)


def test_a_copy_runs_on_its_own():
    env = restored(ABOVE_BAR)
    state, _, _, _, info = copy.deepcopy(env).step((256, 300))
    assert env.state == pytest.approx(ABOVE_BAR)
    expected_state, _, _, _, expected_info = env.step((256, 300))
    assert state == pytest.approx(expected_state)
    assert info["n_contacts"] == expected_info["n_contacts"] > 0


def test_the_pusher_follows_the_closed_form_of_its_controller():
    target = np.array([100.0, 60.0])
    info = restored(ABOVE_BAR).step(target)[4]
    offset, velocity = np.outer(np.linalg.matrix_power([[0.99, 0.008], [-1, 0.8]], 10)[:, 0], ABOVE_BAR[:2] - target)
    assert info["pos_agent"] == pytest.approx(target + offset)
    assert info["vel_agent"] == pytest.approx(velocity)
    assert info["block_pose"] == pytest.approx(ABOVE_BAR[2:])
    assert info["n_contacts"] == 0
    assert set(info) == {"pos_agent", "vel_agent", "block_pose", "goal_pose", "n_contacts", "coverage", "is_success"}


def test_a_central_push_slides_the_block_without_turning_it():
    env = restored(ABOVE_BAR)
    steps = [env.step((256, min(y, 250))) for y in range(160, 360, 10)]
    assert env.state == pytest.approx((256, 250, 256, 265, 0), abs=0.2)
    assert steps[7][4]["n_contacts"] == 1


@pytest.mark.parametrize(("damping", "coasts"), [(None, False), (0.5, True)])
def test_the_block_stops_when_contact_ends_unless_damping_is_raised(damping, coasts):
    env = restored(ABOVE_BAR, damping=damping)
    block_ys = [env.step((256, y))[0][3] for y in (230, 230, 100, 100, 100)]
    assert block_ys[2] > 200
    assert (block_ys[4] != block_ys[3]) == coasts


@pytest.mark.parametrize(("shift", "success"), [(0, True), (2, True), (3, False), (30, False)])
def test_reward_and_termination(shift, success):
    env = restored((50, 50, 200 + shift, 300, 0), goal_pose=(200, 300, 0))
    _, reward, terminated, truncated, info = env.step((50, 50))
    covered = 1 - 120 * shift / 6300
    assert info["coverage"] == pytest.approx(covered)
    assert reward == pytest.approx(min(covered / 0.95, 1))
    assert (terminated, info["is_success"], truncated) == (success, success, False)


@pytest.mark.parametrize("damping", [None, 1.0])
def test_observations_stay_in_their_space_when_the_block_is_forced_through_a_wall(damping):
    env = restored((256, 440, 256, 470, 0), damping=damping)
    states = [env.step((256, 1e6))[0] for _ in range(60)]
    assert states[-1][3] > 512
    assert all(state in env.observation_space for state in states)
    env.reset(options={"state": states[-1]})


def test_actions_outside_the_world_are_clipped():
    assert np.array_equal(restored(ABOVE_BAR).step((-90, 900))[0], restored(ABOVE_BAR).step((0, 512))[0])


def test_only_rendered_pictures_show_the_cross():
    env = restored(ABOVE_BAR, PushTImageEnv, render_size=64)
    observation = env.step((100, 100))[0]
    assert observation in env.observation_space
    assert observation["agent_pos"] == pytest.approx(env.state[:2])
    plain = draw(env.state, GOAL_POSE, 64)
    assert np.array_equal(observation["image"], plain.transpose(2, 0, 1).astype(np.float32) / 255)
    assert np.array_equal(env.render("rgb_array"), draw(env.state, GOAL_POSE, 64, (100, 100)))
    env.reset(seed=0)
    assert np.array_equal(env.render(), draw(env.state, GOAL_POSE, 64))

    unmarked = restored(ABOVE_BAR, render_action=False, render_size=64)
    unmarked.step((100, 100))
    assert np.array_equal(unmarked.render(), plain)


def test_an_image_environment_holds_no_picture_sized_arrays():
    restored(ABOVE_BAR, PushTImageEnv)
    tracemalloc.start()
    try:
        envs = [restored(ABOVE_BAR, PushTImageEnv) for _ in range(20)]
        gc.collect()
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes / len(envs) < 40_000


@pytest.mark.parametrize("action", [(np.nan, 1), (1, np.inf), (1, 2, 3), [[1, 2]], 5, None, "up"], ids=str)
def test_a_bad_action_is_refused_and_changes_nothing(action):
    env = restored(ABOVE_BAR)
    with pytest.raises(ValueError, match="action must be 2 finite numbers"):
        env.step(action)
    assert env.state == pytest.approx(ABOVE_BAR)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("goal_pose", (256, 256), "goal_pose must be 3 finite numbers"),
        ("goal_pose", (256, 256, np.nan), "goal_pose must be 3 finite numbers"),
        ("goal_pose", (600, 256, 0), "goal_pose must lie in the world"),
        ("reset_to_state", (1, 2, 3), "state must be 5 finite numbers"),
        ("reset_to_state", (1, 600, 3, 4, 5), "pusher y must be in"),
        ("block_cog", 45, "block_cog must be 2 finite numbers"),
        ("damping", -1, "damping"),
        ("render_size", 9.5, "render_size"),
        ("render_mode", "human", "rgb_array"),
    ],
)
def test_bad_settings_are_refused(name, value, message):
    with pytest.raises(ValueError, match=message):
        PushTEnv(**{name: value})


def test_stepping_before_a_reset_says_so():
    with pytest.raises(gymnasium.error.ResetNeeded):
        PushTEnv().step((1, 2))
