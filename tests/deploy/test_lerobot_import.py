"""A checkpoint made up in LeRobot's layout. Those that LeRobot saved are in plugins/lerobot/tests."""

import json
import re

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from safetensors.torch import save_file

import diffusion_policy
from diffusion_policy import ConditionalUnet1D

STATE, SCENE = "observation.state", "observation.environment_state"
CONFIG = {
    "type": "diffusion",
    "input_features": {SCENE: {"type": "ENV", "shape": [3]}, STATE: {"type": "STATE", "shape": [2]}},
    "output_features": {"action": {"type": "ACTION", "shape": [2]}},
    "normalization_mapping": {"VISUAL": "MEAN_STD", "STATE": "MEAN_STD", "ACTION": "MIN_MAX"},
    **{"n_obs_steps": 2, "horizon": 8, "n_action_steps": 4, "vision_backbone": "resnet18", "crop_shape": None},
    **{"crop_is_random": True, "use_group_norm": True, "spatial_softmax_num_keypoints": 32, "down_dims": [8, 16]},
    **{"kernel_size": 3, "n_groups": 8, "diffusion_step_embed_dim": 8, "use_film_scale_modulation": True},
    **{"noise_scheduler_type": "DDIM", "num_train_timesteps": 20, "num_inference_steps": 3, "beta_schedule": "linear"},
    **{"beta_start": 0.01, "beta_end": 0.3, "prediction_type": "epsilon", "clip_sample": True, "clip_sample_range": 1},
}
MEAN, STD, LOW, HIGH = torch.tensor([[1.0, -2], [3, 0.5], [-4, 1], [2, 9]])
CAMERA = {"input_features": CONFIG["input_features"] | {"eye": {"type": "VISUAL", "shape": [3, 64, 64]}}}


@pytest.fixture(scope="module")
def unet():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return ConditionalUnet1D(2, 10, 8, (8, 16), 3).requires_grad_(False)


@pytest.fixture
def saved(unet, tmp_path):
    def saved(statistics="processors", steps=(), **changes):
        (folder := tmp_path / "theirs").mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG | changes))
        tensors = {
            "diffusion.unet."
            + re.sub(r"blocks\.(\d)", lambda n: f"conv{int(n[1]) + 1}", key.replace(".conv.", ".")): each
            for key, each in unet.state_dict().items()
        }
        if statistics == "model":
            tensors |= {
                "normalize_inputs.buffer_observation_state.mean": MEAN,
                "normalize_inputs.buffer_observation_state.std": STD,
            }
            tensors |= {"unnormalize_outputs.buffer_action.min": LOW, "unnormalize_outputs.buffer_action.max": HIGH}
        for side, name in [("pre", "normalizer"), ("post", "unnormalizer")] * (statistics == "processors"):
            file = f"policy_{side}processor_step_0_{name}_processor.safetensors"
            save_file(
                {f"{STATE}.mean": MEAN, f"{STATE}.std": STD, "action.min": LOW, "action.max": HIGH}, folder / file
            )
            config = {"norm_map": CONFIG["normalization_mapping"]}
            step = {"registry_name": f"{name}_processor", "config": config, "state_file": file}
            (folder / f"policy_{side}processor.json").write_text(json.dumps({"steps": [*steps, step]}))
        save_file(tensors, folder / "model.safetensors")
        return folder

    return saved


def assert_as_diffusers(policy, unet):
    state, scene = torch.arange(10.0).sin().reshape(1, 2, 5).split([2, 3], -1)
    scheduler = DDIMScheduler(20, 0.01, 0.3, "linear")
    scheduler.set_timesteps(3)
    sample = torch.tensor(np.random.default_rng(5).standard_normal((1, 8, 2), dtype=np.float32))
    for time in scheduler.timesteps:
        noise = unet(sample, time, torch.cat([(state - MEAN) / STD, scene], -1).flatten(1))
        sample = scheduler.step(noise, time, sample).prev_sample
    expected = LOW + (HIGH - LOW) * (sample[:, 1:5] + 1) / 2
    np.testing.assert_allclose(policy.predict({STATE: state, SCENE: scene}, seed=5), expected, atol=1e-4)


@pytest.mark.parametrize("statistics", ["model", "processors"])
def test_the_chunk_is_that_of_diffusers_scheduler(statistics, saved, unet, command):
    assert command("import-checkpoint", saved(statistics), "--out", "ours").status == 0
    assert_as_diffusers(policy := diffusion_policy.load("ours"), unet)
    assert (policy.spec.action.low, policy.spec.action.high) == ((-4, 1), (2, 9))


def test_from_the_hub_only_what_is_needed_is_fetched(saved, unet, hub, files_in, command):
    hub.routes, wanted = ("/api/models", ""), files_in(saved())
    hub.files |= wanted | {"training_state.pth": b"a pickle", "train_config.json": b"{}"}
    assert "import-checkpoint someone/push" in command("eval", "someone/push").err and hub.fetched == {"config.json"}
    assert command("import-checkpoint", "someone/push").status == 0 and hub.fetched == wanted.keys()
    assert_as_diffusers(diffusion_policy.load("runs/imported-push"), unet)


def test_with_its_data_it_is_evaluated_and_fine_tuned(saved, write_demos, command, blank_plots):
    random = np.random.default_rng(0)
    sizes = {STATE: 2, SCENE: 3, "action": 2}
    data = write_demos([{name: random.random((12, size), np.float32) for name, size in sizes.items()}] * 2, fps=15)
    assert command("import-checkpoint", saved(), "--data", data, "--out", "ours").status == 0
    before = diffusion_policy.load("ours")
    assert before.spec.control_hz == 15 and before.spec.action.change
    assert diffusion_policy.evaluate_on_data("ours", data, progress=False)
    after = diffusion_policy.train(data, init="ours", steps=1, batch_size=2, progress=False).policy
    old, new = (each.network.state_dict() for each in (before, after))
    changed = [key for key in old if not torch.equal(old[key], new[key])]
    assert changed and all(key.startswith("denoiser.") for key in changed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "act"}, "of type 'act'"),
        ({"horizon": "long"}, "not valid.*horizon"),
        ({"input_shapes": {}}, "so early"),
        ({"clip_sample_range": 2}, "clip_sample_range is 2"),
        ({"beta_schedule": "other"}, "act differently.*beta_schedule"),
        (CAMERA | {"vision_backbone": "resnet50"}, "'resnet50'"),
        (CAMERA | {"crop_shape": [70, 70]}, "does not fit"),
        ({"down_dims": [8, 24]}, "with shape"),
        ({"statistics": None}, "has no statistics"),
        ({"statistics": "model", "normalization_mapping": {"STATE": "MIN_MAX"}}, "scale observation.state by MIN_MAX"),
        ({"steps": [{"registry_name": "relative_actions_processor"}]}, "further step, relative_actions_processor"),
        ({"steps": [{"class": "os.system"}]}, "further step, a class of its own"),
    ],
)
def test_what_cannot_be_matched_is_refused(changes, message, saved, command, tmp_path):
    done = command("import-checkpoint", saved(**changes), "--out", "ours")
    assert done.status == 2 and re.search(message, done.err) and not (tmp_path / "ours").exists()


def test_a_notebooks_flags_and_lerobots_folder_are_not_mixed_up(saved, command):
    folder = saved()
    assert "decides --pred-horizon" in command("import-checkpoint", folder, "--pred-horizon", 8).err
    assert "Convert it first" in command("eval", folder).err
    (folder / "config.json").unlink()
    assert "holds no config.json" in command("import-checkpoint", folder).err
    assert "--data" in command("import-checkpoint", folder / "model.safetensors").err
