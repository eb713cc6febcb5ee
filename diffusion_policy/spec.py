"""A policy's inputs and outputs: a `Spec` holds its named features, the robot's profile and its horizons.

An *entry* is one dimension of a vector. The robot's *profile* is what the demonstrations show about each entry, such as
its range, what it commands, and which observed entry responds to it.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from diffusion_policy.errors import SettingsError

MAX_HORIZON = 1024
DEFAULT_SIDE = 128
"""The longer side of the frames that the camera presets train on."""
DEFAULT_HZ = 30.0
"""The control rate that is assumed where the data or the policy does not give one."""
SMALLEST_SIDE = 4
"""An array with fewer pixels than this along a side is never treated as a frame to be resized."""
ASPECT_TOLERANCE = 0.01
"""Aspect ratios that differ by less than this fraction count as equal, as 848 x 480 and 1280 x 720 do."""

Kind = Literal["vector", "image", "depth", "points", "text"]
SHAPES = {
    "vector": ("size",),
    "image": ("height", "width", "3"),
    "depth": ("height", "width"),
    "points": ("points", "3 or 6"),
    "text": (),
}
SENSORS = ("image", "depth", "points")
"""The feature kinds that come from a camera or a depth sensor."""
FRAMES = ("image", "depth")
"""The kinds that are a grid of pixels, which may be resized."""
INSTRUCTION = "task"
"""The name of the text feature that holds the language instruction."""
COMMITTED = "the committed actions"
"""The name of the network input that holds the committed actions, which the robot executes during inference.

Its shape is (batch, prefix_steps, action size), padded with NaN.
"""
RotationKind = Literal["xyzw", "wxyz", "axis-angle", "euler", "6d", "6d-interleaved", "angle"]
"""A rotation's representation: a quaternion in either order; an axis times an angle; roll, pitch and yaw about fixed
axes; two columns of a rotation matrix, one after the other or row by row; or a single angle that wraps.
"""
ROTATION_SIZES = {"xyzw": 4, "wxyz": 4, "axis-angle": 3, "euler": 3, "6d": 6, "6d-interleaved": 6, "angle": 1}
QUATERNIONS = ("xyzw", "wxyz")
Role = Literal["position", "step", "velocity", "gripper"]
"""What an action entry commands: an absolute position, a delta per timestep ("step"), a velocity or a gripper.

A robot stands still when its positions and grippers repeat, and its steps and velocities are at their rest value.
"""
PER_ENTRY = ("low", "high", "change", "roles", "responses", "rest", "levels")
"""The fields of a feature that hold one item for each entry. With `rotations`, they are the robot's profile."""


@dataclass(frozen=True)
class Rotation:
    """The consecutive entries of a vector, from index `start` on, that represent one rotation or one wrapping angle."""

    start: int
    kind: RotationKind
    period: float = math.tau
    """A full turn in the entries' units, such as 360."""
    lowest: float = -math.pi
    """Angles and Euler angles are written from this value to one period above it."""
    learnt: bool = True
    """False if the network was trained on the raw numbers, so that only the safety guards treat them as a rotation."""

    def __post_init__(self) -> None:
        if self.kind not in ROTATION_SIZES or not (0 < self.period < math.inf and math.isfinite(self.lowest)):
            raise SettingsError(f"{self} needs a period above 0, and one of the kinds {', '.join(ROTATION_SIZES)}.")

    @property
    def entries(self) -> slice:
        return slice(self.start, self.start + ROTATION_SIZES[self.kind])


@dataclass(frozen=True)
class Response:
    """How an observed entry responds to an entry of the action.

    For a position or a gripper, `observed = scale * action + offset`. For a step or a velocity, the observed entry
    moves by `scale * (action - rest)` in each control step.
    """

    feature: str
    index: int | None
    """The responding entry of `feature`. None if several respond together, as joints do to an end-effector delta."""
    scale: float = 1.0
    offset: float = 0.0
    lag: float = 0.0
    """The response's delay in control steps. It is 0 if an action shows in the very next observation."""
    fit: float = 1.0
    """The fraction of the action's variance that the response explains."""
    frame: Literal["world", "body"] | None = None
    """The frame of reference if the response is the 3-D rotation that starts at `index`, and otherwise None.

    A delta action turns that rotation by `scale` radians per unit in this frame. An absolute orientation in the action
    lies `offset` radians from it.
    """

    def __post_init__(self) -> None:
        if not self.scale or not all(map(math.isfinite, (self.scale, self.offset, self.lag, self.fit))):
            raise SettingsError(f"{self} needs finite numbers, and a scale other than 0.")


