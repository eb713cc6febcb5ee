"""The measures by which episodes are ranked. Each is one way in which an episode can be worse than the others."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from diffusion_policy.datasets.checks.idle import FEWEST_TRIMMED, SHORTEST_STEPS, entry_motions
from diffusion_policy.datasets.identity import episode_spans, segments_within
from diffusion_policy.datasets.profile.rotations import continuous
from diffusion_policy.spec import Spec

Fault = Literal["idle", "pause", "jerks", "lag", "unusual", "camera", "picture"]


@dataclass(frozen=True)
class Measure:
    """One measure's value for every episode, with the fault that a high value points to."""

    fault: Fault
    values: np.ndarray
    """(episodes, columns), such as one column a joint. Higher is worse."""
    least_spread: float
    """A floor on the standard deviation between episodes, so that tiny differences never score as faults."""
    describe: Callable[[int, int], str]
    """Describes the fault in words, given an episode's index and a column."""

    @classmethod
    def of_all(
        cls, fault: Fault, values: np.ndarray, least_spread: float, describe: Callable[[int, int], str]
    ) -> "Measure":
        """Average the columns, to catch a fault that is slight in each. The worst column supplies the description."""
        worst = (values - np.median(values, axis=0)).argmax(1)
        return cls(fault, values.mean(1, keepdims=True), least_spread, lambda at, _: describe(at, worst[at]))

    def deviations(self, peers: np.ndarray) -> np.ndarray:
        """The robust z-score, (peers, columns), of each episode whose index is in `peers`, relative to that group."""
        values = self.values[peers]
        middle, upper = np.quantile(values, [0.5, 0.75], axis=0)
        spread = np.maximum(np.median(np.abs(values - middle), axis=0), upper - middle) / 0.6745
        # Subtract an allowance, since the maximum over many columns is high by chance alone.
        return (values - middle) / np.hypot(spread, self.least_spread) - 0.5 * np.sqrt(2 * np.log(values.shape[1]))


def _times_usual(logarithms: np.ndarray, episode: int, column: int) -> str:
    return f"{np.exp(logarithms[episode, column] - np.median(logarithms[:, column])):.1f} times"


MOST_ENTRIES = 64
"""At most this many observed entries are measured. More are rarely the robot's own, and cost time."""


@dataclass(frozen=True)
class Signals:
    """The action's and the state's non-constant entries, normalised, unwrapped and without idle starts and ends."""

    values: np.ndarray
    """float32 (steps, n), with the episodes concatenated. Each entry is centred and divided by `EntryMotion.size`."""
    names: list[str]
    kinds: np.ndarray
    """(n,): position, velocity or gripper for the action's entries, and state or switch (two values) for the rest."""
    spans: np.ndarray
    delays: np.ndarray
    """(n,): the steps until an action entry shows in the state. NaN if it never does, and for observed entries."""

    @cached_property
    def episodes(self) -> np.ndarray:
        """(steps,): each row's episode."""
        return np.repeat(np.arange(len(self.spans)), self.lengths)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]

    def of_kind(self, *kinds: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.kinds, kinds))

    def steps(self, values: np.ndarray) -> np.ndarray:
        """The change of `values` (steps, n) to the next row, which is 0 at an episode's end."""
        change = np.diff(values, axis=0, append=values[-1:])
        change[self.spans[:, 1] - 1] = 0
        return change

    def means(self, values: np.ndarray) -> np.ndarray:
        """(episodes, n): the mean of `values` (steps, n) in each episode."""
        return np.add.reduceat(values, self.spans[:, 0], dtype=float) / self.lengths[:, None]


def make_signals(actions: np.ndarray, vectors: Mapping[str, np.ndarray], spec: Spec, active: np.ndarray) -> Signals:
    """Build `Signals` from each episode's start and stop row in `active` (episodes, 2). `spec` must have a profile."""
    rows = np.concatenate([np.arange(start, stop) for start, stop in active])
    ends = np.cumsum(active[:, 1] - active[:, 0])
    spans, action = episode_spans(ends), spec.action
    roles = ["velocity" if moves else role for role, moves in zip(action.roles or (), action.moves, strict=True)]
    usual = "position" if "position" in roles else "velocity"
    columns: list[np.ndarray] = []
    labels, kinds, delays = [], [], []
    for key, values in [(None, actions), *sorted(vectors.items(), key=lambda item: item[1].shape[1])]:
        feature = action if key is None else spec.observations[key]
        known = feature.names
        room = None if key is None else actions.shape[1] + MOST_ENTRIES - len(columns)
        if room == 0:
            break
        # Backwards, because episodes end more alike than they begin, and angles are put on one turn at the first step.
        unwrapped = continuous(feature, values[rows[::-1]], len(rows) - spans[::-1, ::-1])[::-1, :room]
        for index, entry in enumerate(entry_motions(unwrapped, spans)):
            if not entry.reach:
                continue
            columns.append(((entry.values - entry.values.mean()) / entry.size).clip(-1e3, 1e3).astype(np.float32))
            title = f"{key or 'action'}[{index}]"
            labels.append(title if not known else known[index] if key is None else f"observed {known[index]}")
            response = action.responses[index] if key is None and action.responses else None
            delays.append(response.lag + action.moves[index] if response else np.nan)
            if key is None:
                kinds.append("gripper" if entry.switches else roles[index] or usual)
            else:
                kinds.append("switch" if entry.switches else "state")
    table = np.stack(columns, 1) if columns else np.zeros((len(rows), 0), np.float32)
    return Signals(table, labels, np.array(kinds, str), spans, np.array(delays, float))


