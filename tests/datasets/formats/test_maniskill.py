"""The files are laid out as ManiSkill's RecordEpisode wrapper writes them."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import diffusion_policy
from diffusion_policy.datasets.layout import chosen_layout
from diffusion_policy.errors import DataError

h5py = pytest.importorskip("h5py")

LENGTHS = {0: 20, 2: 18, 10: 22, 3: 19}
FAILED = 3
CAMERA = "obs/sensor_data/base_camera"


@pytest.fixture
def record(tmp_path):
    """Returns the file's path, and what each episode holds."""

    def record(mode="rgbd", control_modes=("pd_ee_delta_pos",) * 4, **arguments):
        path, random, episodes = (
            tmp_path / f"trajectory.{mode}.pd_ee_delta_pos.physx_cpu.h5",
            np.random.default_rng(0),
            {},
        )
        with h5py.File(path, "w") as file:
            for number, steps in LENGTHS.items():
                seen, flags = steps + 1, np.arange(steps) >= steps - 2
                robot = {
                    "obs/agent/qpos": random.random((seen, 9), "f4"),
                    "obs/extra/is_grasped": np.append(flags, True),
                }
                observations = {
                    "none": {},
                    "state": {"obs": random.random((seen, 42), "f4")},
                    "rgbd": robot
                    | {
                        f"{CAMERA}/rgb": random.integers(256, size=(seen, 16, 16, 3), dtype="u1"),
                        f"{CAMERA}/depth": random.integers(2000, size=(seen, 16, 16, 1), dtype="i2"),
                        f"{CAMERA}/segmentation": random.integers(9, size=(seen, 16, 16, 1), dtype="i2"),
                        "obs/sensor_param/base_camera/intrinsic_cv": np.ones((seen, 3, 3), "f4"),
                    },
                    "pointcloud": robot
                    | {
                        "obs/pointcloud/xyzw": np.dstack([random.random((seen, 80, 3)), np.tile([0, 1], (seen, 40))]),
                        "obs/pointcloud/rgb": random.integers(256, size=(seen, 80, 3), dtype="u1"),
                        "obs/pointcloud/segmentation": np.ones((seen, 80, 1), "i2"),
                    },
                }[mode]
                episodes[number] = observations | {
                    "actions": random.random((steps, 4), "f4"),
                    "terminated": flags,
                    "truncated": np.zeros(steps, bool),
                    "success": flags & (number != FAILED),
                    "env_states/actors/cube": random.random((seen, 13), "f4"),
                }
                for key, values in episodes[number].items():
                    file.create_dataset(f"traj_{number}/{key}", data=values, compression="gzip")
                if mode == "none":
                    file.create_group(f"traj_{number}/obs")
        listed = [{"episode_id": n, "control_mode": each} for n, each in zip(LENGTHS, control_modes, strict=True)]
        about = {"env_info": {"env_id": "PickCube-v1", "env_kwargs": arguments}, "source_type": "motionplanning"}
        path.with_suffix(".json").write_text(json.dumps(about | {"episodes": listed}))
        return path, episodes

    return record


def test_each_action_follows_its_observation_and_failures_are_left_out(record):
    path, episodes = record(sim_config={"control_freq": 25})
    with diffusion_policy.open_data(path) as source:
        assert source.episode_numbers.tolist() == [0, 2, 10] and source.fps == 25
        assert source.attributes["control_mode"] == "pd_ee_delta_pos"
        assert len(source.warnings) == 1 and "['traj_3']" in source.warnings[0] and "failed" in source.warnings[0]
        for key in ("actions", "obs/agent/qpos", f"{CAMERA}/rgb", f"{CAMERA}/depth"):
            expected = np.concatenate([episodes[number][key][: LENGTHS[number]] for number in (0, 2, 10)])
            assert_array_equal(source.read_all(key), expected.squeeze())
        observed = chosen_layout(source, (), (), images=True).observations
        assert list(observed) == ["obs/agent/qpos", "obs/extra/is_grasped", f"{CAMERA}/depth", f"{CAMERA}/rgb"]


def test_a_cloud_gets_its_colours_and_loses_what_is_out_of_range(record, command, tmp_path):
    path, episodes = record("pointcloud")
    assert command("convert", path, tmp_path / "copy.zarr").status == 0
    for data in (path, tmp_path / "copy.zarr"):
        with diffusion_policy.open_data(data) as source:
            observed = chosen_layout(source, (), (), images=True).observations
            assert list(observed) == ["obs/agent/qpos", "obs/extra/is_grasped", "obs/pointcloud"]
            cloud = source.read("obs/pointcloud", 5, 6)[0]
        places, colours = (episodes[0][f"obs/pointcloud/{part}"][5, 1::2, :3] for part in ("xyzw", "rgb"))
        assert_array_equal(cloud[1::2], np.hstack([places, colours], dtype="f4"))
        assert not cloud[::2].any()


def test_a_flat_state_trains_without_the_json_file(record, train_tiny, caplog, blank_plots):
    path, _ = record("state")
    path.with_suffix(".json").unlink()
    assert train_tiny(path, preset="fast", steps=1).policy.spec.observations["obs"].shape == (42,)
    assert ".json is missing" in caplog.text


def test_what_has_to_be_replayed_first_says_how(record):
    with diffusion_policy.open_data(record("none")[0]) as source:
        assert "replay_trajectory" in source.warnings[-1]
    with pytest.raises(DataError, match=r"several controllers.*--target-control-mode"):
        diffusion_policy.open_data(record(control_modes=("pd_joint_pos", "pd_ee_delta_pos") * 2)[0])
