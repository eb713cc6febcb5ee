"""Named recipes. They all go through the same loop."""

from dataclasses import replace

from diffusion_policy.errors import SettingsError
from diffusion_policy.training.settings import Settings

_FAST = Settings(minutes=5)
_STATE = replace(_FAST, preset="state", minutes=3, encoder="none", batch_size=256, noise_draws=1)

# The tutorial's pipeline with small networks, and the optimiser and the mirror that make up for their size.
_CLASSIC = replace(
    _FAST,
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

PRESETS = {settings.preset: settings for settings in (_FAST, _STATE, _CLASSIC, _NOTEBOOK, _PAPER)}


def preset_settings(name: str) -> Settings:
    if name not in PRESETS:
        raise SettingsError(f"There is no preset {name!r}. Use one of {', '.join(PRESETS)}.")
    return PRESETS[name]
