"""Random episodes, written in each layout by its own library or by us, read back as the same values."""

import shutil

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from diffusion_policy import EpisodeWriter, open_data
from diffusion_policy.datasets.convert import convert
from diffusion_policy.datasets.writer import write_episodes

SHAPES = [(), (1,), (7,), (5, 1), (9, 2), (6, 5), (5, 4, 3), (3, 4, 4), (16, 16, 3), (4, 5, 4)]


def random_episodes(random):
    ends = np.cumsum(random.integers(1, 9, random.integers(2, 5)))
    columns = {"action": random.normal(size=(ends[-1], random.integers(1, 8)))}
    columns["observations/cam"] = random.integers(0, 256, (ends[-1], *random.integers(4, 12, 2), 3), np.uint8)
    for number in range(4):
        shape, dtype = SHAPES[random.integers(len(SHAPES))], random.choice(["f2", "f4", "f8", "i4", "i8", "u2"])
        rows = random.random((ends[-1], *shape)) * random.choice([1, 1.9, 255, 60_000])
        columns[f"observations/x{number}"] = (rows + (dtype[0] != "f")).astype(dtype)
    return [{key: np.split(rows, ends[:-1])[each] for key, rows in columns.items()} for each in range(len(ends))]


def joined(episodes):
    return {key: np.concatenate([each[key] for each in episodes]) for key in episodes[0]}


def by_the_zarr_library(path, episodes, random):
    root = zarr.create_group(path, zarr_format=int(random.integers(2, 4)))
    for key, rows in joined(episodes).items():
        chunks = [int(random.integers(size // 2, size + 1)) or 1 for size in rows.shape]
        root.create_array(f"data/{key}", data=rows, chunks=chunks)
    root.create_array("meta/episode_ends", data=np.cumsum([len(each["action"]) for each in episodes]))
    return shutil.make_archive(path, "zip", path) if random.integers(2) else path


def all_at_once(path, episodes, random):
    write_episodes(path := path.with_suffix(random.choice([".zarr", ".zip"])), episodes, {})
    return path


def step_by_step(path, episodes, random):
    for episode in episodes:
        with EpisodeWriter(path) as writer:
            for step in range(len(episode["action"])):
                writer.add({key: rows[step] for key, rows in episode.items()})
            writer.end_episode()
    return path


def as_robomimic(path, episodes, random):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for number, episode in enumerate(episodes):
            for key, rows in episode.items():
                file.create_dataset(f"data/demo_{number}/{key}", data=rows, compression=random.choice([None, "gzip"]))
    return path


def as_aloha(path, episodes, random):
    path.mkdir()
    for number, episode in enumerate(episodes):
        with pytest.importorskip("h5py").File(path / f"episode_{number}.hdf5", "w") as file:
            file.update(episode)
    return path


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("write", [by_the_zarr_library, all_at_once, step_by_step, as_robomimic, as_aloha])
def test_the_same_values_come_back(tmp_path, monkeypatch, write, seed):
    monkeypatch.setattr("diffusion_policy.datasets.writer.MAX_CHUNK_ROWS", 7)
    random = np.random.default_rng([seed, len(write.__name__)])
    episodes = random_episodes(random)
    path, skipped = write(tmp_path / "demos", episodes, random), int(random.integers(len(episodes)))
    with open_data(path, skip_episodes=[skipped]) as source:
        convert(source, tmp_path / "copy")
    for given, expected in [(path, episodes), (tmp_path / "copy", episodes[:skipped] + episodes[skipped + 1 :])]:
        with open_data(given) as source:
            assert not source.warnings and source.columns.keys() == episodes[0].keys()
            assert np.diff(source.episode_ends, prepend=0).tolist() == [len(each["action"]) for each in expected]
            start, stop = sorted(random.integers(0, source.steps + 1, 2))
            for key, rows in joined(expected).items():
                assert_array_equal(source.read_stored(key, start, stop), rows[start:stop], strict=True)
                read = rows.astype(np.float32).reshape(len(rows), -1) if source.columns[key].kind == "vector" else rows
                assert_array_equal(source.read_all(key), read, strict=True)
