"""A run's way to the Hub and back: the Hub's real client, against a stand-in on loopback."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard

import diffusion_policy
from diffusion_policy.errors import CheckpointError
from diffusion_policy.tasks.loading import is_policy_id
from diffusion_policy.training.run_folder import model_card

STORED = Path(__file__).parents[1] / "format-2"
CHECKPOINT = {"checkpoint/config.json", "checkpoint/model.safetensors"}


@pytest.fixture
def hub(hub, state_run, files_in):
    hub.routes = ("/api/models", "")
    hub.files |= files_in(state_run.out) | {"pytorch_model.bin": b"a pickle", "modeling.py": b"pass"}
    return hub


def test_what_may_be_a_path_is_no_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert is_policy_id("someone/push") and is_policy_id("someone/push@v1.0")
    assert not any(map(is_policy_id, ["push", "runs/a", "outputs/a", "mine/typo", "a/b.onnx", "a/b.ckpt", "./a/b"]))


def test_a_run_loads_from_its_id_and_then_offline(hub, state_run, history, caplog):
    with caplog.at_level("INFO"):
        policy = diffusion_policy.load("someone/push")
    assert hub.fetched == CHECKPOINT and caplog.text.count("Downloading someone/push") == 1
    hub.go_offline()
    for each in (policy, diffusion_policy.load("someone/push")):
        np.testing.assert_array_equal(each.predict(history, seed=0), state_run.policy.predict(history, seed=0))


@pytest.mark.parametrize(("folder", "backend"), [("onnx", "onnxruntime"), ("camera", "torch")])
def test_a_revision_may_hold_an_export_or_a_bare_checkpoint(folder, backend, hub, files_in):
    hub.revisions["v2"] = files_in(STORED / folder)
    assert diffusion_policy.load("someone/push@v2").about["backend"] == backend and len(hub.fetched) == 2


def test_commands_take_an_id(hub, command, train_tiny, pusht_zarr, short_episodes, blank_plots):
    assert command("eval", "someone/push", "--episodes", 1, "--seed", 50_000, "--videos", 0).status == 0
    assert Path("runs/eval-push/eval.json").is_file()
    run = train_tiny(pusht_zarr, init="someone/push", steps=1)
    assert json.loads((run.out / "settings.json").read_text())["init"] == "someone/push"


def test_no_weights_are_fetched_of_another_kind_of_model(hub):
    hub.revisions["main"] = {"config.json": b'{"model_type": "bert"}', "model.safetensors": b"gigabytes"}
    with pytest.raises(CheckpointError, match="holds no run, checkpoint or export"):
        diffusion_policy.load("someone/push")
    assert hub.fetched == {"config.json"}
    with pytest.raises(CheckpointError, match="does not exist there, or is private"):
        diffusion_policy.load("someone/else")


def test_what_the_card_says_to_upload_loads_and_names_no_folder(hub, state_run, pusht_zarr):
    card = ModelCard.load(state_run.out / "README.md")
    assert card.data.pipeline_tag == "robotics" and "data `demos.zarr`, episodes `10`" in card.text
    assert f"held-out action error was {state_run.metrics[-1]['action_error']:.3g}" in card.text
    words = shlex.split(next(line for line in card.text.splitlines() if line.startswith("hf upload")))
    hub.revisions["main"] = uploaded = {name: hub.files[name] for name in words[5::2]}
    assert not any(str(pusht_zarr.parents[1]).encode() in content for content in uploaded.values())
    assert diffusion_policy.load("someone/push").spec == state_run.policy.spec


def test_a_card_tells_of_practice_and_keeps_names_as_text():
    config = diffusion_policy.load(STORED / "practice").config
    action = replace(config.spec.action, names=("a|b", "`<img src=x>`\n# c"))
    text = model_card(replace(config, spec=replace(config.spec, action=action)), {})
    row = next(line for line in text.splitlines() if line.startswith("| `action`"))
    assert (row.count("|"), row.count("`")) == (5, 6) and "# c" in row
    assert text.index("- Imitation: ") < text.index(f"- Practice: algo `{config.training['algo']}`")
