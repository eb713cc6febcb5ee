"""The presets, and the three layers of a run's settings: the preset's, then what the data decides, then the user's."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from diffusion_policy import kinds
from diffusion_policy.configs import require_known, with_changes
from diffusion_policy.errors import SettingsError
from diffusion_policy.spec import DEFAULT_SIDE, MAX_HORIZON
from diffusion_policy.training.recipes.settings import BUDGETS, HORIZONS, Settings

log = logging.getLogger(__name__)


Values = dict[str, Any]
T = TypeVar("T")
PART_SETTINGS = ("image_size", "crop_ratio", "colour_jitter", "sampler", "sampling_steps")
"""Settings that are copied into every part that has a field of the same name."""
FIXED = ("kind", "features")
"""Fields that `--set` cannot change, because `--encoder` and `--observe` choose them."""


@dataclass(frozen=True)
class Preset:
    """A named recipe. A run folder stores only the name."""

    changes: Values
    """The changes to the default settings. A name with a dot is a field of a part, as for `--set`."""
    scales_with_data: bool = False
    """Whether the budget, the sizes, the chunk and the noise are chosen from the data, by `choose_for_arm`."""
    arm_parts: bool = False
    """Whether to add a proprioception encoder, offsets that skip untracked dimensions, and `with_arm_parts`' parts."""
    shards_batches: bool = False
    """Whether each CPU core may train on its own shard of a batch, if all the networks are small."""


# Changes to Push-T's presets without the body's frame. Eight actions of an unknown robot may not fit into one token.
END_TO_END: Values = {"compact.token_steps": 4, "compact.kernel_size": 3, "flow.sampling_steps": 4, "motion": True}
END_TO_END |= {"batch_size": 256, "learning_rate": 6e-3}
# Every window passes through the encoder, so batches shrink, and random crops keep it from memorising frames.
END_TO_END_CAMERAS: Values = {"batch_size": 64, "noise_draws": 4, "compact.channels": 48, "crop_ratio": 0.92}

# For any robot. `training/recipes/arm.py` adds the sizes, the chunk and the noise.
_ARM: Values = {
    "minutes": 2,
    "encoder": "hand",
    "hand.landmarks": 160,
    "encoder.spans": (0.4,),
    "colour_jitter": 0.25,
    "motion": False,  # Given velocities, a policy learns to extrapolate its motion and ignore the cameras.
    "blur_state": False,
    "condition.layers": 2,
    "denoiser": "mlp",
    "mlp.muon": True,
    "displacement": 0.15,
    "objective": "coarse",
    "coarse.last_time": 0.36,
    "coarse.settling": 0.33,
    "batch_size": 32,
    "noise_draws": 4,
    "muon_rows": 48,
    "muon_steps": 3,
    "learning_rate": 4e-3,
    "warmup_steps": 30,
    "holdout_windows": 256,
    "rollouts": 8,
    "checks": 1,
    "frames_in_memory_gb": 1.0,
}

# For real scenes. Each window passes through a ResNet, so several noise draws share that pass.
_CAMERA: Values = {
    "minutes": 30,
    "encoder": "pretrained",
    "encoder.keypoints": 32,
    "image_size": DEFAULT_SIDE,
    "crop_ratio": 0.9,
    "colour_jitter": 0.3,
    "motion": True,
    "batch_size": 32,
    "noise_draws": 4,
    "muon_steps": 3,
    "holdout_windows": 128,
    "rollouts": 16,
    "frames_in_memory_gb": 0.5,  # The ResNets need the memory, and are so slow that streaming adds no time.
}

# The tutorial's pipeline with small networks. Muon and mirror augmentation make up for their size.
_CLASSIC: Values = {
    "minutes": 30,
    "image_size": DEFAULT_SIDE,
    "relative_actions": False,
    "prefix": False,
    "denoiser": "unet",
    "denoiser.time_size": 64,
    "objective": "noise",
    "holdout_windows": 256,
}

# As published, in eager float32. A rollout takes minutes on a CPU, so there are none unless they are asked for.
_NOTEBOOK: Values = {
    "epochs": 100,
    "encoder": "resnet18",
    "resnet18.keypoints": 0,
    "encoder.latest_frame_only": False,
    "relative_points": False,
    "relative_actions": False,
    "prefix": False,
    "condition.layers": 0,
    "condition.by_step": True,
    "denoiser": "unet",
    "denoiser.widths": (256, 512, 1024),
    "denoiser.kernel_size": 5,
    "denoiser.time_size": 256,
    "objective": "noise",
    "noise_draws": 1,
    "symmetry": False,
    "trim_idle": False,
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "betas": (0.9, 0.999),
    "weight_decay": 1e-6,
    "max_grad_norm": 0,
    "warmup_steps": 500,
    "schedule": "cosine",
    "ema_power": 0.75,
    "holdout": 0,
    "holdout_windows": 32,
    "rollouts": 0,
    "precision": "float32",
}
_PAPER: Values = {
    "epochs": 3000,
    "encoder.keypoints": 32,
    "resnet18.levels": "signed",
    "crop_ratio": 84 / 96,
    "denoiser.widths": (512, 1024, 2048),
    "denoiser.time_size": 128,
    "betas": (0.95, 0.999),
    "max_episodes": 90,
    "holdout": 0.02,
}

