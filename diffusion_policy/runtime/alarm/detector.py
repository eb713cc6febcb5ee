"""The failure alarm, which reports observations and plans that are out of distribution, and their likely cause."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from diffusion_policy.errors import CheckpointError
from diffusion_policy.runtime.alarm.cameras import CameraCause, CameraMove, camera_finding, measured_move
from diffusion_policy.runtime.alarm.statistics import StateStatistics, TrainingStatistics, thumbnails
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.rotations import difference
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

Cause = CameraCause | Literal["units", "state", "plans", "overdue"]
DEGREES = 180 / math.pi
UNIT_JUMP = math.sqrt(DEGREES)
"""A change of units scales most entries by more than this factor between two checks, which a robot's drift does not."""
MOVED_AGAIN = 0.03
"""A camera whose move the policy compensates for is logged again after a further shift of this fraction of a frame."""


def follows(camera: str) -> str:
    """The key in a policy's `about` metadata that says that the policy compensates for moves of `camera`."""
    return f"follows/{camera}"


def followed_note(camera: str, move: CameraMove) -> str:
    return f"{camera!r} has moved since the demonstrations, and the policy follows it: {move.described}."


@dataclass(frozen=True)
class Alarm:
    cause: Cause
    message: str
    step: int = 0
    """The timestep of the episode, from 0, at which the alarm went off."""

    def __str__(self) -> str:
        return self.message


class OutOfDistributionDetector:
    """Compares one observation at a time with the training statistics. It is stateless."""

    def __init__(self, spec: Spec, statistics: TrainingStatistics, followed: Collection[str] = ()) -> None:
        self.spec, self.statistics, self._followed = spec, statistics, followed
        ends = np.cumsum([spec.observations[name].shape[0] for name in spec.vectors])
        # A team observes further vectors, after those that were demonstrated.
        self._vectors = spec.vectors[: (ends <= len(statistics.states.scale)).sum()] if statistics.states else []

    @classmethod
    def of(cls, spec: Spec, about: Mapping[str, Any]) -> "OutOfDistributionDetector | None":
        """The detector from a policy's `about`. None if the policy carries no training statistics."""
        followed = [name for name in spec.images if about.get(follows(name))]
        try:
            return cls(spec, TrainingStatistics.from_plain(about["usual"]), followed) if about.get("usual") else None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"The policy's alarm is damaged ({error!r}). Copy or export it again.") from error

    def findings(self, step: Arrays, before: Arrays | None = None) -> list[tuple[Cause, str]]:
        return self.survey(step, before)[0]

    def survey(
        self, step: Arrays, before: Arrays | None = None
    ) -> tuple[list[tuple[Cause, str]], dict[str, CameraMove]]:
        """Check one observation. Returns its faults as (cause, message), and the camera moves that are compensated.

        `before` has the vectors of the last check at which their units seemed right.
        """
        views, findings, moves = self.statistics.views, list[tuple[Cause, str]](), {}
        small = {name: thumbnails(step[name]) for name in views}
        for name, view in views.items():
            move = measured_move(step[name], view, small[name], followed=name in self._followed)
            if fault := camera_finding(name, step[name], views, small, move, followed=name in self._followed):
                findings.append(fault)
            elif move:
                moves[name] = move
        if (states := self.statistics.states) and (finding := self._state_finding(states, step, before)):
            findings.append(finding)
        return findings, moves

    def _state_finding(self, states: StateStatistics, step: Arrays, before: Arrays | None) -> tuple[Cause, str] | None:
        state = self._joined(step)
        # Look for wrong units even within the threshold's margin: a good fit after converting is evidence enough.
        if (distance := states.distance(state)) * states.margin <= 1:
            return None
        for name in self._vectors:
            small, large = np.sort(np.abs([step[name], (before or step)[name]]), axis=0)
            if before and np.mean(large > UNIT_JUMP * small) <= 0.5:
                continue
            for factor, given, wanted in [(DEGREES, "radians", "degrees"), (1 / DEGREES, "degrees", "radians")]:
                converted = self._joined(step | {name: step[name] * factor})
                # Convert only the entries that it helps, since a gripper among the joints has other units. Below the
                # threshold convert them all, or too many states would fit by chance.
                helps = states.outside(converted) < states.outside(state)
                nearer = np.where(helps | (distance <= 1), converted, state)
                if states.distance(nearer) < min(1, distance / 3) and 2 * (nearer != state).sum() > len(step[name]):
                    return "units", f"{name!r} seems to be in {given}, and was recorded in {wanted}. Convert it."
        if distance <= 1:
            return None
        entries = [(name, index) for name in self._vectors for index in range(len(step[name]))]
        name, index = entries[states.farthest_entry(state)]
        return "state", (
            f"The robot is where no demonstration went, most of all in entry "
            f"{self.spec.observations[name].label(index)} of {name!r}. Check its units and its calibration. If they "
            "are right, the rollout has drifted from the demonstrations."
        )

    def _joined(self, step: Arrays) -> np.ndarray:
        return np.concatenate([step[name] for name in self._vectors])


class AlarmMonitor:
    """Runs the detector over one episode. The first finding of each cause becomes an alarm."""

    def __init__(self, detector: OutOfDistributionDetector) -> None:
        self._detector, self._disagreed = detector, False
        self.alarms: list[Alarm] = []
        self._reported: dict[str, CameraMove] = {}
        self._before: Arrays | None = None

    def look(self, observation: Arrays, step: int) -> list[Alarm]:
        """Check the observation of this `step`, and return the new alarms."""
        findings, moves = self._detector.survey(observation, self._before)
        if "units" not in dict(findings):
            self._before = {name: observation[name].copy() for name in self._detector.spec.vectors}
        for name, move in moves.items():
            last = self._reported.get(name)
            if not last or math.dist((move.right, move.down), (last.right, last.down)) > MOVED_AGAIN:
                self._reported[name] = move
                log.warning("%s", followed_note(name, move))
        if step > self._detector.statistics.most_steps:
            advice = "The policy may be stuck. Call reset() at the start of each attempt."
            findings.append(("overdue", f"This has taken {step} steps, longer than any demonstration. {advice}"))
        return self._raised(findings, step)

    def compare(self, old: np.ndarray, new: np.ndarray, step: int, observation: Arrays) -> list[Alarm]:
        """Compare two plans (steps, size) for the same steps. Two disagreements in a row raise an alarm.

        If something is wrong with the latest `observation`, that is the cause, and it is named first.
        """
        spec, plans = self._detector.spec, self._detector.statistics.plans
        if plans is None or not (steps := min(len(old), len(new), spec.action_horizon)):
            return []
        gaps = difference(spec.action, new[:steps], old[:steps])
        before, self._disagreed = self._disagreed, bool(plans.distance(gaps) > 1)
        if not (before and self._disagreed):
            return []
        message = "The policy's plans disagree more than they did on the demonstrations. It is unsure here."
        return self._raised([*self._detector.findings(observation, self._before), ("plans", message)], step)

    def _raised(self, findings: list[tuple[Cause, str]], step: int) -> list[Alarm]:
        known = {alarm.cause for alarm in self.alarms}
        new = [Alarm(cause, message, step) for cause, message in findings if cause not in known]
        self.alarms += new
        return new
