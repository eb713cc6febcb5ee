"""Linear models of how the observed entries respond to the entries of the action.

Two models are fitted by least squares to each pair of an action entry `a` and an observed entry `s`, at several lags:

    position:  a(t) = (s(t + lag) + tau * ds(t + lag) - offset) / scale    `s` follows its target in about `tau` steps
    step:      a(t) = rest + ds(t + lag) / scale                           `a` is a step or a velocity

`ds` is the change of `s` in one control step. A model's fit is the fraction of the variance of `a` that it explains.
The entry is a position if the term in `s` explains most of what the step model leaves. All terms are means over a few
steps, which keeps sensor noise out of `ds`. A 3-D rotation is compared as a whole (see `_RotationCommands`).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.statements import ACTION
from diffusion_policy.runtime.rotations import SAME_ORIENTATION, quaternion, turn
from diffusion_policy.spec import QUATERNIONS, Feature, Response, Rotation

LAGS = (0, 1, 2, 4, 8)
WINDOW_STEPS = 4
MOST_ROWS, MOST_VALUES, FEWEST_ROWS = 3000, 300_000, 12
TINY = 1e-30


@dataclass(frozen=True)
class Steps:
    """The steps that a profile is fitted to: unbroken segments of episodes, laid end to end."""

    actions: np.ndarray
    """(steps, action size)."""
    vectors: Mapping[str, np.ndarray]
    """Each observed vector, (steps, size)."""
    spans: np.ndarray
    """(segments, 2): the start and the stop row of each segment."""

    @classmethod
    def within(cls, actions: np.ndarray, vectors: Mapping[str, np.ndarray], segments: np.ndarray) -> "Steps":
        """Take the rows of a whole dataset that lie in `segments`, (count, 2) of start and stop."""
        segments = segments[segments[:, 1] > segments[:, 0]]
        rows = np.concatenate([np.arange(start, stop) for start, stop in segments])
        spans = episode_spans(np.cumsum(segments[:, 1] - segments[:, 0]))
        return cls(actions[rows], {name: values[rows] for name, values in vectors.items()}, spans)

    @cached_property
    def remaining(self) -> np.ndarray:
        """(steps,): how many more steps follow each step in its segment."""
        return np.repeat(self.spans[:, 1], np.diff(self.spans)[:, 0]) - np.arange(len(self.actions)) - 1


class Windows:
    """A random sample of short runs of timesteps to fit on. They start at `rows`, with room for the longest lag."""

    def __init__(self, steps: Steps) -> None:
        length = float(np.median(np.diff(steps.spans)))
        self.size = int(np.clip(length // 8, 1, WINDOW_STEPS))
        self.lags = [lag for lag in LAGS if lag <= length / 8]
        self.longest_lag = length / 2
        usable = steps.remaining >= self.lags[-1] + self.size
        usable[steps.spans[:, 0]] = False  # A first reading is often left over from the episode before.
        width = steps.actions.shape[1] + sum(values.shape[1] for values in steps.vectors.values())
        count = min(MOST_ROWS, max(MOST_VALUES // width, 300))
        self.rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(usable))[:count])
        self.last_rows = self.rows + self.lags[-1]
        # The two cross-validation folds are alternate segments, or the halves of a single segment.
        segment = np.searchsorted(steps.spans[:, 1], self.rows, side="right")
        several = len(np.unique(segment)) > 1
        self.fold = np.unique(segment, return_inverse=True)[1] % 2 == 0 if several else self.rows < len(usable) / 2

    def mean(self, values: np.ndarray, lag: int = 0) -> np.ndarray:
        """(windows, size): the mean of `values` (steps, size) in each window, shifted by `lag` steps."""
        return np.mean([values[self.rows + lag + step] for step in range(self.size)], 0)

    def change(self, values: np.ndarray, lag: int = 0) -> np.ndarray:
        """(windows, size): the mean change of `values` (steps, size) per step in each shifted window."""
        return (values[self.rows + lag + self.size] - values[self.rows + lag]) / self.size

    def steady_gain(self, sent: np.ndarray, moved: np.ndarray, rough: float) -> float:
        """Estimate the steady-state gain: the total observed motion per unit of a step command, summed over all lags.

        The gain is sum_k g_k in `moved(t) = sum_k g_k * sent(t - k)`, where k runs up to the longest lag. `sent` is
        (steps, axes), and `moved` (windows, axes) is the answer's change after each of `last_rows`. The fit gives less
        weight to steps in which the robot was blocked. If the gain is far from `rough`, the estimate from a single
        lag, then `rough` is returned.
        """
        recent = np.stack([sent[self.last_rows - back].ravel() for back in range(self.lags[-1] + 1)], 1)
        weights, moved = np.ones((len(recent), 1)), moved.ravel()
        for _ in range(4):
            gains = np.linalg.lstsq((recent * weights).T @ recent, (recent * weights).T @ moved, rcond=1e-9)[0]
            misses = np.abs(moved - recent @ gains)[:, None]
            weights = 1 / (1 + np.square(misses / (0.1 * moved.std() + TINY)))
        return float(gains.sum()) if rough and 0.5 < gains.sum() / rough < 3 else rough


@dataclass(frozen=True)
class Fits:
    """One model's parameters at each pair's best lag. Every array is (action entries, observed entries)."""

    fit: np.ndarray
    """The fraction of the action entry's variance that the model explains."""
    scale: np.ndarray
    offset: np.ndarray
    """The position model's offset or, for the step model, the action value at which the robot rests."""
    lag: np.ndarray

    @classmethod
    def best(cls, candidates: list["Fits"]) -> "Fits":
        stacked = np.array([np.broadcast_arrays(*vars(each).values()) for each in candidates])
        return cls(*np.take_along_axis(stacked, stacked[:, :1].argmax(0)[None], 0)[0])


