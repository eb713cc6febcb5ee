"""Facts about a robot and its task that a policy can use. The task or the user declares them; checkpoints keep them."""

from dataclasses import dataclass
from typing import Literal

RotationKind = Literal["xyzw", "wxyz", "axis-angle"]
ROTATION_SIZES = {"xyzw": 4, "wxyz": 4, "axis-angle": 3}


@dataclass(frozen=True)
class Rotation:
    """Entries of an observation, or with None of the action, that are a quaternion or an axis times an angle."""

    feature: str | None
    start: int
    kind: RotationKind


@dataclass(frozen=True)
class Anchor:
    """Entries of an observation. The action's leading entries are predicted as offsets from their latest values."""

    feature: str
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class PlanarScene:
    """An effector and one rigid body in a square workspace, seen from above. Lengths are in the workspace's units.

    The policy observes either one camera and the effector's (x, y), or (effector x, y, body x, y, body angle).
    Its action is a target for the effector.
    """

    size: float
    """The workspace runs from 0 to this on both axes, and fills the camera's frame."""
    reach: float
    """How far a chunk's targets typically lie from the effector."""
    stride: float
    """How far the effector typically moves in one step."""
    body_points: tuple[tuple[float, float], ...]
    """Points that outline the body, in its own frame."""
    goal: tuple[float, float, float]
    """The pose that the body should end in."""
    white_background: bool


@dataclass(frozen=True, kw_only=True)
class Contacts:
    """The shapes that meet in a planar scene: a round effector, and a body made of boxes in its own frame."""

    boxes: tuple[tuple[float, float, float, float], ...]
    """Left, top, right and bottom."""
    centre_of_gravity: tuple[float, float]
    effector_radius: float
