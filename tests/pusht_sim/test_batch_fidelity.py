"""The compiled simulator against the human demonstrations. Run with `-s` to see the figures."""

import numpy as np
import pytest
import zarr

from pusht_sim.batch import Batch
from pusht_sim.geometry import SUCCESS_COVERAGE


@pytest.fixture(scope="module")
def dataset(human_zarr):
    with zarr.storage.ZipStore(human_zarr, mode="r") as store:
        yield zarr.open_group(store, mode="r")


def test_starts_and_replays_match_the_demonstrations(dataset):
    states, actions, ends = dataset["data/state"][:], dataset["data/action"][:], dataset["meta/episode_ends"][:]
    starts = np.array([0, *ends[:-1]])
    batch = Batch(len(ends))
    batch.reset(range(len(ends)))
    np.testing.assert_allclose(batch.states(), states[starts], rtol=0, atol=1e-4)

    batch.restore(states[starts])
    errors, best = np.zeros((2, len(ends)))
    for step in range((ends - starts).max()):
        rows = np.flatnonzero(starts + step < ends)
        now = starts[rows] + step
        errors[rows] = np.maximum(errors[rows], np.abs(batch.states(rows) - states[now])[:, :4].max(axis=1))
        best[rows] = np.maximum(best[rows], batch.step(rows, actions[now]))
    close, successes = np.sum(errors < 0.01), np.sum(best > SUCCESS_COVERAGE)
    score = np.minimum(best / SUCCESS_COVERAGE, 1).mean()
    print(f"\nreplays within 0.01 px: {close} of {len(ends)}; score {score:.4f}; successes {successes}")
    assert close >= 203
    assert score == pytest.approx(0.947, abs=0.002)
    assert successes == 7


def test_redrawn_frames_match_the_stored_ones(dataset):
    states, frames = dataset["data/state"][:], dataset["data/img"]
    batch, chunk, errors = Batch(len(states)), frames.chunks[0], []
    batch.restore(states)
    for start in range(0, len(states), 10 * chunk):
        stored = frames[start : start + chunk]
        errors.extend(np.abs(batch.draw(start + np.arange(len(stored))) - stored).mean(axis=(1, 2, 3)))
    print(f"\ngrey-level error of {len(errors)} frames: median {np.median(errors):.3f}, worst {max(errors):.3f}")
    assert np.median(errors) <= 0.1
    assert max(errors) <= 0.25