class Pairs:
    """The response models of every pair of an action entry `a` and an observed entry `s`.

    `da` and `ds` are their changes per step, and `tau` is the time constant in steps at which `s` follows `a`.
    `actions` and `observed` are (steps, size), with unwrapped rotations.
    """

    def __init__(self, windows: Windows, actions: np.ndarray, observed: np.ndarray, rests: np.ndarray) -> None:
        """Prepare the fits. `rests` (candidates, action size) are the action values that may mean "no motion"."""
        self.windows, self.actions, self.observed, self._rests = windows, actions, observed, rests
        self.sent = windows.mean(actions)
        self._lagged = [(lag, windows.mean(observed, lag), windows.change(observed, lag)) for lag in windows.lags]
        self._variance = self.sent.var(0)[:, None] + TINY

    @cached_property
    def step(self) -> Fits:
        """Fit `action = rest + observed change per step / scale`, with the best candidate for the rest value."""
        candidates = []
        for rest in self._rests:
            sent = self.sent - rest
            power = np.square(sent).mean(0)[:, None] + TINY
            for lag, _, change in self._lagged:
                product = sent.T @ change / len(sent)
                left = power - product**2 / (np.square(change).mean(0) + TINY)
                candidates.append(Fits(1 - left / self._variance, product / power, rest[:, None], np.array(lag)))
        return Fits.best(candidates)

    @cached_property
    def position(self) -> Fits:
        """Fit `action = (observed + tau * observed change - offset) / scale`. The reported lag includes `tau`."""
        candidates = []
        for lag, level, change in self._lagged:
            with_level, with_change = _correlations(self.sent, level), _correlations(self.sent, change)
            overlap = (_standardised(level) * _standardised(change)).mean(0).clip(-0.9999, 0.9999)
            of_level = (with_level - with_change * overlap) / (1 - overlap**2)
            of_change = (with_change - with_level * overlap) / (1 - overlap**2)
            tau = of_change * level.std(0) / (_nonzero(of_level) * _nonzero(change.std(0)))
            # An entry that runs ahead of its target, or never reaches it, does not follow it, so `tau` becomes 0.
            follows = (
                (tau > -1) & (tau < self.windows.longest_lag) & (np.abs(tau) * change.std(0) > 1e-4 * level.std(0))
            )
            of_level, of_change, tau = np.where(follows, of_level, with_level), of_change * follows, tau * follows
            scale = level.std(0) / _nonzero(of_level * np.sqrt(self._variance))
            offset = level.mean(0) + tau * change.mean(0) - scale * self.sent.mean(0)[:, None]
            candidates.append(Fits(of_level * with_level + of_change * with_change, scale, offset, lag + tau))
        return Fits.best(candidates)

    @cached_property
    def same_units(self) -> Fits:
        """Fit `action = observed + tau * observed change` with `tau >= 0`: a position target in the same units."""
        candidates, centre = [], self.sent.mean(0)
        sent = self.sent - centre
        for lag, level, change in self._lagged:
            bias, level = centre[:, None] - level.mean(0), level - level.mean(0)
            power = self._variance + level.var(0) - 2 * sent.T @ level / len(sent) + bias**2
            product = sent.T @ change / len(sent) - (level * change).mean(0) + bias * change.mean(0)
            tau = product.clip(min=0) / (np.square(change).mean(0) + TINY)
            candidates.append(Fits(1 - (power - tau * product) / self._variance, np.array(1), -bias, lag + tau))
        return Fits.best(candidates)

    @cached_property
    def settled(self) -> Fits:
        """Fit `observed = scale * action + offset`, using only the windows in which both entries stand still.

        A robot that goes to far set-points at a limited speed is linear only where it has arrived. The fit is 0 if the
        line does not also predict the direction of the motion elsewhere.
        """
        (_, level, change), (longest, _, later) = self._lagged[0], self._lagged[-1]
        asked = np.abs(self.actions[self.windows.last_rows + self.windows.size] - self.actions[self.windows.rows])
        steady = 1.0 * (asked < 0.01 * self.sent.std(0))
        still = 1.0 * (np.maximum(np.abs(change), np.abs(later)) < 0.1 * change.std(0))
        sent, seen, count = self.sent - self.sent.mean(0), level - level.mean(0), steady.T @ still

        def mean(of_sent: np.ndarray | float, of_seen: np.ndarray | float) -> np.ndarray:
            return (steady * of_sent).T @ (still * of_seen) / np.maximum(count, 1)

        x, y = mean(sent, 1), mean(1, seen)
        spread, both = mean(sent**2, 1) - x**2 + TINY, mean(sent, seen) - x * y
        fit, scale = both**2 / (spread * (mean(1, seen**2) - y**2) + TINY), both / spread
        # In the other windows, the robot must be moving towards the position that the line predicts.
        bias, moved = y - scale * x, np.square(change).mean(0) + TINY
        pull = scale * (sent.T @ change) / len(sent) + bias * change.mean(0) - (seen * change).mean(0)
        gap = scale**2 * self._variance - 2 * scale * (sent.T @ seen) / len(sent) + seen.var(0) + bias**2
        sound = (count > max(FEWEST_ROWS, 0.03 * len(sent))) & (spread > 0.3 * self._variance) & (longest > 0)
        sound &= (pull > 0.5 * np.sqrt(np.abs(gap) * moved)) & (self.distinct_targets > 4)[:, None]
        return Fits(fit * sound, scale, bias + level.mean(0) - scale * self.sent.mean(0)[:, None], pull / moved)

    @property
    def distinct_targets(self) -> np.ndarray:
        """The number of distinct values of each action entry in the sample. A line through only a few proves little."""
        return (np.diff(np.sort(self.actions[self.windows.rows], axis=0), axis=0) > 0).sum(0) + 1

    @cached_property
    def changes_agree(self) -> np.ndarray:
        """The absolute correlation between the action's and the observation's changes per step, at the best lag.

        The shape is (action entries, observed entries). Two unrelated entries that both drift can fit the position
        model, but their changes do not correlate.
        """
        asked = self.windows.change(self.actions)
        return np.max([np.abs(_correlations(asked, change)) for _, _, change in self._lagged], 0)

    @cached_property
    def force(self) -> np.ndarray:
        """The squared correlation of the action with the observed acceleration, (action entries, observed entries).

        A high value suggests that the action is a force, rather than a step.
        """
        rows, size = self.windows.rows, self.windows.size
        gained = np.diff(self.observed[[rows + size - 1, rows + size]] - self.observed[[rows - 1, rows]], axis=0)[0]
        return _correlations(self.sent, gained) ** 2

    @cached_property
    def planar_speed(self) -> np.ndarray:
        """The squared correlation of the action's magnitude with the speed of each two adjacent observed entries.

        The shape is (action entries, observed entries - 1). It is high for a mobile base's forward speed and its x, y.
        """
        speeds = [np.hypot(change[:, 1:], change[:, :-1]) for _, _, change in self._lagged]
        return np.max([_correlations(np.abs(self.sent), each).clip(min=0) ** 2 for each in speeds], 0)

    def together(self, columns: np.ndarray) -> np.ndarray:
        """Regress each action entry on all the observed `columns` together. Returns the variance explained, (3, size).

        The rows predict the action from the observed changes, the action from the observed values and changes, and the
        action's change from the observed changes. So many weights would overfit, so they are cross-validated (2 folds).
        """
        fits, asked = [], self.windows.change(self.actions)
        for _, level, change in self._lagged:
            level, change = level[:, columns], change[:, columns]
            both = np.hstack([_standardised(level), change, np.ones((len(level), 1))])
            problems = (change, self.sent), (both, self.sent), (change, asked)
            fits.append([_held_out_fit(*problem, self.windows.fold) for problem in problems])
        return np.max(fits, 0)


