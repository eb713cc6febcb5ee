import shutil

import numpy as np
import pytest
import zarr

from diffusion_policy import UserError, open_data
from diffusion_policy.datasets import episode_writer
from diffusion_policy.datasets.episode_writer import append_episode

LABEL = {"source": "mouse"}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("diffusion_policy.datasets.writer.MAX_CHUNK_ROWS", 7)


def episode(steps, seed):
    generator = np.random.default_rng(seed)
    return {
        "img": generator.integers(256, size=(steps, 8, 6, 3), dtype=np.uint8),
        "action": generator.random((steps, 2), np.float32),
    }


def assert_holds(path, episodes):
    with open_data(path) as source:
        assert source.episode_ends.tolist() == np.cumsum([len(each["img"]) for each in episodes]).tolist()
        for key in episodes[0]:
            np.testing.assert_array_equal(source.read_all(key), np.concatenate([each[key] for each in episodes]))


def test_appended_episodes_read_back_here_and_in_the_zarr_library(tmp_path):
    episodes = [episode(steps, seed) for seed, steps in enumerate([7, 1, 6, 30, 14])]
    for each in episodes:
        append_episode(tmp_path / "a.zarr", each, LABEL)
    assert_holds(tmp_path / "a.zarr", episodes)
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    np.testing.assert_array_equal(group["data/img"][:], np.concatenate([each["img"] for each in episodes]))
    assert (group["meta/episode_ends"][:].tolist(), dict(group.attrs)) == ([7, 8, 14, 44, 58], LABEL)


def test_a_stop_after_any_file_keeps_the_earlier_episodes_and_the_next_append_heals_it(tmp_path, monkeypatch):
    kept, lost, later = [episode(7, 0), episode(3, 1)], episode(12, 2), episode(5, 3)
    for each in kept:
        append_episode(tmp_path / "before", each, LABEL)
    write = episode_writer.write_bytes
    for allowed in range(100):
        path, written = shutil.copytree(tmp_path / "before", tmp_path / str(allowed)), []

        def write_then_die(file, content, allowed=allowed, written=written):
            write(file, content)
            written.append(file)
            if len(written) > allowed:
                raise SystemExit

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(episode_writer, "write_bytes", write_then_die)
            append_episode(path, lost, LABEL)
        committed = written[-1] == path / "meta/episode_ends/.zarray"
        assert_holds(path, kept + [lost] * committed)
        append_episode(path, later, LABEL)
        assert_holds(path, kept + [lost] * committed + [later])
        assert zarr.open_group(path, mode="r")["data/img"].shape[0] == 15 + 12 * committed
        if committed:
            break
    assert allowed >= 8


@pytest.mark.parametrize(
    ("added", "attributes", "cause"),
    [
        (episode(4, 1), {"source": "policy rollouts"}, "source is 'mouse'"),
        ({"img": episode(4, 1)["img"]}, LABEL, "keys"),
        (episode(4, 1) | {"action": np.zeros((4, 3), np.float32)}, LABEL, "shape"),
        (episode(4, 1) | {"action": np.zeros((5, 2), np.float32)}, LABEL, "lengths"),
    ],
)
def test_an_episode_that_does_not_fit_changes_nothing(tmp_path, files_in, added, attributes, cause):
    append_episode(tmp_path / "a", episode(7, 0), LABEL)
    before = files_in(tmp_path)
    with pytest.raises(UserError, match=cause):
        append_episode(tmp_path / "a", added, attributes)
    assert files_in(tmp_path) == before


def test_a_zarr_from_another_writer_is_left_alone(tmp_path, files_in):
    group = zarr.open_group(tmp_path, mode="w", attributes=LABEL)
    for name, values in {"data/action": np.ones((3, 2)), "meta/episode_ends": np.array([3])}.items():
        group.create_array(name, data=values)
    before = files_in(tmp_path)
    with pytest.raises(UserError, match="choose another path"):
        append_episode(tmp_path, {"action": np.ones((3, 2))}, LABEL)
    assert files_in(tmp_path) == before
