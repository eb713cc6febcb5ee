import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diffusion_policy import open_data
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.errors import DataError

ENDS = (4, 8, 12)


@pytest.mark.parametrize(
    ("zarr_format", "key", "chunk", "renamed"),
    [
        (2, "img", "1.0.0.0", None),
        (2, "img", "1.0.0.0", "1.0.0.0 (conflicted copy)"),
        (2, "state", "1.0", "1 (Ada's conflicted copy).0"),
        (2, "action", "1.0", ".1.0.icloud"),
        (3, "action", "c/1/0", None),
        (3, "state", "c/1", "c/1 2"),
    ],
)
def test_a_lost_chunk_costs_its_episode_and_is_named(save, columns, zarr_format, key, chunk, renamed):
    path = save(columns, ENDS, zarr_format=zarr_format)
    (path / "data" / key / chunk).rename(path / "data" / key / renamed if renamed else path.parent / "gone")
    for given in (path, shutil.make_archive(path, "zip", path)):
        with open_data(given) as source:
            (warning,) = source.warnings
            assert f"data/{key}" in warning and "lost the chunk 1.0" in warning and (renamed or "Copy") in warning
            assert list(source.episode_numbers) == [0, 2]
            for name, rows in columns.items():
                assert_array_equal(source.read_all(name), np.delete(rows, np.s_[4:8], axis=0))


@pytest.mark.parametrize(("key", "pattern"), [("img", "*.0.0.0"), ("action", "*.0"), ("state", "[01].0")])
def test_a_column_that_is_mostly_lost_cannot_be_read(save, columns, key, pattern):
    path = save(columns, ENDS)
    for chunk in list((path / "data" / key).glob(pattern)):
        chunk.unlink()
    with open_data(path) as source, pytest.raises(DataError, match=r"lost the chunk 0.0"):
        assert f"cannot give '{key}'" in source.warnings[0]
        source.read_all(key)


def test_lost_episode_ends_are_not_called_wrong(save, columns):
    path = save(columns)
    (path / "meta/episode_ends/0").unlink()
    with pytest.raises(DataError, match=r"episode_ends .* has lost the chunk 0"):
        open_data(path)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_chunks_that_zarr_leaves_out_are_no_fault(save, columns, zarr_format):
    columns["action"][3:8] = columns["img"][:5] = 0
    columns |= {"reward": np.repeat([1.0, 0, 1], 4), "effort": np.zeros((12, 2)), "grip": np.arange(12) // 4 != 1}
    path = save(columns, ENDS, zarr_format=zarr_format)
    assert not (path / "data/action" / ("1.0" if zarr_format == 2 else "c/1/0")).exists()
    with open_data(path) as source:
        assert not source.warnings
        for key, rows in columns.items():
            assert_array_equal(source.read_stored(key, 0, 12), rows)


def test_our_own_writer_leaves_none_out_so_any_absent_chunk_is_lost(tmp_path):
    write_episodes(tmp_path / "a", [{"reward": np.ones(5)}], {})
    (tmp_path / "a/data/reward/0").unlink()
    with open_data(tmp_path / "a") as source, pytest.raises(DataError, match="lost the chunk 0"):
        source.read_all("reward")


@pytest.mark.parametrize(
    ("rests", "write_empty_chunks"),
    [([19], False), ([19, 40, 41], False), ([*range(10, 20), *range(60, 80)], True)],
    ids=["a row beside it", "rows on both sides", "a writer that leaves none out"],
)
def test_a_rest_beside_a_lost_chunk_does_not_hide_it(save, rests, write_empty_chunks):
    action = np.ones((80, 2))
    action[rests] = 0
    path = save({"action": action}, (20, 40, 60, 80), rows=20, config={"write_empty_chunks": write_empty_chunks})
    (path / "data/action/1.0").unlink()
    with open_data(path) as source:
        assert "lost the chunk 1.0" in source.warnings[0] and list(source.episode_numbers) == [0, 2, 3]


@pytest.mark.parametrize("rest", [np.s_[17:42], np.s_[:25], np.s_[55:]])
def test_a_long_rest_is_read(save, rest):
    action = np.ones((80, 2))
    action[rest] = 0
    with open_data(save({"action": action}, (20, 40, 60, 80), rows=20)) as source:
        assert not source.warnings
        assert_array_equal(source.read_all("action"), action)
