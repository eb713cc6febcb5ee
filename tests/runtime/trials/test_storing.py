import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import zarr

import diffusion_policy
from diffusion_policy import Feature, Spec, UserError, mark_trial
from diffusion_policy.datasets.formats.zarr.trials import TrialSource
from diffusion_policy.runtime.trials import recorder as recording
from diffusion_policy.runtime.trials.entries import Event, Sent, Start, Step
from diffusion_policy.runtime.trials.folder import TrialFolder
from diffusion_policy.runtime.trials.recorder import Recorder

SPEC = Spec(
    observations={
        "front": Feature("image", (144, 160, 3)),
        "wrist": Feature("image", (8, 8, 3)),
        "joints": Feature("vector", (2,), ("pan", "lift")),
        "task": Feature("text", (), ("wave",)),
    },
    action=Feature("vector", (2,), ("pan", "lift")),
    pred_horizon=5,
    action_horizon=2,
    control_hz=30,
)
ABOUT = {"data": {"columns": {"joints": "observation.state"}, "action_columns": "actions"}}


def seen(number):
    front = np.broadcast_to(np.uint8([200, number % 256, 20]), (144, 160, 3))
    wrist = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return {"front": front, "wrist": wrist, "joints": np.float32([number, 0]), "task": np.array("wave")}


def play(recorder, numbers, held=(), eased=()):
    """Each value of a step is its number, so that any row that is out of place shows."""
    recorder.add(Start(0.5, 30, 2))
    for number in numbers:
        if number in held:
            recorder.add(Event("hold", "A camera is frozen."))
        action = np.float32([number, 1])
        plan = None if number % 2 else action + np.zeros((3, 1))
        recorder.add(Step(number / 15, seen(number), action, plan, number in held, number in eased))
        recorder.add(Sent(number / 15, np.stack([action - 0.5, action])))


@pytest.fixture
def folder(tmp_path):
    """A success with easing and a hold, a failure, an unmarked trial and a success, from two programs."""
    recorder = Recorder.into(tmp_path / "trials", SPEC, ABOUT)
    play(recorder, range(10), held=(5, 6), eased=(0, 1))
    recorder.mark(True)
    play(recorder, range(10, 16))
    recorder.mark(False)
    recorder = Recorder.into(tmp_path / "trials", SPEC, ABOUT)
    play(recorder, range(16, 20))
    play(recorder, range(20, 24))
    recorder.close()
    assert mark_trial(tmp_path / "trials", True) == 3
    return tmp_path / "trials"


def test_every_trial_reads_back_with_its_plans_commands_and_events(folder):
    with TrialSource(shutil.make_archive(folder, "zip", folder)) as source:
        assert source.episode_ends.tolist() == [10, 16, 20, 24] and source.fps == 30
        assert [each.success for each in source.trials] == [True, False, None, True]
        assert all(each.ended and each.speed == 0.5 for each in source.trials)
        assert [(each.kind, each.step) for each in source.trials[0].events] == [("hold", 5), ("hold", 6)]
        assert source.columns["observation.state"].names == ("pan", "lift") and source.action_keys == ("actions",)
        assert source.instructions().distinct == ("wave",)
        np.testing.assert_array_equal(source.read_all("wrist"), [seen(number)["wrist"] for number in range(24)])
        np.testing.assert_allclose(source.read_all("front"), [seen(number)["front"] for number in range(24)], atol=2)
        plans, sent = source.plans(2), source.sent(2)
    assert plans.steps.tolist() == [0, 2]
    np.testing.assert_array_equal(plans.actions[1, :, 0], [18, 18, 18, np.nan])
    assert sent.steps.tolist() == [0, 0, 1, 1, 2, 2, 3, 3] and sent.actions[:3, 0].tolist() == [15.5, 16, 16.5]
    assert sent.time_s == pytest.approx(np.arange(32, 40) / 30)


def test_the_zarr_library_and_imagecodecs_read_them_too(folder):
    assert zarr.open_array(folder / "data/action", mode="r")[:, 0].tolist() == list(range(24))
    assert zarr.open_group(folder, mode="r")["meta/episode_ends"][:].tolist() == [10, 16, 20, 24]
    codec = pytest.importorskip("imagecodecs.numcodecs").Jpeg()
    np.testing.assert_allclose(codec.decode((folder / "data/front/7.0.0.0").read_bytes()), seen(7)["front"], atol=2)