PRESETS = {name: Preset(changes) for name, changes in kinds.find("bundles", "presets").items()} | {
    "arm": Preset(_ARM, scales_with_data=True, arm_parts=True, shards_batches=True),
    "camera": Preset(_CAMERA),
    "classic": Preset(_CLASSIC),
    "notebook": Preset(_NOTEBOOK),
    "paper": Preset(_NOTEBOOK | _PAPER),
}
_FROM_DATA = {"preset", "blur_state", "stored_share", "stored_blur", "stored_decay", "feature_noise", *HORIZONS}
AUTOMATIC = _FROM_DATA.union(END_TO_END, END_TO_END_CAMERAS, *(preset.changes for preset in PRESETS.values()))
"""The settings that the preset or the data decides, unless the user does."""


def preset_values(name: object) -> Values:
    if name not in list(PRESETS):
        raise SettingsError(f"There is no preset {name!r}. Use one of {', '.join(PRESETS)}.")
    return {"preset": name, **PRESETS[str(name)].changes}


def _fitting_horizons(given: Mapping[str, Any]) -> dict[str, int]:
    """Adjust the horizons that the user left out, as far as the given ones require."""
    observed, predicted, executed = (given.get(name, getattr(Settings, name)) for name in HORIZONS)
    if not all(type(each) is int for each in (observed, predicted, executed)):
        return {}  # The settings' own check names the mistake.
    if "pred_horizon" not in given:
        return {"pred_horizon": min(max(predicted, observed - 1 + executed), MAX_HORIZON)}
    return {"action_horizon": max(1, min(executed, predicted - observed + 1))}


def _as_flags(values: Mapping[str, Any]) -> str:
    flags = [f"--{name.replace('_', '-')} {value}" for name, value in values.items() if "." not in name]
    fields = [f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in values.items() if "." in name]
    if len(values) == 1 and flags and flags[0].endswith(" True"):
        return f"{flags[0].removesuffix('True')}False turns it off"
    return " ".join([*flags, "--set", *fields] if fields else flags)


class Choices:
    """A run's settings while they are being decided. What the user gave always wins."""

    def __init__(self, given: Mapping[str, Any], preset: str = "fast") -> None:
        """`given` holds the user's settings, where None means automatic. A budget in it replaces the preset's."""
        self.given = {name: value for name, value in given.items() if value is not None}
        if self.given.keys() & BUDGETS:
            self.given = dict.fromkeys(BUDGETS) | self.given
        self.values = preset_values(self.given.get("preset", preset))
        self.preset = PRESETS[self.values["preset"]]
        self.values |= _fitting_horizons(self.given)
        if self.given.get("keep_checkpoints"):
            self.values["checks"] = Settings.checks  # A preset's single check would keep only the final policy.
        self.given |= self.settings().set
        self.keeps_parts = False
        """Whether the policy's parts already exist, as in fine-tuning, so that nothing is chosen for them."""

    def settings(self) -> Settings:
        values = {name: value for name, value in self.values.items() if "." not in name}
        return with_changes(
            Settings(), values | {k: v for k, v in self.given.items() if k not in self.given.get("set", ())}
        )

    def choose(self, reason: str, values: Mapping[str, Any]) -> None:
        """Apply the `values` that the user has not set, and log `reason` with the equivalent flags."""
        fresh = {name: value for name, value in values.items() if name not in self.given}
        if self.keeps_parts:
            fresh = {name: value for name, value in fresh.items() if "." not in name and name not in PART_SETTINGS}
        self.values = {name: value for name, value in self.values.items() if name not in fresh} | fresh
        if fresh:
            log.info("%s (%s).", reason, _as_flags(fresh))

    def fill(self, part: T, role: str, *, given_only: bool = False) -> T:
        """Return the config `part` with the settings for its role (`denoiser.widths`) or kind (`unet.widths`)."""
        changes, owners = {}, (role, getattr(part, "kind", role))
        for address, value in [*({} if given_only else self.values).items(), *self.given.items()]:
            owner, _, name = address.rpartition(".")
            if (owner in owners or address in PART_SETTINGS) and name in vars(part).keys() - FIXED:
                changes[name] = value
        return with_changes(part, changes, f"{role}.")

    def require_used(self, parts: list[tuple[str, Any]]) -> None:
        """Check that each `--set` names a field of one of the `parts`, which are pairs of a role and a config."""
        owned = [(owner, part) for role, part in parts for owner in (role, getattr(part, "kind", role))]
        addresses = [f"{owner}.{name}" for owner, part in owned for name in vars(part) if name not in FIXED]
        require_known(self.given.get("set", ()), addresses, " in this policy's parts")
