"""What the commands say is true: each next command that they print runs, and the help gives the real defaults."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.training.recipes.presets import PRESETS

QUICK = ["--steps", "1", "--batch-size", "8", "--device", "cpu", "--threads", "1", "--holdout-windows", "4"]


def moves(side, count=3):
    random = np.random.default_rng(side + 1)
    paths = (np.linspace(random.normal(0, 0.1, 2), [side, 1], 21, dtype=np.float32) for _ in range(count))
    return [{"place": path[:-1], "action": np.diff(path, axis=0)} for path in paths]


@pytest.fixture
def follow(command, blank_plots):
    """Runs a command, and then the one that it says is next. `more` only keeps that one short."""

    def follow(*words, more=()):
        first = command(*words)
        assert first.status == 0, first.err
        (line,) = re.findall(r"^Next: diffusion-policy (.*)", first.out, re.MULTILINE)
        second = command(*shlex.split(line), *more)
        assert second.status == 0, f"{line}\n{second.err}"
        return first, second

    return follow


def test_after_training_with_instructions_each_is_measured(follow, write_demos, sentence_model):
    data, told = [write_demos(moves(side), "my demos.zarr") for side in (-1, 1)], ["go to the red block", "blue cube"]
    model = f"instruction.model={sentence_model}"
    _, measured = follow(
        "train", "--data", *data, "--instructions", *told, "--skip-episodes", "4", "--set", model, *QUICK
    )
    assert all(repr(text) in measured.out for text in told)


def test_episodes_that_training_left_out_stay_out_and_no_task_is_denied(follow, write_demos):
    episodes = moves(1, count=5)
    episodes[4]["place"][3] = np.nan
    trained, _ = follow("train", "--data", write_demos(episodes, task="wave"), "--episodes", "0-2", *QUICK)
    assert "--skip-episodes 3-4" in trained.out
    assert "no task" not in trained.err and "no simulator" in trained.err


def test_an_output_that_is_called_like_a_bundled_policy_or_dataset(follow, pusht_zarr, tiny_unet_flags, short_episodes):
    flags = ["--preset", "state", "--steps", "1", "--out", "pusht-state", *tiny_unet_flags]
    follow("train", "--data", pusht_zarr, *flags, more=["--episodes", "1", "--videos", "0"])
    assert "episodes: 10" in follow("convert", pusht_zarr, "pusht-bundled")[1].out


def test_after_practice_and_an_import(follow, state_run, pusht_zarr, short_episodes):
    import torch

    short = ["--episodes", "1", "--videos", "0", "--sampling-steps", "2"]
    practice = ["--steps", "1", "--round-episodes", "2", "--batch-size", "2", "--rollouts", "0", "--threads", "1"]
    follow("improve", state_run.out, *practice, more=short)
    torch.save(diffusion_policy.ConditionalUnet1D(2, 10, 16, (8, 16), 3).state_dict(), "old.ckpt")
    follow("import-checkpoint", "old.ckpt", "--data", pusht_zarr, more=short)


def test_after_an_export(follow, state_run, monkeypatch):
    def export(_, out, **__):
        """Exporting takes seconds, so a stored export stands in for the new one."""
        return SimpleNamespace(out=shutil.copytree(Path(__file__).parents[1] / "format-2/onnx", out), error=0)

    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(sys.modules[diffusion_policy.export.__module__], "export", export)
    monkeypatch.setattr("diffusion_policy.deploy.server.PolicyServer.wait", lambda _: None)
    assert "Serving" in follow("export", state_run.out, more=["--port", "0"])[1].out


def test_after_recording_and_correcting(follow, state_run, pusht_episodes, monkeypatch):
    def record(*arguments, **_):
        """Stand in for a person at the mouse. test_mouse.py tests the real thing."""
        with diffusion_policy.EpisodeWriter(arguments[-1]) as writer:
            for step in range(12):
                writer.add({key: values[step] for key, values in pusht_episodes[0].items()} | {"action": [step, 9.0]})
            writer.end_episode()
        return 1, 1

    for name in ("record_demonstrations", "record_corrections"):
        monkeypatch.setattr(f"diffusion_policy.evaluation.record.{name}", record)
    assert "episodes: 1" in follow("record", "--out", "my demos.zarr")[1].out
    more = ["--steps", "1", "--rollouts", "0", "--batch-size", "4", "--out", "tuned"]
    follow("record", "--policy", state_run.out, "--take-over", "--out", "fixes.zarr", more=more)
    assert len(json.loads(Path("tuned/settings.json").read_text())["data"]) == 2


@pytest.mark.parametrize("flags", [[], ["--preset", "camera"]])
def test_the_help_gives_the_values_of_the_preset_that_a_run_takes(command, write_demos, blank_plots, flags):
    assert command("train", "--data", write_demos(moves(1)), "--out", "run", *QUICK, *flags).status == 0
    stored = json.loads(Path("run/settings.json").read_text())
    text = " ".join(re.sub("[^ -~]", " ", command("train", *flags, "--help").out).split())
    assert all(f"{name}={value}" in text for name, value in PRESETS[stored["preset"]].changes.items())
    shown = dict(re.findall(r"--([a-z-]+)[ ,](?:(?!\(default:).)*\(default: ([^)]*)\)", text.partition("--help")[2]))
    numbers = {
        name.replace("-", "_"): value for name, value in shown.items() if re.fullmatch(r"[\d.]+|True|False", value)
    }
    assert len(numbers) > 10
    assert {name: value for name, value in numbers.items() if str(stored.get(name, value)) != value} == {}
