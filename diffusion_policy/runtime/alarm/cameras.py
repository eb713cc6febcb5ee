"""Diagnosing a camera whose frames differ from the demonstrations: covered, swapped, BGR, flipped or moved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from diffusion_policy.runtime.alarm.statistics import LEAST_BACKGROUND, LEAST_MARGIN, SIDE, ViewStatistics, contrast
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.registration import HALF, registration_for
from diffusion_policy.runtime.registration import SIDE as REGISTERED_SIDE

REACH_CELLS, ROLLS_DEGREES = 11, range(-24, 25, 8)
"""The search range for a camera's move. It is wider than a policy's, to report moves that it cannot compensate for."""
SURE_FIT = 0.3
"""A move is reported only if this fraction of the background's landmarks is found."""
MOST_SHIFT, MOST_ROLL_DEGREES, MOST_ZOOM = 0.22, 13.0, 0.22
"""The largest camera move that a policy follows (compensates for). The shift is a fraction of the longer side."""
LEAST_NAMED = 0.3
"""A message names a component of a move if it is at least this fraction of the largest."""
CameraCause = Literal["covered", "swapped", "colours", "moved", "scene"]
Finding = tuple[CameraCause, str]

FLAT_FRACTION = 0.3
"""A covered camera's picture has less than this fraction of the recorded contrast, or it is dark."""
DARK_LEVEL = 10
"""A frame is dark if its mean level, out of 255, is under this."""
CLEARLY_NEARER = 0.65
"""A set-up mistake is reported only if undoing it leaves under this fraction of the next explanation's residual."""


@dataclass(frozen=True)
class CameraMove:
    """How a fixed camera's picture has moved since the demonstrations. The camera itself went the other way."""

    right: float
    down: float
    """The shifts `right` and `down` are fractions of the frame's longer side."""
    clockwise_degrees: float
    zoom: float
    """0.1 if things look a tenth larger."""

    @property
    def can_be_followed(self) -> bool:
        shift = math.hypot(self.right, self.down)
        return shift <= MOST_SHIFT and abs(self.clockwise_degrees) <= MOST_ROLL_DEGREES and abs(self.zoom) <= MOST_ZOOM

    def _parts(self) -> list[tuple[str, str]]:
        """A (description, remedy) pair of phrases for each significant component of the move, the largest first."""
        across, along = "right" if self.right > 0 else "left", "down" if self.down > 0 else "up"
        roll = "clockwise" if self.clockwise_degrees > 0 else "anticlockwise"
        change, way = ("grown", "back") if self.zoom > 0 else ("shrunk", "forwards")
        degrees = abs(self.clockwise_degrees)
        parts = [
            (abs(self.right), f"shifted {across} by {abs(self.right):.0%}", f"turn it {across}"),
            (abs(self.down), f"shifted {along} by {abs(self.down):.0%}", f"tilt it {along}"),
            (math.radians(degrees) / 2, f"turned {roll} by {degrees:.0f} degrees", f"roll it {roll}"),
            (abs(self.zoom) / 2, f"{change} by {abs(self.zoom):.0%}", f"move it {way}"),
        ]
        return [(what, undo) for size, what, undo in sorted(parts, reverse=True) if size >= LEAST_NAMED * max(parts)[0]]

    @property
    def described(self) -> str:
        return f"its picture has {_listed([what for what, _ in self._parts()])}"

    @property
    def remedy(self) -> str:
        return f"From behind the camera, {_listed([undo for _, undo in self._parts()])}."


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _registered_move(frame: np.ndarray, landmarks: np.ndarray) -> CameraMove | None:
    """Measure the camera's move in uint8 `frame` (height, width, 3). None if unmoved, or `landmarks` are not found."""
    registration = registration_for(frame.shape[:2], REACH_CELLS, ROLLS_DEGREES)
    found = registration.register(registration.field(frame[None]), landmarks[None])
    if found.moved[0] < 0.5 or found.fits[0] < SURE_FIT:
        return None
    right, down, along, across = found.moves[0, :4].tolist()
    roll, zoom = math.atan2(across, HALF + along), math.hypot(across, HALF + along) / HALF - 1
    return CameraMove(right / REGISTERED_SIDE, down / REGISTERED_SIDE, math.degrees(roll), zoom)


def measured_move(frame: np.ndarray, view: ViewStatistics, picture: np.ndarray, *, followed: bool) -> CameraMove | None:
    """The camera's move, or None. The thumbnail `picture` is checked first, since most frames show no change.

    Unless the policy compensates for it (`followed`), a move within the variation between recording sessions is
    ignored.
    """
    least = LEAST_BACKGROUND if followed else view.background_limit
    if not len(view.landmarks) or view.background_distance(picture) * view.background_limit <= least:
        return None
    return _registered_move(frame, view.landmarks)


