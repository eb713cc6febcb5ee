import subprocess
import sys

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from diffusion_policy import EpisodeWriter, UserError, open_data

STEP = {"img": np.zeros((8, 6, 3), np.uint8), "action": np.zeros(2, np.float32), "mode": np.int8(1)}


def record(writer, *actions):
    for action in actions:
        writer.add({"action": action})
    writer.end_episode()


def stored(path, name):
    return zarr.open_array(path / name, mode="r")[:].tolist()


def test_reused_buffers_are_copied_and_images_become_bytes(tmp_path):
    frame, action = np.zeros((8, 6, 3), np.uint8), np.zeros(2)
    with EpisodeWriter(tmp_path / "a.zarr", fps=10) as writer:
        for level in (1, 2, 3):
            frame[:], action[:] = level, level / 10
            writer.add({"obs/img": frame if level < 3 else np.moveaxis(frame, -1, 0) / 255, "action": action})
        writer.end_episode()
    with open_data(tmp_path / "a.zarr") as source:
        assert source.fps == 10
        assert_array_equal(source.read_all("obs/img")[:, 0, 0, 0], [1, 2, 3])
    assert stored(tmp_path / "a.zarr", "data/action") == [[0.1] * 2, [0.2] * 2, [0.3] * 2]


def test_only_ended_episodes_are_kept_and_reopening_continues(tmp_path, caplog):
    path = tmp_path / "a.zarr"
    with pytest.raises(KeyboardInterrupt), EpisodeWriter(path, fps=10) as writer:
        writer.add({"first try": [9, 9]})
        writer.discard_episode()
        record(writer, 0, 1)
        writer.add({"action": 9})
        raise KeyboardInterrupt
    assert "Discarding 1 steps" in caplog.text
    with EpisodeWriter(path) as writer:
        assert writer.episodes == 1
        with pytest.raises(UserError, match="shape"):
            writer.add({"action": [1, 2]})
        record(writer, 2.5)
    assert (stored(path, "data/action"), stored(path, "meta/episode_ends")) == ([0, 1, 2.5], [2, 3])


def test_a_kill_keeps_the_ended_episodes_and_torch_is_never_imported(tmp_path):
    script = (
        "import os, sys, diffusion_policy\n"
        "writer = diffusion_policy.EpisodeWriter(sys.argv[1])\n"
        "writer.add({'action': 1}); writer.end_episode(); writer.add({'action': 2})\n"
        "os._exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a"], check=True)
    assert stored(tmp_path / "a", "data/action") == [1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"action": [0, np.nan]}, "'action' in step 1 of episode 0 holds NaN"),
        ({"action": [0, 1e300]}, "float32 cannot hold"),
        ({"action": [0, 1, 2]}, r"shape \(3,\)"),
        ({"action": [[0], 1]}, "not an array"),
        ({"action": None}, "Pass numbers"),
        ({"mode": 0.5}, "int8 cannot hold"),
        ({"img": np.full((8, 6, 3), 200.0)}, "outside their range"),
        ({"img": np.zeros((6, 8, 3), np.uint8)}, "shape"),
        ({"force": 1.0}, "keys"),
    ],
)
def test_a_bad_step_is_refused_at_once_and_the_episode_goes_on(tmp_path, change, cause):
    with EpisodeWriter(tmp_path / "a") as writer:
        writer.add(STEP)
        with pytest.raises(UserError, match=cause):
            writer.add(STEP | change)
        writer.add(STEP)
        writer.end_episode()
    assert stored(tmp_path / "a", "meta/episode_ends") == [2]


@pytest.mark.parametrize("step", [{}, [1], {1: 1}, {"../a": 1}, {"obs": 1, "obs/a": 1}])
def test_bad_keys(tmp_path, step):
    with pytest.raises(UserError, match="name"):
        EpisodeWriter(tmp_path / "a").add(step)


def test_misuse_is_refused_before_anything_is_recorded(tmp_path):
    with EpisodeWriter(tmp_path / "a", fps=10, source="arm") as writer:
        with pytest.raises(UserError, match="no steps"):
            writer.end_episode()
        record(writer, 1)
    with pytest.raises(UserError, match="closed"):
        writer.add({"action": 1})
    for name, options, cause in [
        ("a", {"fps": 30, "source": "arm"}, "fps is 10"),
        ("a", {"fps": 10}, "source is 'arm'"),
        ("b", {"fps": 0}, "positive"),
        ("b.zip", {}, "zip"),
        ("a/.zattrs/b", {}, "not writable"),
    ]:
        with pytest.raises(UserError, match=cause):
            EpisodeWriter(tmp_path / name, **options)