def _held_out_fit(inputs: np.ndarray, targets: np.ndarray, fold: np.ndarray) -> np.ndarray:
    inputs, errors = inputs / _nonzero(np.sqrt(np.square(inputs).mean(0))), np.empty_like(targets)
    for rows in (fold, ~fold):
        known = inputs[~rows]
        ridge = (1e-5 * len(known) + 1e-9) * np.eye(known.shape[1])
        errors[rows] = targets[rows] - inputs[rows] @ np.linalg.solve(known.T @ known + ridge, known.T @ targets[~rows])
    return 1 - np.square(errors).mean(0) / (targets.var(0) + TINY)


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _standardised(first).T @ _standardised(second) / len(first)


def _standardised(values: np.ndarray) -> np.ndarray:
    """Scale columns to a mean of 0 and a deviation of 1. A column that varies by rounding alone becomes 0."""
    centre, spread = values.mean(0), values.std(0)
    return (values - centre) / np.where(spread > 1e-6 * np.abs(centre) + TINY, spread, np.inf)


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) > TINY, values, TINY)


LEAST_ROTATION_FIT = 0.5
MOST_ROTATIONS = 8
NO_TURN = np.array([1.0, 0, 0, 0])


@dataclass(frozen=True)
class RotationResponse:
    """An observed 3-D rotation's response to a rotation in the action, each in its best-fitting representation."""

    action: Rotation
    observed: Rotation
    role: Literal["position", "step"]
    response: Response


