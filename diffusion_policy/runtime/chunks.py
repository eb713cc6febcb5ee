"""Executing action chunks, in the same way for the controller and for simulated rollouts.

`Splicing` asks the policy for the next chunk, and joins it to the one being executed. `Feedback` and `PathTracker`
execute a chunk of delta actions in closed loop. The steps a_0, a_1, ... imply a progress of s_t = a_0 + ... + a_(t-1)
after t of them, in the action's own units. If the state shows a progress of p_t instead, the step that is sent is

    a_t + gain * (s_t - p_t).

So the robot heads for the targets that the policy learnt (`actions/codecs.py`), whatever slips or lags on the way.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.predictor import Predictor, derived_seed
from diffusion_policy.runtime.rotations import difference, quaternion, shifted
from diffusion_policy.spec import MAX_HORIZON, Feature, Response, Rotation, Spec

Vectors = Mapping[str, np.ndarray]
MOST_CANDIDATES = 64
MAX_GAIN = 0.25
"""The largest feedback gain. At this gain, a target leads the robot by four steps of its response."""
LEAST_FIT = 0.15
"""The least `Response.fit` for feedback. A worse fit, as of a mostly blocked axis, may give far too small a scale."""


def replan_interval(spec: Spec) -> int:
    """The steps between plans when planning in the background. A chunk has to last until the next one has arrived.

    A policy that continues from committed actions replans twice as often: switching is free, and newer plans err less.
    """
    longest = min(spec.action_horizon, (spec.full_horizon + 1) // 2)
    return (longest + 1) // 2 if spec.prefix_steps else longest


@dataclass(frozen=True, kw_only=True)
class Splicing:
    """How chunks are requested and joined. The fields are the `Controller` options of the same names."""

    skip_stale: bool = True
    blend: int = 0
    candidates: int = 1

    def __post_init__(self) -> None:
        for name, low, high in [("blend", 0, MAX_HORIZON), ("candidates", 1, MOST_CANDIDATES)]:
            if not isinstance(value := getattr(self, name), int | np.integer) or not low <= value <= high:
                raise SettingsError(f"{name} is {value!r}. Use a whole number from {low} to {high}.")

    def overlaps(self, *, delayed: bool) -> bool:
        """Whether chunks run past the action horizon."""
        return delayed or self.blend > 0 or self.candidates > 1

    def plan(
        self,
        policy: Predictor,
        history: Arrays,
        seeds: list[int] | None,
        old: np.ndarray,
        memory: np.ndarray,
        *,
        delayed: bool,
        delay: int | None = None,
        full: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict chunks (batch, steps, size) that start now, and the memory after them. `old` is the plan so far.

        A `delayed` plan continues from the actions that are executed while it is made, if the policy supports that:
        `delay` of them or, if None, as many as it accepts. Options are passed only when needed, as a policy may lack
        them.
        """
        count = self.candidates if old.shape[1] else 1
        options: dict[str, Any] = {"full": True} if full or self.overlaps(delayed=delayed) else {}
        memory = memory.repeat(count, 0)
        if memory.size:
            options["memory"] = memory
        committed = old[:, : policy.spec.prefix_steps][:, :delay]
        if delayed and self.skip_stale and committed.size:
            options["committed"] = committed.repeat(count, 0)
        if count > 1:
            history = {name: values.repeat(count, 0) for name, values in history.items()}
            seeds = seeds and [derived_seed(seed, index) for seed in seeds for index in range(count)]
        chunks = np.asarray(policy.predict(history, seed=seeds, **options), np.float32)
        if count == 1:
            return chunks, memory
        kept = count * np.arange(len(old)) + nearest(chunks.reshape(len(old), count, *chunks.shape[1:]), old)
        return chunks[kept], memory[kept]

    def join(self, action: Feature, chunks: np.ndarray, expected: np.ndarray | None, moved: int) -> np.ndarray:
        """Return the actions to execute: `chunks`, less the `moved` steps that the robot has made since the request.

        `expected` (batch, size) is the action that would have come next. Blending starts from it.
        """
        chunks = chunks[:, moved if self.skip_stale else 0 :].copy()
        if self.blend and expected is not None:
            # Fade out the offset between the chunks. Cross-fading would use the old chunk's last and worst steps.
            fade = (1 + np.cos(np.linspace(0, np.pi, self.blend + 2, dtype=np.float32)[1:-1, None])) / 2
            gap = fade[: chunks.shape[1]] * difference(action, expected[:, None], chunks[:, :1])
            chunks[:, : self.blend] = shifted(action, chunks[:, : self.blend], gap)
        return chunks


