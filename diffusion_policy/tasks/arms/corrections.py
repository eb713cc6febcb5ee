"""A script that watches a policy, and takes over as a person would who has just seen it fail from the same start."""

from collections.abc import Sequence

import numpy as np

from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.arms.demonstrations import drawn_episode, successful_actions
from diffusion_policy.tasks.arms.world import ScriptedWorld
from diffusion_policy.tasks.task import INTERVENTION

TOLERANCE = 0.2
"""The most by which an entry of the action may differ from the script's, in actions that go from -1 to 1."""
PATIENCE = 3
"""Steps in a row. Waiting longer would teach how to recover, and not how to avoid the mistake."""
LATEST_SHARE = 0.6
"""Of the step limit. By then it takes over in any case."""


def corrected(
    world: ScriptedWorld, seed: int, played: np.ndarray, max_steps: int, keys: Sequence[str]
) -> Arrays | None:
    """The episode in which a policy `played` these actions, up to the takeover, and then the script's.

    None if the script cannot finish it either.
    """
    world.reset(seed)
    script, wrong_for = world.script(), 0
    for step, action in enumerate(played):
        wrong_for = wrong_for + 1 if np.abs(script() - action).max() > TOLERANCE else 0
        if wrong_for >= PATIENCE or step >= LATEST_SHARE * max_steps:
            if not (taught := successful_actions(world, max_steps)):
                return None
            episode = drawn_episode(world, seed, [*played[:step], *taught], keys)
            return episode | {INTERVENTION: np.arange(step + len(taught))[:, None] >= step}
        world.step(action)
    return None
