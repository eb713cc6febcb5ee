from dataclasses import replace

import pytest
import torch
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from torch import nn

from diffusion_policy.training.optimizers import Ema, Muon, ema_rate, learning_rate
from diffusion_policy.training.recipes.settings import Settings


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_moves_matrices_and_convolutions_as_torchs_does(dtype):
    torch.manual_seed(0)
    shapes = [(16, 48), (48, 16), (24, 24), (16, 16, 3), (48, 4, 2, 2)]
    ours = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    theirs = [nn.Parameter(torch.zeros(shape).flatten(1)) for shape in shapes]
    optimizers = Muon(ours, 0.01, 0.1, dtype), torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for mine, peer in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            peer.grad = mine.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, peer in zip(ours, theirs, strict=True):
        assert torch.cosine_similarity(mine.flatten(), peer.flatten(), 0) > 0.9
        assert 0.7 < mine.norm() / peer.norm() < 1.4


def test_muon_only_decays_a_matrix_whose_gradient_is_zero():
    weights = nn.Parameter(torch.ones(4, 8))
    weights.grad = torch.zeros(4, 8)
    Muon([weights], 0.1, 0.5, torch.float32).step()
    torch.testing.assert_close(weights.detach(), torch.full((4, 8), 0.95))


def test_the_average_warms_up_as_diffusers_does_and_covers_buffers():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).requires_grad_(False)
    live = [*network.parameters(), network[1].running_mean, network[1].running_var]
    tracked = [nn.Parameter(tensor) for tensor in live]  # They share memory with the network.
    average, peer = Ema(network), EMAModel(tracked, use_ema_warmup=True, power=0.75)
    for step in range(30):
        network(torch.randn(8, 3) + step)
        network[0].weight.add_(torch.randn(3, 3))
        average.update(ema_rate(step, 400, 0.75))
        peer.step(tracked)
    averaged = average.network
    ours = [*averaged.parameters(), averaged[1].running_mean, averaged[1].running_var]
    torch.testing.assert_close(ours, peer.shadow_params, atol=1e-4, rtol=1e-4)
    assert not averaged.training
    assert ema_rate(10**7, 400, 0.75) == pytest.approx(1 - peer.get_decay(10**7))


def test_the_default_average_starts_as_a_copy_and_settles_on_its_span():
    rates = [ema_rate(updates, 50, None) for updates in range(5000)]
    assert (rates[0], rates[-1]) == (1, 1 / 50)
    assert rates == sorted(rates, reverse=True)


def test_the_cosine_schedule_is_diffusers():
    settings = Settings(schedule="cosine", warmup_steps=500, learning_rate=1e-4)
    (peer,) = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 500, 4000).lr_lambdas
    for step in range(0, 4000, 25):
        # Our warm-up is one update ahead, so that the first is not wasted.
        tolerance = 1 / 500 if step < 500 else 1e-9
        assert learning_rate(settings, step, step / 4000) / 1e-4 == pytest.approx(peer(step), abs=tolerance)


@pytest.mark.parametrize("schedule", ["trapezoid", "cosine"])
def test_a_schedule_rises_to_the_peak_and_ends_near_zero(schedule):
    settings = Settings(schedule=schedule, warmup_steps=10, learning_rate=1.0)
    rates = [learning_rate(settings, step, step / 1000) for step in range(1000)]
    assert 0 < rates[0] < 0.11 and rates[10] == pytest.approx(1) and 0 < rates[-1] < 0.01
    assert rates[10:] == sorted(rates[10:], reverse=True)
    unfinished_warmup = replace(settings, warmup_steps=500)
    assert all(0 < learning_rate(unfinished_warmup, step, step / 20) < 0.05 for step in range(20))


def test_muon_on_blocks_of_rows_equals_muon_on_separate_matrices():
    torch.manual_seed(0)
    whole = nn.Parameter(torch.randn(12, 20))
    blocks = [nn.Parameter(each.clone()) for each in whole.detach().split(4)]
    together, apart = Muon([whole], 0.1, 0.05, torch.float32, block_rows=5), Muon(blocks, 0.1, 0.05, torch.float32)
    for _ in range(3):
        whole.grad = torch.randn(12, 20)
        for block, gradient in zip(blocks, whole.grad.split(4), strict=True):
            block.grad = gradient
        together.step()
        apart.step()
    torch.testing.assert_close(whole, torch.cat(blocks))
