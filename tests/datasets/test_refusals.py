"""Datasets that must be refused, each with its cause."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numcodecs import Blosc

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.errors import DataError, OutOfMemoryError


def assert_refused(path, cause):
    with pytest.raises(DataError, match=cause), open_source(path) as source:
        for key in source.columns:
            source.read_all(key)


def edit(header, **changes):
    header.write_text(json.dumps(json.loads(header.read_text()) | changes))


def test_paths_that_are_no_zarr(tmp_path):
    assert_refused(tmp_path / "absent", "does not exist")
    assert_refused(tmp_path, "not a zarr")
    (tmp_path / "page.zip").write_text("<html>")
    assert_refused(tmp_path / "page.zip", "neither a folder nor a zip")


def test_three_wrapping_folders(save, columns, tmp_path):
    save(columns, name="a/b/demos.zarr")
    assert_refused(tmp_path, "within two folders")


def test_several_zarrs(save, columns, tmp_path):
    save(columns, name="left")
    save(columns, name="right")
    assert_refused(tmp_path, "several zarrs: left, right")


def test_missing_parts(save, columns):
    assert_refused(save({}, name="a"), "no arrays under data/")
    assert_refused(save(columns, ends=None, name="b"), "no meta/episode_ends")


@pytest.mark.parametrize("lost", ["**/.z*", "data/img/.zarray"])
def test_a_copy_without_hidden_files(save, columns, lost):
    path = save(columns)
    for file in list(path.glob(lost)):
        file.unlink()
    assert_refused(path, "hidden files included")


def test_unequal_lengths(save, columns):
    assert_refused(save(columns | {"state": columns["state"][:11]}), "action has 12, img has 12, state has 11")


@pytest.mark.parametrize(
    ("ends", "cause"),
    [
        ([9, 5, 12], "not increasing: episode 1"),
        (np.array([9, 5, 12], np.uint64), "not increasing: episode 1"),
        ([5, 5, 12], "episode 1 would have 0 steps"),
        ([0, 12], "episode 0 would have 0 steps"),
        ([-3, 12], "negative"),
        ([5.5, 12], "whole numbers"),
        ([np.nan, 12], "whole numbers"),
        ([5, 11], "finish at 11, but its arrays have 12"),
        ([5, 13], "finish at 13, but its arrays have 12"),
        ([[5, 12]], r"shape \(1, 2\)"),
        (12, r"shape \(\)"),
        ([], "empty"),
        ([10**15], "past the limit"),
    ],
)
def test_bad_episode_ends(save, columns, ends, cause):
    assert_refused(save({"action": columns["action"]}, ends), cause)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("key", ["state", "img"])
def test_a_non_finite_value_is_located(save, columns, key, value):
    columns[key] = columns[key].astype(np.float32)
    columns[key][9, 1] = value
    with open_source(save(columns)) as source:
        source.read(key, 0, 9)
        with pytest.raises(DataError, match=rf"'{key}'.*episode 2, row 9 \(step 0"):
            source.read(key, 6, 12)


def test_a_value_too_large_for_float32(save):
    assert_refused(save({"action": np.full((12, 2), 1e300)}), "NaN or infinity")


@pytest.mark.parametrize(("scale", "shift"), [(2 / 255, -1), (257, 0)])
def test_images_in_another_range(save, columns, scale, shift):
    assert_refused(save({"img": columns["img"].astype(float) * scale + shift}), "outside their range")


def test_missing_keys_and_rows(save, columns):
    with open_source(save(columns)) as source:
        with pytest.raises(DataError, match=r"no column 'image'.*action, img, state"):
            source.read_all("image")
        with pytest.raises(IndexError):
            source.read("action", 10, 13)


@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
@pytest.mark.parametrize("options", [{}, {"compressors": None}, {"compressors": Blosc(clevel=0)}, {"zarr_format": 3}])
def test_a_truncated_chunk(save, columns, options, kept):
    path = save({"img": columns["img"]}, **options)
    chunk = path / "data/img" / ("c/1/0/0/0" if "zarr_format" in options else "1.0.0.0")
    chunk.write_bytes(chunk.read_bytes()[: int(kept * chunk.stat().st_size)])
    assert_refused(path, "data/img.*truncated or corrupt")


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Allocation error : not enough memory")])
def test_a_lack_of_memory_is_not_blamed_on_the_file(save, columns, robomimic_file, lerobot_folder, monkeypatch, error):
    def fail(*_, **__):
        raise error

    for path, key, reader in [
        (save(columns), "action", "zarr.Array"),
        (robomimic_file()[0], "actions", "h5py.Dataset"),
    ]:
        with open_source(path) as source, monkeypatch.context() as patch:
            patch.setattr(f"{reader}.__getitem__", fail)
            with pytest.raises(OutOfMemoryError, match=r"memory ran out while reading .*action"):
                source.read_all(key)
    with open_source(lerobot_folder(camera="PNG")[0]) as source:
        monkeypatch.setattr("pyarrow.parquet.ParquetFile.iter_batches", fail)
        with pytest.raises(OutOfMemoryError, match=r"memory ran out while reading .*parquet"):
            source.read_all("action")


def test_the_limit_of_a_container_counts(save, columns, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr("diffusion_policy.memory.CONTAINER_LIMITS", [tmp_path / "memory.max"])
    assert_refused(save(columns), "'img'.*more than this machine's")


def test_a_damaged_zip(save, columns, tmp_path):
    path = tmp_path / "packed.zip"
    shutil.make_archive(tmp_path / "packed", "zip", save(columns))
    content = bytearray(path.read_bytes())
    path.write_bytes(content[: len(content) // 2])
    assert_refused(path, "zip .* truncated or corrupt")
    content[content.index(b"data/img/1.0.0.0") + 100] ^= 0xFF
    path.write_bytes(content)
    assert_refused(path, "data/img.*truncated or corrupt")


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"shape": [12, -2]}'])
def test_a_damaged_header(save, columns, text):
    path = save(columns)
    (path / "data/action/.zarray").write_text(text)
    assert_refused(path, "data/action.*damaged")


def test_an_unknown_codec_spoils_only_its_own_column(save, columns):
    path = save(columns)
    edit(path / "data/img/.zarray", compressor={"id": "squeeze"})
    assert_refused(path, "data/img.*unknown codec 'squeeze'")
    with open_source(path) as source:
        np.testing.assert_array_equal(source.read_all("action"), columns["action"])


@pytest.mark.parametrize(
    ("array", "changes", "cause"),
    [
        ("data/img", {"shape": [12, 10**6, 10**6, 3]}, "more than this machine's"),
        ("data/img", {"chunks": [10**13, 8, 6, 3]}, "more than this machine's"),
        ("data/action", {"shape": [12, 10**6]}, "chunk files that its header claims"),
        ("meta/episode_ends", {"shape": [10**13]}, "past the limit"),
    ],
)
def test_an_absurd_size(save, columns, array, changes, cause):
    path = save(columns)
    edit(path / array / ".zarray", **changes)
    assert_refused(path, cause)


BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
PICKLE = {"name": "numcodecs.pickle", "configuration": {}}
SHARD = {"name": "sharding_indexed", "configuration": {"chunk_shape": [1], "codecs": [BYTES, PICKLE]}}


@pytest.mark.parametrize("array", ["data/reward", "meta/episode_ends"])
@pytest.mark.parametrize(
    ("zarr_format", "changes", "cause"),
    [
        (2, {"compressor": {"id": "pickle"}}, "pickled"),
        (2, {"compressor": None, "filters": [{"id": "pickle"}], "dtype": "|O"}, "pickled"),
        (2, {"compressor": {"name": "zstd", "id": "pickle"}}, "pickled"),
        (2, {"compressor": None, "filters": [{"id": "json2"}], "dtype": "|O"}, "holds objects"),
        (3, {"codecs": [BYTES, PICKLE]}, "pickled"),
        (3, {"codecs": [SHARD]}, "pickled"),
    ],
)
def test_nothing_is_unpickled(save, monkeypatch, array, zarr_format, changes, cause):
    unpickled = []
    monkeypatch.setattr(pickle, "loads", unpickled.append)
    path = save({"reward": np.ones(12)}, zarr_format=zarr_format)
    edit(path / array / (".zarray" if zarr_format == 2 else "zarr.json"), **changes)
    assert_refused(path, cause)
    assert not unpickled


def test_a_corrupt_chunk_among_many_prints_nothing_at_exit(save):
    path = save({"action": np.ones((600, 2))}, ends=[600], rows=1)
    (path / "data/action/0.0").write_bytes(b"junk")
    script = (
        "import sys; from diffusion_policy.datasets.formats.readers import open_source\n"
        "try: open_source(sys.argv[1]).read_all('action')\n"
        "except ValueError as error: print(error)"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert "truncated or corrupt" in result.stdout and not result.stderr
