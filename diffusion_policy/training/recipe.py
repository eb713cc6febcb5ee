"""Fitting a preset to the data. What the user set stays as it is."""

import logging
from collections.abc import Collection
from dataclasses import replace

from diffusion_policy.errors import SettingsError
from diffusion_policy.tasks.task import Layout, Task
from diffusion_policy.training.presets import PRESETS, end_to_end
from diffusion_policy.training.settings import Settings

log = logging.getLogger(__name__)

KEYPOINT_SETTINGS = ("keypoints", "latest_frame_only", "signed_images", "relative_points")


def fit_recipe(settings: Settings, chosen: Collection[str], layout: Layout, task: Task | None) -> Settings:
    return _linked_in_time(_fit_frame(settings, chosen, layout, task), chosen)


def _fit_frame(settings: Settings, chosen: Collection[str], layout: Layout, task: Task | None) -> Settings:
    """Give up the body's frame where the task, the data or another setting rules it out."""
    if not (settings.body_frame or PRESETS[settings.preset].body_frame):
        return settings
    obstacles = {
        "it is turned off": not settings.body_frame,
        "no task declares a body": not (task and task.scene),
        "the data does not hold the body's pose": not layout.body_pose,
        "it needs relative actions": not settings.relative_actions,
        "it takes no crop and no ResNet": settings.encoder not in ("compact", "none") or settings.crop_ratio < 1,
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
    if settings.kernel_size > 1 or (settings.denoiser == "compact" and settings.pred_horizon <= reach):
        return settings
    if "kernel_size" in chosen:
        raise SettingsError(
            f"With a kernel size of 1 this denoiser cannot relate all {settings.pred_horizon} predicted steps. Use 3."
        )
    return replace(settings, kernel_size=3)
