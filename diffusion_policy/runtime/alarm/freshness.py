"""Detecting a sensor that has stopped updating.

A reading may be constant while the robot is still, so it counts as stopped only if it repeats exactly while the robot
is observed to move (it is *frozen*), or while the actions command motion (it is *stale*).
"""

from dataclasses import dataclass

import numpy as np

from diffusion_policy.errors import ObservationError
from diffusion_policy.runtime.alarm.statistics import TrainingStatistics
from diffusion_policy.runtime.balancing import entry_scales
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.rotations import difference, distance
from diffusion_policy.spec import Feature, Response, Spec

MOVED_FRACTION = 0.05
"""An entry has moved once it has crossed this fraction of its recorded range."""
FROZEN_S, FEWEST_STEPS = 0.3, 4
"""The seconds, and the fewest steps, for which a frame must repeat to be frozen. A merely slow camera repeats less."""
STALE_S, FEWEST_STALE_STEPS = 1.0, 24
"""The seconds, and the fewest steps, for which a reading must repeat to be stale. A robot may be slow to start."""
SHORTEST_PAUSE = FEWEST_STALE_STEPS // 2
"""A reading that repeated for this many steps in the demonstrations may look stale when it is only paused."""
HOLDS = (2, 4, 8)
"""How long an unresponsive robot holds still before each retry and before the error, in multiples of `STALE_S`."""
FROZEN_HOLD = 8
"""How long the robot holds still for a frozen camera, in multiples of `STALE_S`. It makes no retries without vision."""
LONE_ENTRY_FACTOR = 4
"""A single entry is stale only after this many times a vector's commanded motion, since one joint may stick."""
SAMPLES = 4096
"""This many of a frame's numbers are compared first, and the rest only if these repeat."""


def responses_to_motion(spec: Spec) -> dict[int, Response]:
    """The responses by action entry. Grippers are left out, since fingers stop wherever they meet an object."""
    pairs = zip(spec.action.responses or (), spec.action.roles or (), strict=False)
    return {index: response for index, (response, role) in enumerate(pairs) if response and role != "gripper"}


class SeenMotion:
    """Detects motion in the observed entries that respond to the action or, if none does, in all vector entries."""

    def __init__(self, spec: Spec) -> None:
        responses = responses_to_motion(spec).values()
        answering = {name: np.full(spec.observations[name].shape, not responses) for name in spec.vectors}
        for each in responses:
            answering[each.feature][slice(None) if each.index is None else each.index] = True
        self._features = {name: spec.observations[name] for name in spec.vectors}
        self._least = {name: _least_motion(self._features[name], entries) for name, entries in answering.items()}

    def between(self, then: Arrays, now: Arrays) -> bool:
        """Whether the robot moved from `then` to `now`, which may hold several steps."""
        gaps = ((distance(self._features[name], now[name], then[name]), least) for name, least in self._least.items())
        return any((gap > least).any() for gap, least in gaps)


class _AskedMotion:
    """Detects whether the actions commanded motion, with thresholds from the demonstrated ranges and changes."""

    def __init__(self, action: Feature, steps: int) -> None:
        """Set the thresholds. A delta's or a velocity's is the sum of a small command kept up for `steps` steps."""
        self._action, self._moves, self._rest = action, np.array(action.moves), np.array(action.at_rest)
        counted = np.array(action.roles or [None] * action.shape[0]) != "gripper"
        self.least = _least_motion(action, counted & ~self._moves)
        """(action size,): the threshold on each entry's summed `in_step`, above which it has commanded motion."""
        if action.change:  # A target that is planned from a frozen state gets only one chunk ahead of it.
            self.least = np.minimum(self.least, 2 * _balanced(np.array(action.change), counted & ~self._moves))
        if action.low and action.high:
            speeds = np.abs(np.array([action.low, action.high]) - self._rest).max(0)
            self.least = np.minimum(self.least, MOVED_FRACTION * steps * _balanced(speeds, self._moves))

    def in_step(self, action: np.ndarray, before: np.ndarray | None) -> np.ndarray:
        """(action size,): how far `action`, which was sent after `before`, asks each entry to move."""
        change = 0 if before is None else difference(self._action, action, before)
        return np.where(self._moves, action - self._rest, change)


