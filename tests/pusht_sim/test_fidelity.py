"""The simulator against the human demonstrations. Run with `-s` to see the figures."""

from itertools import pairwise

import numpy as np
import pytest
import zarr

from pusht_sim import PushTEnv
from pusht_sim.drawing import draw
from pusht_sim.geometry import GOAL_POSE


@pytest.fixture(scope="module")
def dataset(human_zarr):
    with zarr.storage.ZipStore(human_zarr, mode="r") as store:
        yield zarr.open_group(store, mode="r")


@pytest.fixture(scope="module")
def episodes(dataset):
    states, actions = dataset["data/state"][:], dataset["data/action"][:]
    return [(states[a:b], actions[a:b]) for a, b in pairwise([0, *dataset["meta/episode_ends"][:]])]


def test_each_demonstration_starts_at_its_legacy_seed(episodes):
    env = PushTEnv(legacy=True)
    errors = [np.abs(env.reset(seed=seed)[0] - states[0]).max() for seed, (states, _) in enumerate(episodes)]
    matching = np.sum(np.array(errors) < 1e-4)
    print(f"\nstarts that match: {matching} of {len(episodes)}")
    assert matching == 206


def test_replayed_actions_give_the_recorded_positions_and_score(episodes):
    env = PushTEnv(legacy=True)
    errors, scores, successes = [], [], 0
    for states, actions in episodes:
        env.reset(options={"state": states[0]})
        replayed, rewards, terminated, _, _ = zip(*map(env.step, actions), strict=True)
        errors.append(np.abs(np.array(replayed)[:-1, :4] - states[1:, :4]).max())
        scores.append(max(rewards))
        successes += any(terminated)
    close = np.sum(np.array(errors) < 0.01)
    print(f"\nreplays within 0.01 px: {close} of {len(episodes)}; score {np.mean(scores):.4f}; successes {successes}")
    assert close >= 203
    assert np.mean(scores) == pytest.approx(0.947, abs=0.002)
    assert successes == 7


def test_redrawn_frames_match_the_stored_ones(dataset):
    states, frames = dataset["data/state"][:], dataset["data/img"]
    chunk = frames.chunks[0]
    errors = [
        np.abs(draw(state, GOAL_POSE, 96) - frame).mean()
        for start in range(0, len(states), 10 * chunk)
        for state, frame in zip(states[start : start + chunk], frames[start : start + chunk], strict=True)
    ]
    print(f"\ngrey-level error of {len(errors)} frames: median {np.median(errors):.3f}, worst {max(errors):.3f}")
    assert np.median(errors) <= 0.1
    assert max(errors) <= 0.25
