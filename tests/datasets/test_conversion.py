import tracemalloc

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from diffusion_policy.datasets.convert import convert
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.errors import DataError


def assert_converts(path, dest, columns):
    with open_source(path) as source:
        convert(source, dest)
    for key, values in columns.items():
        assert_array_equal(zarr.open_array(dest / "data" / key, mode="r")[:], values, strict=True)
    with open_source(dest) as copy:
        assert copy.columns == {key: source.columns[key] for key in columns}
        for name in ("fps", "action_keys", "bookkeeping", "validation_episodes", "warnings"):
            assert getattr(copy, name) == getattr(source, name)
        assert_array_equal(copy.episode_ends, source.episode_ends)


def test_hdf5(robomimic_file, tmp_path):
    path, columns = robomimic_file(valid=[1])
    assert_converts(path, tmp_path / "a.zarr", columns)


def test_lerobot_with_split_actions_a_cloud_and_text(lerobot_folder, tmp_path, caplog):
    extra = {"action": None, "action.z": np.arange(36.0), "action.a": 2**60 + np.arange(36)}
    extra |= {"observation.cloud": np.full((36, 5, 2), np.inf), "task": np.array(["push"] * 36, "U500")}
    extra["raw"] = np.array([b"\1"] * 36)
    path, columns = lerobot_folder(camera="PNG", extra=extra)
    del columns["raw"]
    assert_converts(path, tmp_path / "a.zarr", columns)
    assert "Skipping ['raw']" in caplog.text


def test_memory_does_not_grow_with_the_length_of_an_episode(save, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusion_policy.datasets.source.BLOCK_BYTES", 2**17)
    monkeypatch.setattr("diffusion_policy.datasets.writer.CHUNK_BYTES", 2**17)
    frames = np.random.default_rng(0).integers(0, 256, (1000, 64, 64, 3), dtype=np.uint8)
    with open_source(save({"img": frames}, ends=[1000], rows=10)) as source:
        tracemalloc.start()
        convert(source, tmp_path / "a.zarr")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < frames.nbytes / 3
    assert_array_equal(zarr.open_array(tmp_path / "a.zarr/data/img", mode="r")[:], frames)


def test_a_fault_late_in_the_source_leaves_nothing(save, columns, tmp_path):
    path = save(columns)
    (path / "data/state/2.0").write_bytes(b"junk")
    with open_source(path) as source, pytest.raises(DataError, match="data/state"):
        convert(source, tmp_path / "a.zarr")
    assert list(tmp_path.iterdir()) == [path]
