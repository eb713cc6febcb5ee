"""One camera that was recorded at two sizes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import diffusion_policy
from diffusion_policy.errors import DataError


def episodes(height, width, seed=0):
    """A blob that follows the joints, and a sloping depth, drawn at any size."""
    y, x = np.meshgrid(*((np.arange(side) + 0.5) / side for side in (height, width)), indexing="ij")
    for joints in np.random.default_rng(seed).normal(0, 0.03, (4, 21, 2)).cumsum(1).astype(np.float32):
        distances = np.hypot(x - 0.5 - joints[:-1, :1, None], y - 0.5 - joints[:-1, 1:, None])
        frames = np.rint(30 + np.exp(-20 * distances**2)[..., None] * [200, 100, 50]).astype(np.uint8)
        lens = np.tile([[width, 0, (width - 1) / 2], [0, width, (height - 1) / 2], [0, 0, 1]], (20, 1, 1))
        depth = (1000 + 500 * distances).astype(np.uint16)
        yield {
            "front": frames,
            "front_depth": depth,
            "front_intrinsics": lens,
            "joints": joints[:-1],
            "action": joints[1:],
        }


@pytest.fixture(scope="module")
def small(write_demos):
    return write_demos(episodes(24, 32))


@pytest.fixture(scope="module")
def large(write_demos):
    return write_demos(episodes(72, 96))


def test_two_sizes_are_joined_fine_tuned_and_judged(small, large, write_demos, train_tiny, blank_plots):
    run = train_tiny([write_demos(episodes(48, 64, seed=1)), small], steps=1)
    assert [run.policy.spec.observations[name].shape for name in ("front", "front_depth")] == [(24, 32, 3), (24, 32)]
    assert run.policy.config.training["data"]["episodes"] == 8
    tuned = train_tiny(large, init=run.out, steps=1).policy
    assert tuned.spec.observations["front"].shape == (24, 32, 3)
    one, two = (diffusion_policy.evaluate_on_data(tuned, data, windows=8, progress=False) for data in (small, large))
    assert_allclose(one.errors_by_dimension, two.errors_by_dimension, rtol=0.02)

    wide = write_demos(episodes(18, 32))
    for attempt in (
        lambda: train_tiny([wide, small]),
        lambda: train_tiny(wide, init=run.out),
        lambda: diffusion_policy.evaluate_on_data(tuned, wide),
    ):
        with pytest.raises(DataError, match=r"\(18, 32, 3\).*\(24, 32, 3\).*proportions"):
            attempt()


def test_convert_gives_what_the_smaller_mode_would_have_recorded(small, large, command, tmp_path):
    assert command("convert", large, tmp_path / "shrunk.zarr", "--image-size", 32).status == 0
    with diffusion_policy.open_data(tmp_path / "shrunk.zarr") as found, diffusion_policy.open_data(small) as expected:
        assert found.columns == expected.columns
        assert found.read_stored("front_depth", 0, 1).dtype == np.uint16
        for key, tolerance in {"front": 2, "front_depth": 1, "front_intrinsics": 1e-6, "action": 0}.items():
            assert_allclose(found.read_all(key).astype(float), expected.read_all(key), atol=tolerance)
    assert command("convert", large, tmp_path / "none.zarr", "--image-size", 0).status == 2