SLIGHT_SHAKE, SLIGHT_JUMP = 0.001, 0.02
"""Shaking and jumps below these fractions of an entry's scale (`EntryMotion.size`) are negligible."""


def jerk_measures(signals: Signals, trimmed: np.ndarray) -> Iterator[Measure]:
    """Measure shaking, sudden jumps and a fluttering gripper. `trimmed` counts the steps cut from each start."""
    for kinds in (("position", "velocity"), ("state",)):
        if len(entries := signals.of_kind(*kinds)):
            yield from _roughness(signals, entries, trimmed)
    if len(grippers := signals.of_kind("gripper")):
        travel = signals.means(np.abs(signals.steps(signals.values[:, grippers]))) * signals.lengths[:, None]
        usual = np.median(travel, axis=0)

        def describe(at: int, column: int) -> str:
            name = signals.names[grippers[column]]
            return f"{name} opens or closes {travel[at, column]:.0f} times, and usually {usual[column]:.0f}"

        yield Measure("jerks", np.log1p(travel.clip(min=usual)), 0.2, describe)
        yield Measure("unusual", -np.log1p(travel.clip(max=usual)), 0.13, describe)


def _roughness(signals: Signals, entries: np.ndarray, trimmed: np.ndarray) -> Iterator[Measure]:
    after = signals.steps(signals.values[:, entries])
    before = np.roll(after, 1, axis=0)
    # The second difference is undefined at an episode's ends, and the first reading is often stale.
    ends = np.concatenate([signals.spans[:, 0], signals.spans[:, 0] + 1, signals.spans[:, 1] - 1]) % len(after)
    before[ends] = after[ends] = 0
    bends = np.abs(after - before)
    # The square root keeps a few sharp turns from counting as shaking.
    shake = np.log(signals.means(np.sqrt(bends)) ** 2 + SLIGHT_SHAKE)

    def shakes(at: int, column: int) -> str:
        return f"{signals.names[entries[column]]} shakes {_times_usual(shake, at, column)} as much as usual"

    yield Measure("jerks", shake, 0.25, shakes)
    yield Measure.of_all("jerks", shake, 0.1, shakes)
    yield from _peaks(signals, entries, trimmed, bends, "jumps")
    there_and_back = np.minimum(np.abs(before), np.abs(after)) * (before * after < 0)
    yield from _peaks(signals, entries, trimmed, there_and_back, "twitches")


def _peaks(
    signals: Signals, entries: np.ndarray, trimmed: np.ndarray, sizes: np.ndarray, verb: str
) -> Iterator[Measure]:
    largest = np.log(np.maximum.reduceat(sizes, signals.spans[:, 0]) + SLIGHT_JUMP)

    def describe(at: int, column: int) -> str:
        name, step = signals.names[entries[column]], trimmed[at] + sizes[slice(*signals.spans[at]), column].argmax()
        return f"{name} {verb} at step {step}, {_times_usual(largest, at, column)} as hard as usual"

    yield Measure("jerks", largest, 0.35, describe)
    yield Measure.of_all("jerks", largest, 0.1, describe)


POINTS = 24
MOST_OTHERS = 100
NEAR_FRACTION = 0.2
"""A route is scored by this quantile of its distances to other episodes, so a few that fail alike still stand out."""


