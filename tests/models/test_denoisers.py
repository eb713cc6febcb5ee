import math

import pytest
import torch
from torch.nn import functional

from diffusion_policy import ConditionalUnet1D, UserError
from diffusion_policy.kinds import find


@pytest.mark.parametrize(("condition", "count"), [(10, 65_353_218), (1028, 79_947_266)])
def test_the_unet_has_the_published_parameter_count(condition, count):
    with torch.device("meta"):
        unet = ConditionalUnet1D(input_dim=2, global_cond_dim=condition)
    assert sum(parameter.numel() for parameter in unet.parameters()) == count


def test_the_unet_has_the_keys_of_the_tutorials_checkpoints():
    levels = ["down_modules.0", "down_modules.1", "down_modules.2", "mid_modules", "up_modules.0", "up_modules.1"]
    inside = ["blocks.0.block.0", "blocks.0.block.1", "blocks.1.block.0", "blocks.1.block.1", "cond_encoder.1"]
    layers = [f"{level}.{block}.{name}" for level in levels for block in (0, 1) for name in inside]
    layers += [f"{level}.0.residual_conv" for level in levels if level != "mid_modules"]
    layers += [f"{side}_modules.{level}.2.conv" for side in ("down", "up") for level in (0, 1)]
    layers += ["diffusion_step_encoder.1", "diffusion_step_encoder.3"]
    layers += ["final_conv.0.block.0", "final_conv.0.block.1", "final_conv.1"]
    with torch.device("meta"):
        keys = ConditionalUnet1D(2, 10).state_dict().keys()
    assert keys == {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}


def test_the_unet_computes_the_published_function_of_its_weights():
    torch.manual_seed(0)
    unet = ConditionalUnet1D(2, 3, diffusion_step_embed_dim=8, down_dims=(16, 32))
    weights, sample, features, step = unet.state_dict(), torch.randn(2, 8, 2), torch.randn(2, 3), torch.tensor([3, 90])

    def pair(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def stage(name, x):
        x = functional.conv1d(x, *pair(f"{name}.block.0"), padding=2)
        return functional.mish(functional.group_norm(x, 8, *pair(f"{name}.block.1")))

    def level(name, x):
        for block in (f"{name}.0", f"{name}.1"):
            film = functional.linear(functional.mish(condition), *pair(f"{block}.cond_encoder.1")).reshape(2, 2, -1, 1)
            y = stage(f"{block}.blocks.1", film[:, 0] * stage(f"{block}.blocks.0", x) + film[:, 1])
            x = y + (x if x.shape == y.shape else functional.conv1d(x, *pair(f"{block}.residual_conv")))
        return x

    phase = step[:, None] * torch.exp(-math.log(10_000) * torch.arange(4) / 3)
    hidden = functional.mish(
        functional.linear(torch.cat([phase.sin(), phase.cos()], 1), *pair("diffusion_step_encoder.1"))
    )
    condition = torch.cat([functional.linear(hidden, *pair("diffusion_step_encoder.3")), features], 1)
    x = functional.conv1d(level("down_modules.0", sample.mT), *pair("down_modules.0.2.conv"), stride=2, padding=1)
    skip = level("down_modules.1", x)
    x = level("up_modules.0", torch.cat([level("mid_modules", skip), skip], 1))
    x = functional.conv_transpose1d(x, *pair("up_modules.0.2.conv"), stride=2, padding=1)
    expected = functional.conv1d(stage("final_conv.0", x), *pair("final_conv.1")).mT
    torch.testing.assert_close(unet(sample, step, features), expected, atol=1e-4, rtol=0)


def test_the_unet_takes_the_step_as_a_number_or_a_tensor():
    unet, sample, condition = ConditionalUnet1D(2, 3, 8, (8, 16)), torch.randn(2, 4, 2), torch.randn(2, 3)
    expected = unet(sample=sample, timestep=torch.tensor([5, 5]), global_cond=condition)
    for step in (5, torch.tensor(5), torch.tensor([5.0])):
        torch.testing.assert_close(unet(sample, step, condition), expected)


@pytest.mark.parametrize("options", [{"kernel_size": 4}, {"down_dims": (12,)}, {"down_dims": ()}])
def test_an_impossible_unet_is_refused(options):
    with pytest.raises(UserError, match="odd kernel size"):
        ConditionalUnet1D(2, 3, **options)


@pytest.mark.parametrize("widths", [(16,), (16, 32), (16, 16, 32)])
@pytest.mark.parametrize("kind", ["compact", "unet"])
def test_any_horizon_works_and_rows_do_not_mix(kind, widths):
    torch.manual_seed(0)
    denoiser = find("denoisers", kind)(widths=widths).build(3, 16, 8, 1)
    for parameter in denoiser.eval().requires_grad_(False).parameters():
        parameter.normal_(std=0.2)  # An output layer that starts at zero would hide everything.
    time, condition = torch.tensor([10.0, 70.0]), torch.randn(2, 8)
    for horizon in (1, 2, 3, 7, 16, 18):
        sample = torch.randn(2, horizon, 3)
        output = denoiser(sample, time, condition)
        assert output.shape == sample.shape
        torch.testing.assert_close(denoiser(sample[1:], time[1:], condition[1:]), output[1:], atol=1e-3, rtol=1e-3)
        assert not torch.allclose(denoiser(sample, time.flip(0), condition), output)
        assert not torch.allclose(denoiser(sample, time, condition.flip(0)), output)
