"""The alarm's training statistics, and distances from them. They are saved as JSON under their field names.

Each distance is divided by its limit, so that a value above 1 is out of distribution.
"""

import base64
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from diffusion_policy.runtime.registration import COLUMNS

SIDE, SAMPLES = 16, 4
"""The side of a thumbnail in pixels, and the side of the grid of frame pixels that each thumbnail pixel averages."""
EDGES = 48
LEAST_MARGIN = 1.1
LEAST_BACKGROUND = 0.15
"""The least background shift that counts, in a thumbnail's pixels. It is under 1% of the frame."""
MOST_SHIFT = 3.0
"""A background that moves by more than this many thumbnail pixels in the demonstrations does not count as still."""


def thumbnails(frames: np.ndarray) -> np.ndarray:
    """Shrink uint8 (..., height, width, 3) to (..., SIDE * SIDE * 3), divided by its mean to cancel brightness."""
    *leading, height, width, _ = frames.shape
    samples = frames.reshape(*leading, height * width, 3).take(_sampled_pixels(height, width), -2)
    blocks = samples.reshape(*leading, SAMPLES**2, -1).sum(-2, np.uint16).astype(np.float32)
    return blocks / np.maximum(blocks.mean(-1, keepdims=True), 1)


@cache
def _sampled_pixels(height: int, width: int) -> np.ndarray:
    fractions = (np.arange(SIDE * SAMPLES).reshape(SIDE, SAMPLES).T + 0.5) / (SIDE * SAMPLES)
    rows, columns = (fractions * height).astype(int), (fractions * width).astype(int)
    return (rows[:, None, :, None] * width + columns[None, :, None, :]).ravel()


def contrast(thumbnails: np.ndarray) -> np.ndarray:
    """The standard deviation over each thumbnail's pixels, as a mean over its colours."""
    return thumbnails.reshape(*thumbnails.shape[:-1], -1, 3).std(-2).mean(-1)


