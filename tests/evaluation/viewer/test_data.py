"""`view --save` of a dataset or of trials, read back with Rerun's reader and compared with what was recorded."""

import sys

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import Feature, Spec
from diffusion_policy.evaluation.viewer import recording as output
from diffusion_policy.runtime.trials.entries import Event, Sent, Start, Step
from diffusion_policy.runtime.trials.recorder import Recorder

pytest.importorskip("rerun")


def robot(count=4, steps=40):
    """The state has the joints in another order, the last of them in degrees. A fourth entry drives a base."""
    random, episodes = np.random.default_rng(0), []
    for _ in range(count):
        wave = np.sin(np.arange(steps + 1)[:, None] * random.uniform(0.1, 0.3, 4) + random.uniform(0, 7, 4))
        state = np.column_stack([wave[:, 1], wave[:, 0], np.degrees(wave[:, 2]), 3 * wave[:, 3]])
        action = np.column_stack([wave[1:, :3], np.diff(wave[:, 3]) * 10])
        camera = random.integers(256, size=(steps, 8, 12, 3), dtype=np.uint8)
        episodes.append({"wrist cam": camera, "state": np.float32(state[:-1]), "action": np.float32(action)})
    return episodes


@pytest.fixture(scope="module")
def demos(write_demos):
    return write_demos(robot(), fps=20, task="wave")


def test_each_chosen_episode_has_its_frames_and_each_joint_beside_its_state(command, demos, read_rrd):
    done = command("view", demos, "--episodes", "1-3", "--skip-episodes", "2", "--save", "out/demos.rrd")
    assert done.status == 0 and "Wrote 2 episodes" in done.out
    saved = read_rrd("out/demos.rrd")
    assert set(saved) == {"episode 1", "episode 3"}
    for number in (1, 3):
        shown, true = saved[f"episode {number}"], robot()[number]
        assert np.array_equal(shown.pictures(r"/cameras/wrist\ cam"), true["wrist cam"])
        assert np.array_equal(shown.numbers("/vectors/state"), true["state"])
        assert np.array_equal(np.hstack([shown.numbers(f"/joints/{n}/action") for n in range(4)]), true["action"])
        states = np.hstack([shown.numbers(f"/joints/{n}/state") for n in range(4)])
        assert np.array_equal(states[:, :2], true["state"][:, [1, 0]])
        assert states[:, 2] == pytest.approx(np.radians(true["state"][:, 2]), abs=0.02)
        assert states[:-1, 3] == pytest.approx(true["action"][:-1, 3], abs=0.05)
        assert shown.column("/vectors/state", "step", "time")[0][10].total_seconds() == 0.5
        assert shown.events() == [(0, "instruction: wave")]


@pytest.mark.parametrize(("unit", "kind"), [(1, np.float32), (1000, np.uint16)])
def test_depth_comes_back_in_metres_and_clouds_without_their_padding(write_demos, read_rrd, tmp_path, unit, kind):
    random = np.random.default_rng(0)
    metres = random.uniform(0.4, 2, (5, 16, 20)).round(3) * (random.random((5, 16, 20)) > 0.1)
    cloud = random.random((5, 100, 6), np.float32)
    cloud[2, 10:] = 0
    episode = {"depth": (unit * metres).round(3).astype(kind), "point_cloud": cloud, "action": cloud[:, 0, :2]}
    (shown,) = read_rrd(diffusion_policy.view(write_demos([episode]), save=tmp_path / "a.rrd").path).values()
    meter = np.array(shown.column("/cameras/depth", "EncodedDepthImage:meter")[1])
    assert shown.pictures("/cameras/depth", "EncodedDepthImage") / meter[..., None] == pytest.approx(metres, abs=1e-6)
    points, colours = (shown.column("/cameras/point_cloud", f"Points3D:{each}")[1] for each in ("positions", "colors"))
    assert np.array_equal(points[2], cloud[2, :10, :3]) and np.array_equal(points[3], cloud[3, :, :3])
    assert np.array_equal(np.array(colours[3]) >> 24, np.rint(255 * cloud[3, :, 3]))


def test_a_faulty_episode_is_shown_with_its_nan(write_demos, read_rrd, tmp_path):
    episodes = robot()
    episodes[1]["state"][7, 0] = np.nan
    shown = read_rrd(diffusion_policy.view(write_demos(episodes), save=tmp_path / "a.rrd").path)["episode 1"]
    assert np.array_equal(shown.numbers("/joints/1/state")[:, 0], episodes[1]["state"][:, 0], equal_nan=True)


def test_finished_episodes_leave_no_threads_behind(write_demos, tmp_path):
    import psutil

    data, threads = write_demos(robot(20, steps=8)), []
    for chosen in ("0", "0-19"):
        diffusion_policy.view(data, episodes=chosen, save=tmp_path / f"{chosen}.rrd")
        threads.append(psutil.Process().num_threads())
    assert threads[1] < threads[0] + 20


