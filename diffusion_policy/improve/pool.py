"""Where a learner gets its experience."""

from collections.abc import Callable
from itertools import cycle
from typing import Protocol

from diffusion_policy.improve.experience import Experience, Weights


class Player(Protocol):
    """An actor: it plays rounds of episodes with the last weights that it was given. Ray or not, this is what runs."""

    def play(self, weights: Weights) -> Experience: ...

    def close(self) -> None: ...


class Pool(Protocol):
    replaced: int
    """Actors that died."""

    def collect(self, weights: Callable[[], Weights], *, wait: bool) -> list[Experience]:
        """What has been played since the last call. With `wait`, give it a moment; the list may still be empty."""
        ...


class LocalPool:
    """Actors that take turns in this process, and play only while the learner waits."""

    replaced = 0

    def __init__(self, actors: list[Player]) -> None:
        self._actors, self._turns = actors, cycle(actors)

    def collect(self, weights: Callable[[], Weights], *, wait: bool) -> list[Experience]:
        return [next(self._turns).play(weights())] if wait else []

    def close(self) -> None:
        for actor in self._actors:
            actor.close()
