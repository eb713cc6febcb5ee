"""Fitting a preset to the data. What the user set stays as it is."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from diffusion_policy.errors import SettingsError
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.tasks.task import Layout, Task
from diffusion_policy.training.presets import PRESETS, end_to_end, from_preset
from diffusion_policy.training.settings import Settings

log = logging.getLogger(__name__)

KEYPOINT_SETTINGS = ("keypoints", "encoder_width", "latest_frame_only", "signed_images", "relative_points")
FINE_TUNING_RATE = 0.3


def fit_recipe(settings: Settings, changes: Mapping[str, Any], layout: Layout, task: Task | None) -> Settings:
    cameras = any(view.feature.kind == "image" for view in layout.observations.values())
    if cameras and "preset" not in changes and not (task and task.scene):
        log.info("Choosing the camera preset, for cameras in an unknown scene. --preset fast is far quicker.")
        settings = from_preset({**changes, "preset": "camera"})
    if not cameras and "encoder" not in changes:
        settings = replace(settings, encoder="none")
    if "encoder_weights" in changes and settings.encoder != "pretrained":
        raise SettingsError("--encoder-weights needs the pretrained encoder. Add --preset camera, or leave it out.")
    settings = _fit_frame(settings, changes, layout, task)
    settings = _wide_enough(settings, changes, layout.action.feature.shape[0] + 3 * len(settings.rotations))
    return _linked_in_time(settings, changes)


def _fit_frame(settings: Settings, chosen: Collection[str], layout: Layout, task: Task | None) -> Settings:
    """Give up the body's frame where the task, the data or another setting rules it out."""
    if not (settings.body_frame or PRESETS[settings.preset].body_frame):
        return settings
    obstacles = {
        "it is turned off": not settings.body_frame,
        "no task declares a body": not (task and task.scene),
        "the features are not the task's own": not layout.planar or bool(settings.relative_to or settings.rotations),
        "the data does not hold the body's pose": not layout.body_pose,
        "it needs relative actions": not settings.relative_actions,
        "it takes no crop, jitter or ResNet": settings.encoder not in ("compact", "none")
        or settings.crop_ratio < 1
        or settings.colour_jitter > 0,
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    if obstacle is None:
        if settings.encoder != "none":
            log.info("A locator learns the body's pose from the recorded states. The policy itself sees no pose.")
        if unused := [name for name in KEYPOINT_SETTINGS if name in chosen]:
            log.warning("Without --no-body-frame, these have no effect: %s.", ", ".join(unused))
        return settings
    if settings.body_frame and "body_frame" in chosen:
        raise SettingsError(f"The body's frame cannot be used: {obstacle}. Leave out --body-frame.")
    settings = end_to_end(settings, chosen)
    budget = f", for {settings.minutes:g} minutes" if settings.minutes else ""
    log.info("The body's frame is not used: %s. Training with the end-to-end recipe%s.", obstacle, budget)
    return settings


def _linked_in_time(settings: Settings, chosen: Collection[str]) -> Settings:
    """With a kernel of 1, the compact UNet relates only the steps that share its deepest token."""
    reach = settings.token_steps * 2 ** (len(settings.widths) - 1)
    if (
        settings.kernel_size > 1
        or settings.denoiser == "transformer"
        or (settings.denoiser == "compact" and settings.pred_horizon <= reach)
    ):
        return settings
    if "kernel_size" in chosen:
        raise SettingsError(
            f"With a kernel size of 1 this denoiser cannot relate all {settings.pred_horizon} predicted steps. Use 3."
        )
    return replace(settings, kernel_size=3)


def _wide_enough(settings: Settings, changes: Mapping[str, Any], action_size: int) -> Settings:
    """The noise has to pass through the compact UNet whole, so a token must be wider than the actions in it."""
    needed = 8 * math.ceil(1.5 * action_size / 8)
    if settings.denoiser != "compact" or changes.keys() & {"widths", "token_steps"}:
        return settings
    if 1.5 * action_size * settings.token_steps <= settings.widths[0]:
        return settings
    return replace(settings, token_steps=1, widths=tuple(max(width, needed) for width in settings.widths))


def inherit(parent: PolicyConfig, changes: Mapping[str, Any]) -> Settings:
    """The settings for fine-tuning: the parent's networks, horizons and preset, at a lower learning rate."""
    trained = parent.training.get("settings")
    preset = trained.get("preset") if isinstance(trained, dict) else "notebook"
    settings = from_preset({"preset": preset if preset in list(PRESETS) else "fast", **changes})
    fixed = asdict(parent.model) | {
        name: getattr(parent.spec, name) for name in ("obs_horizon", "pred_horizon", "action_horizon")
    }
    for name in sorted(changes.keys() & {*fixed, "relative_to", "rotations", "observe", "action"}):
        if name not in fixed or getattr(settings, name) != fixed[name]:
            raise SettingsError(f"The policy in --init decides {name}. Leave it out, or train without --init.")
    if settings.body_frame and not parent.model.body_frame:
        settings = end_to_end(replace(settings, encoder=parent.model.encoder), changes)
    rate = changes.get("learning_rate", FINE_TUNING_RATE * settings.learning_rate)
    return replace(settings, **fixed, learning_rate=rate)
