"""Episodes in which the state follows the action later or less closely than the robot's profile says it does.

One linear map for all episodes turns the state's motion into the commanded motion, so the two need not share their
entries or their units. Each episode is then slid along until it fits best.
"""

from collections.abc import Iterator

import numpy as np

from diffusion_policy.datasets.checks.ranking.measure import Measure, times_usual
from diffusion_policy.datasets.checks.ranking.signals import Signals

MOST_LAG = 12
MOST_ROWS = 10_000
EXPLAINED = 0.3
"""An entry counts if the state explains this share of its variance."""


class Lateness:
    def __init__(self, signals: Signals) -> None:
        self._signals, self.usual_lag = signals, None
        self._entries, states = signals.of_kind("position", "velocity"), signals.of_kind("state")
        self._entries = self._entries[np.isfinite(signals.delays[self._entries])]
        if not len(self._entries) or not len(states):
            return
        values, self._states = signals.values[:, self._entries], signals.values[:, states]
        # What each action asks to change by the next row: a velocity itself, and a target's step from the one before.
        asked, moves = np.roll(signals.steps(values), 1, axis=0), signals.steps(self._states)
        firsts, lasts = (signals.spans - [0, 1]).T
        asked[firsts], moves[lasts] = asked[np.minimum(firsts + 1, lasts)], moves[np.maximum(lasts - 1, firsts)]
        self._sent = _tamed(np.where(signals.kinds[self._entries] == "position", asked, values))
        self._moves = _tamed(moves)
        self._firsts, self._lasts = firsts[signals.episodes], lasts[signals.episodes]
        # At an episode's ends, some lags have nothing to pair with.
        rows, margin = np.arange(len(values)), np.minimum(3, (self._lasts - self._firsts) // 4)
        self._inner = (rows >= self._firsts + margin) & (rows <= self._lasts - margin)
        self._sample = rows[self._inner][:: 1 + len(rows) // MOST_ROWS]
        # Joints that hardly move stick, and so seem slow. The quicker ones have the robot's own lag.
        self._lag = int(np.clip(np.round(np.quantile(signals.delays[self._entries], 0.25)) - 1, -3, MOST_LAG))
        weights, explained = self._fit(self._sent, self._moves, [self._lag])
        if (explained > EXPLAINED).any():
            lags = self._best_lags(self._moves @ weights, np.where(explained > EXPLAINED, explained**2, 0))
            self._late = lags - np.median(lags)
            self.usual_lag = 1 + float(np.median(lags))
            """The steps until an action shows in the state, if it does at all."""

    def measures(self) -> Iterator[Measure]:
        if self.usual_lag is None:
            return
        yield Measure("lag", np.abs(self._late)[:, None], 0.25, self._describe_lag)
        yield from self._misfit(self._sent, self._moves, self._lag, "moves")
        if (self._signals.kinds[self._entries] == "position").all():
            targets = _tamed(self._signals.values[:, self._entries])
            yield from self._misfit(targets, _tamed(self._states), self._lag + 1, "lies")

    def _describe_lag(self, at: int, _: int) -> str:
        when = "later" if self._late[at] > 0 else "sooner"
        return f"the state follows the action {abs(self._late[at]):.1f} steps {when} than usual"

    def _misfit(self, targets: np.ndarray, inputs: np.ndarray, middle: int, verb: str) -> Iterator[Measure]:
        lags = [middle - 1, middle, middle + 1]
        weights, explained = self._fit(targets, inputs, lags)
        if not len(kept := np.flatnonzero(explained > EXPLAINED)):
            return
        rows, gaps = np.arange(len(targets)), targets[:, kept]
        for lag, part in zip(lags, np.split(weights[:, kept], len(lags)), strict=True):
            gaps -= (inputs @ part)[self._shifted(rows, lag)]
        misfit = np.log(self._signals.means(np.abs(gaps)) + 0.01)

        def describe(at: int, column: int) -> str:
            if abs(self._late[at]) > 1.5:  # That is the cause.
                return self._describe_lag(at, column)
            name = self._signals.names[self._entries[kept[column]]]
            return f"the state {verb} {times_usual(misfit, at, column)} as far as usual from what {name} commands"

        yield Measure("lag", misfit, 0.2, describe)
        yield Measure.of_all("lag", misfit, 0.08, describe)

    def _shifted(self, rows: np.ndarray, lag: int) -> np.ndarray:
        return (rows + lag).clip(self._firsts[rows], self._lasts[rows])

    def _fit(self, targets: np.ndarray, inputs: np.ndarray, lags: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and the share of each target's variance that they explain."""
        x = np.hstack([inputs[self._shifted(self._sample, lag)] for lag in lags], dtype=float)
        y, trust = targets[self._sample], np.ones((len(x), 1))
        for _ in range(2):  # The second pass discounts the rows of spoiled episodes.
            trusted = x * trust
            weights = np.linalg.solve(trusted.T @ x + 1e-3 * len(x) * np.eye(x.shape[1]), trusted.T @ y)
            squares = np.square(y - x @ weights)
            trust = 1 / np.maximum(squares.mean(1, keepdims=True) / (2 * np.median(squares.mean(1)) + 1e-9), 1)
        return weights.astype(np.float32), 1 - (squares * trust).sum(0) / ((np.square(y) * trust).sum(0) + 1e-9)

    def _best_lags(self, implied: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """(episodes,), to a fraction of a step."""
        lags, rows = self._lag + np.arange(-MOST_LAG, MOST_LAG + 1), np.arange(len(implied))
        importance = importance.astype(np.float32)
        gaps = (np.abs(self._sent - implied[self._shifted(rows, lag)]) @ importance for lag in lags.tolist())
        errors = np.hstack([self._signals.means((each * self._inner)[:, None]) for each in gaps])
        # Where no lag fits clearly better, as in an episode of steady motion, the usual one stands.
        errors = errors * (1 + 0.01 * np.abs(lags - self._lag)) + 1e-9 * np.abs(lags - self._lag)
        best = errors[:, 1:-1].argmin(1) + 1
        before, at, after = (np.square(errors[np.arange(len(best)), best + shift]) for shift in (-1, 0, 1))
        return lags[best] + ((before - after) / (2 * np.maximum(before - 2 * at + after, 1e-12))).clip(-0.5, 0.5)


def _tamed(values: np.ndarray) -> np.ndarray:
    """Of size 1, without the rare extremes that would rule a least-squares fit.

    It is not centred: no motion has to mean no command, or an offset could imitate a lag.
    """
    sample = values[:: 1 + len(values) // MOST_ROWS]
    low, high = np.quantile(sample, [0.005, 0.995], axis=0).astype(np.float32)
    return values.clip(low, high) / (np.sqrt(np.square(sample.clip(low, high)).mean(0)) + np.float32(1e-6))
