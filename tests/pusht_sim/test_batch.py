"""The compiled simulator against the reference, and its independence of batches and threads."""

import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest

from pusht_sim import PushTEnv
from pusht_sim.batch import Batch
from pusht_sim.compiled import threads
from pusht_sim.coverage import coverage
from pusht_sim.drawing import draw
from pusht_sim.geometry import GOAL_POSE, STATE_HIGH, STATE_LOW

GOALS = [GOAL_POSE, (120.0, 380.0, -2.0), (20.0, 30.0, 0.0)]


def towards_block(states, stride):
    centres = states[:, 2:4] + 45 * np.stack([-np.sin(states[:, 4]), np.cos(states[:, 4])], axis=1)
    return states[:, :2] + np.clip(centres - states[:, :2], -stride, stride)


def play(seeds, steps=30):
    batch = Batch(len(seeds))
    batch.reset(seeds)
    for _ in range(steps):
        covered = batch.step(None, towards_block(batch.states(), 40))
    return np.column_stack([batch.states(), covered]), batch.draw(np.arange(min(len(seeds), 200)))


def both(state, actions):
    """The states through which the reference and the compiled simulator pass."""
    env, batch = PushTEnv(), Batch(1)
    env.reset(options={"state": state})
    batch.restore([state])
    compiled = []
    for action in actions:
        batch.step([0], [action])
        compiled.append(batch.states()[0])
    return np.array([env.step(action)[0] for action in actions]), np.array(compiled)


@pytest.mark.parametrize("legacy", [True, False])
def test_seeds_give_the_reference_starts(legacy):
    seeds = [*range(100), 100000, 2**32 - 1, 2**32 + 7, 2**70]
    env, batch = PushTEnv(legacy=legacy), Batch(len(seeds), legacy=legacy)
    covered = batch.reset(seeds)
    states, infos = zip(*(env.reset(seed=seed) for seed in seeds), strict=True)
    np.testing.assert_allclose(batch.states(), states, rtol=0, atol=1e-10)
    np.testing.assert_allclose(covered, [info["coverage"] for info in infos], rtol=0, atol=1e-10)


def test_pushes_follow_the_reference():
    count = 30
    envs, batch = [PushTEnv(legacy=True) for _ in range(count)], Batch(count)
    batch.reset(range(count))
    starts = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    for _ in range(16):
        actions = towards_block(batch.states(), 25)
        covered = batch.step(None, actions)
        states, _, _, _, infos = zip(*map(PushTEnv.step, envs, actions), strict=True)
    assert np.mean(np.abs(states - starts)[:, 2:4].max(axis=1) > 5) > 0.7
    close = np.abs(batch.states() - states).max(axis=1) < 1e-3
    assert close.mean() >= 0.8  # The rest have jammed, where the order of pymunk's contacts decides.
    np.testing.assert_allclose(covered[close], np.array([info["coverage"] for info in infos])[close], atol=1e-4)


@pytest.mark.parametrize("quarter", range(4))
@pytest.mark.parametrize("tilt", [0.0, 0.3, 2.0])
def test_each_wall_expels_the_block_as_in_the_reference(quarter, tilt):
    angle = quarter * math.pi / 2
    x, y = 255.5 + 253 * math.sin(angle), 255.5 - 253 * math.cos(angle)
    inset = {0.0: 0, 0.3: 15, 2.0: 60}[tilt]
    state = [256, 256, x - inset * math.sin(angle), y + inset * math.cos(angle), angle + tilt + 1e-3]
    reference, compiled = both(state, [(256, 256)] * 10)
    assert np.abs(reference[-1, 2:4] - state[2:4]).max() > 1
    np.testing.assert_allclose(compiled, reference, rtol=0, atol=0.01)


def test_a_block_pushed_into_a_wall_slides_along_it_as_in_the_reference():
    reference, compiled = both([150, 110, 200, 45, 0.5], [(150 + 6 * step, 110 - 3 * step) for step in range(20)])
    corners = reference[:, 3] - 60 * np.abs(np.sin(reference[:, 4]))
    assert corners.min() < 7.5
    np.testing.assert_allclose(compiled, reference, rtol=0, atol=0.05)


def test_a_pusher_inside_the_block_and_targets_outside_the_world():
    reference, compiled = both([230, 210, 200, 200, 0.1], [(230, 210)] * 3 + [(1e300, -50)] * 5)
    np.testing.assert_allclose(compiled, reference, rtol=0, atol=1e-4)


