"""Named recipes. They all go through the same loop."""

from collections.abc import Collection
from dataclasses import replace

from diffusion_policy.errors import SettingsError
from diffusion_policy.training.settings import BUDGETS, Settings

_FAST = Settings(
    minutes=3,
    body_frame=True,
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

# The tutorial's pipeline with small networks, and the optimiser and the mirror that make up for their size.
_CLASSIC = Settings(
    preset="classic",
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

PRESETS = {settings.preset: settings for settings in (_FAST, _STATE, _BEST, _CLASSIC, _NOTEBOOK, _PAPER)}


def end_to_end(settings: Settings, chosen: Collection[str]) -> Settings:
    """What a body-frame preset becomes where there is no such frame. The settings named in `chosen` are kept.

    Without a recorded pose every window passes through the encoder, so batches shrink. And an unknown robot's action
    may be too large to fold eight of into one token.
    """
    names = ("condition_width", "widths", "token_steps", "kernel_size", "sampling_steps", "learning_rate", "muon_steps")
    recipe = {name: getattr(Settings, name) for name in names}
    if settings.encoder == "none":
        recipe |= {"batch_size": 256, "noise_draws": 1}
    else:
        recipe |= {"batch_size": Settings.batch_size, "noise_draws": Settings.noise_draws}
        if settings.minutes and not any(name in chosen for name in BUDGETS):
            recipe["minutes"] = max(settings.minutes, 10)
    return replace(settings, body_frame=False, **{name: recipe[name] for name in recipe if name not in chosen})


def preset_settings(name: str) -> Settings:
    if name not in PRESETS:
        raise SettingsError(f"There is no preset {name!r}. Use one of {', '.join(PRESETS)}.")
    return PRESETS[name]
