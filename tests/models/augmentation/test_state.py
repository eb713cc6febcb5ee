import tracemalloc

import numpy as np
import pytest
import torch

from diffusion_policy.encoders.vector import ProprioceptionConfig
from diffusion_policy.models.augmentation import Batch
from diffusion_policy.models.augmentation.state import STATE_NOISE, StateNoise, time_warp
from diffusion_policy.spec import Feature, Spec


def test_state_noise_hides_where_episodes_differ_and_keeps_their_stage():
    """Each episode goes down at its own pace, above its own place."""
    lengths, places = [40, 55, 70, 48], [-1.0, 0.0, 0.5, 1.0]
    states = np.concatenate(
        [np.column_stack([np.full(n, place), np.linspace(1, -1, n)]) for n, place in zip(lengths, places, strict=True)]
    )
    segments = np.column_stack([np.cumsum(lengths) - lengths, np.cumsum(lengths)])
    windows, column = torch.arange(len(states)).repeat(10)[:, None], torch.tensor(states)
    batch = Batch({}, column, windows, slice(None), windows, lambda _name, rows: column[rows])
    torch.manual_seed(0)
    StateNoise.aligned(column, states, [(segments, segments[:0])], 0)(batch)
    across, down = batch.history[STATE_NOISE].std(0).tolist()
    assert across == pytest.approx(2**0.5 * np.std(places), rel=0.15)
    assert down < 0.05


@pytest.mark.parametrize("share", [1, 0.5, 0])
def test_every_part_of_the_state_noise_fades_together(share):
    """Episodes that are all alike leave only the noise."""
    spec = Spec(observations={"state": Feature("vector", (3,))}, action=Feature("vector", (3,)))
    rows = torch.zeros(5000, 1, dtype=torch.int64)
    batch = Batch({"state": torch.zeros(5000, 2, 3)}, rows, rows, slice(None))
    torch.manual_seed(0)
    StateNoise(torch.zeros(1, 3), torch.zeros(1, 2, dtype=torch.int64), 0).faded(share)(batch)
    encoded = ProprioceptionConfig(features=("state",)).build(spec).train()(batch.history)
    assert encoded.std(0).tolist() == pytest.approx([0.1 * share] * 3, rel=0.05)


@pytest.mark.parametrize(("longer", "shorter"), [(300, 200), (513, 513), (6001, 4503)])
def test_warping_finds_the_true_pace_in_memory_that_grows_with_the_length(longer, shorter):
    share = np.linspace(0, 1, longer)
    truth = (shorter - 1) * (share + 0.09 * np.sin(2 * np.pi * share))

    def motion(steps):
        return np.sin(steps[:, None] / shorter * [3, 17, 40])

    tracemalloc.start()
    path = time_warp(motion(truth), motion(np.arange(shorter)))
    _, most_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.abs(path - truth).max() <= 1 and set(np.diff(path)) <= {0, 1, 2}
    assert most_bytes < 1000 * longer
