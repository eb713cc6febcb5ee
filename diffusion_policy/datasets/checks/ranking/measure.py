"""One way in which an episode can be worse than the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

Fault = Literal["idle", "pause", "jerks", "lag", "unusual", "camera", "picture"]


@dataclass(frozen=True)
class Measure:
    fault: Fault
    values: np.ndarray
    """(episodes, columns), such as one column a joint. Higher is worse."""
    least_spread: float
    """A difference that means nothing, however alike the episodes are."""
    describe: Callable[[int, int], str]
    """From an episode's place and a column."""

    @classmethod
    def of_all(
        cls, fault: Fault, values: np.ndarray, least_spread: float, describe: Callable[[int, int], str]
    ) -> "Measure":
        """The mean of the columns, which shows what is slight in each. It is described by the worst of them."""
        worst = (values - np.median(values, axis=0)).argmax(1)
        return cls(fault, values.mean(1, keepdims=True), least_spread, lambda at, _: describe(at, worst[at]))

    def deviations(self, peers: np.ndarray) -> np.ndarray:
        """(peers, columns): how far each of these episodes lies above their median, in robust standard deviations."""
        values = self.values[peers]
        middle, upper = np.quantile(values, [0.5, 0.75], axis=0)
        spread = np.maximum(np.median(np.abs(values - middle), axis=0), upper - middle) / 0.6745
        # The largest of many columns is high by chance.
        return (values - middle) / np.hypot(spread, self.least_spread) - 0.5 * np.sqrt(2 * np.log(values.shape[1]))


def times_usual(logarithms: np.ndarray, episode: int, column: int) -> str:
    return f"{np.exp(logarithms[episode, column] - np.median(logarithms[:, column])):.1f} times"