def nearest(candidates: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The index (batch,) of the candidate (batch, count, steps, size) that differs least from `old`."""
    steps = min(old.shape[1], candidates.shape[2])
    # Each number of the action counts by its own spread, since they may be in different units.
    spread = candidates.std((1, 2), keepdims=True) + 1e-9
    distances = np.square((candidates[:, :, :steps] - old[:, None, :steps]) / spread).sum((2, 3))
    return distances.argmin(1)


@dataclass(frozen=True)
class FeedbackLoop:
    """One delta entry of the action, or the three entries of a rotation delta, and the observed response to it."""

    entry: int
    response: Response
    rest: float = 0.0
    rotation: Rotation | None = None
    """The observed rotation that responds to a turn."""

    @property
    def entries(self) -> slice:
        return slice(self.entry, self.entry + (3 if self.rotation else 1))


@dataclass(frozen=True)
class Feedback:
    """The proportional correction of a policy's delta actions. The module's docstring has its equation."""

    loops: tuple[FeedbackLoop, ...]
    gain: float

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the observed vectors that the loops read."""
        return tuple({each.response.feature: None for each in self.loops})

    @classmethod
    def fitting(cls, spec: Spec) -> Self | None:
        """Build a loop for each delta or velocity that one observed entry or rotation responds to, or return None."""
        action, loops = spec.action, list[FeedbackLoop]()
        for entry, response in enumerate(action.responses or ()):
            if not response or not action.moves[entry] or response.index is None or response.fit < LEAST_FIT:
                continue
            rotation = spec.observations[response.feature].rotation_at(response.index)
            covered = loops and entry < loops[-1].entries.stop
            # An observed angle that wraps is left open loop, and so is a step that is itself a quaternion.
            if not covered and bool(rotation) == bool(response.frame) and not action.rotation_at(entry):
                loops.append(FeedbackLoop(entry, response, action.at_rest[entry], rotation))
        # With a delay of d steps, the loop is unstable from a gain of about 1.5 / d.
        lag = max((each.response.lag for each in loops), default=0)
        return cls(tuple(loops), min(MAX_GAIN, 1 / (1 + lag))) if loops else None

    def refitted(self, spec: Spec) -> Self:
        """The same loops with the responses of `spec`, for fine-tuning on a robot that responds differently."""
        fresh = self.fitting(spec)
        loops = {each.entry: each for each in fresh.loops} if fresh else {}
        for each in self.loops:
            role = (spec.action.roles or [None] * spec.action_size)[each.entry]
            if role in ("position", "gripper") or loops.get(each.entry, each).entries != each.entries:
                raise SettingsError(
                    f"The policy in --init learnt the action's entry {spec.action.label(each.entry)} as a step, and "
                    "it commands something else in this data. Train without --init."
                )
        gain = min(self.gain, fresh.gain) if fresh else self.gain
        return replace(self, loops=tuple(loops.get(each.entry, each) for each in self.loops), gain=gain)

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> Self | None:
        """Read the feedback from a policy's `about`. None if the policy has none."""
        if not (plain := about.get("feedback")):
            return None
        loops = []
        for each in plain["loops"]:
            rotation = each["rotation"] and Rotation(**each["rotation"])
            loops.append(FeedbackLoop(each["entry"], Response(**each["response"]), each["rest"], rotation))
        return cls(tuple(loops), plain["gain"])

    def progress(self, origin: Vectors, now: Vectors, size: int) -> np.ndarray:
        """The observed motion (..., size) from `origin` to `now`, in the action's units. `size` is the action's."""
        made = np.zeros((*now[self.loops[0].response.feature].shape[:-1], size), np.float32)
        for loop in self.loops:
            response = loop.response
            before, after = origin[response.feature], now[response.feature]
            if loop.rotation:
                entries = loop.rotation.entries
                change = _turn(before[..., entries], after[..., entries], loop.rotation, response)
            else:
                change = (after - before)[..., response.index, None]
            made[..., loop.entries] = change / response.scale
        return made


class PathTracker:
    """Tracks the path that a batch of chunks (batch, steps, size) implies, while the chunks are executed.

    `origin` holds the observed vectors (batch, size) from which the chunks were planned, and their first `passed` steps
    are over. If `origin` is None, the chunks are executed from their first step, from wherever the robots then are.
    """

    def __init__(self, feedback: Feedback, chunks: np.ndarray, origin: Vectors | None, passed: int) -> None:
        steps = np.zeros_like(chunks)
        for loop in feedback.loops:
            steps[..., loop.entries] = chunks[..., loop.entries] - loop.rest
        self._feedback, self._origin = feedback, origin
        self._expected = (steps.cumsum(1) - steps)[:, 0 if origin is None else passed :]
        self._progress = np.full_like(steps[:, 0], np.nan)
        self.correction = np.zeros_like(steps[:, 0])
        """(batch, size): the correction that was added to the latest step."""

    def next_correction(self, now: Vectors, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The correction to add to the next step of these `rows` of the batch, whose observed vectors are `now`."""
        expected, self._expected = self._expected[rows, 0], self._expected[:, 1:]
        if self._origin is None:
            self._origin = {
                name: np.zeros((len(self._expected), now[name].shape[1])) for name in self._feedback.features
            }
            for name, values in self._origin.items():
                values[rows] = now[name]
        origin = {name: self._origin[name][rows] for name in self._feedback.features}
        progress = self._feedback.progress(origin, now, expected.shape[-1])
        # A reading that has not changed at all is old, or the robot is blocked. Neither is a reason to push harder.
        repeated, self._progress[rows] = progress == self._progress[rows], progress
        self.correction[rows] = np.where(repeated, self.correction[rows], self._feedback.gain * (expected - progress))
        return self.correction[rows]


def _turn(before: np.ndarray, after: np.ndarray, rotation: Rotation, response: Response) -> np.ndarray:
    """The rotation vector from one orientation to another, in the frame of the `response`."""
    before, after = quaternion(before, rotation), quaternion(after, rotation)
    (w0, v0), (w1, v1) = ((each[..., :1], each[..., 1:]) for each in (before, after))
    cosine = (before * after).sum(-1, keepdims=True)
    axis = w0 * v1 - w1 * v0 + (1 if response.frame == "world" else -1) * np.cross(v0, v1)
    sine = np.linalg.norm(axis, axis=-1, keepdims=True).clip(min=1e-12)
    return np.where(cosine < 0, -2, 2) * np.arctan2(sine, np.abs(cosine)) * axis / sine
