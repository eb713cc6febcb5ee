"""Named recipes. They all go through the same loop."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from diffusion_policy.errors import SettingsError
from diffusion_policy.training.changes import with_changes
from diffusion_policy.training.settings import BUDGETS, Settings

_FAST = Settings(
    minutes=3,
    body_frame=True,
    image_size=128,
    condition_width=128,
    widths=(64, 64),
    token_steps=8,
    kernel_size=1,
    sampling_steps=2,
    batch_size=1024,
    noise_draws=1,
    muon_steps=3,
    learning_rate=1e-2,
    rollouts=64,
)
_STATE = replace(_FAST, preset="state", minutes=3, encoder="none")
_BEST = replace(
    _FAST,
    preset="best",
    minutes=15,
    condition_width=192,
    locator_width=48,
    holdout=0.01,
    rollouts=128,
)

# For real scenes. Each window passes through a ResNet, so several noise draws share that pass.
_CAMERA = Settings(
    preset="camera",
    minutes=30,
    encoder="pretrained",
    image_size=128,
    crop_ratio=0.9,
    colour_jitter=0.3,
    keypoints=32,
    motion=True,
    batch_size=32,
    noise_draws=4,
    muon_steps=3,
    holdout_windows=128,
    rollouts=16,
    frames_in_memory_gb=0.5,  # The ResNets need the room, and beside them streaming costs nothing.
)

# The tutorial's pipeline with small networks, and the optimiser and the mirror that make up for their size.
_CLASSIC = Settings(
    preset="classic",
    image_size=128,
    minutes=30,
    relative_actions=False,
    denoiser="unet",
    widths=(64, 128),
    time_size=64,
    objective="noise",
    holdout_windows=256,
)

# As published, in eager float32. A rollout takes minutes on a CPU, so there are none unless they are asked for.
_NOTEBOOK = Settings(
    preset="notebook",
    epochs=100,
    encoder="resnet18",
    keypoints=0,
    latest_frame_only=False,
    relative_points=False,
    relative_actions=False,
    condition_layers=0,
    denoiser="unet",
    widths=(256, 512, 1024),
    kernel_size=5,
    time_size=256,
    objective="noise",
    noise_draws=1,
    symmetry=False,
    optimizer="adamw",
    learning_rate=1e-4,
    betas=(0.9, 0.999),
    weight_decay=1e-6,
    max_grad_norm=0,
    warmup_steps=500,
    schedule="cosine",
    ema_power=0.75,
    holdout=0,
    holdout_windows=32,
    rollouts=0,
    precision="float32",
)
_PAPER = replace(
    _NOTEBOOK,
    preset="paper",
    epochs=3000,
    keypoints=32,
    crop_ratio=84 / 96,
    signed_images=True,
    widths=(512, 1024, 2048),
    time_size=128,
    betas=(0.95, 0.999),
    max_episodes=90,
    holdout=0.02,
)

PRESETS = {settings.preset: settings for settings in (_FAST, _STATE, _BEST, _CAMERA, _CLASSIC, _NOTEBOOK, _PAPER)}


def end_to_end(settings: Settings, chosen: Collection[str]) -> Settings:
    """What a body-frame preset becomes where there is no such frame. The settings named in `chosen` are kept.

    Without a recorded pose every window passes through the encoder, so batches shrink, and random crops keep it
    from memorising frames. And an unknown robot's action
    may be too large to fold eight of into one token.
    """
    recipe: dict[str, Any] = {"token_steps": 4, "kernel_size": 3, "sampling_steps": 4, "motion": True}
    recipe |= {"batch_size": 256, "learning_rate": 6e-3}
    if settings.objective != "flow":
        del recipe["sampling_steps"]
    if settings.encoder != "none":
        recipe |= {"batch_size": 64, "noise_draws": 4, "encoder_width": 48, "crop_ratio": 0.92}
        if settings.minutes and not any(name in chosen for name in BUDGETS):
            recipe["minutes"] = max(settings.minutes, 10)
    return replace(settings, body_frame=False, **{name: recipe[name] for name in recipe if name not in chosen})


def preset_settings(name: str) -> Settings:
    if name not in list(PRESETS):
        raise SettingsError(f"There is no preset {name!r}. Use one of {', '.join(PRESETS)}.")
    return PRESETS[name]


def from_preset(changes: Mapping[str, Any]) -> Settings:
    """The preset that `changes` name, or `fast`, with them laid over it. Any budget replaces the preset's."""
    settings = preset_settings(changes.get("preset", "fast"))
    if changes.get("objective", settings.objective) != settings.objective:
        settings = replace(settings, sampling_steps=None)  # The preset's count suits its own objective.
    given = {name: value for name, value in changes.items() if name not in BUDGETS or value is not None}
    return with_changes(settings, dict.fromkeys(BUDGETS) | given if given.keys() & BUDGETS else given)
