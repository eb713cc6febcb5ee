"""The contract between a policy and its caller: `predict`, the seeds of its noise, and a server's options.

The noise is drawn with NumPy, so that a seed gives the same noise on every device and backend.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import SettingsError
from diffusion_policy.spec import Spec

Seed = int | Sequence[int] | np.ndarray | None
KEY = "served"
"""The key of the `ServerOptions` in a policy's `about`."""


class Predictor(Protocol):
    """The minimal interface that a `Controller` needs from a policy."""

    spec: Spec

    def predict(
        self,
        history: Mapping[str, ArrayLike],
        seed: Seed = None,
        *,
        full: bool = False,
        memory: np.ndarray | None = None,
        committed: ArrayLike | None = None,
    ) -> np.ndarray:
        """Predict (batch, action_horizon, action size) from `history`: name -> (batch, obs_horizon, ...), oldest first.

        Images are uint8, or floats in [0, 1], with channels last or first. `seed` is one number or one a row. With
        `full`, the chunk goes on to the end of the prediction: `spec.full_horizon` steps. A recurrent policy updates
        `memory`, float32 (batch, spec.memory_size), in place; zeros or None start an episode.

        `committed` (batch, steps, action size) are the actions that the robot carries out from the latest observation
        on, at most `spec.prefix_steps`. The chunk begins with them, and continues their motion.
        """
        ...


@dataclass(frozen=True)
class ServerOptions:
    """The options that a server passes to its clients' controllers, so that its flags apply to every kind of client.

    A controller's own options replace these, but it never moves faster than `speed`.
    """

    speed: float = 1.0
    control_hz: float | None = None
    action_horizon: int | None = None
    ease_in: bool = False
    records: bool = False
    """Whether the server stores the trials that controllers send it."""

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "ServerOptions":
        plain = about.get(KEY) or {}
        return cls(**{each.name: plain[each.name] for each in fields(cls) if each.name in plain})


def whole_seeds(seed: Seed, batch: int) -> int | list[int] | None:
    """Check `seed`, and return it as Python integers: None, one seed, or one for each row of the batch."""
    if seed is None:
        return None
    each = isinstance(seed, Sequence) or np.ndim(seed) > 0
    if each and (count := len(seed)) != batch:  # type: ignore[arg-type]
        raise SettingsError(f"Got {count} seeds for a batch of {batch}. Give one seed, or one a row.")
    try:
        seeds = [operator.index(number) for number in (seed if each else [seed])]  # type: ignore[arg-type, union-attr]
        if not all(0 <= number < 2**64 for number in seeds):
            raise ValueError
    except (TypeError, ValueError) as error:
        raise SettingsError(
            f"Cannot use seed {seed!r:.100}. Seeds are whole numbers from 0 up, below 2**64."
        ) from error
    return seeds if each else seeds[0]


def draw_noise(seed: Seed, batch: int, shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal noise (batch, *shape). With a seed for each row, no row depends on the others."""
    seeds = whole_seeds(seed, batch)
    if not isinstance(seeds, list):
        return np.random.default_rng(seeds).standard_normal((batch, *shape), dtype=np.float32)
    noise = np.empty((batch, *shape), np.float32)
    for row, row_seed in zip(noise, seeds, strict=True):
        np.random.default_rng(row_seed).standard_normal(dtype=np.float32, out=row)
    return noise


def plan_seed(episode_seed: int, plan: int) -> int:
    """The seed of an episode's `plan`-th chunk: different for every pair of numbers below 2**32."""
    high, low = divmod(int(episode_seed), 2**32)
    return derived_seed((low << 32) + plan, high << 32 | high)


def episode_seed(plan_seed: int) -> int:
    """The inverse of `plan_seed`, for episode seeds below 2**32."""
    return plan_seed >> 32


def derived_seed(seed: int, index: int) -> int:
    """`seed` itself for index 0, and otherwise an unrelated one. It has 64 bits, so that msgpack can send it."""
    return (seed + index * 0x9E3779B97F4A7C15) % 2**64 if index else seed


def agent_seed(seed: int, agent: int) -> int:
    return derived_seed(seed, agent << 20)
