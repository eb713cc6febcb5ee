import shutil

import numpy as np
import pytest

from diffusion_policy import open_data
from diffusion_policy.errors import DataError

STEPS = np.array([0, 1, 2, 3, 4, 0, 1, 3, 4, 0, 1, 2])
"""Tenths of a second into each episode. The second has dropped a row."""


def film(episode, count):
    return np.broadcast_to((70 * episode + 4 * np.arange(count))[:, None, None, None] % 256, (count, 32, 48, 3)).astype(
        "u1"
    )


@pytest.fixture
def folder(save, columns, write_video, tmp_path):
    stamps = 1.7e9 + 100 * np.repeat([0, 1, 2], [5, 4, 3]) + STEPS / 10
    save({"action": columns["action"], "timestamp": stamps}, name="robot/replay_buffer.zarr")
    for episode, count in enumerate([15, 17, 9]):
        write_video(tmp_path / f"robot/videos/{episode}/1.mp4", film(episode, count), fps=30)
    return tmp_path / "robot"


def test_each_row_gets_the_frame_of_its_time(folder):
    for path in (folder, folder / "replay_buffer.zarr", shutil.make_archive(folder, "zip", folder.parent, "robot")):
        with open_data(path) as source:
            assert (source.fps, source.warnings, source.columns["camera_1"].shape) == (10, [], (32, 48, 3))
            levels = source.read_all("camera_1").mean((1, 2, 3))
            assert levels == pytest.approx(70 * np.repeat([0, 1, 2], [5, 4, 3]) + 12 * STEPS, abs=1.9)


def test_a_missing_video_costs_its_episode(folder):
    (folder / "videos/1/1.mp4").rename(folder / "videos/1/1 (conflicted copy).mp4")
    with open_data(folder) as source:
        assert "videos/1" in source.warnings[0] and list(source.episode_numbers) == [0, 2]
        assert source.read_all("camera_1")[5].mean() == pytest.approx(140, abs=1.9)


@pytest.mark.parametrize(("count", "cause"), [(6, "ends before"), (60, "one take")])
def test_a_video_of_another_length_names_its_episode(folder, write_video, count, cause):
    write_video(folder / "videos/1/1.mp4", film(1, count), fps=30)
    with open_data(folder) as source, pytest.raises(DataError, match=f"Episode 1 .*{cause}"):
        source.read_all("camera_1")
    with open_data(folder, skip_episodes="1") as source:
        assert len(source.read_all("camera_1")) == 8


def test_the_signature_covers_videos_outside_the_path(folder, write_video):
    with open_data(folder / "replay_buffer.zarr") as source:
        before = source.signature()
        write_video(folder / "videos/0/1.mp4", film(1, 15), fps=30)
        assert source.signature() != before
