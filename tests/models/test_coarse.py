import torch

from diffusion_policy.models.objectives import TIME_SCALE, CoarseFlow


def best_denoiser(sample, time, _condition):
    """The exact posterior mean, for actions that are -1 or 1 with a spread of 0.2 about each."""
    if (t := float(time) / TIME_SCALE) == 0:
        return torch.zeros_like(sample)
    mixed, variance = sample / t, (1 - t) ** 2 + (0.2 * t) ** 2
    way = torch.tanh(t * mixed / variance)
    return way + 0.2**2 * t / variance * (mixed - t * way)


def test_settling_keeps_each_way_and_draws_its_samples_together():
    noise = torch.randn(4000, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    plain = CoarseFlow(last_time=0.7).sampled(steps=4).make_sampler()(best_denoiser, noise, noise)
    settled = CoarseFlow(last_time=0.7, settling=0.5).sampled(steps=8).make_sampler()(best_denoiser, noise, noise)
    assert torch.equal(plain.sign(), settled.sign())
    assert 0.45 < (settled > 0).float().mean() < 0.55
    assert settled.abs().std() < plain.abs().std() / 3
