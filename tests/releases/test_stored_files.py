"""The files in `tests/format-*` keep opening. Never remake them: a new format gets a folder of its own."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.evaluation.result import read_result
from diffusion_policy.models.checkpoint import FORMAT_VERSION

STORED = Path(__file__).parents[1] / "format-1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_an_interrupted_run_resumes(stored, caplog):
    caplog.set_level("INFO", "diffusion_policy")
    run = diffusion_policy.train(stored / "demos.zarr", out=stored / "run", resume=True, progress=False)
    assert run.steps == 4 and "Resuming from update 2" in caplog.text


def test_a_recording_opens_and_goes_on(stored):
    with diffusion_policy.EpisodeWriter(stored / "demos.zarr", fps=10, source="random numbers") as writer:
        writer.add({"sensors": [0.0, 0.0, 0.0], "action": [2.0]})
        writer.end_episode()
    with diffusion_policy.open_data(stored / "demos.zarr") as source:
        assert source.episode_ends.tolist() == [20, 44, 45]
        assert source.read("action", 43, 45).ravel().tolist() == pytest.approx([23 / 24, 2])


def test_a_result_opens():
    result = read_result(STORED)
    assert [episode.seed for episode in result.episodes] == [50_000, 50_001]
    assert result.score == pytest.approx(sum(episode.score for episode in result.episodes) / 2)


@pytest.mark.parametrize("name", ["practice", "team", "onnx"])
def test_an_improved_policy_a_team_and_an_export_give_the_chunks_that_they_gave(name):
    chunks = json.loads((STORED / "chunks.json").read_text())
    found = diffusion_policy.load(STORED / name).predict(chunks["history"], seed=0)[0]
    assert found == pytest.approx(np.array(chunks[name]), abs=0.01)


@pytest.mark.parametrize("name", ["practice", "team"])
def test_interrupted_practice_resumes(stored, caplog, short_episodes, name):
    caplog.set_level("INFO", "diffusion_policy")
    assert diffusion_policy.practise(out=stored / name, resume=True, progress=False).steps == 2
    assert "Resuming from update 1" in caplog.text


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["checkpoint", "onnx"])
def test_the_files_of_each_later_format_keep_their_profile_and_give_their_chunks(version, name):
    folder = STORED.with_name(f"format-{version}")
    policy, example = diffusion_policy.load(folder / name), json.loads((folder / "example.json").read_text())
    assert policy.predict(example["history"], seed=0) == pytest.approx(np.array(example["chunks"]), abs=0.01)
    assert [each.kind for each in policy.spec.action.rotations] == example["rotations"]
    assert list(policy.spec.action.hold) == example["hold"]


def test_the_files_of_format_2_give_their_chunks_and_resume(tmp_path, caplog, blank_plots):
    caplog.set_level("INFO", "diffusion_policy")
    folder = shutil.copytree(STORED.with_name("format-2"), tmp_path / "stored")
    chunks = json.loads((folder / "chunks.json").read_text())
    for name in ("run", "practice", "onnx"):
        found = diffusion_policy.load(folder / name, device="cpu").predict(chunks["history"], seed=0)[0]
        assert found == pytest.approx(np.array(chunks[name]), abs=1e-3)
    example = dict(np.load(folder / "camera/example.npz"))
    found = diffusion_policy.load(folder / "camera", device="cpu").predict(example, seed=0)
    assert found == pytest.approx(example["chunks"], abs=1e-3)
    assert diffusion_policy.train(STORED / "demos.zarr", out=folder / "run", resume=True, progress=False).steps == 4
    assert diffusion_policy.practise(out=folder / "practice", resume=True, progress=False).steps == 2
    assert "Resuming from update 2" in caplog.text and "Resuming from update 1" in caplog.text


class Swing(gymnasium.Wrapper):
    """A pendulum that is content with whatever is done."""

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action):
        return *super().step(action)[:4], {"is_success": True}


def test_self_imitation_keeps_its_continuation_and_its_alarm_and_resumes(tmp_path, caplog, blank_plots):
    caplog.set_level("INFO", "diffusion_policy")
    gymnasium.register("Swing-v0", Swing, max_episode_steps=20)
    folder = shutil.copytree(STORED.with_name("format-2") / "self", tmp_path / "self")
    example, policy = json.loads((folder / "example.json").read_text()), diffusion_policy.load(folder, device="cpu")
    found = policy.predict(example["history"], seed=0, committed=example["committed"])
    assert found == pytest.approx(np.array(example["chunks"]), abs=1e-3)
    controller = policy.controller(check_observations=False)  # The same reading, time after time, is stale.
    for _ in range(30):
        controller.act({"sensors": example["strange"]})
    assert [alarm.cause for alarm in controller.alarms] == example["alarms"] != []
    assert diffusion_policy.practise(out=folder, resume=True, data=STORED / "demos.zarr", progress=False).steps == 2
    assert "Resuming from update 1" in caplog.text
