"""The `--policy.*` flags."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from lerobot.configs import PreTrainedConfig

from diffusion_policy.errors import SettingsError


def refuse_training() -> NoReturn:
    raise SettingsError("LeRobot only runs this policy. Train it with: diffusion-policy train --init POLICY")


@PreTrainedConfig.register_subclass("dp")
@dataclass
class DPConfig(PreTrainedConfig):
    # Maps each of the policy's cameras to LeRobot's key for it.
    cameras: dict[str, str] = field(default_factory=dict)
    # Maps a vector to the robot's names for its entries, where the training data had other names or none.
    names: dict[str, list[str]] = field(default_factory=dict)
    # The joints' units, where the demonstrations or the robot do not show them: degrees, normalized or radians.
    units: str | None = None
    # Move at this fraction of the demonstrated speed.
    speed: float = 1.0
    # Plan again after this many steps, if that is to be sooner than in training.
    n_action_steps: int | None = None
    # Begin each episode by leading the robot slowly to the nearest demonstrated start.
    ease_in: bool | None = None
    # Record each episode as a trial in this folder.
    record: str | None = None
    # Get the plans from `diffusion-policy serve` at this address, ws://HOST:PORT.
    server: str | None = None
    # Further options of diffusion_policy.Controller, such as {"background": true}.
    controller: dict[str, Any] = field(default_factory=dict)
    # Fixes the noise. Without it, lerobot-eval uses each episode's own seed.
    seed: int | None = None
    # Set when the policy loads. LeRobot puts the joints in this order, in what it records too.
    action_feature_names: list[str] | None = None

    @property
    def controller_options(self) -> dict[str, Any]:
        flags = {"speed": self.speed, "action_horizon": self.n_action_steps, "ease_in": self.ease_in}
        return flags | {"record": self.record} | self.controller

    @property
    def observation_delta_indices(self) -> None:
        """The controller keeps the history."""

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def validate_features(self) -> None:
        """The policy checks its features itself, in `DPPolicy.meet`."""

    def get_optimizer_preset(self) -> NoReturn:
        refuse_training()

    def get_scheduler_preset(self) -> None:
        return None
