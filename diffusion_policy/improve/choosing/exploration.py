"""How an actor picks among proposals while it practises."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.policy.chooser import Chooser, best, pick


class Exploration(Protocol):
    def __call__(self, chooser: Chooser, seen: dict[str, Tensor], random: np.random.Generator) -> dict[str, Tensor]:
        """From `features`, `chunks` and any `available`: the `choice`, any `offset`, and what its learner needs."""
        ...


def exploration_rate(actor: int, actors: int) -> float:
    """Ape-X's ladder, from 0.4 down to 0.4 ** 8. A lone actor takes a rate from its upper part."""
    return 0.4 ** (1 + 7 * actor / (actors - 1)) if actors > 1 else 0.1


def team_exploration_rate(first: float, progress: float) -> float:
    """A barely trained chooser may hold nearly always, so it starts high. It is 0.1 by 15% of the budget, then 0.03."""
    return float(np.interp(progress, [0, 0.15, 1], [first, min(first, 0.1), min(first, 0.03)]))


class EpsilonGreedy:
    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    def __call__(self, chooser: Chooser, seen: dict[str, Tensor], random: np.random.Generator) -> dict[str, Tensor]:
        values = chooser(seen["features"], seen["chunks"])
        choice = self.choose(values, random, seen.get("available"))
        return {"choice": choice, "value": pick(values, choice), "best_value": values.amax(-1)}

    def choose(self, values: Tensor, random: np.random.Generator, available: Tensor | None = None) -> Tensor:
        explores = torch.from_numpy(random.random((*values.shape[:-1], 1)) < self.epsilon).to(values.device)
        lottery = torch.from_numpy(random.random(values.shape, np.float32)).to(values.device)
        return best(torch.where(explores, lottery, values), available)


class NoisyOffsets(EpsilonGreedy):
    """DDPG: the learned offset plus noise, whose spread is larger for the actors with a larger epsilon."""

    def __call__(self, chooser: Chooser, seen: dict[str, Tensor], random: np.random.Generator) -> dict[str, Tensor]:
        features, chunks = seen["features"], seen["chunks"]
        offsets = chooser.offsets(features, chunks)
        values = chooser(features, chunks + offsets)
        choice = self.choose(values, random)
        count, _, steps, size = chunks.shape
        # A shift of the whole chunk changes the outcome; the rougher part shows the critic every other direction.
        noise = random.standard_normal((count, 1, size)) + 0.5 * random.standard_normal((count, steps, size))
        spread = 0.5 * chooser.offset * self.epsilon**0.2
        offset = pick(offsets, choice) + spread * torch.from_numpy(noise).float().to(chunks.device)
        offset = offset.clamp(-chooser.offset, chooser.offset)
        value = chooser(features, (pick(chunks, choice) + offset)[:, None])[:, 0]
        return {"choice": choice, "offset": offset, "value": value, "best_value": values.amax(-1)}


def softmax_draw(chooser: Chooser, seen: dict[str, Tensor], random: np.random.Generator) -> dict[str, Tensor]:
    log_probabilities = chooser(seen["features"], seen["chunks"]).log_softmax(-1)
    gumbel = torch.from_numpy(random.gumbel(size=log_probabilities.shape)).float().to(log_probabilities.device)
    choice = (log_probabilities + gumbel).argmax(-1)
    return {"choice": choice, "log_probability": pick(log_probabilities, choice)}
