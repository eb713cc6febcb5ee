"""How far a fixed camera has moved since the demonstrations, in words, and which way to move it back."""

import math
from dataclasses import dataclass

import numpy as np

from diffusion_policy.runtime.registration import HALF, SIDE, registration_for

REACH_CELLS, ROLLS_DEGREES = 11, range(-24, 25, 8)
"""The search goes further than a policy's, so that it can still say which way to go where the policy cannot follow."""
SURE_FIT = 0.3
"""The background alone is searched for, so this fraction of it has to be found."""
MOST_SHIFT, MOST_ROLL_DEGREES, MOST_ZOOM = 0.22, 13.0, 0.22
"""A policy follows a camera up to these. The shift is a fraction of the frame's longer side."""
WORTH_NAMING = 0.3
"""A part of a move is named if it is this fraction of the largest."""


@dataclass(frozen=True)
class CameraMove:
    """What has happened to the picture. The camera itself went the other way."""

    right: float
    down: float
    """Both are fractions of the frame's longer side."""
    clockwise_degrees: float
    zoom: float
    """0.1 if things look a tenth larger."""

    @property
    def can_be_followed(self) -> bool:
        shift = math.hypot(self.right, self.down)
        return shift <= MOST_SHIFT and abs(self.clockwise_degrees) <= MOST_ROLL_DEGREES and abs(self.zoom) <= MOST_ZOOM

    def _parts(self) -> list[tuple[str, str]]:
        """What the picture did and what undoes that, for each part that matters, the largest first."""
        across, along = "right" if self.right > 0 else "left", "down" if self.down > 0 else "up"
        roll = "clockwise" if self.clockwise_degrees > 0 else "anticlockwise"
        change, way = ("grown", "back") if self.zoom > 0 else ("shrunk", "forwards")
        parts = [
            (abs(self.right), f"shifted {across} by {abs(self.right):.0%}", f"turn it {across}"),
            (abs(self.down), f"shifted {along} by {abs(self.down):.0%}", f"tilt it {along}"),
            (
                abs(math.radians(self.clockwise_degrees)) / 2,
                f"turned {roll} by {abs(self.clockwise_degrees):.0f} degrees",
                f"roll it {roll}",
            ),
            (abs(self.zoom) / 2, f"{change} by {abs(self.zoom):.0%}", f"move it {way}"),
        ]
        return [
            (what, undo) for size, what, undo in sorted(parts, reverse=True) if size >= WORTH_NAMING * max(parts)[0]
        ]

    @property
    def described(self) -> str:
        return f"its picture has {_listed([what for what, _ in self._parts()])}"

    @property
    def remedy(self) -> str:
        return f"From behind the camera, {_listed([undo for _, undo in self._parts()])}."


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def camera_move(frame: np.ndarray, landmarks: np.ndarray) -> CameraMove | None:
    """None if the camera is in its place, or if uint8 `frame` (height, width, 3) does not show those `landmarks`."""
    registration = registration_for(frame.shape[:2], REACH_CELLS, ROLLS_DEGREES)
    found = registration.register(registration.field(frame[None]), landmarks[None])
    if found.moved[0] < 0.5 or found.fits[0] < SURE_FIT:
        return None
    right, down, along, across = found.moves[0, :4].tolist()
    roll, zoom = math.atan2(across, HALF + along), math.hypot(across, HALF + along) / HALF - 1
    return CameraMove(right / SIDE, down / SIDE, math.degrees(roll), zoom)
