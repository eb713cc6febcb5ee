import cv2
import numpy as np
import pytest

from diffusion_policy import open_data
from diffusion_policy.errors import DataError

h5py = pytest.importorskip("h5py")

CAMERA = "observations/images/cam_high"


def write(folder, number, compressed=False, **others):
    """As ALOHA's recorder does. The frames are mostly red."""
    frames = np.full((4, 16, 24, 3), (200, 20 * number, 0), np.uint8)
    with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
        if compressed:
            coded = [cv2.imencode(".jpg", frame)[1].ravel() for frame in frames]
            file["compress_len"] = np.float32([[len(row) for row in coded]])
            frames = np.stack([np.pad(row, (0, 900 + number - len(row))) for row in coded])
        for key, rows in {
            "action": np.full((4, 2), number),
            "observations/qpos": np.ones((4, 2)),
            CAMERA: frames,
        }.items():
            file[key] = rows
        file.update(others)


@pytest.mark.parametrize("compressed", [False, True])
def test_files_are_read_in_numeric_order_and_in_their_colours(tmp_path, compressed):
    for number in (9, 10, 11):
        write(tmp_path, number, compressed)
    with open_data(tmp_path) as source:
        assert (source.fps, source.warnings, source.bookkeeping, source.action_keys) == (50, [], set(), ("action",))
        assert source.read_all("action")[::4, 0].tolist() == list(source.episode_numbers) == [9, 10, 11]
        assert source.read_all(CAMERA)[::4, 8, 8] == pytest.approx(np.c_[[200] * 3, [180, 200, 220], [0] * 3], abs=3)
    with open_data(tmp_path / "episode_10.hdf5") as source:
        assert source.read_all(CAMERA).shape == (4, 16, 24, 3)


def test_the_base_of_a_mobile_robot_is_driven_and_not_observed(tmp_path):
    write(tmp_path, 0, base_action=np.ones((4, 2)))
    with open_data(tmp_path) as source:
        assert source.action_keys == ("action", "base_action")


def test_missing_misnamed_and_cut_off_files_are_named(tmp_path):
    for number in range(5):
        write(tmp_path, number)
    (tmp_path / "episode_1.hdf5").rename(tmp_path / "episode_1 (conflicted copy).hdf5")
    (tmp_path / "episode_4.hdf5").write_bytes((tmp_path / "episode_4.hdf5").read_bytes()[:999])
    with open_data(tmp_path, skip_episodes="2,4") as source:
        misnamed, missing, cut_off = source.warnings
        assert "conflicted copy" in misnamed and "episodes [1]" in missing and "episode_4.hdf5: it is trunc" in cut_off
        assert source.read_all("action")[::4, 0].tolist() == [0, 3]


def test_a_picture_that_is_cut_off_is_not_filled_with_its_padding(tmp_path):
    write(tmp_path, 0, compressed=True)
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        file[CAMERA][2, int(file["compress_len"][0, 2]) - 6 :] = 0
    with open_data(tmp_path) as source, pytest.raises(DataError, match=r"episode_0.*step 2, is corrupt"):
        source.read_all(CAMERA)