@dataclass(frozen=True)
class Feature:
    """One observation, or the action. `SHAPES` gives each kind's shape."""

    kind: Kind
    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None
    """The names of a vector's entries, where they are known. For a text, the demonstrated instructions."""
    rotations: tuple[Rotation, ...] = ()
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    """`low` and `high` are each entry's range in the demonstrations. An action's rotation is unwrapped before it is
    measured, so an angle may lie from 170 to 190.
    """
    change: tuple[float, ...] | None = None
    """Each action entry's largest change in one step. The entries of a 3-D rotation hold its turn, in radians."""
    roles: tuple[Role | None, ...] | None = None
    """What each action entry commands, or None where the data does not tell."""
    magnitudes: tuple[float, ...] | None = None
    """Typical values for checking units: the median depth, or a point cloud's radius and largest colour value."""
    responses: tuple[Response | None, ...] | None = None
    """The observed response to each action entry, or None where nothing that is observed responds."""
    rest: tuple[float | None, ...] | None = None
    """The value that keeps each action entry still, where that is one fixed number."""
    levels: tuple[tuple[float, ...] | None, ...] | None = None
    """The values of each discrete action entry, such as open and closed, or None for a continuous entry."""

    def __post_init__(self) -> None:
        if self.kind not in SHAPES:
            raise SettingsError(f"There is no kind of feature {self.kind!r}. Use one of {', '.join(SHAPES)}.")
        last = {"image": (3,), "points": (3, 6)}.get(self.kind)
        fits = len(self.shape) == len(SHAPES[self.kind]) and (not last or self.shape[-1] in last)
        if not fits or min(self.shape, default=1) < 1:
            wanted = ", ".join(SHAPES[self.kind])
            raise SettingsError(f"A feature of kind {self.kind} cannot have shape {self.shape}. Use ({wanted}).")
        if not all(0 <= each.start <= self.shape[0] - ROTATION_SIZES[each.kind] for each in self.rotations):
            raise SettingsError(f"A rotation lies outside its vector of {self.shape[0]} numbers. Check the spec.")
        for name in PER_ENTRY:
            if (each := getattr(self, name)) and len(each) != self.shape[0]:
                raise SettingsError(f"The feature's {name} must have {self.shape[0]} entries. Check the spec.")
        low, high = self.low or (), self.high or ()
        ordered = [*zip(low, high, strict=False), *((0, each) for each in self.change or ())]
        if len(low) != len(high) or not all(-math.inf < least <= most < math.inf for least, most in ordered):
            raise SettingsError("A recorded range or change is not finite, or is below zero. Check the spec.")
        if not set(self.roles or ()) <= {*get_args(Role), None}:
            raise SettingsError(f"The roles are {self.roles}. Use {', '.join(get_args(Role))} or None for each.")

    @property
    def moves(self) -> tuple[bool, ...]:
        """Whether each action entry is a delta or a velocity, which keeps the robot moving when it is repeated."""
        return tuple(role in ("step", "velocity") for role in self.roles or [None] * self.shape[0])

    @property
    def at_rest(self) -> tuple[float, ...]:
        """`rest`, with zero where it has no value."""
        return tuple(value or 0.0 for value in self.rest or [None] * self.shape[0])

    @property
    def hold(self) -> tuple[float | Literal["last"] | None, ...]:
        """The command that holds each action entry still: a number, "last" to repeat it, or None if unknown."""
        unset = [None] * self.shape[0]
        entries = zip(self.roles or unset, self.rest or unset, self.moves, strict=True)
        return tuple(
            rest if rest is not None else 0.0 if moves else "last" if role else None for role, rest, moves in entries
        )

    def rotation_at(self, index: int) -> Rotation | None:
        """The rotation that the entry at `index` is part of, or None."""
        return next((each for each in self.rotations if each.start <= index < each.entries.stop), None)

    def takes(self, shape: tuple[int, ...]) -> bool:
        """Whether `shape` is accepted: a cloud may have any number of points, a frame any size of this aspect ratio."""
        if self.kind in FRAMES:
            return (
                len(shape) == len(self.shape) and shape[2:] == self.shape[2:] and same_aspect_ratio(shape, self.shape)
            )
        return shape[1:] == self.shape[1:] if self.kind == "points" else shape == self.shape

    def label(self, index: int) -> str:
        """An entry's index and name, for a message."""
        return f"{index} ({self.names[index]!r})" if self.names else str(index)


