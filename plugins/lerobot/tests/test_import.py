"""Policies that LeRobot trained and saved give the same chunks here."""

import os

import numpy as np
import pytest
import safetensors
import torch
import trained_there as there
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import make_pre_post_processors
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from toy_arm import FPS, JOINTS

import diffusion_policy
from diffusion_policy.cli import main
from diffusion_policy.datasets.writer import write_episodes

DDIM = {"noise_scheduler_type": "DDIM", "num_inference_steps": 10}
BLIND = {"cameras": (), "scene": True}
VARIANTS = {
    "defaults, with BatchNorm and an encoder a camera": {"cameras": ("wrist", "front")},
    "GroupNorm, shared, with an odd crop and the scene's state": {
        "cameras": ("wrist", "front", "top"),
        "scene": True,
        "use_group_norm": True,
        "use_separate_rgb_encoder_per_camera": False,
        "crop_shape": (65, 85),
        **DDIM,
    },
    "resized and cropped": {"resize_shape": (70, 50), "crop_ratio": 0.9, "modes": {"VISUAL": "MIN_MAX"}, **DDIM},
    "enlarged, one step": {"shape": (20, 30), "resize_shape": (32, 80), "n_obs_steps": 1, **DDIM},
    "unscaled frames": {"modes": {"VISUAL": "IDENTITY"}, "crop_shape": (64, 64), "crop_is_random": False, **DDIM},
    "DDPM in steps that do not divide": BLIND | {"num_inference_steps": 16},
    "DDIM in steps that do not divide": BLIND | DDIM | {"num_inference_steps": 16},
    "mean and spread": BLIND | {"modes": dict.fromkeys(("STATE", "ENV", "ACTION"), "MEAN_STD")},
    "quantiles": BLIND | {"modes": {"STATE": "QUANTILE10", "ENV": "MIN_MAX", "ACTION": "QUANTILES"}},
    "unscaled": BLIND | {"modes": {"STATE": "IDENTITY", "ACTION": "IDENTITY"}},
    "the sample, unclipped": BLIND | DDIM | {"prediction_type": "sample", "clip_sample": False},
    "the sample, by DDPM": BLIND | {"prediction_type": "sample"},
    "linear betas": BLIND | {"beta_schedule": "linear", "beta_end": 0.1, "num_train_timesteps": 50},
    "another UNet": BLIND
    | {"use_film_scale_modulation": False, "n_groups": 4, "kernel_size": 3, "down_dims": (8, 16, 24), "n_obs_steps": 3},
}


def imported(source, out, *flags):
    assert main(["import-checkpoint", str(source), "--out", str(out), *map(str, flags)]) == 0
    return diffusion_policy.load(out)


def assert_same(policy, shown, expected, tolerance=1e-4):
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    print("Largest difference:", error := np.abs(policy.predict(shown, seed=there.SEED) - expected).max())
    assert error < tolerance


def trained(folder, config, change=lambda arrays: arrays):
    """Saves a policy. Returns a history, and LeRobot's chunk for it."""
    torch.manual_seed(0)
    policy, data, shown = DiffusionPolicy(config), change(there.made_up(config)), change(there.made_up(config, seed=1))
    before, after = make_pre_post_processors(config, dataset_stats=there.statistics(data))
    there.train(policy, data, before)
    for part in (policy, before, after):
        part.save_pretrained(folder)
    return shown, there.chunk(policy, shown, before, after)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_chunk_for_the_same_noise(variant, tmp_path):
    shown, expected = trained(tmp_path / "theirs", there.configured(**VARIANTS[variant]))
    assert_same(imported(tmp_path / "theirs", tmp_path / "ours"), shown, expected)


@pytest.mark.parametrize("mode", ["MIN_MAX", "MEAN_STD"])
@pytest.mark.parametrize("clip", [True, False])
def test_a_joint_that_never_moved(mode, clip, tmp_path):
    def parked(arrays):
        arrays["action"][..., 1] = arrays[there.STATE][..., 1] = 0.5
        return arrays

    config = there.configured(
        **BLIND, prediction_type="sample", clip_sample=clip, modes={"STATE": mode, "ACTION": mode}
    )
    shown, expected = trained(tmp_path / "theirs", config, parked)
    assert_same(imported(tmp_path / "theirs", tmp_path / "ours"), shown, expected)


