import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from diffusion_policy.datasets import writer
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.errors import DataError, OutputError


def episodes(columns):
    for start, stop in [(0, 5), (5, 9), (9, 12)]:
        yield {key: values[start:stop] for key, values in columns.items()}


@pytest.mark.parametrize("chunk_rows", [1, 4, 5, 12, 100])
@pytest.mark.parametrize("name", ["demos.zarr", "demos.zarr.zip"])
def test_the_zarr_library_reads_what_was_written(tmp_path, columns, monkeypatch, name, chunk_rows):
    monkeypatch.setattr(writer, "MAX_CHUNK_ROWS", chunk_rows)
    columns |= {"done": np.zeros(12, bool), "obs/count": np.arange(12)}
    path = tmp_path / "new" / name
    write_episodes(path, episodes(columns), {"origin": "test"})

    assert list(path.parent.iterdir()) == [path]
    store = zarr.storage.ZipStore(path) if name.endswith(".zip") else zarr.storage.LocalStore(path)
    with store:
        root = zarr.open_group(store, mode="r", zarr_format=2)
        assert dict(root.attrs) == {"origin": "test"}
        assert root["meta"]["episode_ends"][:].tolist() == [5, 9, 12]
        assert set(root["data"]) == {"action", "done", "img", "obs", "state"}
        for key, expected in columns.items():
            assert_array_equal(root["data"][key][:], expected, strict=True)


def test_chunks_of_zeros_are_written_so_that_none_looks_lost(tmp_path, caplog):
    write_episodes(tmp_path / "a.zarr", [{"contacts": np.zeros(5)}], {})
    with open_source(tmp_path / "a.zarr") as source:
        assert not source.read_all("contacts").any()
    assert not caplog.records


def test_float_frames_become_bytes_and_the_callers_are_untouched(tmp_path, columns):
    frames = columns["img"].transpose(0, 3, 1, 2).astype(np.float32) / 255
    write_episodes(tmp_path / "a.zarr", episodes({"img": frames}), {})
    assert_array_equal(zarr.open_array(tmp_path / "a.zarr/data/img", mode="r")[:], columns["img"], strict=True)
    assert frames.max() == 1


def test_a_zip_depends_on_neither_the_clock_nor_the_order_of_keys(tmp_path, columns, monkeypatch):
    write_episodes(tmp_path / "a.zip", episodes(columns), {"x": 1, "y": 2})
    monkeypatch.setattr(time, "time", lambda: 1e9)
    write_episodes(tmp_path / "b.zip", episodes(dict(reversed(columns.items()))), {"y": 2, "x": 1})
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()


def test_episodes_are_let_go_as_they_are_written(tmp_path):
    seen = []

    def stream():
        for _ in range(10):
            assert sum(reference() is not None for reference in seen) <= 2
            action = np.ones((5, 2))
            seen.append(weakref.ref(action))
            yield {"action": action}

    write_episodes(tmp_path / "a.zip", stream(), {})
    assert len(seen) == 10


@pytest.mark.parametrize("name", ["demos.zarr", "demos.zip"])
def test_an_interruption_leaves_nothing(tmp_path, columns, name):
    def stream():
        yield columns
        assert not (tmp_path / name).exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_episodes(tmp_path / name, stream(), {})
    assert not list(tmp_path.iterdir())


def test_what_a_killed_writer_left_is_cleared_but_not_what_a_live_one_is_writing(tmp_path, columns):
    script = (
        "import os, sys; from diffusion_policy.datasets.writer import write_episodes\n"
        "write_episodes(sys.argv[1], map(os._exit, [0]), {})"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed.zarr"], check=True)
    assert len(list(tmp_path.iterdir())) == 1
    (tmp_path / ".mine.partial/notes").mkdir(parents=True)

    def stream():
        yield columns
        write_episodes(tmp_path / "b.zip", [columns], {})
        yield columns

    write_episodes(tmp_path / "a.zip", stream(), {})
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "a.zip", "b.zip"]


def test_nothing_is_overwritten(tmp_path, columns):
    path = tmp_path / "a.zip"

    def stream():
        yield columns
        path.write_text("mine")

    for given in (stream(), [columns]):
        with pytest.raises(OutputError, match="already exists"):
            write_episodes(path, given, {})
    with pytest.raises(OutputError, match="Cannot write"):
        write_episodes(path / "inside.zarr", [columns], {})
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "no episodes"),
        ([{}], "lengths"),
        ([{"a": np.ones(0)}], "lengths"),
        ([{"a": np.ones(2), "b": np.ones(3)}], "lengths"),
        ([{"a": np.ones(2)}, {"b": np.ones(2)}], "Episode 1 has the keys"),
        ([{"a": np.ones((2, 2))}, {"a": np.ones((2, 1))}], "episode 1 has rows of shape"),
        ([{"a": np.ones(2, int)}, {"a": np.full(2, 0.5)}], "episode 1 holds float64"),
        ([{"a": np.array([None])}], "Only numbers"),
        ([{"../a": np.ones(2)}], "cannot name an array"),
        ([{"img": np.full((1, 4, 4, 3), np.nan)}], "NaN"),
    ],
)
def test_inconsistent_episodes_are_refused(tmp_path, given, cause):
    with pytest.raises(DataError, match=cause):
        write_episodes(tmp_path / "a.zarr", given, {})
    assert not list(tmp_path.iterdir())


def test_attributes_must_suit_json(tmp_path, columns):
    with pytest.raises(DataError, match="attributes"):
        write_episodes(tmp_path / "a.zarr", [columns], {"when": object()})
