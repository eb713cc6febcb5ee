"""How observed rotations respond to the action's. A turn is compared as a whole, so the two may differ in form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from diffusion_policy.datasets.profile.responses import TINY, Windows
from diffusion_policy.datasets.profile.steps import Steps
from diffusion_policy.runtime.rotations import SAME_ORIENTATION, quaternion, turn
from diffusion_policy.spec import QUATERNIONS, Feature, Response, Rotation

EXPLAINED = 0.5
MOST_OBSERVED = 8
NO_TURN = np.array([1.0, 0, 0, 0])
Frame = Literal["world", "body"]


@dataclass(frozen=True)
class Turn:
    """Entries of the action that an observed rotation answers. Both rotations are in the form that fits."""

    action: Rotation
    observed: Rotation
    role: Literal["position", "step"]
    response: Response


def find_turns(
    action: Feature, observations: Mapping[str, Feature], steps: Steps, windows: Windows, stated: set[tuple[str, int]]
) -> list[Turn]:
    """The best answers that share no entry. A quaternion whose (feature, start) is `stated` keeps its order."""
    observed = [(name, each) for name, feature in observations.items() for each in feature.rotations]
    observed = [(name, each) for name, each in observed if each.kind != "angle"][:MOST_OBSERVED]
    if not observed:
        return []
    own = [each for each in action.rotations if each.kind != "angle"]
    own = [form for each in own for form in orders(each, fixed=("action", each.start) in stated)]
    plain = [not action.rotation_at(index) for index in range(action.shape[0])]
    triples = [start for start in range(len(plain) - 2) if all(plain[start : start + 3])]
    commands = _Commands(steps.actions, windows, own, triples)
    found = [
        each
        for name, rotation in observed
        for form in orders(rotation, fixed=(name, rotation.start) in stated)
        for each in commands.answered_by(name, form, steps.vectors[name][:, form.entries])
    ]

    def merit(each: Turn) -> float:
        """Of equal fits, the forms that were first assumed win, and the world's frame."""
        assumed = (each.action in action.rotations) + ((each.response.feature, each.observed) in observed)
        return each.response.fit + 1e-3 * (assumed + (each.response.frame == "world"))

    kept: list[Turn] = []
    for each in sorted(found, key=merit, reverse=True):
        if not any(_overlap(each, other) for other in kept):
            kept.append(each)
    return [_with_steady_gain(each, steps, windows) if each.role == "step" else each for each in kept]


def _with_steady_gain(found: Turn, steps: Steps, windows: Windows) -> Turn:
    response, values = found.response, steps.vectors[found.response.feature][:, found.observed.entries]
    now, later = (quaternion(values[windows.last_rows + step], found.observed) for step in (0, 1))
    sent = steps.actions[:, found.action.entries]
    sent = sent if found.action.kind == "axis-angle" else turn(quaternion(sent, found.action), NO_TURN)
    scale = windows.steady_gain(sent, turn(later, now, in_body=response.frame == "body"), response.scale)
    return replace(found, response=replace(response, scale=scale))


class _Commands:
    """Each way to read a rotation out of the action, as a rotation vector for each window."""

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

    def answered_by(self, name: str, rotation: Rotation, values: np.ndarray) -> Iterator[Turn]:
        windows, frames = self._windows, ("world", "body")
        for lag, frame in product(windows.lags, frames):
            now, later = (quaternion(values[windows.rows + lag + step], rotation) for step in (0, windows.size))
            turned = turn(later, now, in_body=frame == "body") / windows.size
            response = Response(name, rotation.start, lag=lag, frame=frame)  # type: ignore[arg-type]
            for each, sent in self._steps:
                fit, scale = _proportion(sent, turned)
                if fit > EXPLAINED:
                    yield Turn(each, rotation, "step", replace(response, scale=scale, fit=fit))
            for each, target, asked, known in self._targets if frame == "world" else ():
                fit, scale = _proportion(asked, turned)
                # The two may be a fixed turn apart, as a flange and a tool are. They then still turn alike.
                alike = fit > (EXPLAINED if known else 0.8) and 0.7 < scale < 1.3
                if not (known or alike):
                    continue
                apart = float(np.median(np.linalg.norm(turn(target, now), axis=1)))
                if alike or (apart < SAME_ORIENTATION and fit > 0):
                    fit = max(fit, EXPLAINED) if apart < SAME_ORIENTATION else 0.99 * fit
                    yield Turn(each, rotation, "position", replace(response, offset=apart, fit=fit))


def _proportion(sent: np.ndarray, turned: np.ndarray) -> tuple[float, float]:
    """The fit and the scale of `turned = scale * sent`, with one positive scale for all three axes."""
    both, power = max(float((sent * turned).sum()), 0), float(np.square(sent).sum()) + TINY
    return both**2 / (power * (float(np.square(turned).sum()) + TINY)), both / power


def orders(rotation: Rotation, *, fixed: bool = False) -> list[Rotation]:
    """The forms that a rotation may have: a quaternion's values do not tell where its w is."""
    if fixed or rotation.kind not in QUATERNIONS:
        return [rotation]
    return [replace(rotation, kind="xyzw"), replace(rotation, kind="wxyz")]


def _overlap(one: Turn, other: Turn) -> bool:
    same = (one.response.feature, one.observed.start) == (other.response.feature, other.observed.start)
    return same or (one.action.start < other.action.entries.stop and other.action.start < one.action.entries.stop)
