import json
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.errors import CheckpointError, DataError, OutputError, SettingsError
from diffusion_policy.training.run_folder import RunFolder

WEIGHTS = "checkpoint/model.safetensors"

# Imports once, then forks one training for each moment. Each is killed when its n-th file is written but not yet named.
KILLER = """
import itertools, os, signal, sys
import torch._dynamo
import diffusion_policy.training.train
from diffusion_policy.cli import main

for moment in sys.argv[1].split(","):
    if not (child := os.fork()):
        writes = itertools.count(1)
        os.fsync = lambda _: next(writes) == int(moment) and os.kill(os.getpid(), signal.SIGKILL)
        os._exit(main([*sys.argv[2:], "--out", moment]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, moment
"""


@pytest.fixture
def disk(monkeypatch):
    """Counts the files written, and raises `disk.signal` at the `disk.stop_at`-th."""
    disk = SimpleNamespace(writes=0, stop_at=None, signal=signal.SIGINT)

    def fsync(_):
        disk.writes += 1
        if disk.writes == disk.stop_at:
            signal.raise_signal(disk.signal)

    monkeypatch.setattr(os, "fsync", fsync)
    return disk


@pytest.fixture
def stopped(train_default, tmp_path, disk):
    """The first updates of `default_run`."""
    disk.stop_at = disk.writes + 6
    with pytest.raises(KeyboardInterrupt):
        train_default(steps=6, save_every_s=0, out=tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_a_run_killed_at_any_moment_resumes_to_the_same_weights(command, default_flags, tmp_path, disk):
    words = ["train", "--steps", "4", "--save-every-s", "0", *default_flags]
    assert command(*words, "--out", "whole").status == 0
    # The settings, hands.png, each file of the first save, the middle of the run, and the last state and weights.
    moments = [str(moment) for moment in (1, 2, 3, 4, 5, 6, 9, 12, disk.writes - 3, disk.writes - 2)]
    killer = subprocess.run([sys.executable, "-c", KILLER, ",".join(moments), *words], capture_output=True, check=False)
    assert killer.returncode == 0, killer.stderr.decode()
    for moment in moments:
        begun = (tmp_path / moment / "settings.json").exists()
        assert command(*(["train"] if begun else words), "--out", moment, "--resume").status == 0, moment
        assert (tmp_path / moment / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes(), moment
        lines = (tmp_path / moment / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4], moment
        assert not list((tmp_path / moment).rglob("*.partial")), moment


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_a_usable_policy(command, default_flags, tiny_history, disk, number):
    disk.stop_at, disk.signal, handler = 3, number, signal.getsignal(number)  # After the settings and hands.png.
    done = command("train", "--steps", 500, "--out", "run", *default_flags)
    assert done.status == 130 and "--resume" in done.err
    assert signal.getsignal(number) == handler
    policy = diffusion_policy.load("run")
    assert 0 < policy.config.training["updates"] < 500 and not policy.config.training["finished"]
    assert np.isfinite(policy.predict(tiny_history)).all()


@pytest.mark.parametrize(
    "changes",
    [{}, {"optimizer": "adamw", "schedule": "cosine", "ema_power": 0.75, "crop_ratio": 0.5}],
    ids=["the body's locator", "AdamW, random crops and the authors' average"],
)
def test_push_ts_recipes_resume_exactly(train_tiny, pusht_zarr, tmp_path, disk, changes):
    options = {"preset": "fast", "steps": 4, **changes}
    disk.stop_at = 2
    with pytest.raises(KeyboardInterrupt):
        train_tiny(pusht_zarr, out=tmp_path, **options)
    diffusion_policy.train(out=tmp_path, resume=True)
    assert (tmp_path / WEIGHTS).read_bytes() == (train_tiny(pusht_zarr, **options).out / WEIGHTS).read_bytes()


def test_under_a_budget_in_minutes_resuming_uses_up_the_rest(train_default, tmp_path, disk, monkeypatch):
    # Writing a file takes one second, and nothing else takes any time.
    monkeypatch.setattr(time, "monotonic", lambda: float(disk.writes))
    disk.stop_at = 50
    with pytest.raises(KeyboardInterrupt):
        train_default(minutes=2, save_every_s=0, out=tmp_path)
    before, disk.writes = disk.writes, 10_000
    run = diffusion_policy.train(out=tmp_path, resume=True)
    assert before + disk.writes - 10_000 == pytest.approx(120, abs=22)
    clock = [record["elapsed_s"] for record in run.metrics]
    assert clock == sorted(clock) and 96 <= clock[-1] <= 120
    assert run.metrics[-1]["learning_rate"] < run.metrics[0]["learning_rate"] / 5


@pytest.mark.parametrize("given", [{}, {"obs_horizon": 2}])
def test_a_run_that_stopped_before_its_first_save_chooses_the_same_parts_again(train_tiny, tiny_zarr, tmp_path, given):
    """Giving a setting can mean more than its value: a given history is read whole, and the default one is not."""
    whole = train_tiny(tiny_zarr, observe="q", **given)
    shutil.copy(whole.out / "settings.json", tmp_path)
    resumed = diffusion_policy.train(out=tmp_path, resume=True)
    assert resumed.policy.config.encoders == whole.policy.config.encoders
    assert (tmp_path / WEIGHTS).read_bytes() == (whole.out / WEIGHTS).read_bytes()


def test_a_run_and_its_data_may_move(stopped, default_run, tiny_zarr, tmp_path):
    data, out = shutil.copytree(tiny_zarr, tmp_path / "moved.zarr"), stopped.rename(tmp_path / "moved")
    diffusion_policy.train(data, out=out, resume=True)
    assert (out / WEIGHTS).read_bytes() == (default_run.out / WEIGHTS).read_bytes()


def test_resuming_a_finished_run_keeps_its_policy(default_run, tmp_path):
    out = shutil.copytree(default_run.out, tmp_path / "run")
    run = diffusion_policy.train(out=out, resume=True)
    assert (run.steps, run.metrics) == (default_run.steps, default_run.metrics)
    assert (out / WEIGHTS).read_bytes() == (default_run.out / WEIGHTS).read_bytes()


def test_the_call_that_began_a_run_also_resumes_it(train_tiny, pusht_zarr, tmp_path):
    options = {"preset": "state", "env_kwargs": {"goal_pose": (200, 312, 0.5)}, "out": tmp_path, "resume": True}
    assert train_tiny(pusht_zarr, **options).steps == train_tiny(pusht_zarr, **options).steps == 3


def test_resuming_refuses_whatever_would_change_the_run(stopped, write_demos, tiny_episodes, files_in):
    before = files_in(stopped)
    with pytest.raises(SettingsError, match="began with batch_size=4"):
        diffusion_policy.train(out=stopped, resume=True, batch_size=8)
    with pytest.raises(DataError, match="not the data"):
        diffusion_policy.train(write_demos(tiny_episodes[::-1]), out=stopped, resume=True)
    with RunFolder(stopped).locked(), pytest.raises(OutputError, match="Another process"):
        diffusion_policy.train(out=stopped, resume=True)
    assert files_in(stopped) == before


def test_without_its_resume_state_a_run_loads_but_is_not_restarted(stopped, files_in):
    (stopped / "checkpoint/resume.safetensors").unlink()
    before = files_in(stopped)
    with pytest.raises(CheckpointError, match="was deleted"):
        diffusion_policy.train(out=stopped, resume=True)
    assert files_in(stopped) == before
    assert diffusion_policy.load(stopped).config.training["updates"] > 0


def test_a_run_remembers_where_its_data_moved_to(train_default, write_demos, tiny_episodes):
    data = write_demos(tiny_episodes[:1])
    out = train_default(data).out
    diffusion_policy.train(data.rename(data.with_name("moved.zarr")), out=out, resume=True)
    assert diffusion_policy.train(out=out, resume=True).steps == 3
