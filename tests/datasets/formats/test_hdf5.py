import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.source import Column
from diffusion_policy.errors import DataError

h5py = pytest.importorskip("h5py")


def test_demos_are_read_in_numeric_order(robomimic_file):
    path, columns = robomimic_file(lengths=range(2, 14), valid=[10, 2], name="no-suffix")
    with open_source(path) as source:
        assert np.diff(source.episode_ends, prepend=0).tolist() == list(range(2, 14))
        assert (source.fps, source.validation_episodes, source.warnings) == (20, (2, 10), [])
        assert (source.action_keys, source.bookkeeping) == (("actions",), {"dones", "rewards", "states"})
        assert source.columns.keys() == columns.keys()
        assert source.columns["rewards"] == Column("vector", (1,))
        for key, values in columns.items():
            assert_array_equal(source.read_stored(key, 3, 80), values[3:80], strict=True)
        assert_array_equal(source.read_all("obs/agentview_image"), columns["obs/agentview_image"])


def test_an_isaac_lab_file(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (4, 8, 6, 3), dtype=np.uint8)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_group("data/demo_0")
        file["data"].attrs["env_args"] = json.dumps({"type": 2, "sim_args": {"dt": 0.01, "decimation": 5}})
        demo = file.create_group("data/demo_1")
        for key in ("actions", "processed_actions", "obs/policy/joint_pos", "states/articulation/robot/root_pose"):
            demo[key] = np.ones((4, 2), np.float32)
        demo["obs/actions"] = h5py.SoftLink("/data/demo_1/actions")
        demo["obs/camera/wrist"] = np.moveaxis(frames, -1, 1) / 255
        demo["obs/instruction"] = ["lift"] * 4
        demo["initial_state/articulation/robot/root_pose"] = np.ones((1, 7))
    with open_source(tmp_path / "a.hdf5") as source:
        observed = source.columns.keys() - source.bookkeeping
        assert observed == {"actions", "obs/policy/joint_pos", "obs/camera/wrist", "obs/instruction"}
        assert "obs/actions" in source.columns and source.columns["obs/instruction"].kind == "text"
        assert_array_equal(source.read_all("obs/camera/wrist"), frames)
        assert (source.fps, source.validation_episodes, len(source.warnings)) == (pytest.approx(20), None, 1)


def test_a_faulty_demo_or_a_rare_column_is_left_out_and_the_mask_follows(robomimic_file):
    path, columns = robomimic_file(lengths=(5, 4, 3, 2), valid=[2])
    with h5py.File(path, "r+") as file:
        del file["data/demo_0/obs/robot0_eef_pos"], file["mask/valid"]
        file["data/demo_1/obs/force"] = np.ones((4, 3))
    with open_source(path) as source:
        assert "demo_0" in source.warnings[0] and "obs/force" in source.warnings[1]
        assert source.validation_episodes == (1,)
        assert_array_equal(source.read_stored("actions", 0, source.steps), columns["actions"][5:])


@pytest.mark.parametrize(("chunks", "written"), [(None, 0), ((1, 3), 0), ((1, 3), 3)])
def test_rows_that_were_never_written_are_not_read_as_zeros(robomimic_file, chunks, written):
    path, _ = robomimic_file()
    with h5py.File(path, "r+") as file:
        del file["data/demo_1/obs/robot0_eef_pos"]
        file.create_dataset("data/demo_1/obs/robot0_eef_pos", (4, 3), float, chunks=chunks)[:written] = 1
    with open_source(path) as source:
        assert list(source.episode_numbers) == [0, 2] and "never written" in source.warnings[0]


@pytest.mark.parametrize("way", ["link", "soft link", "virtual", "storage"])
def test_other_files_are_never_followed(robomimic_file, tmp_path, way):
    (path, _), (other, _) = robomimic_file(), robomimic_file(name="other.hdf5")
    with h5py.File(path, "r+") as file:
        obs = file["data/demo_1/obs"]
        if way == "link":
            obs["x"] = h5py.ExternalLink(other, "data/demo_1/actions")
        elif way == "soft link":
            file["door"], obs["x"] = h5py.ExternalLink(other, "data"), h5py.SoftLink("/door/demo_1/actions")
        elif way == "virtual":
            layout = h5py.VirtualLayout((4, 2), float)
            layout[:] = h5py.VirtualSource(other, "data/demo_1/actions", (4, 2))
            obs.create_virtual_dataset("x", layout)
        else:
            obs.create_dataset("x", (4, 2), np.uint8, external=[(other, 0, 8)])
    with pytest.raises(DataError, match="refers to another file"):
        open_source(path)


def test_links_that_go_round_in_circles_end(robomimic_file):
    path, _ = robomimic_file(lengths=[4])
    with h5py.File(path, "r+") as file:
        obs = file["data/demo_0/obs"]
        obs["itself"] = h5py.SoftLink("itself")
        for number in range(12):
            obs[f"again{number}"] = obs
    with pytest.raises(DataError, match="over 1000 entries"):
        open_source(path)


@pytest.mark.parametrize("shape", [(10**12, 2), (5, 10**5, 10**5, 3), (10**7, 7)])
def test_an_absurd_size(tmp_path, shape):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data/demo_0/actions", shape, float, chunks=True)
    with pytest.raises(DataError, match=r"a\.h5 claims shape"):
        open_source(tmp_path / "a.h5")


def test_damaged_and_foreign_files(robomimic_file):
    path, _ = robomimic_file()
    with h5py.File(path) as file:
        offset = file["data/demo_1/actions"].id.get_chunk_info(0).byte_offset
    content = path.read_bytes()
    path.write_bytes(content[:offset] + b"junk" + content[offset + 4 :])
    with open_source(path) as source, pytest.raises(DataError, match=r"demo_1/actions in .*corrupt"):
        source.read_all("actions")
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(DataError, match=r"demos\.hdf5: it is truncated"):
        open_source(path)
    with h5py.File(path, "w") as file:
        file["action"] = np.ones((3, 2))
    with pytest.raises(DataError, match="no demos under data/"):
        open_source(path)


def test_demos_that_are_marked_as_failed_are_left_out(robomimic_file):
    path = robomimic_file()[0]
    with h5py.File(path, "r+") as file:
        first, second, third = sorted(file["data"].values(), key=lambda demo: int(demo.name.rpartition("_")[2]))
        first.attrs["success"], second.attrs["success"] = True, False
        kept = np.concatenate([first["actions"], third["actions"]], dtype=np.float32)
    with open_source(path) as source:
        np.testing.assert_array_equal(source.read_all("actions"), kept)
        assert any("marked as failed" in text for text in source.warnings)
    with h5py.File(path, "r+") as file:
        for demo in file["data"].values():
            demo.attrs["success"] = False
    with pytest.raises(DataError, match=r"Every demo .* is marked as failed"):
        open_source(path)
