"""The states that a plan leads through, so that the hand's path can be drawn on a picture.

An entry of the state that answers the action follows the robot's profile: it goes to `scale * target + offset`, or
moves by `scale` times the sum of the steps. Any other entry, such as a joint angle under steps of the hand, moves by a
linear function of the commanded motion, fitted to the episode.
"""

from collections.abc import Mapping

import numpy as np

from diffusion_policy.datasets.zarr.trials import Plans
from diffusion_policy.spec import Spec

RIDGE = 1e-2


def planned_states(
    spec: Spec, vectors: Mapping[str, np.ndarray], actions: np.ndarray, plans: Plans
) -> dict[str, np.ndarray]:
    """Each vector as (plans, 1 + horizon, size): where the robot is, and where each action takes it.

    `vectors` and `actions`, each (steps, size), are the episode's.
    """
    before = actions[(plans.steps - 1).clip(min=0)]
    motion, weights = _commanded(spec, before, plans.actions), _fitted(spec, vectors, actions)
    states = {name: vectors[name][plans.steps, None] + motion @ weights[name] for name in spec.vectors}
    for entry, response in enumerate(spec.action.responses or ()):
        if response is None or response.index is None or response.frame:
            continue
        if spec.action.moves[entry]:
            values = vectors[response.feature][plans.steps, response.index, None] + response.scale * motion[..., entry]
        else:
            values = response.scale * plans.actions[..., entry] + response.offset
        states[response.feature][..., response.index] = values
    return {name: np.concatenate([vectors[name][plans.steps, None], each], 1) for name, each in states.items()}


def _commanded(spec: Spec, before: np.ndarray, chunks: np.ndarray) -> np.ndarray:
    """How far `chunks` (count, horizon, size) tell the robot to go, after the actions `before` (count, size)."""
    return np.where(spec.action.moves, (chunks - spec.action.at_rest).cumsum(1), chunks - before[:, None])


def _fitted(spec: Spec, vectors: Mapping[str, np.ndarray], actions: np.ndarray) -> dict[str, np.ndarray]:
    """For each vector, (action size, size): its change for a unit of commanded motion, by ridge regression."""
    horizon = min(spec.action_horizon, len(actions) // 2)
    starts = np.arange(1, len(actions) - horizon) if horizon else np.arange(0)
    chunks = actions[starts[:, None] + np.arange(max(horizon, 1))]
    motion, weights = _commanded(spec, actions[starts - 1], chunks)[:, -1], {}
    for name in spec.vectors:
        change = vectors[name][starts + horizon] - vectors[name][starts]
        sound = np.isfinite(motion).all(1) & np.isfinite(change).all(1)
        gram = motion[sound].T @ motion[sound]
        weights[name] = np.linalg.pinv(gram + RIDGE * np.diag(np.diag(gram))) @ motion[sound].T @ change[sound]
    return weights
