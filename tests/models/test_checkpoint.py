import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import diffusion_policy
from diffusion_policy.errors import CheckpointError
from diffusion_policy.models.checkpoint import FORMAT_VERSION, save_checkpoint


@pytest.fixture
def folder(image_run, tmp_path):
    """Only the two files that a checkpoint needs."""
    for name in ("config.json", "model.safetensors"):
        shutil.copy(image_run.out / "checkpoint" / name, tmp_path)
    return tmp_path


def test_every_way_of_naming_a_checkpoint_loads_the_trained_policy(image_run, folder, history, monkeypatch):
    for module, name in [(pickle, "load"), (pickle, "loads"), (torch, "load")]:
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("Loading must not unpickle."))
    expected = image_run.policy.predict(history, seed=0)
    for path in (image_run.out, str(image_run.out / "checkpoint"), folder, folder / "model.safetensors"):
        policy = diffusion_policy.load(path, device="cpu")
        assert policy.spec == image_run.policy.spec
        np.testing.assert_array_equal(policy.predict(history, seed=0), expected)


def test_loading_and_predicting_leave_torchs_random_numbers_alone(folder, history):
    before = torch.get_rng_state()
    diffusion_policy.load(folder).predict(history)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_config_names_the_data_but_not_its_folder(folder, pusht_zarr):
    text = (folder / "config.json").read_text()
    config = json.loads(text)
    assert (config["format_version"], config["environment"]["id"]) == (FORMAT_VERSION, "pusht")
    assert (config["training"]["data"]["name"], config["training"]["updates"]) == (pusht_zarr.name, 6)
    assert pusht_zarr.parent.name not in text


def test_half_precision_weights_give_nearly_the_same_actions(image_run, folder, history):
    policy = image_run.policy
    save_checkpoint(folder / "half", policy.network, half=True)
    assert (folder / "half/model.safetensors").stat().st_size < 0.6 * (folder / "model.safetensors").stat().st_size
    chunks = diffusion_policy.load(folder / "half").predict(history, seed=0)
    np.testing.assert_allclose(chunks, policy.predict(history, seed=0), atol=0.2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codecs.1.scaling.centre": None}, "lacks codecs.1.scaling.centre"),
        ({"codecs.1.scaling.centre": torch.zeros(3)}, r"shape \(3,\) instead of \(2,\)"),
        ({"codecs.1.scaling.centre": torch.full((2,), torch.nan)}, "NaN"),
        ({"stray": torch.zeros(1)}, "holds stray"),
    ],
)
def test_loading_is_strict_about_tensors_and_statistics(folder, changes, message):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()} | changes
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        diffusion_policy.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "format 99.*Upgrade"),
        ({"format_version": None}, "no format_version"),
        ({"spec": None}, "not valid.*spec"),
        ({"denoiser": {"kind": "compact", "widths": [7]}}, "not valid.*width"),
        ({"denoiser": {"kind": "os:system"}}, "no 'os:system' among the denoisers"),
        ({"format_version": 1}, "not valid"),
    ],
)
def test_a_config_from_elsewhere_is_refused(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(CheckpointError, match=message):
        diffusion_policy.load(folder)


def test_the_sparsest_checkpoint_of_format_1_still_gives_its_actions():
    stored = Path(__file__).parent / "format-1"
    example = json.loads((stored / "example.json").read_text())
    chunks = diffusion_policy.load(stored, device="cpu").predict(example["history"], seed=example["seed"])
    np.testing.assert_allclose(chunks, example["chunks"], atol=0.01)