def test_only_the_moving_steps_of_successes_are_a_dataset(folder, command, caplog):
    moving = [2, 3, 4, 7, 8, 9, 20, 21, 22, 23]
    with diffusion_policy.open_data(folder) as source:
        assert source.read_all("actions")[:, 0].tolist() == moving
        assert (source.episode_ends.tolist(), source.episode_numbers.tolist()) == ([6, 10], [0, 3])
        assert source.read_all("front")[:, 0, 0, 1] == pytest.approx(moving, abs=2)
    assert "[1] failed; [2] are not marked" in caplog.text
    assert command("convert", folder, "copy.zarr").status == 0
    with diffusion_policy.open_data("copy.zarr") as source:
        assert source.read_all("actions")[:, 0].tolist() == moving
    with pytest.raises(UserError, match="episode 1"):
        diffusion_policy.open_data(folder, episodes=1)
    mark_trial(folder, False, 0), mark_trial(folder, None, 3)
    with pytest.raises(UserError, match=r"No trial .* is data"):
        diffusion_policy.open_data(folder)


def test_a_folder_takes_the_trials_of_one_policy_from_one_program(folder, pusht_zarr):
    with pytest.raises(UserError, match="another policy"):
        Recorder.into(folder, replace(SPEC, action_horizon=3), ABOUT)
    with pytest.raises(UserError, match="other than trials"):
        Recorder.into(pusht_zarr, SPEC, ABOUT)
    with pytest.raises(UserError, match="cannot name an array"):
        Recorder.into(folder, replace(SPEC, observations={"../up": SPEC.action}), {})
    first = TrialFolder(folder, SPEC, ABOUT)
    with pytest.raises(UserError, match="Another program is recording"):
        TrialFolder(folder, SPEC, ABOUT)
    first.close()
    recorder = Recorder.into(folder, SPEC, ABOUT)
    with pytest.raises(UserError, match="cannot be marked"):  # It would overwrite the mark of an earlier run.
        recorder.mark(False)
    recorder.close()
    for arguments, message in [
        ((folder, True, 4), "0 to 3"),
        ((folder, "no"), "True or False"),
        ((pusht_zarr, True), "no trials"),
    ]:
        with pytest.raises(UserError, match=message):
            mark_trial(*arguments)


def test_a_stalled_disk_costs_steps_and_not_time_and_that_trial_is_no_data(tmp_path, monkeypatch):
    free, write = threading.Event(), TrialFolder.write
    monkeypatch.setattr(TrialFolder, "write", lambda *arguments: free.wait(10) and write(*arguments))
    monkeypatch.setattr(recording, "MOST_WAITING_BYTES", 300_000)
    recorder = Recorder.into(tmp_path, SPEC, ABOUT)
    play(recorder, range(50))
    free.set()
    recorder.mark(True)
    recorder.close()
    with TrialSource(tmp_path) as source:
        assert source.steps == 5 and [each.kind for each in source.trials[0].events] == ["gap"]
    with pytest.raises(UserError, match="lack some of their steps"):
        diffusion_policy.open_data(tmp_path)


def test_a_full_disk_ends_the_recording_and_keeps_what_was_there(folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    recorder = Recorder.into(folder, SPEC, ABOUT)
    play(recorder, range(24, 26))
    recorder.flush()
    monkeypatch.setattr("diffusion_policy.runtime.trials.arrays.move_into_place", full)
    play(recorder, range(26, 30))
    with pytest.raises(UserError, match="No space left"):
        recorder.mark(True)
    play(recorder, range(30, 40))
    assert caplog.text.count("the robot goes on") == 1
    with TrialSource(folder) as source:
        assert source.read_all("actions")[:, 0].tolist() == list(range(26))


LOOP = """
import os, sys, time
import numpy as np
from diffusion_policy import Feature, Policy, Spec

class Still(Policy):
    spec = Spec(observations={"eye": Feature("image", (480, 640, 3)), "n": Feature("vector", (1,))},
                action=Feature("vector", (1,)), control_hz=30)
    def predict(self, history, seed=None):
        return np.zeros((1, 8, 1))

controller = Still().controller(record=sys.argv[1])
for step in range(int(sys.argv[2]), 10_000):
    controller.act({"eye": np.full((480, 640, 3), step % 256, np.uint8), "n": [step]})
    os.write(1, b"%d\\n" % step)
    time.sleep(1 / 30)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_kill_loses_under_a_second_and_the_next_run_goes_on(tmp_path):
    stored = []
    for first, steps in [(0, 45), (100, 37)]:
        with subprocess.Popen([sys.executable, "-c", LOOP, tmp_path, str(first)], stdout=subprocess.PIPE) as loop:
            for _ in range(steps):
                loop.stdout.readline()
            loop.send_signal(signal.SIGKILL)
            steps += len(loop.stdout.readlines())
        with TrialSource(tmp_path) as source:
            kept = source.steps - len(stored)
            stored += range(first, first + kept)
            assert steps - 30 <= kept <= steps + 1 and not source.trials[-1].ended
            assert source.read_all("n")[:, 0].tolist() == stored
            assert [source.read("eye", row, row + 1)[0, 0, 0, 0] for row in (0, len(stored) - 1)] == [0, stored[-1]]
            assert source.sent(len(source.trials) - 1).steps.tolist()[: kept - 1] == list(range(kept - 1))