def test_statistics_in_the_model_as_an_older_lerobot_saved_them(run_program, tmp_path):
    done = run_program("python", there.__file__, tmp_path, path=os.environ["OLD_LEROBOT"])
    assert done.returncode == 0, done.stderr
    with safetensors.safe_open(tmp_path / "theirs/model.safetensors", "pt") as file:
        assert "normalize_inputs.buffer_observation_state.min" in set(file.keys())
    shown = dict(np.load(tmp_path / "expected.npz"))
    assert_same(imported(tmp_path / "theirs", tmp_path / "ours"), shown, shown["chunk"])


def test_data_of_a_known_task_lets_it_be_rolled_out(tmp_path, monkeypatch):
    monkeypatch.setattr("diffusion_policy.tasks.pusht.task.PushT.max_steps", 8)
    config = there.configured(shape=(96, 96), **DDIM)
    config.input_features[there.STATE] = PolicyFeature(FeatureType.STATE, (2,))
    config.output_features["action"] = PolicyFeature(FeatureType.ACTION, (2,))
    trained(tmp_path / "theirs", config)
    places = np.random.default_rng(0).uniform(100, 400, (12, 2)).astype(np.float32)
    episode = {"observation.images.front": np.zeros((12, 96, 96, 3), np.uint8), there.STATE: places, "action": places}
    write_episodes(tmp_path / "demos.zarr", [episode], {})
    policy = imported(tmp_path / "theirs", tmp_path / "ours", "--data", tmp_path / "demos.zarr")
    result = diffusion_policy.evaluate(policy, 1, seed=50_000)
    assert result.mean_length == 8 and result.protocol["env_keys"][there.STATE] == "agent_pos"


@pytest.fixture(scope="module")
def whole_run(recorded, run_program, tmp_path_factory):
    """Of `lerobot-train`: the imported policy, a history, and LeRobot's chunk for it in degrees."""
    folder = tmp_path_factory.mktemp("whole")
    policy = {"type": "diffusion", "push_to_hub": "false", "device": "cpu", "pretrained_backbone_weights": "null"}
    policy |= {"horizon": 8, "n_action_steps": 4, "down_dims": "[16,32]", "resize_shape": "[40,44]", "crop_ratio": 0.9}
    policy |= {"noise_scheduler_type": "DDIM", "num_inference_steps": 3, "use_separate_rgb_encoder_per_camera": "false"}
    words = ["--dataset.repo_id=someone/toy", f"--dataset.root={recorded}", f"--output_dir={folder}/theirs"]
    words += ["--steps=3", "--batch_size=2", "--num_workers=0", *(f"--policy.{k}={v}" for k, v in policy.items())]
    done = run_program("lerobot-train", *words, "--trackio.enable=false")
    assert done.returncode == 0, done.stderr
    theirs = DiffusionPolicy.from_pretrained(saved := folder / "theirs/checkpoints/last/pretrained_model")
    shown = there.made_up(theirs.config)
    expected = there.chunk(theirs, shown, *make_pre_post_processors(theirs.config, saved))
    return imported(folder / "theirs", folder / "ours", "--data", recorded), shown, expected


def test_a_run_of_lerobot_train_gains_names_and_guards_from_its_data(whole_run):
    assert_same(*whole_run)
    spec = whole_run[0].spec
    assert (list(spec.action.names), spec.control_hz) == (JOINTS, FPS) and spec.action.change and all(spec.action.roles)


def test_it_is_evaluated(whole_run, recorded, tmp_path):
    assert (
        main(["eval", str(whole_run[0].folder), "--data", str(recorded), "--windows", "4", "--out", str(tmp_path)]) == 0
    )
    assert (tmp_path / "report.html").is_file()


def test_it_is_exported(whole_run, tmp_path):
    policy, shown, expected = whole_run
    assert_same(diffusion_policy.export(policy, tmp_path).policy, shown, expected, tolerance=0.01)


def test_it_is_served(whole_run):
    policy, shown, expected = whole_run
    with diffusion_policy.PolicyServer(policy.folder, port=0) as server, diffusion_policy.load(server.url) as remote:
        assert_same(remote, shown, expected)


def test_it_is_fine_tuned(whole_run, recorded, tmp_path):
    policy, shown, expected = whole_run
    run = diffusion_policy.train(recorded, init=policy.folder, steps=2, batch_size=2, out=tmp_path, progress=False)
    tuned = diffusion_policy.load(run.out).predict(shown, seed=there.SEED)
    assert 0 < np.abs(tuned - expected).mean() < 0.05 * expected.std()
