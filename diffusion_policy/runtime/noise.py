"""Sampling noise, drawn with NumPy so that it is the same on every device and backend."""

from collections.abc import Sequence

import numpy as np

from diffusion_policy.errors import SettingsError

Seed = int | Sequence[int] | np.ndarray | None


def draw_noise(seed: Seed, batch: int, shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal noise, (batch, *shape). One seed serves the rows in turn; a seed a row keeps them independent."""
    try:
        if seed is None or np.ndim(seed) == 0:
            return np.random.default_rng(seed).standard_normal((batch, *shape), dtype=np.float32)
        generators = [np.random.default_rng(row_seed) for row_seed in seed]  # type: ignore[union-attr]
    except (TypeError, ValueError) as error:
        raise SettingsError(f"Cannot use seed {seed!r}. Seeds are whole numbers from 0 up.") from error
    if len(generators) != batch:
        raise SettingsError(f"Got {len(generators)} seeds for a batch of {batch}. Give one seed, or one a row.")
    noise = np.empty((batch, *shape), np.float32)
    for row, generator in zip(noise, generators, strict=True):
        generator.standard_normal(dtype=np.float32, out=row)
    return noise


def plan_seed(episode_seed: int, plan: int) -> int:
    """The seed of an episode's `plan`-th chunk: different for every pair."""
    return (int(episode_seed) << 32) + plan


def episode_seed(plan_seed: int) -> int:
    return plan_seed >> 32