@dataclass(frozen=True)
class ViewStatistics:
    """A Gaussian model of one camera's thumbnails: wide along `axes`, and narrow in all other directions."""

    mean: np.ndarray
    axes: np.ndarray
    """(count, thumbnail size): principal axes, scaled so that `distance` discounts the variance along each."""
    edges: np.ndarray
    """(thumbnail size,): 1 / image gradient at the `EDGES` values that are steepest for their variation, else 0."""
    limit: float = 1.0
    background_limit: float = 1.0
    least_tint: float = 0.0
    """The lowest recorded `tint`. Unless it is above 0, RGB cannot be told from BGR."""
    least_contrast: float = 0.0
    margin: float = LEAST_MARGIN
    """`limit` is this many times the largest distance of a held-out frame."""
    landmarks: np.ndarray = field(default_factory=lambda: np.empty((0, COLUMNS), np.float32))
    """Edge points of the background, for measuring a camera's move. Empty for a wrist camera and a format-2 policy."""

    @property
    def has_still_background(self) -> bool:
        """Whether the background stays in place, which it does not for a wrist camera."""
        return self.background_limit <= 2 * MOST_SHIFT

    def background_distance(self, thumbnails: np.ndarray) -> np.ndarray:
        """The shift that a quarter of the edges exceed, divided by `background_limit`. An arm hides fewer edges."""
        moves = np.abs(thumbnails - self.mean) * self.edges
        return np.partition(moves, -EDGES // 4)[..., -EDGES // 4] / self.background_limit

    def tint(self, thumbnails: np.ndarray) -> np.ndarray:
        """The dot product of each thumbnail's red minus blue with the mean thumbnail's. BGR order flips its sign."""
        return (thumbnails[..., ::3] - thumbnails[..., 2::3]) @ (self.mean[::3] - self.mean[2::3])

    def has_reversed_colours(self, thumbnail: np.ndarray) -> bool:
        return bool(self.least_tint > 0 and self.tint(thumbnail) < -self.least_tint / 2)

    def distance(self, thumbnails: np.ndarray) -> np.ndarray:
        gaps = thumbnails - self.mean
        left = np.square(gaps).sum(-1) - np.square(gaps @ self.axes.T).sum(-1)
        return np.sqrt(np.maximum(left, 0) / len(self.mean)) / self.limit


@dataclass(frozen=True)
class StateStatistics:
    """The demonstrated states, for a nearest-neighbour distance. A state is the observed vectors, concatenated."""

    scale: np.ndarray
    visited: np.ndarray
    """(count, size): demonstrated states, divided by `scale`."""
    limit: float = 1.0
    margin: float = LEAST_MARGIN
    """`limit` is this many times the largest distance of a held-out state."""

    def outside(self, state: np.ndarray) -> np.ndarray:
        """(size,): each entry's distance from its nearest demonstrated value."""
        return np.abs(state / self.scale - self.visited).min(0)

    def farthest_entry(self, state: np.ndarray) -> int:
        gaps = np.square(state / self.scale - self.visited)
        return int(gaps[gaps.sum(1).argmin()].argmax())

    def distance(self, states: np.ndarray) -> np.ndarray:
        gaps = (states / self.scale)[..., None, :] - self.visited
        return np.sqrt(np.einsum("...i,...i", gaps, gaps).min(-1)) / self.limit


@dataclass(frozen=True)
class PlanStatistics:
    scale: np.ndarray
    """(action size,): the scale of each entry of the action."""
    limit: float

    def distance(self, gaps: np.ndarray) -> np.ndarray:
        """The disagreement of two plans, from their differences (..., steps, size) over the same steps."""
        return np.abs(gaps / self.scale).mean((-2, -1)) / self.limit


@dataclass(frozen=True)
class Pauses:
    """The pauses of a sensor or a vector in the demonstrations, as when the hand leaves a camera's view."""

    most_steps: int
    places: StateStatistics | None
    """The robot's states during the pauses. None if the policy observes no vector."""

    def excuse(self, steps: int, state: np.ndarray) -> bool:
        """Whether a pause of `steps` timesteps is normal at `state`. A team's extra entries at its end are ignored."""
        places = self.places
        return steps <= self.most_steps and (not places or bool(places.distance(state[: len(places.scale)]) <= 1))


@dataclass(frozen=True)
class Extent:
    """The demonstrated minimum and maximum of each of the `clouds.measures` of a depth frame or a point cloud."""

    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class TrainingStatistics:
    views: dict[str, ViewStatistics]
    states: StateStatistics | None
    plans: PlanStatistics | None
    most_steps: int
    repeats: dict[str, int | None] = field(default_factory=dict)
    """The number of steps for which each sensor or vector normally repeats. None if it may stay constant."""
    pauses: dict[str, Pauses] = field(default_factory=dict)
    response_repeats: tuple[int, ...] = ()
    """The longest pause, in steps, of each action entry's responding entry while the rest of its vector changed."""
    extents: dict[str, Extent] = field(default_factory=dict)
    starts: np.ndarray | None = None
    """(count, action size): the start poses of a sample of the demonstrations, as actions that hold the robot there."""

    def to_plain(self) -> dict[str, Any]:
        return {
            "views": {name: _plain(view) for name, view in self.views.items()},
            "states": self.states and _plain(self.states),
            "plans": self.plans and _plain(self.plans),
            "most_steps": self.most_steps,
            "repeats": self.repeats,
            "pauses": {
                name: {"most_steps": each.most_steps, "places": each.places and _plain(each.places)}
                for name, each in self.pauses.items()
            },
            "response_repeats": list(self.response_repeats),
            "extents": {name: _plain(extent) for name, extent in self.extents.items()},
            "starts": None if self.starts is None else self.starts.tolist(),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "TrainingStatistics":
        """Rebuild from the result of `to_plain`. Other input raises AttributeError, KeyError, TypeError or ValueError.

        A policy saved in format 2 lacks the fields after `repeats`.
        """
        views = {name: ViewStatistics(**_fields(view)) for name, view in plain["views"].items()}
        states, plans = plain["states"], plain["plans"]
        states, plans = states and StateStatistics(**_fields(states)), plans and PlanStatistics(**_fields(plans))
        repeats = {name: steps and int(steps) for name, steps in plain["repeats"].items()}
        pauses = {
            name: Pauses(int(each["most_steps"]), each["places"] and StateStatistics(**_fields(each["places"])))
            for name, each in plain.get("pauses", {}).items()
        }
        response_repeats = tuple(map(int, plain.get("response_repeats", ())))
        extents = {name: Extent(**_fields(extent)) for name, extent in plain.get("extents", {}).items()}
        starts = None if plain.get("starts") is None else np.array(plain["starts"], np.float32)
        return cls(views, states, plans, int(plain["most_steps"]), repeats, pauses, response_repeats, extents, starts)


def _plain(part: object) -> dict[str, Any]:
    def packed(array: np.ndarray) -> dict[str, Any]:
        return {"shape": list(array.shape), "float32": base64.b64encode(array.astype("<f4").tobytes()).decode()}

    return {name: packed(value) if isinstance(value, np.ndarray) else value for name, value in vars(part).items()}


def _fields(plain: dict[str, Any]) -> dict[str, Any]:
    def unpacked(array: dict[str, Any]) -> np.ndarray:
        return np.frombuffer(base64.b64decode(array["float32"]), "<f4").reshape(array["shape"])

    return {name: unpacked(value) if isinstance(value, dict) else float(value) for name, value in plain.items()}
