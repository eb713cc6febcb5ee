"""Push-T in a window: a person plays, or corrects a policy that does."""

from collections.abc import Iterator, Sequence

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.controller import Controller
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.tasks.keys import Matches
from pusht_sim import PushTEnv, drawing


class Pilot:
    """The policy's action in a state. It starts `afresh` in each episode, and whenever it gets control back."""

    def __init__(self, policy: Policy, matches: Matches, goal: Sequence[float]) -> None:
        self._controller, self._selections, self._goal = Controller(policy, check_observations=False), matches[0], goal
        self._sizes = [policy.spec.observations[name].shape[0] for name in policy.spec.images]

    def __call__(self, state: np.ndarray, afresh: bool) -> np.ndarray:
        if afresh:
            self._controller.reset()
        offered = {"state": state[None], "agent_pos": state[None, :2]}
        if self._sizes:
            offered["image"] = drawing.draw(state, self._goal, self._sizes[0])[None]
        return self._controller.act(
            {name: each.take(offered.__getitem__)[0] for name, each in self._selections.items()}
        )


def with_the_mouse(
    env: PushTEnv, seeds: Sequence[int], saved: int, pilot: Pilot | None = None
) -> Iterator[tuple[np.ndarray, ...]]:
    from pusht_sim import mouse

    try:
        yield from mouse.demonstrations(env, seeds, saved, pilot)
    except mouse.NoDisplayError as error:
        raise SettingsError(
            f"There is no display to open a window on ({error}). Run this on a desktop, or record a policy's "
            "rollouts with --policy alone."
        ) from error
