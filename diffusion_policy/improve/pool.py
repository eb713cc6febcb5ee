"""Where a learner gets its experience."""

from collections.abc import Callable
from itertools import cycle
from typing import Protocol

from diffusion_policy.improve.actor import Actor, Weights
from diffusion_policy.improve.experience import Experience
from diffusion_policy.improve.runner import Runner
from diffusion_policy.improve.settings import Practice

LOCAL_ACTORS = 4


class Pool(Protocol):
    replaced: int
    """Actors that died."""

    def collect(self, weights: Callable[[], Weights], *, wait: bool) -> list[Experience]:
        """What has been played since the last call. With `wait`, give it a moment; the list may still be empty."""
        ...


class LocalPool:
    """Actors that take turns in this process, and play only while the learner waits."""

    replaced = 0

    def __init__(self, runner: Runner, settings: Practice, step: int) -> None:
        self._actors = cycle([Actor(runner, settings, index, LOCAL_ACTORS, (step,)) for index in range(LOCAL_ACTORS)])

    def collect(self, weights: Callable[[], Weights], *, wait: bool) -> list[Experience]:
        return [next(self._actors).play(weights())] if wait else []