def test_a_real_robots_video_and_joints(test_data, read_rrd, tmp_path):
    import av
    import pyarrow.parquet

    folder = test_data / "samples/lerobot_v21_g1_head"
    (shown,) = read_rrd(diffusion_policy.view(folder, episodes=7, save=tmp_path / "a.rrd").path).values()
    table = pyarrow.parquet.read_table(next(folder.rglob("episode_000007.parquet")))
    for line, key in [("action", "action"), ("state", "observation.state")]:
        assert shown.numbers(f"/joints/9/{line}")[:, 0] == pytest.approx(np.array(table[key].to_pylist())[:, 9])
    with av.open(next(folder.rglob("episode_000007.mp4"))) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])[::10]
    pictures = shown.pictures(next(entity for entity in shown.rows if entity.startswith("/cameras/")))
    assert len(pictures) == len(table) and np.abs(pictures[::10].astype(np.int16) - frames).mean() < 3


def test_trials_show_failures_too_with_their_plans_commands_and_alarms(command, read_rrd, tmp_path):
    joints = Feature("vector", (2,), ("pan", "lift"))
    spec = Spec(observations={"joints": joints}, action=joints, pred_horizon=5, action_horizon=2, control_hz=30)
    recorder = Recorder.into(tmp_path / "trials", spec, {})
    for success in (True, False):
        recorder.add(Start(0.5, 30, 2))
        for step in range(6):
            if step == 3 and not success:
                recorder.add(Event("alarm", "It is unsure here.", "plans"))
            action = np.float32([step, success])
            plan = None if step % 2 else action + np.float32([[10], [20], [30]])
            recorder.add(Step(step / 10, {"joints": action - 1}, action, plan, step == 4, step == 0))
            for share in (0, 0.5):
                recorder.add(Sent((step + share) / 10, action[None] + share))
        recorder.mark(success)
    recorder.close()
    done = command("view", "trials", "--save", "trials.rrd")
    assert "Alarm in episode 1, step 3: It is unsure here." in done.out
    saved = read_rrd("trials.rrd")
    assert set(saved) == {"trial 0: success", "trial 1: failure, 1 alarm"}
    failed = saved["trial 1: failure, 1 alarm"]
    assert failed.events() == [(3, "alarm: It is unsure here.")]
    assert failed.numbers("/joints/0/state").ravel().tolist() == [-1, 0, 1, 2, 3, 4]
    assert failed.numbers("/joints/0/plan").ravel().tolist() == [10, 20, 12, 22, 14, 24]
    times, sent = failed.column("/joints/0/sent", "Scalars:scalars", "time")
    assert [10 * each.total_seconds() for each in times] == pytest.approx(np.arange(12) / 2) == np.ravel(sent)
    steps, states = failed.column("/controller", "StateChange:state")
    assert steps == [0, 1, 4, 5] and (states[0], states[2]) == (["easing in"], ["holding"])


def test_mistakes_are_named_and_leave_no_file(command, demos, tmp_path):
    (tmp_path / "old.rrd").write_text("mine")
    for words, message in [
        (["--save", "old.rrd"], "already exists"),
        (["--save", "new.mp4"], "End it in .rrd"),
        (["--save", "old.rrd/new.rrd"], "Cannot write"),
        (["--save", "new.rrd", "--episodes", "9"], "Choose from 0-3"),
        (["--save", "new.rrd", "--instruction", "wave"], "Add --policy"),
        (["--save", "new.rrd", "--policy", "pusht-state"], "demos.zarr"),
    ]:
        done = command("view", demos, *words)
        assert done.status == 2 and message in done.err
    assert [each.name for each in tmp_path.iterdir()] == ["old.rrd"] and (tmp_path / "old.rrd").read_text() == "mine"


@pytest.fixture
def window(monkeypatch):
    """Runs a program in place of Rerun's window, which needs a screen and a graphics driver."""

    def window(program):
        writes = "if sys.argv[1] == 'rrd': sys.exit(__import__('rerun_cli.__main__', fromlist='main').main())"
        monkeypatch.setattr(output, "RERUN", (sys.executable, "-c", f"import os, shutil, sys\n{writes}\n{program}"))

    return window


def test_the_window_is_on_loopback_without_analytics_and_gets_what_fits(command, demos, window, monkeypatch, read_rrd):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("FORCE_RERUN_ANALYTICS", "1")
    monkeypatch.setattr("diffusion_policy.evaluation.viewer.view.WINDOW_BYTES", 1)
    window(
        "assert sys.argv[sys.argv.index('--bind') + 1] == '127.0.0.1'\n"
        "assert 'CI' in os.environ and 'FORCE_RERUN_ANALYTICS' not in os.environ\n"
        "shutil.copy(sys.argv[1], 'shown.rrd')"
    )
    done = command("view", demos)
    assert done.status == 0 and "The window has 1 of the 4 episodes. For the next: --episodes 1" in done.err
    assert set(read_rrd("shown.rrd")) == {"episode 0"}
    assert list(diffusion_policy.view(demos, episodes="1-3").events) == [1, 2, 3]
    assert (
        command(*command("view", demos, "--save", "all.rrd").out.partition("diffusion-policy")[2].split()).status == 0
    )
    assert len(read_rrd("shown.rrd")) == 4


def test_a_failure_of_rerun_names_the_remedy_and_leaves_no_file(command, demos, window, monkeypatch, tmp_path):
    window("sys.exit('Error: there is no display')")
    failed = command("view", demos)
    assert failed.status == 2 and "no display" in failed.err and "--save" in failed.err
    monkeypatch.setattr(output, "RERUN", (sys.executable, "-c", "raise SystemExit('Error: the disk is full')"))
    failed = command("view", demos, "--save", "a.rrd")
    assert failed.status == 2 and "disk is full" in failed.err and not list(tmp_path.iterdir())
