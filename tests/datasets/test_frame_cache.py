import os

import numpy as np
import pytest
from filelock import FileLock
from numpy.testing import assert_array_equal

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.frame_cache import cached_frames
from diffusion_policy.errors import SettingsError

SIZE, ENTRY_BYTES = (32, 32), 12 * 32 * 32 * 3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/frames"


@pytest.fixture
def flat(save):
    """Two cameras whose frames are all of one level, stored so that any level takes the same bytes."""

    def flat(level, name):
        frames = np.full((12, *SIZE, 3), level, np.uint8)
        return save({"img": frames, "wrist": frames}, name=name, compressors=None)

    return flat


def load(path, key="img", beside=()):
    """The cached frames, and whether they had to be decoded."""
    calls = []
    with open_source(path) as source:
        return cached_frames(source, key, SIZE, lambda frames, _: calls.append(1) or frames, beside), bool(calls)


def test_an_edit_that_keeps_size_and_time_is_seen_and_replaces_the_old_frames(folder, flat):
    path = flat(1, "a")
    assert [load(path)[1], load(path)[1]] == [True, False]
    chunk = path / "data/img/2.0.0.0"
    before = chunk.stat()
    chunk.write_bytes(b"\7" * before.st_size)
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    frames, decoded = load(path)
    frames.read(np.array([8]), frame := np.empty((1, *SIZE, 3), np.uint8))
    assert_array_equal(frame, 7)
    assert (frames.survey.low, frames.survey.high, frames.survey.repeats) == (1, 7, [*range(1, 8), 9, 10, 11])
    assert decoded and list(folder.glob("*.bytes")) == [frames.path]
    assert not load(path.rename(path.with_name("moved")))[1]


def test_the_least_recently_used_make_room(folder, flat, monkeypatch):
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE_GB", str(2.5 * ENTRY_BYTES / 1e9))
    one, two, three = (flat(level, str(level)) for level in (1, 2, 3))
    for time_s, path in enumerate((one, two)):
        os.utime(load(path)[0].path.with_suffix(".json"), (time_s, time_s))
    assert [load(path)[1] for path in (one, three, one, three, two)] == [False, True, False, False, True]
    assert sum(file.stat().st_size for file in folder.iterdir()) < 2.5 * ENTRY_BYTES


def test_what_one_run_needs_stays_even_past_the_limit(folder, flat, monkeypatch):
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE_GB", "0")
    paths = flat(1, "a"), flat(2, "b")
    decoded = [load(path, key, paths)[1] for _ in range(2) for key in ("img", "wrist") for path in paths]
    assert decoded == [True] * 4 + [False] * 4
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE_GB", "lots")
    with pytest.raises(SettingsError, match="number of gigabytes"):
        load(flat(3, "c"))


def test_leftovers_go_but_not_what_is_being_written_nor_the_users_files(folder, flat):
    folder.mkdir(parents=True)
    old, killed, busy = (letter * 32 for letter in "abc")
    for name in (f"{old}.bytes", f".{killed}.bytes.partial", f".{busy}.bytes.partial", "my_labels.json"):
        (folder / name).touch()
    with FileLock(folder / f"{busy}.lock"):
        own = load(flat(1, "a"))[0].path.stem
    assert {file.name.strip(".").split(".")[0] for file in folder.iterdir()} == {own, busy, "my_labels"}


@pytest.mark.parametrize("suffix", [".bytes", ".json"])
def test_an_entry_that_was_cut_short_is_decoded_again(folder, flat, suffix):
    path = flat(1, "a")
    os.truncate(load(path)[0].path.with_suffix(suffix), 10)
    assert [load(path)[1], load(path)[1]] == [True, False]