def _least_motion(feature: Feature, counted: np.ndarray) -> np.ndarray:
    if not (feature.low and feature.high):
        return np.full(feature.shape, np.inf)
    return MOVED_FRACTION * _balanced(np.subtract(feature.high, feature.low), counted)


def _balanced(sizes: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Raise small `sizes` to their median, so that the noise of an entry that hardly moved is not motion.

    Entries that are not `counted`, or that never moved, get infinity.
    """
    counted, scales = counted & (sizes > 0), np.full(len(sizes), np.inf)
    scales[counted] = entry_scales(sizes[counted], 0.5)
    return scales


@dataclass
class _Reading:
    """A sensor, some vectors together, or one entry of a vector, and what has happened since it last changed."""

    features: tuple[str, ...]
    label: str
    allowed_repeats: int
    """The number of steps for which the reading normally repeats, wherever the robot is."""
    least_asked: np.ndarray | None
    """(action size,): the commanded motion above which the reading must change. None if the actions are ignored."""
    entry: int | None = None
    known_to_change: bool = True

    def reset(self) -> None:
        self.live = self.known_to_change
        self.changed(None)

    def changed(self, step: Arrays | None) -> None:
        self.since, self.repeats, self.unanswered_steps = step, 0, 0
        self.asked: np.ndarray | float = 0.0
        self.frozen = self.stale = False

    def follow(self, before: Arrays, step: Arrays, asked: np.ndarray | float) -> None:
        """Update the counters with the observation `step`, and the motion `asked` for since the one `before` it."""
        if self.since is None or not self._same(step, self.since):
            self.live |= self.since is not None
            self.changed(step)
            return
        if self.entry is not None and _same(before[self.features[0]], step[self.features[0]]):
            return  # The whole vector is unchanged, which the vector's own reading handles.
        self.repeats, self.asked = self.repeats + 1, self.asked + asked
        if self.unanswered_steps or (self.least_asked is not None and (np.abs(self.asked) > self.least_asked).any()):
            self.unanswered_steps += 1

    def _same(self, one: Arrays, other: Arrays) -> bool:
        if self.entry is not None:
            return bool(one[self.features[0]][self.entry] == other[self.features[0]][self.entry])
        return all(_same(one[name], other[name]) for name in self.features)


class Freshness:
    """Watches each sensor for repeats. A fault ends when its sensor changes, or else in an `ObservationError`."""

    def __init__(self, spec: Spec, statistics: TrainingStatistics | None) -> None:
        rate, self._spec, self._pauses = spec.control_hz or 0, spec, statistics.pauses if statistics else {}
        self._frozen_steps = max(FEWEST_STEPS, round(FROZEN_S * rate))
        self._stale_steps = max(FEWEST_STALE_STEPS, round(STALE_S * rate))
        self._seen, self._asked = SeenMotion(spec), _AskedMotion(spec.action, self._stale_steps // 2)
        self._sensors = _sensor_readings(spec, statistics, self._asked.least)
        self._readings = self._sensors + _vector_readings(spec, statistics, self._asked.least)
        self.reset()

    def reset(self) -> None:
        for reading in self._readings:
            reading.reset()
        self._action_before: np.ndarray | None = None
        self._step_before: Arrays | None = None
        self._faulty_steps = 0

    def fault(self, step: Arrays, last_action: np.ndarray | None) -> str | None:
        """Return a message if a frozen or stale sensor means that the robot must hold still. Call it at every step."""
        asked = 0.0 if last_action is None else self._asked.in_step(last_action, self._action_before)
        before, self._step_before, self._action_before = self._step_before or step, step, last_action
        for reading in self._readings:
            reading.follow(before, step, asked)
            if reading.repeats >= self._stale_steps and reading.unanswered_steps >= self._stale_steps // 2:
                reading.stale = reading.stale or self._rests_too_long(reading, step)
        for reading in self._sensors:
            if reading.repeats < self._frozen_steps or reading.frozen:
                continue
            if self._rests_too_long(reading, step):
                reading.frozen = self._seen.between(reading.since or step, step)
            else:  # The pause is normal here, so ignore the motion so far: a robot may stay out of its camera's view.
                reading.since = step
        frozen = next((each.label for each in self._sensors if each.frozen), None)
        stale = next((each.label for each in self._readings if each.stale), None)
        self._faulty_steps = self._faulty_steps + 1 if frozen or stale else 0
        if frozen:
            fault = f"{frozen} is frozen: it has not changed while the robot moved. Check the camera."
            return self._held(fault, (FROZEN_HOLD,))
        if stale:
            advice = "Check the robot's connection, its brakes, and whether it is blocked."
            fault = f"{stale} is stale: it has not changed while the actions asked for motion. {advice}"
            return self._held(fault, HOLDS)
        return None

    def _rests_too_long(self, reading: _Reading, step: Arrays) -> bool:
        """Whether the reading has repeated for longer than in the demonstrations, near where the robot now is."""
        if not reading.live or reading.repeats < 2 * reading.allowed_repeats:
            return False
        state = np.concatenate([np.empty(0), *(step[name] for name in self._spec.vectors)])
        pauses = (self._pauses.get(name) for name in reading.features)
        return reading.entry is not None or not all(each and each.excuse(reading.repeats, state) for each in pauses)

    def _held(self, fault: str, holds: tuple[int, ...]) -> str | None:
        """Return `fault` during each period in `holds`, None for a few steps between them, and raise after the last.

        A robot that was only braked cannot show that it is free again unless it is asked to move.
        """
        steps = self._faulty_steps
        for number, hold in enumerate(holds):
            if number and (steps := steps - self._frozen_steps) <= 0:
                return None
            if (steps := steps - hold * self._stale_steps) <= 0:
                return fault
        raise ObservationError(
            f"{fault} This has lasted for {self._faulty_steps} steps, so there is no action until it changes, or until "
            "reset()."
        )


def _sensor_readings(spec: Spec, statistics: TrainingStatistics | None, least_asked: np.ndarray) -> list[_Reading]:
    """Make a reading for each camera. If no vector is known to show the robot's motion, the actions are used."""
    repeats, asked = statistics.repeats if statistics else {}, None if responses_to_motion(spec) else least_asked
    # One of several cameras may show a fixed goal image. Without statistics, each must first be seen to change.
    return [
        _Reading((name,), repr(name), steps, asked, known_to_change=name in repeats or len(spec.sensors) == 1)
        for name in spec.sensors
        if (steps := repeats.get(name, 0)) is not None
    ]


def _vector_readings(spec: Spec, statistics: TrainingStatistics | None, least_asked: np.ndarray) -> list[_Reading]:
    """Make readings for vectors and entries that respond to actions or never paused. A goal or flag may be constant."""
    responses, repeats, readings = responses_to_motion(spec), statistics.repeats if statistics else {}, []

    def only(entries: list[int]) -> np.ndarray:
        return np.where(np.isin(np.arange(spec.action_size), entries), least_asked, np.inf)

    for name in spec.vectors:
        if answered := [index for index, response in responses.items() if response.feature == name]:
            readings.append(_Reading((name,), repr(name), 0, only(answered)))
        elif repeats.get(name) is not None:
            readings.append(_Reading((name,), repr(name), 0, least_asked))
    if spec.vectors and not responses:
        # Where nothing says that the action moves a robot, an unchanged reading is weaker evidence.
        moves_robot = any(role not in (None, "gripper") for role in spec.action.roles or ())
        steps, shows_robot = 0 if moves_robot else FEWEST_STALE_STEPS, moves_robot or not spec.sensors
        label = " with ".join(map(repr, spec.vectors))
        readings.append(_Reading(tuple(spec.vectors), label, steps, least_asked, known_to_change=shows_robot))
    # One of two arms may stop while the other, in the same vector, goes on. An entry that paused in the
    # demonstrations, as a finger does on an object, may do so again.
    for index, steps in enumerate(statistics.response_repeats if statistics else ()):
        response = responses.get(index)
        if response and response.index is not None and not response.frame and steps < SHORTEST_PAUSE:
            label = f"Entry {spec.observations[response.feature].label(response.index)} of {response.feature!r}"
            least = LONE_ENTRY_FACTOR * only([index])
            readings.append(_Reading((response.feature,), label, steps, least, response.index))
    return readings


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    stride = one.size // SAMPLES + 1
    same_samples = one.flat[::stride].tobytes() == other.flat[::stride].tobytes()
    return same_samples and (stride == 1 or np.array_equal(one, other))
