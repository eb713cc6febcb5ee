"""Three layers of settings: the preset's, over them what was derived from the data, and over both the user's."""

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from diffusion_policy.configs import require_known, with_changes
from diffusion_policy.spec import MAX_HORIZON
from diffusion_policy.training.recipes.presets import preset_values
from diffusion_policy.training.recipes.settings import BUDGETS, HORIZONS, Settings

log = logging.getLogger(__name__)

T = TypeVar("T")
PART_SETTINGS = ("image_size", "crop_ratio", "colour_jitter", "sampler", "sampling_steps")
"""These reach each part that has a field of their name."""
FIXED = ("kind", "features")
"""Other flags choose these: `--encoder` and `--observe`."""


def _fitting_horizons(given: Mapping[str, Any]) -> dict[str, int]:
    """The horizons that were left out, changed as far as those that were given need."""
    observed, predicted, executed = (given.get(name, getattr(Settings, name)) for name in HORIZONS)
    if not all(type(each) is int for each in (observed, predicted, executed)):
        return {}  # The settings' own check names the mistake.
    if "pred_horizon" not in given:
        return {"pred_horizon": min(max(predicted, observed - 1 + executed), MAX_HORIZON)}
    return {"action_horizon": max(1, min(executed, predicted - observed + 1))}


class Choices:
    def __init__(self, given: Mapping[str, Any], preset: str = "fast") -> None:
        """A setting of None is automatic. Any budget replaces the preset's."""
        self.given = {name: value for name, value in given.items() if value is not None}
        if self.given.keys() & BUDGETS:
            self.given = dict.fromkeys(BUDGETS) | self.given
        self.values = preset_values(self.given.get("preset", preset))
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
        fresh = {name: value for name, value in values.items() if name not in self.given}
        if self.keeps_parts:
            fresh = {name: value for name, value in fresh.items() if "." not in name and name not in PART_SETTINGS}
        self.values = {name: value for name, value in self.values.items() if name not in fresh} | fresh
        if fresh:
            log.info("%s: %s.", reason, ", ".join(f"{name} {value}" for name, value in fresh.items()))

    def fill(self, part: T, role: str, *, given_only: bool = False) -> T:
        """`part` with what is set for its role, such as `denoiser.widths`, or for its kind, such as `unet.widths`."""
        changes, owners = {}, (role, getattr(part, "kind", role))
        for address, value in [*({} if given_only else self.values).items(), *self.given.items()]:
            owner, _, name = address.rpartition(".")
            if (owner in owners or address in PART_SETTINGS) and name in vars(part).keys() - FIXED:
                changes[name] = value
        return with_changes(part, changes, f"{role}.")

    def require_used(self, parts: list[tuple[str, Any]]) -> None:
        """`parts` are each with their role."""
        owned = [(owner, part) for role, part in parts for owner in (role, getattr(part, "kind", role))]
        addresses = [f"{owner}.{name}" for owner, part in owned for name in vars(part) if name not in FIXED]
        require_known(self.given.get("set", ()), addresses, " in this policy's parts")
