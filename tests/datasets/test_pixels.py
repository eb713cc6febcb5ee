"""Numbers that are shaped like images."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from diffusion_policy import EpisodeWriter, open_data
from diffusion_policy.datasets.convert import convert
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.layout import chosen_layout
from diffusion_policy.datasets.source import Column
from diffusion_policy.datasets.subset import JoinedSource
from diffusion_policy.errors import DataError


def record(path, key, *episodes):
    with EpisodeWriter(path) as writer:
        for rows in episodes:
            for row in rows:
                writer.add({key: row, "action": [0, 1]})
            writer.end_episode()
    return path


@pytest.mark.parametrize(
    ("key", "shape", "dtype", "low", "high"),
    [
        ("skin", (16, 16, 3), "f4", 0, 1),
        ("grid", (5, 4, 3), "f8", -9, 9),
        ("frames", (3, 4, 4), "f4", -1, 1),
        ("counts", (3, 4, 4), "i8", 0, 200),
        ("camera_xyz", (32, 32, 3), "f4", 0, 1),
        ("map", (32, 32, 3), "f4", 0, 1.9),
        ("left", (32, 32, 3), "f2", 0, 1),
        ("img", (8, 6, 3), "u2", 0, 60_000),
    ],
)
def test_what_is_written_is_read_back(save, tmp_path, key, shape, dtype, low, high):
    rows = np.random.default_rng(0).uniform(low, high, (12, *shape)).astype(dtype)
    rows[:2] = 0  # A sensor at rest looks like a black frame.
    with open_data(save({key: rows})) as source:
        convert(source, tmp_path / "copy.zip")
    for path in (source.path, tmp_path / "copy.zip", record(tmp_path / "recorded", key, rows[:2], rows[2:])):
        with open_data(path) as source:
            assert source.columns[key] == Column("other", shape)
            assert_array_equal(source.read_all(key), rows, strict=True)


def test_a_camera_of_floats_is_an_image_and_keeps_its_precision_on_disk(tmp_path):
    rows = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
    with open_data(record(tmp_path / "a", "wrist", rows)) as source:
        assert_array_equal(source.read_all("wrist"), np.rint(rows * 255).astype(np.uint8), strict=True)
        convert(source, tmp_path / "b")
    assert_array_equal(zarr.open_array(tmp_path / "b/data/wrist", mode="r")[:], rows, strict=True)


def test_bytes_stored_as_floats_are_an_image_under_any_name(save):
    frames = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    with open_data(save({"left": frames / np.float32(255)})) as source:
        assert_array_equal(source.read_all("left"), frames, strict=True)


def test_numbers_are_not_rounded_into_a_column_of_bytes(tmp_path):
    record(tmp_path / "a", "skin", np.zeros((2, 16, 16, 3), np.uint8))
    with pytest.raises(DataError, match="would be rounded"):
        record(tmp_path / "a", "skin", np.full((2, 16, 16, 3), 0.123))


def test_frames_normalised_by_their_spread_are_not_rounded_to_three_levels(save):
    frames = np.random.default_rng(0).normal(size=(12, 8, 6, 3))
    with open_data(save({"img": frames})) as source, pytest.raises(DataError, match="outside their range"):
        source.read_all("img")


def test_what_may_be_the_only_camera_is_neither_guessed_nor_ignored(save, columns):
    rows = np.random.default_rng(0).random((12, 3, 32, 40))
    with open_data(save({"left": rows, "state": columns["state"], "action": columns["action"]})) as source:
        with pytest.raises(DataError, match="--observe left state"):
            chosen_layout(source, (), (), images=True)
        view = chosen_layout(source, ["left", "state"], (), images=True).observations["left"]
        assert np.abs(view.read(source) - np.moveaxis(rows, 1, -1) * 255).max() < 0.501


def test_floats_are_joined_to_a_camera_as_its_frames_or_not_at_all(save):
    floats = np.random.default_rng(0).random((12, 32, 32, 3), np.float32)
    frames = np.rint(255 * floats).astype(np.uint8)
    paths = save({"obs": frames, "xyz": frames}, name="a"), save({"obs": floats, "xyz": floats}, name="b")
    with JoinedSource([open_source(path) for path in paths]) as source:
        assert source.unshared == ["xyz"]
        np.testing.assert_array_equal(source.read_all("obs"), np.concatenate([frames, frames]))
