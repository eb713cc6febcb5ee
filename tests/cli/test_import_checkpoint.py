import os
from collections import OrderedDict

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler

import diffusion_policy
from diffusion_policy import ConditionalUnet1D, get_data_stats, normalize_data, unnormalize_data
from diffusion_policy.encoders.resnet import ResNet18
from diffusion_policy.runtime.predictor import draw_noise


def as_the_notebook_acts(unet, condition, actions):
    """Run the notebook's inference loop, with diffusers' own scheduler."""
    scheduler = DDIMScheduler(100, beta_schedule="squaredcos_cap_v2", clip_sample=True)
    scheduler.set_timesteps(2)
    sample = torch.from_numpy(draw_noise(0, len(condition), (1, 16, 2))[:, 0])
    for time in scheduler.timesteps:
        sample = scheduler.step(unet(sample, time, condition), time, sample).prev_sample
    return unnormalize_data(sample.numpy(), get_data_stats(actions))[:, 1:9]


@pytest.mark.parametrize("kind", ["image", "state"])
@torch.no_grad()
def test_a_notebooks_policy_acts_as_it_did(kind, command, pusht_zarr, pusht_episodes, history, tmp_path):
    torch.manual_seed(0)
    states, actions = (np.concatenate([each[key] for each in pusht_episodes]) for key in ("state", "action"))
    history = {name: values[:2] for name, values in history.items()}
    if kind == "image":
        unet, encoder = ConditionalUnet1D(2, 1028), ResNet18()
        torch.save(torch.nn.ModuleDict({"vision_encoder": encoder, "noise_pred_net": unet}).state_dict(), "old.ckpt")
        features = encoder(torch.from_numpy(history["image"]).flatten(0, 1).permute(0, 3, 1, 2) / 255)
        position = torch.from_numpy(normalize_data(history["agent_pos"], get_data_stats(states[:, :2])))
        condition = torch.cat([features.unflatten(0, (2, 2)), position], -1).flatten(1)
    else:
        unet = ConditionalUnet1D(2, 10)
        torch.save(unet.state_dict(), "old.ckpt")
        condition = torch.from_numpy(normalize_data(history["state"], get_data_stats(states))).flatten(1)

    assert command("import-checkpoint", "old.ckpt", "--data", pusht_zarr).status == 0
    policy = diffusion_policy.load(tmp_path / "runs/imported-old", device="cpu")
    sample = torch.randn(2, 16, 2)
    assert torch.equal(policy.network.denoiser(sample, 40, condition), unet(sample, 40, condition))
    assert (policy.sampler, policy.sampling_steps) == ("ddpm", 100)
    chunks = policy.with_sampler("ddim", 2).predict(history, seed=0)
    np.testing.assert_allclose(chunks, as_the_notebook_acts(unet, condition, actions), atol=0.05)


def test_other_widths_and_a_longer_history_are_read_from_the_shapes(command, pusht_zarr):
    torch.save(ConditionalUnet1D(2, 15, 16, (8, 24), 3).state_dict(), "old.ckpt")
    assert command("import-checkpoint", "old.ckpt", "--data", pusht_zarr, "--out", "new").status == 0
    policy = diffusion_policy.load("new")
    assert (policy.spec.obs_horizon, policy.config.denoiser.widths) == (3, (8, 24))
    assert command("import-checkpoint", "old.ckpt", "--data", pusht_zarr, "--out", "new").status == 2


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda good: good | {"extra": MakesAFolder()}, "tensors alone"),
        (lambda good: good | {"epoch": 3}, "other than named"),
        (lambda good: list(good.values()), "other than named"),
        (lambda good: {"weight": torch.zeros(2)}, "does not hold"),
        (lambda good: OrderedDict(list(good.items())[:-1]), "lacks"),
        (lambda good: ConditionalUnet1D(2, 7, 16, (8,)).state_dict(), "7 features"),
        (None, "truncated"),
    ],
)
def test_anything_but_the_notebooks_tensors_is_refused(command, pusht_zarr, tmp_path, change, cause):
    good, file = ConditionalUnet1D(2, 10, 16, (8, 16)).state_dict(), tmp_path / "old.ckpt"
    torch.save(change(good) if change else good, file)
    if not change:
        file.write_bytes(file.read_bytes()[:5000])
    done = command("import-checkpoint", file, "--data", pusht_zarr)
    assert done.status == 2 and cause in done.err
    assert list(tmp_path.iterdir()) == [file]