def path_measures(signals: Signals, groups: list[np.ndarray]) -> Iterator[Measure]:
    """Measure how unusual each episode's length, pace, route, start and end are within its group of episodes."""
    lengths, usual = signals.lengths, np.ones(len(signals.lengths))
    for peers in groups:
        usual[peers] = np.median(lengths[peers])

    def lasts(at: int, _: int) -> str:
        return f"takes {lengths[at]} steps, and the usual episode {usual[at]:.0f}"

    yield Measure("unusual", np.log(lengths / usual)[:, None] * [1, -1], 0.08, lasts)
    if not len(places := signals.of_kind("state", "position")):
        return
    moved = np.linalg.norm(signals.steps(signals.values[:, places]), axis=1) + 1e-6
    moved[signals.spans[:, 0]] = 1e-6  # A first reading is often left over from before.
    pace = np.log(signals.means(moved[:, None]))
    travel = pace + np.log(lengths)[:, None]
    for values, text in ((travel, "travels {} as far as usual"), (pace, "moves {} as fast as usual")):

        def compared(at: int, _: int, values: np.ndarray = values, text: str = text) -> str:
            return text.format(_times_usual(values, at, 0))

        yield Measure("unusual", values * [1, -1], 0.06, compared)
    yield from _route_distances(signals, places, _even_rows(moved, signals.spans), groups)


def _route_distances(
    signals: Signals, places: np.ndarray, rows: np.ndarray, groups: list[np.ndarray]
) -> Iterator[Measure]:
    routes = signals.values[rows[..., None], places]
    apart = np.zeros((3, len(rows), len(places)))
    for peers in groups:
        others = routes[peers[np.linspace(0, len(peers) - 1, min(len(peers), MOST_OTHERS)).round().astype(int)]]
        near = min(max(2, round(NEAR_FRACTION * len(others))), len(others) - 1)
        for episode in peers:
            gaps = np.abs(others - routes[episode])
            apart[:, episode] = np.partition([gaps.mean(1), gaps[:, 0], gaps[:, -1]], near, axis=1)[:, near]
    texts = "takes an unusual route", "begins in an unusual place", "ends in an unusual place"
    for distances, text in zip(apart, texts, strict=True):
        values = np.log(distances + 0.05)

        def describe(_: int, column: int, text: str = text) -> str:
            return f"{text}, most of all in {signals.names[places[column]]}"

        # Varied start positions are usually desirable, so they are judged more leniently.
        lenience = 2 if text.startswith("begins") else 1
        yield Measure("unusual", values, 0.35 * lenience, describe)
        yield Measure.of_all("unusual", values, 0.1 * lenience, describe)