def camera_finding(
    name: str,
    frame: np.ndarray,
    views: Mapping[str, ViewStatistics],
    thumbnails: Arrays,
    move: CameraMove | None = None,
    *,
    followed: bool = False,
) -> Finding | None:
    """Diagnose the camera `name` as (cause, message), or None. `thumbnails` are of each camera's latest frame."""
    view, picture = views[name], thumbnails[name]
    distance, own_contrast = view.distance(picture), contrast(picture)
    background_changed = view.background_distance(picture) > 1
    unlike, colours_reversed = distance > 1 or background_changed, view.has_reversed_colours(picture)
    flat = own_contrast < FLAT_FRACTION * contrast(view.mean)
    if (flat and (unlike or own_contrast < view.least_contrast / 2)) or (unlike and frame.mean() < DARK_LEVEL):
        return "covered", f"{name!r} shows next to nothing. Check whether it is covered, or the light is off."
    # Look for a set-up mistake even within the threshold's margin: a good fit after undoing it is evidence enough.
    if not (unlike or colours_reversed or distance * view.margin > 1 or move):
        return None
    mistake, nearness = _likeliest_mistake(name, views, thumbnails)
    if mistake:
        return mistake
    if move and followed and move.can_be_followed:
        return None
    if move:
        how = "too far for the policy to follow" if followed else "since the demonstrations"
        return "moved", f"{name!r} has moved {how}: {move.described}. {move.remedy}"
    if background_changed and view.has_still_background and nearness > CLEARLY_NEARER:
        advice = "Put the camera, the light and the scene back as they were, or record demonstrations as they are now."
        # Without landmarks, a move cannot be told from other changes, and is the likeliest.
        cause: CameraCause = "scene" if len(view.landmarks) else "moved"
        return cause, f"The background in {name!r} has changed since the demonstrations. {advice}"
    if unlike:
        advice = "Check the camera. If it is right, the rollout has drifted from the demonstrations."
        return "scene", f"{name!r} shows a scene unlike any in the demonstrations. {advice}"
    return None


def _likeliest_mistake(
    name: str, views: Mapping[str, ViewStatistics], thumbnails: Arrays
) -> tuple[Finding | None, float]:
    """Undo each known set-up mistake (BGR, flipped, swapped cameras) in turn, and see which best explains the frame.

    Returns that mistake's finding, or None without a clear winner. Also returns the frame's distance from the
    demonstrations' frames once the mistake is undone, as a fraction of its distance before.
    """
    view, pixels = views[name], thumbnails[name].reshape(SIDE, SIDE, 3)
    colours: Finding = "colours", f"{name!r} has red and blue swapped. Convert OpenCV's BGR frames to RGB."
    turned: Finding = "scene", f"{name!r} is upside down or mirrored. Check how it is mounted and how it is read."
    flipped = min((np.flip(pixels, axes).ravel() for axes in (0, 1, (0, 1))), key=lambda each: _gap(view, each))
    trials = [(colours, view, pixels[..., ::-1].ravel()), (turned, view, flipped)]
    for other in views.keys() - {name}:
        # In a swap, the other camera's picture is out of place too, or it is the same picture.
        if np.array_equal(thumbnails[other], thumbnails[name]) or _nearest_view(views, thumbnails[other]) != other:
            swapped = f"{name!r} looks as {other!r} did. Check whether the cameras are swapped."
            trials.append((("swapped", swapped), views[other], thumbnails[name]))
    (finding, fitted, undone), runner_up, *_ = sorted(trials, key=lambda trial: _gap(*trial[1:]))
    gap, as_it_is = _gap(fitted, undone), _gap(view, thumbnails[name])
    fits = fitted.distance(undone) * fitted.margin <= LEAST_MARGIN
    clear = fits and gap < CLEARLY_NEARER * min(as_it_is, _gap(*runner_up[1:]))
    if finding == colours and view.has_reversed_colours(
        thumbnails[name]
    ):  # In a nearly grey scene the gap changes little.
        clear = gap < as_it_is
    if finding == turned and not view.has_still_background:  # A wrist camera can turn over, so ask for a better fit.
        clear = clear and gap < as_it_is / 2
    return finding if clear else None, gap / max(as_it_is, 1e-9)


def _gap(view: ViewStatistics, picture: np.ndarray) -> float:
    """`view.distance` without the division by its threshold, so that it can be compared between cameras."""
    return float(view.distance(picture) * view.limit)


def _nearest_view(views: Mapping[str, ViewStatistics], picture: np.ndarray) -> str:
    return min(views, key=lambda name: _gap(views[name], picture))
