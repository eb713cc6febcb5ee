"""Datasets that must be read."""

import shutil
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from zarr.codecs.numcodecs import LZ4

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.source import Column

pytestmark = pytest.mark.filterwarnings("error")


def assert_holds(path, columns):
    with open_source(path) as source:
        assert (source.episode_ends.dtype, source.episode_ends.tolist(), source.steps) == (np.int64, [5, 9, 12], 12)
        assert set(source.columns) == set(columns)
        for key, expected in columns.items():
            assert_array_equal(source.read_all(key), expected, strict=True)
            assert_array_equal(source.read(key, 3, 10), expected[3:10], strict=True)
            assert_array_equal(source.read(key, 12, 12), expected[:0], strict=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ["top", "top/demos.zarr", "top/pusht/demos.zarr"])
def test_every_container(save, columns, caplog, tmp_path, zarr_format, zipped, name):
    save(columns, name=name, zarr_format=zarr_format, attributes={"fps": 10})
    for junk in ["top/__MACOSX/demos.zarr/.zgroup", "top/.Trash/.zgroup", f"{name}/data/.DS_Store"]:
        (tmp_path / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / junk).write_bytes(b"\0")
    path = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "top") if zipped else tmp_path / "top"
    assert_holds(path, columns)
    with open_source(path) as source:
        assert source.attributes == {"fps": 10}
    assert not caplog.records


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("i8", 255), ("f4", 255), ("f4", 1), (">f8", 1), ("f2", 1)])
def test_every_image_encoding(save, columns, dtype, white, channels_first):
    frames = (columns["img"] / (255 / white)).astype(dtype)
    frames = frames.transpose(0, 3, 1, 2) if channels_first else frames
    assert_holds(save({"img": frames}), {"img": columns["img"]})


def test_shards(save, columns, caplog):
    action = {"action": columns["action"]}
    assert_holds(save(action, zarr_format=3, rows=2, shards=(6, 2)), action)
    assert not caplog.records


def test_a_codec_outside_the_standard_leaks_no_warning(save, columns):
    with warnings.catch_warnings(action="ignore"):
        path = save(columns, zarr_format=3, compressors=LZ4())
    assert_holds(path, columns)


def test_dark_frames_are_scaled_like_the_rest_of_their_array(save, columns):
    columns["img"][:8] = 1
    with open_source(save({"img": columns["img"].astype(np.float32)})) as source:
        assert_array_equal(source.read("img", 0, 4), columns["img"][:4])


def test_overshoot_from_resizing_is_clipped(save, columns):
    frames = columns["img"] / 255
    frames[0, 0, 0], columns["img"][0, 0, 0] = (1.04, -0.03, 1), (255, 0, 255)
    assert_holds(save({"img": frames}), {"img": columns["img"]})


def test_kinds_of_column(save):
    stored = {
        "reward": np.arange(12),
        "done": np.ones(12, bool),
        "obs/joints": np.ones((12, 7)),
        "keypoint": np.ones((12, 9, 2)),
        "cloud": np.ones((12, 100, 3)),
        "clouds": np.ones((12, 2, 100, 3)),
        "prompt": np.array(["push"] * 12),
    }
    with open_source(save(stored)) as source:
        assert source.columns == {
            "reward": Column("vector", (1,)),
            "done": Column("vector", (1,)),
            "obs/joints": Column("vector", (7,)),
            "keypoint": Column("other", (9, 2)),
            "cloud": Column("points", (100, 3)),
            "clouds": Column("other", (2, 100, 3)),
            "prompt": Column("text", ()),
        }
        assert_array_equal(source.read_all("reward"), np.arange(12, dtype=np.float32)[:, None], strict=True)
        assert_array_equal(source.read_all("keypoint"), stored["keypoint"], strict=True)


@pytest.mark.parametrize("shape", [(5, 1), (1, 5), (1, 5, 1)])
def test_spare_axes_do_not_hide_a_vector(save, columns, shape):
    path = save({"action": columns["state"].reshape(12, *shape)})
    assert_holds(path, {"action": columns["state"]})
    with open_source(path) as source:
        assert source.action_keys == ("action",)


def test_reading_changes_no_file(save, columns):
    path = save(columns)
    before = {file: file.stat().st_mtime_ns for file in path.rglob("*")}
    assert_holds(path, columns)
    assert {file: file.stat().st_mtime_ns for file in path.rglob("*")} == before


def test_float_frames_are_never_held_whole(save, monkeypatch):
    monkeypatch.setattr("diffusion_policy.datasets.source.BLOCK_BYTES", 2**16)
    frames = np.broadcast_to((np.arange(800, dtype=np.float32) % 250 + 2)[:, None, None, None], (800, 64, 64, 3))
    with open_source(save({"img": frames}, ends=[800], rows=15)) as source:
        tracemalloc.start()
        try:
            whole = source.read_all("img")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert_array_equal(whole, frames)
    assert peak < 2 * whole.nbytes
