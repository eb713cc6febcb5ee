"""Multi-step transitions from whole episodes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import DataError, NonFiniteError
from diffusion_policy.replay.arguments import as_count, as_number, as_vector


class NStep(NamedTuple):
    """Arrays with one entry for each transition, whose TD target is `returns + discounts * value[ends]`."""

    starts: np.ndarray
    """int64: the index of the transition's first timestep."""
    returns: np.ndarray
    """float32: the discounted sum of the transition's rewards."""
    ends: np.ndarray
    """int64: the step to bootstrap from, always one of the same episode."""
    discounts: np.ndarray
    """float32: the discount to the power of the transition's length, or 0 if the episode terminated within it."""


def n_step(rewards: ArrayLike, lengths: ArrayLike, terminated: ArrayLike, n: int, discount: float) -> NStep:
    """Build transitions of up to `n` steps. `rewards` concatenates episodes, whose step counts are `lengths`.

    The last step of an episode that did not terminate is only a state to bootstrap from: it starts no transition, and
    its reward is not read.
    """
    n, discount = as_count("n", n), as_number("discount", discount)
    rewards, lengths = as_vector("rewards", rewards, np.float64), as_vector("lengths", lengths, np.int64)
    terminated = as_vector("terminated flags", terminated, np.bool_, len(lengths))
    if (lengths < 0).any() or lengths.sum() != len(rewards):
        raise DataError(
            f"The lengths add up to {lengths.sum()}, the least being {lengths.min(initial=0)}, for {len(rewards)} "
            "rewards. Pass each episode's number of steps, counting the last state of one that timed out."
        )
    # For each step: its episode's last step, and where the episode's rewards stop.
    lasts, terminal = np.repeat(np.cumsum(lengths) - 1, lengths), np.repeat(terminated, lengths)
    stops = lasts + terminal
    starts = np.flatnonzero(np.arange(len(rewards)) < stops)
    if not np.isfinite(rewards[starts]).all():
        raise NonFiniteError("The rewards hold NaN or infinity. Check the environment that gave them.")
    lasts, spans = lasts[starts], np.minimum(n, stops[starts] - starts)
    returns = np.zeros(len(starts))
    for offset in range(spans.max(initial=0)):
        returns += discount**offset * np.where(offset < spans, rewards.take(starts + offset, mode="clip"), 0)
    ends = starts + spans
    discounts = np.where(ends > lasts, 0, discount**spans)
    return NStep(starts, returns.astype(np.float32), np.minimum(ends, lasts), discounts.astype(np.float32))