def rotation_responses(
    action: Feature, observations: Mapping[str, Feature], steps: Steps, windows: Windows, stated: set[tuple[str, int]]
) -> list[RotationResponse]:
    """Match the action's 3-D rotations one-to-one to observed rotations, best fit first.

    A quaternion whose (feature, start index) is in `stated` keeps its order. Others are tried as xyzw and as wxyz.
    """
    observed = [(name, each) for name, feature in observations.items() for each in feature.rotations]
    observed = [(name, each) for name, each in observed if each.kind != "angle"][:MOST_ROTATIONS]
    if not observed:
        return []
    own = [each for each in action.rotations if each.kind != "angle"]
    own = [form for each in own for form in possible_forms(each, fixed=(ACTION, each.start) in stated)]
    plain = [not action.rotation_at(index) for index in range(action.shape[0])]
    triples = [start for start in range(len(plain) - 2) if all(plain[start : start + 3])]
    commands = _RotationCommands(steps.actions, windows, own, triples)
    found = [
        each
        for name, rotation in observed
        for form in possible_forms(rotation, fixed=(name, rotation.start) in stated)
        for each in commands.answered_by(name, form, steps.vectors[name][:, form.entries])
    ]

    def merit(each: RotationResponse) -> float:
        """Among equal fits, prefer the forms that were first assumed, and the world frame."""
        assumed = (each.action in action.rotations) + ((each.response.feature, each.observed) in observed)
        return each.response.fit + 1e-3 * (assumed + (each.response.frame == "world"))

    kept: list[RotationResponse] = []
    for each in sorted(found, key=merit, reverse=True):
        if not any(_overlap(each, other) for other in kept):
            kept.append(each)
    return [_with_steady_gain(each, steps, windows) if each.role == "step" else each for each in kept]