def test_crushing_the_block_leaves_states_in_bounds():
    states = play(range(300), steps=150)[0][:, :5]
    assert ((states >= STATE_LOW) & (states <= STATE_HIGH)).all()


@pytest.mark.parametrize("goal", GOALS)
def test_coverage_matches_the_reference(goal):
    random = np.random.default_rng(0)
    offsets = random.normal(size=(150, 3)) * (40, 40, 1) * random.choice([0.01, 1, 2], (150, 1))
    aligned = [(0, 0, 0), (15, 0, 0), (0, 30, 0), (0, 0, math.pi / 2), (0, 0, math.pi), (1e-9, 0, 1e-12)]
    poses = np.clip(np.vstack([offsets, aligned]) + goal, -256, 768)
    covered = Batch(len(poses), goal).restore(np.hstack([np.zeros((len(poses), 2)), poses]))
    np.testing.assert_allclose(covered, [coverage(tuple(pose), goal) for pose in poses], rtol=0, atol=1e-9)


@pytest.mark.parametrize("goal", GOALS)
def test_frames_equal_the_reference(goal):
    random = np.random.default_rng(1)
    states = random.uniform((0, 0, 130, 130, 0), (512, 512, 380, 380, math.tau), (600, 5))
    states[:200, :2] = states[:200, 2:4] + random.uniform(-60, 60, (200, 2))
    states[:8, 4] = np.arange(8) * math.pi / 4
    batch = Batch(len(states), goal)
    batch.restore(states)
    np.testing.assert_array_equal(batch.draw(), [draw(state, goal, 96) for state in batch.states()])


def test_frames_of_a_block_that_leaves_the_picture_differ_in_few_pixels():
    states = np.random.default_rng(2).uniform(STATE_LOW, STATE_HIGH, (500, 5))
    states[:2] = STATE_LOW, STATE_HIGH
    batch = Batch(len(states))
    batch.restore(states)
    errors = np.abs(batch.draw() - np.array([draw(state, GOAL_POSE, 96) for state in batch.states()], np.int16))
    assert errors.mean(axis=(1, 2, 3)).max() < 0.1


def test_rows_advance_alone_and_in_the_order_given():
    batch, alone = Batch(5), Batch(2)
    batch.reset(range(5))
    alone.reset([3, 1])
    rows, starts = np.array([3, 1]), batch.states()
    for _ in range(30):
        actions = towards_block(alone.states(), 40)
        np.testing.assert_array_equal(batch.step(rows, actions), alone.step(None, actions))
    np.testing.assert_array_equal(batch.states(rows), alone.states())
    np.testing.assert_array_equal(batch.draw(rows), alone.draw())
    np.testing.assert_array_equal(batch.states([0, 2, 4]), starts[::2])
    assert batch.step([], np.empty((0, 2))).shape == (0,)
    assert batch.draw([]).shape == (0, 96, 96, 3)


def test_a_reset_forgets_the_previous_episode():
    batch, results = Batch(50), []
    for _ in range(2):
        batch.reset(range(50))
        for _ in range(40):
            batch.step(None, towards_block(batch.states(), 40))
        results.append(batch.states())
    np.testing.assert_array_equal(*results)


def test_results_depend_on_neither_threads_nor_batch(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 1)
    states, frames = play(range(3100))
    np.testing.assert_array_equal(play([3099])[0], states[-1:])
    monkeypatch.setattr(threads, "THREADS", 3)
    with ThreadPoolExecutor(2) as callers:
        for shared_states, shared_frames in callers.map(play, [range(3100)] * 2):
            np.testing.assert_array_equal(shared_states, states)
            np.testing.assert_array_equal(shared_frames, frames)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 2)
    play(range(200), 1)
    child = multiprocessing.get_context("fork").Process(target=play, args=(range(200), 1))
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 3], r"in \[0, 2\]"),
        ([-1, 0], r"in \[0, 2\]"),
        ([1, 1], "repeat"),
        ([True, False], "indices"),
        ([0], "shape"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    batch = Batch(3)
    batch.reset(range(3))
    with pytest.raises(ValueError, match=message):
        batch.step(rows, np.zeros((2, 2)))


def test_only_started_rows_can_be_used():
    batch = Batch(2)
    batch.reset([5], [1])
    assert batch.states([1]).shape == (1, 5)
    with pytest.raises(gymnasium.error.ResetNeeded):
        batch.draw()
