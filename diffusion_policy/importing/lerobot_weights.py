"""LeRobot's tensors under our keys."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from diffusion_policy.importing.lerobot_statistics import BUFFERS

_UNET = r"^diffusion\.unet\.(?:_orig_mod\.)?"
_RESNET = r"^(encoders\.1\.backbones\.\d+)\."
_RENAMES = [
    (_UNET + r"((?:down|up)_modules\.\d+\.2)\.", r"denoiser.\1.conv."),
    (_UNET, "denoiser."),
    (r"^(denoiser\..*)\.conv1\.", r"\1.blocks.0."),
    (r"^(denoiser\..*)\.conv2\.", r"\1.blocks.1."),
    (r"^diffusion\.rgb_encoder\.(?=\d)", "encoders.1.backbones."),
    (r"^diffusion\.rgb_encoder\.", "encoders.1.backbones.0."),
    (_RESNET + r"backbone\.0\.", r"\1.conv1."),
    (_RESNET + r"backbone\.1\.", r"\1.bn1."),
    *[(_RESNET + rf"backbone\.{3 + layer}\.", rf"\1.layer{layer}.") for layer in (1, 2, 3, 4)],
    (_RESNET + r"pool\.nets\.", r"\1.head.0.heat."),
    (_RESNET + r"out\.", r"\1.head.1."),
]


def our_weights(tensors: Mapping[str, Tensor], *, film_scales: bool) -> dict[str, Tensor]:
    """Of the networks alone. The cameras are the second encoder, after the state."""
    ours = {}
    for key, value in tensors.items():
        if key.startswith(BUFFERS) or key.endswith(".pool.pos_grid"):
            continue
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        if ".cond_encoder." in key and not film_scales:  # Ours always scales, so it does so by a constant 1.
            value = torch.cat([torch.full_like(value, key.endswith(".bias")), value])
        ours[key] = value
    return ours