def _even_rows(moved: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Choose rows evenly spaced by path length, (episodes, POINTS), so that speed and pauses do not matter."""
    along = np.cumsum(moved, dtype=float) - moved
    firsts, lasts = np.minimum(spans[:, 0] + 1, spans[:, 1] - 1), spans[:, 1] - 1
    rows = np.searchsorted(along, np.linspace(along[firsts], along[lasts], POINTS, axis=1))
    return rows.clip(firsts[:, None], lasts[:, None])


SHORT_FRACTION = 0.025
"""Differences in idle time below this fraction of the median episode's length are negligible."""


def idle_measures(still: np.ndarray, spans: np.ndarray, active: np.ndarray) -> Iterator[Measure]:
    """Measure idle starts, ends and pauses. `still` is bool (steps,), and `active` (episodes, 2) is `spans` trimmed."""
    short = max(1.5, SHORT_FRACTION * float(np.median(np.diff(spans))))
    edges = np.abs(active - spans)
    # A wait that is too short to be found counts as nearly long enough, since 0 would widen the spread.
    starts, ends = np.hsplit(edges.clip(min=FEWEST_TRIMMED - 2), 2)
    yield Measure("idle", starts, short, lambda at, _: f"idle for its first {edges[at, 0]} steps")
    yield Measure("idle", ends, short, lambda at, _: f"idle for its last {edges[at, 1]} steps")
    longest, begins = np.zeros((2, len(spans), 1), int)
    for episode, segment in enumerate(active):
        firsts, stops = segments_within(segment[None], still).T
        if len(firsts):
            longest[episode] = (stops - firsts).max()
            begins[episode] = firsts[(stops - firsts).argmax()] - spans[episode, 0]
    pauses = longest.clip(min=SHORTEST_STEPS)
    yield Measure("pause", pauses, short, lambda at, _: f"pauses for {longest[at, 0]} steps from step {begins[at, 0]}")


MOST_LAG = 12
MOST_ROWS = 10_000
EXPLAINED = 0.3
"""An action entry is used to measure lag only if the state explains over this fraction of its variance."""


class LagFit:
    """Measures whether the state follows the action later or less closely in some episodes than in the others.

    One linear map for all episodes, `commanded motion(t) = W state's motion(t + lag)`, is fitted at the profile's lag,
    so the two need not share their entries or their units. Each episode is then shifted in time until it fits best.
    """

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
        self._sent = _normalised(np.where(signals.kinds[self._entries] == "position", asked, values))
        self._moves = _normalised(moves)
        self._firsts, self._lasts = firsts[signals.episodes], lasts[signals.episodes]
        # At an episode's ends, some lags have nothing to pair with.
        rows, margin = np.arange(len(values)), np.minimum(3, (self._lasts - self._firsts) // 4)
        self._inner = (rows >= self._firsts + margin) & (rows <= self._lasts - margin)
        self._sample = rows[self._inner][:: 1 + len(rows) // MOST_ROWS]
        # Static friction delays joints that hardly move, so the lower quartile of the delays is the robot's lag.
        self._lag = int(np.clip(np.round(np.quantile(signals.delays[self._entries], 0.25)) - 1, -3, MOST_LAG))
        weights, explained = self._fit(self._sent, self._moves, [self._lag])
        if (explained > EXPLAINED).any():
            lags = self._best_lags(self._moves @ weights, np.where(explained > EXPLAINED, explained**2, 0))
            self._late = lags - np.median(lags)
            self.usual_lag = 1 + float(np.median(lags))
            """The steps until an action shows in the state. None if it never does."""

    def measures(self) -> Iterator[Measure]:
        if self.usual_lag is None:
            return
        yield Measure("lag", np.abs(self._late)[:, None], 0.25, self._describe_lag)
        yield from self._misfit(self._sent, self._moves, self._lag, "moves")
        if (self._signals.kinds[self._entries] == "position").all():
            targets = _normalised(self._signals.values[:, self._entries])
            yield from self._misfit(targets, _normalised(self._states), self._lag + 1, "lies")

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
            if abs(self._late[at]) > 1.5:  # The lag causes the misfit.
                return self._describe_lag(at, column)
            name = self._signals.names[self._entries[kept[column]]]
            return f"the state {verb} {_times_usual(misfit, at, column)} as far as usual from what {name} commands"

        yield Measure("lag", misfit, 0.2, describe)
        yield Measure.of_all("lag", misfit, 0.08, describe)

    def _shifted(self, rows: np.ndarray, lag: int) -> np.ndarray:
        return (rows + lag).clip(self._firsts[rows], self._lasts[rows])

    def _fit(self, targets: np.ndarray, inputs: np.ndarray, lags: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Fit a robust ridge regression. Return its weights, and the fraction of each target's variance explained."""
        x = np.hstack([inputs[self._shifted(self._sample, lag)] for lag in lags], dtype=float)
        y, trust = targets[self._sample], np.ones((len(x), 1))
        for _ in range(2):  # The second pass discounts the rows of spoiled episodes.
            trusted = x * trust
            weights = np.linalg.solve(trusted.T @ x + 1e-3 * len(x) * np.eye(x.shape[1]), trusted.T @ y)
            squares = np.square(y - x @ weights)
            trust = 1 / np.maximum(squares.mean(1, keepdims=True) / (2 * np.median(squares.mean(1)) + 1e-9), 1)
        return weights.astype(np.float32), 1 - (squares * trust).sum(0) / ((np.square(y) * trust).sum(0) + 1e-9)

    def _best_lags(self, implied: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """Each episode's lag, in fractional steps, at which the state's `implied` commands best match the actions."""
        lags, rows = self._lag + np.arange(-MOST_LAG, MOST_LAG + 1), np.arange(len(implied))
        importance = importance.astype(np.float32)
        gaps = (np.abs(self._sent - implied[self._shifted(rows, lag)]) @ importance for lag in lags.tolist())
        errors = np.hstack([self._signals.means((each * self._inner)[:, None]) for each in gaps])
        # Where no lag fits clearly better, as in an episode of steady motion, the usual one stands.
        errors = errors * (1 + 0.01 * np.abs(lags - self._lag)) + 1e-9 * np.abs(lags - self._lag)
        best = errors[:, 1:-1].argmin(1) + 1
        before, at, after = (np.square(errors[np.arange(len(best)), best + shift]) for shift in (-1, 0, 1))
        return lags[best] + ((before - after) / (2 * np.maximum(before - 2 * at + after, 1e-12))).clip(-0.5, 0.5)


def _normalised(values: np.ndarray) -> np.ndarray:
    """Clip the rare extremes that would dominate a least-squares fit, and scale to a root mean square of 1.

    The values are not centred: no motion has to mean no command, or an offset could imitate a lag.
    """
    sample = values[:: 1 + len(values) // MOST_ROWS]
    low, high = np.quantile(sample, [0.005, 0.995], axis=0).astype(np.float32)
    return values.clip(low, high) / (np.sqrt(np.square(sample.clip(low, high)).mean(0)) + np.float32(1e-6))
