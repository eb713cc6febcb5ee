import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from diffusion_policy.models.ddpm import GaussianSampler, NoisePrediction, VelocityPrediction, schedule
from diffusion_policy.models.objectives import TIME_SCALE, EulerSampler, Flow

MEAN, SPREAD = 0.4, 0.5


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("steps", [10, 100])
@pytest.mark.parametrize("predicts_noise", [True, False], ids=["noise", "velocity"])
@pytest.mark.parametrize("peer", [DDPMScheduler, DDIMScheduler])
def test_sampling_equals_diffusers_given_the_same_noise(peer, predicts_noise, steps, clip):
    def denoiser(x, time, condition):
        return 0.9 * x + 0.1 * torch.sin(x + time / 10)

    scheduler = peer(
        num_train_timesteps=100,
        beta_schedule="squaredcos_cap_v2",
        clip_sample=clip,
        prediction_type="epsilon" if predicts_noise else "v_prediction",
        timestep_spacing="leading" if predicts_noise else "trailing",
    )
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(0)
    expected = torch.randn(3, 4, 2, generator=generator)
    for time in scheduler.timesteps:
        expected = scheduler.step(denoiser(expected, time, None), time, expected, generator=generator).prev_sample

    diffusion = (NoisePrediction if predicts_noise else VelocityPrediction)(clip=clip)
    sampler = GaussianSampler(diffusion, steps, stochastic=peer is DDPMScheduler)
    generator.manual_seed(0)
    noise = torch.stack([torch.randn(3, 4, 2, generator=generator) for _ in range(sampler.draws)], 1)
    torch.testing.assert_close(sampler(denoiser, None, noise), expected, atol=2e-3, rtol=2e-3)


def posterior(x, signal, spread):
    """The expected data and noise behind x = signal * data + spread * noise, for normal data."""
    surprise = (x - signal * MEAN) / ((signal * SPREAD) ** 2 + spread**2)
    return MEAN + signal * SPREAD**2 * surprise, spread * surprise


def ideal(name):
    """An objective, and the denoiser that minimises it."""
    if name == "flow":

        def velocity(x, time, condition):
            t = time[:, None, None] / TIME_SCALE
            clean, noise = posterior(x, t, 1 - t)
            return clean - noise

        return Flow(), velocity
    diffusion = (NoisePrediction if name == "noise" else VelocityPrediction)(clip=False)

    def denoiser(x, time, condition):
        kept = schedule(100).alphas_cumprod.to(x.dtype)[time.long(), None, None]
        clean, noise = posterior(x, kept.sqrt(), (1 - kept).sqrt())
        return noise if name == "noise" else kept.sqrt() * noise - (1 - kept).sqrt() * clean

    return diffusion, denoiser


@pytest.mark.parametrize(
    ("name", "stochastic"),
    [("flow", False), ("noise", False), ("noise", True), ("velocity", False), ("velocity", True)],
)
@pytest.mark.parametrize("steps", [70, 100])
def test_the_ideal_denoiser_gives_back_the_distribution(name, stochastic, steps):
    objective, denoiser = ideal(name)
    sampler = EulerSampler(steps) if name == "flow" else GaussianSampler(objective, steps, stochastic=stochastic)
    torch.manual_seed(0)
    samples = sampler(denoiser, None, torch.randn(500, sampler.draws, 4, 2).double())
    assert samples.mean().item() == pytest.approx(MEAN, abs=0.03)
    assert samples.std().item() == pytest.approx(SPREAD, rel=0.08)


@pytest.mark.parametrize("name", ["flow", "noise", "velocity"])
def test_training_aims_at_the_denoiser_that_sampling_needs(name):
    objective, denoiser = ideal(name)
    torch.manual_seed(0)
    clean, noise = MEAN + SPREAD * torch.randn(20_000, 2, 2), torch.randn(20_000, 2, 2)
    sample, time, target = objective.corrupt(clean, noise, torch.rand(20_000))
    assert time.min() < 1 and 99 <= time.max() <= 100
    # What the least-squares answer leaves over is uncorrelated with anything that it could see.
    residual = target - denoiser(sample, time, None)
    for seen in (1, sample, sample * time[:, None, None] / 100):
        assert abs((residual * seen).mean()) < 0.01
