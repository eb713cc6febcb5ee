"""Code that only a GPU would run, run here on the CPU in training mode and compared by value.

The branches of BatchNorm, of precision and of copies are in `tests/models/test_devices.py`.
"""

import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional

import diffusion_policy
from diffusion_policy.encoders.hand.following import BumpEstimator
from diffusion_policy.encoders.hand.views import CropEncoder, Jitter
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.setup import prepare

SIDE = 32


@pytest.fixture
def leave_the_cpu(monkeypatch):
    """After a call, tensors deny that they are on a CPU, so code that asks them takes its other branch."""
    return lambda: monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


@pytest.mark.parametrize(("span", "pixels"), [(0.4, 32), (1.125, 16)])
def test_both_samplers_give_the_same_training_views(leave_the_cpu, span, pixels):
    coarse = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    frames = torch.from_numpy(np.stack([cv2.resize(each, (96, 72)) for each in coarse]))
    view, centres = CropEncoder(96, span, pixels, 8, 2), torch.tensor([[48, 36], [0, 0], [90, 20], [30.5, 70]])

    def views():
        torch.manual_seed(0)
        return view.crop(frames, centres, Jitter.draw(frames, 0.25))

    on_cpu = views()
    leave_the_cpu()
    elsewhere = views()
    assert not torch.equal(elsewhere, on_cpu)  # Only the CPU's sampler rounds to bytes.
    torch.testing.assert_close(elsewhere, on_cpu, atol=0.02, rtol=0)
    assert (elsewhere - view.crop(frames, centres, None)).abs().mean() < 0.1  # Inference sees the same levels.


def test_landmarks_read_beyond_the_frame_as_border_padding_does():
    torch.manual_seed(0)
    stage, blurred, pixels = BumpEstimator((20, 30), 4).fine, torch.rand(2, 7, 9), 30 * torch.randn(2, 1, 50, 2)
    padded = functional.grid_sample(blurred[:, None], pixels * stage.to_grid - 1, "bilinear", "border", True)
    torch.testing.assert_close(stage._at(blurred, pixels), padded[:, 0])


def pointing(count, seed):
    """Episodes whose action is the place of a square that only the camera shows."""
    generator, episodes = np.random.default_rng(seed), []
    for place in generator.uniform(-1, 1, (count, 2)).astype(np.float32):
        frame, (x, y) = np.full((SIDE, SIDE, 3), 60, np.uint8), np.round(16 + 11 * place).astype(int)
        frame[y - 3 : y + 3, x - 3 : x + 3] = (250, 120, 30)
        states = generator.normal(size=(6, 2)).astype(np.float32)
        episodes.append({"camera": np.stack([frame] * 6), "q": states, "action": np.stack([place] * 6)})
    return episodes


@pytest.fixture(scope="module")
def pointing_settings(write_demos):
    sizes = {"hand.hands": 0, "hand.whole_size": 16, "hand.channels": 16, "hand.keypoints": 4}
    horizons = {"obs_horizon": 1, "pred_horizon": 2, "action_horizon": 1}
    return {"data": str(write_demos(pointing(60, 0))), "set": sizes, "trim_idle": False, "threads": 1, **horizons}


def test_a_policy_that_learns_through_the_gpus_branches_sees(leave_the_cpu, pointing_settings, tmp_path, blank_plots):
    leave_the_cpu()
    run = diffusion_policy.train(**pointing_settings, steps=120, out=tmp_path, device="cpu", progress=False)
    unseen = pointing(32, 1)
    history = {name: np.stack([episode[name][:1] for episode in unseen]) for name in ("camera", "q")}
    places = np.stack([episode["action"][:1] for episode in unseen])
    assert np.abs(run.policy.predict(history, seed=0) - places).mean() < 0.15  # A blind policy is 0.5 off.


def test_an_update_on_a_device_reads_nothing_back_and_copies_nothing_there(pointing_settings, monkeypatch):
    """A meta tensor has no values, so what would make a GPU wait raises instead."""
    adamw, to, copied = torch.optim.AdamW, torch.Tensor.to, []
    monkeypatch.setattr(torch.optim, "AdamW", lambda *args, fused, **options: adamw(*args, **options))
    learner, _ = prepare(pointing_settings | {"batch_size": 4}, ProcessGroup(torch.device("meta")))
    assert learner.transforms
    learner.update(0, 1e-3)

    def watched(tensor, *arguments, **options):
        if (result := to(tensor, *arguments, **options)).device != tensor.device:
            copied.append(tensor.shape)
        return result

    monkeypatch.setattr(torch.Tensor, "to", watched)
    assert learner.update(1, 1e-3)["loss"].is_meta and not copied


def test_the_fused_optimiser_of_a_gpu_takes_the_same_steps(pointing_settings, monkeypatch):
    def trained():
        settings = pointing_settings | {"optimizer": "adamw", "precision": "float32", "batch_size": 4}
        learner, _ = prepare(settings, ProcessGroup(torch.device("cpu")))
        losses = [float(learner.update(step, 1e-2)["loss"]) for step in range(4)]
        return learner.step.optimizers[0].defaults["fused"], losses

    fused, on_cpu = trained()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    assert not fused and trained() == (True, pytest.approx(on_cpu, rel=1e-3))