def _with_steady_gain(found: RotationResponse, steps: Steps, windows: Windows) -> RotationResponse:
    response, values = found.response, steps.vectors[found.response.feature][:, found.observed.entries]
    now, later = (quaternion(values[windows.last_rows + step], found.observed) for step in (0, 1))
    sent = steps.actions[:, found.action.entries]
    sent = sent if found.action.kind == "axis-angle" else turn(quaternion(sent, found.action), NO_TURN)
    scale = windows.steady_gain(sent, turn(later, now, in_body=response.frame == "body"), response.scale)
    return replace(found, response=replace(response, scale=scale))


class _RotationCommands:
    """The candidate rotation commands in the action, each as one rotation vector per window, (windows, 3).

    With `w` the observed rotation vector of one step, a step command `u` fits `w = scale * u` in the world or the body
    frame. A target orientation fits the same with its own change as `u`, and must have a scale near one or lie close to
    the observed orientation. So the action and the observation may write their rotations in different forms.
    """

    def __init__(self, actions: np.ndarray, windows: Windows, own: list[Rotation], triples: list[int]) -> None:
        self._windows, self._steps, self._targets = windows, [], []
        if triples:
            means = sliding_window_view(windows.mean(actions).astype(float), 3, axis=1)
            self._steps = [(Rotation(start, "axis-angle"), means[:, start]) for start in triples]
        for each in own:
            rows = windows.rows + np.arange(windows.size)[:, None]
            self._steps.append((each, turn(quaternion(actions[rows, each.entries], each), NO_TURN).mean(0)))
        for each in [*own, *(Rotation(start, kind) for start in triples for kind in ("axis-angle", "euler"))]:
            now, later = (quaternion(actions[windows.rows + step, each.entries], each) for step in (0, windows.size))
            self._targets.append((each, now, turn(later, now) / windows.size, each in own))

    def answered_by(self, name: str, rotation: Rotation, values: np.ndarray) -> Iterator[RotationResponse]:
        windows, frames = self._windows, ("world", "body")
        for lag, frame in product(windows.lags, frames):
            now, later = (quaternion(values[windows.rows + lag + step], rotation) for step in (0, windows.size))
            turned = turn(later, now, in_body=frame == "body") / windows.size
            response = Response(name, rotation.start, lag=lag, frame=frame)  # type: ignore[arg-type]
            for each, sent in self._steps:
                fit, scale = _proportion(sent, turned)
                if fit > LEAST_ROTATION_FIT:
                    yield RotationResponse(each, rotation, "step", replace(response, scale=scale, fit=fit))
            for each, target, asked, known in self._targets if frame == "world" else ():
                fit, scale = _proportion(asked, turned)
                # The two may be a fixed rotation apart, as a flange and a tool are, and still rotate alike.
                alike = fit > (LEAST_ROTATION_FIT if known else 0.8) and 0.7 < scale < 1.3
                if not (known or alike):
                    continue
                apart = float(np.median(np.linalg.norm(turn(target, now), axis=1)))
                if alike or (apart < SAME_ORIENTATION and fit > 0):
                    fit = max(fit, LEAST_ROTATION_FIT) if apart < SAME_ORIENTATION else 0.99 * fit
                    yield RotationResponse(each, rotation, "position", replace(response, offset=apart, fit=fit))


def _proportion(sent: np.ndarray, turned: np.ndarray) -> tuple[float, float]:
    """Fit `turned = scale * sent` with one positive scale for all three axes. Returns (fraction explained, scale)."""
    both, power = max(float((sent * turned).sum()), 0), float(np.square(sent).sum()) + TINY
    return both**2 / (power * (float(np.square(turned).sum()) + TINY)), both / power


def possible_forms(rotation: Rotation, *, fixed: bool = False) -> list[Rotation]:
    """List a rotation's possible representations: xyzw and wxyz for a quaternion, unless `fixed`, or else itself."""
    if fixed or rotation.kind not in QUATERNIONS:
        return [rotation]
    return [replace(rotation, kind="xyzw"), replace(rotation, kind="wxyz")]


def _overlap(one: RotationResponse, other: RotationResponse) -> bool:
    same = (one.response.feature, one.observed.start) == (other.response.feature, other.observed.start)
    return same or (one.action.start < other.action.entries.stop and other.action.start < one.action.entries.stop)
