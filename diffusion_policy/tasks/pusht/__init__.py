"""All code specific to Push-T, including its own encoders and codecs. Other modules find it through `kinds`.

This module names its datasets, policies and presets. `--help` imports it, so it imports no torch.
"""

import logging
import os
from pathlib import Path

from diffusion_policy.errors import DataError
from diffusion_policy.spec import DEFAULT_SIDE
from pusht_data import DEMONSTRATIONS, POLICIES

__all__ = ["POLICIES", "PRESETS", "bundled_data", "human_data"]

log = logging.getLogger(__name__)

HUMAN_URL = "https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip"
HUMAN_DIGEST = "f725260aa9c2b1622f2da198c87038400811f470e4ded4ff40351a4719b844c2"
"""The hash of the arrays and not of the zip, so that any packing of the same demonstrations passes."""

_FAST = {
    "minutes": 3,
    "body_frame": True,
    "image_size": DEFAULT_SIDE,
    "condition.width": 128,
    "denoiser.widths": (64, 64),
    "compact.token_steps": 8,
    "compact.kernel_size": 1,
    "flow.sampling_steps": 2,
    "batch_size": 1024,
    "noise_draws": 1,
    "muon_steps": 3,
    "learning_rate": 1e-2,
    "rollouts": 64,
}
_BEST = {"minutes": 15, "condition.width": 192, "body.locator_width": 48, "holdout": 0.01, "rollouts": 128}
PRESETS = {"fast": _FAST, "state": _FAST | {"encoder": "none"}, "best": _FAST | _BEST}
"""Training presets that predict actions in the pushed block's frame. On any other task they train end to end."""


def bundled_data(name: str) -> Path:
    log.info("%s holds rollouts of our own policy. For the human demonstrations: --data pusht-human", name)
    return DEMONSTRATIONS


def human_data(name: str) -> Path:
    from diffusion_policy.datasets.download import digest, fetch_zarr
    from diffusion_policy.datasets.source import EpisodeSource

    def verify(source: EpisodeSource) -> None:
        if digest(source, ("action", "state", "img")) != HUMAN_DIGEST:
            raise DataError("Its arrays are not those of the published demonstrations.")

    return fetch_zarr(os.environ.get("DIFFUSION_POLICY_PUSHT_URL", HUMAN_URL), f"{name}.zip", verify)