def same_aspect_ratio(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether frames of these shapes, (height, width, ...), differ only in scale and in the rounding of a side."""
    small, large = sorted([one[:2], other[:2]], key=max)
    if small == large or min(small) < SMALLEST_SIDE:
        return small == large
    scale = max(small) / max(large)
    return all(
        abs(side - scale * full) < max(0.75, ASPECT_TOLERANCE * side) for side, full in zip(small, large, strict=True)
    )


def describe_size(shape: tuple[int, ...]) -> str:
    """A frame's height and width, for a message."""
    return f"{shape[0]} high and {shape[1]} wide"


def check_horizons(obs_horizon: int, pred_horizon: int, action_horizon: int) -> None:
    if not 1 <= pred_horizon <= MAX_HORIZON:
        raise SettingsError(f"pred_horizon is {pred_horizon}. Use 1 to {MAX_HORIZON}.")
    if not 1 <= obs_horizon <= pred_horizon:
        raise SettingsError(f"obs_horizon is {obs_horizon}. With pred_horizon {pred_horizon}, use 1 to {pred_horizon}.")
    longest = pred_horizon - obs_horizon + 1
    if not 1 <= action_horizon <= longest:
        raise SettingsError(
            f"action_horizon is {action_horizon}. With pred_horizon {pred_horizon} and obs_horizon {obs_horizon}, "
            f"use 1 to {longest}."
        )


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A policy sees `obs_horizon` steps, predicts `pred_horizon` actions, and executes `action_horizon` of them."""

    observations: dict[str, Feature]
    action: Feature
    obs_horizon: int = 2
    pred_horizon: int = 16
    action_horizon: int = 8
    control_hz: float | None = None
    action_low: tuple[float, ...] | None = None
    action_high: tuple[float, ...] | None = None
    """`action_low` and `action_high` are the bounds that the environment accepts. The policy keeps to them."""
    agents: tuple[str, ...] = ()
    """The agents' names in a multi-agent team. Each runs the policy alone, and the features are one agent's."""
    memory_size: int = 0
    """How many numbers a recurrent policy carries from one plan to the next."""
    prefix_steps: int = 0
    """The maximum number of committed actions (executed during inference) that a prediction can continue from."""

    def __post_init__(self) -> None:
        check_horizons(self.obs_horizon, self.pred_horizon, self.action_horizon)
        for each in filter(None, self.action.responses or ()):
            size = self.observations[each.feature].shape[0] if each.feature in self.vectors else 0
            if not 0 <= (each.index or 0) < size:
                raise SettingsError(f"{each} names no observed entry. Check the spec.")

    @property
    def action_size(self) -> int:
        return self.action.shape[0]

    @property
    def images(self) -> list[str]:
        return self.of_kind("image")

    @property
    def vectors(self) -> list[str]:
        return self.of_kind("vector")

    @property
    def sensors(self) -> list[str]:
        return self.of_kind(*SENSORS)

    @property
    def instructions(self) -> tuple[str, ...]:
        """The demonstrated instructions. Empty if the policy takes none."""
        return next((self.observations[name].names or () for name in self.of_kind("text")), ())

    def of_kind(self, *kinds: str) -> list[str]:
        return [name for name, feature in self.observations.items() if feature.kind in kinds]

    @property
    def full_horizon(self) -> int:
        """The number of predicted actions from the latest observation on."""
        return self.pred_horizon - self.obs_horizon + 1

    @property
    def executed(self) -> slice:
        """The timesteps of a prediction to execute. The earlier timesteps belong to the older observations."""
        return slice(self.obs_horizon - 1, self.obs_horizon - 1 + self.action_horizon)

    def leaves(self, low: Sequence[float], high: Sequence[float]) -> bool:
        """Whether the demonstrated actions go outside the bounds `low` to `high` by more than a rounding error."""
        ends = zip(self.action.low or (), self.action.high or (), low, high, strict=False)
        return any(max(bottom - least, most - top) > 1e-4 for least, most, bottom, top in ends)

    def to_plain(self) -> dict[str, Any]:
        """The spec as plain values, for JSON or msgpack."""
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Spec":
        """Rebuild a spec from the result of `to_plain`. Other input raises KeyError, TypeError or ValueError."""

        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        def tupled(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: frozen(value) for key, value in dict(fields).items()}

        def feature(fields: dict[str, Any]) -> Feature:
            rotations = [Rotation(**each) for each in dict(fields).get("rotations", ())]
            responses = [each and Response(**each) for each in fields.get("responses") or ()]
            return Feature(**tupled({**fields, "rotations": rotations, "responses": responses or None}))

        observations = {name: feature(each) for name, each in dict(plain["observations"]).items()}
        fields = tupled(plain)
        fields.update(observations=observations, action=feature(plain["action"]))
        return cls(**fields)
