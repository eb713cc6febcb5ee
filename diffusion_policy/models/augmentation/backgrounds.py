"""Background augmentation. Each random "room" has other surface colours, distractor shapes, shadows and lighting.

A fixed camera's background is estimated from the demonstrations, without labels. A pixel that matches it is replaced by
the same pixel of a repainted background. The robot and the objects do not match it, so they stay in front and keep
their colours:

    changed[p] = gain * (repainted[p] if |frame[p] - background[p]| <= tolerance else frame[p])

The repainted backgrounds are drawn once, so changing a frame costs one comparison and one copy.
"""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import cv2
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import Fraction
from diffusion_policy.models.augmentation import Batch

TOLERANCE_LEVELS = (14, 40)
"""The limits of `Background.tolerance`, which is four times the median deviation of a pixel that rarely changes."""
STILL_FRACTION, MIN_SUPPORT = 0.9, 0.08
"""A pixel is still if it has one colour in `STILL_FRACTION` of the frames. Elsewhere, a colour must appear in
`MIN_SUPPORT` of the frames to be chosen as the background."""
SURFACE_LEVELS = (25, 55)
"""Background pixels whose colours lie within a distance drawn from this range are repainted as one surface."""


@dataclass(frozen=True, kw_only=True)
class RoomChanges:
    """The ranges from which the random backgrounds are drawn. Lengths are fractions of the frame's longer side."""

    rooms: Annotated[int, Meta(ge=1, le=4096)] = 256
    repainted: Fraction = 0.8
    """The fraction of the rooms in which the table and other large surfaces take random colours and patterns."""
    distractors: Annotated[int, Meta(ge=0, le=100)] = 10
    """Up to this many shapes of random colours are pasted behind the robot and the objects."""
    distractor_sizes: tuple[Fraction, Fraction] = (0.025, 0.14)
    shadow: Fraction = 0.4
    """A shadow takes away up to this fraction of the light."""
    brightness: tuple[Annotated[float, Meta(gt=0)], Annotated[float, Meta(gt=0)]] = (0.5, 1.4)
    warmth: Fraction = 0.2
    """The largest colour-temperature shift: red rises by up to this fraction and blue falls as much, or the reverse."""


@dataclass(frozen=True)
class Background:
    """What a fixed camera would see without the robot and the objects."""

    colours: np.ndarray
    """uint8 (height, width, 3)."""
    tolerance: int
    """The most that a background pixel may differ from `colours` in any channel, in levels of 255."""
    busy: np.ndarray
    """bool (height, width): the pixels that moving things often cover."""

    @classmethod
    def estimate(cls, frames: np.ndarray) -> Self:
        """Estimate the background from uint8 `frames` (count, height, width, 3), spread over the demonstrations.

        The median would show the arm wherever it usually is. So a busy pixel takes, of the colours that it often has,
        the one that is most like the still pixels around it.
        """
        median = np.median(frames, axis=0).astype(np.uint8)
        deviations = _distances(frames, median)
        tolerance = int(np.clip(4 * np.quantile(np.median(deviations, axis=0), 0.3), *TOLERANCE_LEVELS))
        busy = (deviations <= tolerance).mean(0) < STILL_FRACTION
        expected = cv2.inpaint(median, busy.astype(np.uint8), 2, cv2.INPAINT_TELEA)
        gaps = _distances(frames, expected).argsort(0)[round(MIN_SUPPORT * len(frames))]
        colours = np.where(busy[..., None], np.take_along_axis(frames, gaps[None, ..., None], 0)[0], median)
        return cls(colours, tolerance, busy)


def _distances(frames: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Each pixel's largest difference from `picture` in any channel, as uint8 (frames, height, width)."""
    return np.stack([np.maximum.reduce(cv2.split(cv2.absdiff(frame, picture))) for frame in frames])


class OtherRooms:
    """Random backgrounds and lighting for one camera. `share` is the fraction of its frames that are changed."""

    def __init__(self, background: Background, changes: RoomChanges, share: float) -> None:
        random, self.share = np.random.default_rng(0), share
        self.backgrounds = torch.from_numpy(
            np.stack([_repainted(background, changes, random) for _ in range(changes.rooms)])
        )
        colours = torch.from_numpy(background.colours).int()
        self.low, self.high = ((colours + sign * background.tolerance).clamp(0, 255).byte() for sign in (-1, 1))
        dimmest, brightest = np.log(sorted(changes.brightness))
        brightness = np.exp(random.uniform(dimmest, brightest, (changes.rooms, 1)))
        warmth = changes.warmth * random.uniform(-1, 1, (changes.rooms, 1))
        self.gains = torch.from_numpy(brightness * (1 + warmth * [1, 0, -1])).float()

    @classmethod
    def fitted(cls, frames: Tensor, changes: RoomChanges, share: float) -> Self | None:
        """Fit to a few dozen `frames`, spread over the demonstrations. Returns None for a depth camera."""
        if frames.dtype != torch.uint8:
            return None
        return cls(Background.estimate(frames.numpy()), changes, share)

    def change(self, frames: Tensor, draws: Tensor) -> None:
        """Augment uint8 `frames` (batch, height, width, 3) in place. `draws` (batch,) in [0, 1) choose the rooms."""
        rooms = torch.where(draws < self.share, draws / self.share * len(self.gains), -1).long()
        change = self._change_with_opencv if frames.is_cpu else self._change_with_torch
        change(frames, rooms.clamp(max=len(self.gains) - 1))

    def _change_with_torch(self, frames: Tensor, rooms: Tensor) -> None:
        """Apply the background and lighting that `rooms` (batch,) indexes to each frame, in place. -1 skips a frame."""
        # The tables are copied to the device at the first update only.
        tables = (table.to(frames.device) for table in (self.backgrounds, self.low, self.high, self.gains))
        self.backgrounds, self.low, self.high, self.gains = tables
        rooms = rooms.to(frames.device)
        is_background = ((frames >= self.low) & (frames <= self.high)).all(-1, keepdim=True)
        lit = torch.where(is_background, self.backgrounds[rooms], frames) * self.gains[rooms, None, None]
        frames.copy_(torch.where(rooms[:, None, None, None] >= 0, lit.round().clamp(max=255).byte(), frames))

    def _change_with_opencv(self, frames: Tensor, rooms: Tensor) -> None:
        """Does what `_change_with_torch` does, to within rounding, and is many times as fast on a CPU."""
        backgrounds, low, high, gains = (table.numpy() for table in (self.backgrounds, self.low, self.high, self.gains))
        for frame, room in zip(frames.numpy(), rooms.tolist(), strict=True):
            if room >= 0:
                cv2.copyTo(backgrounds[room], cv2.inRange(frame, low, high), frame)
                cv2.transform(frame, np.diag(gains[room]), frame)


@dataclass(frozen=True)
class ChangeRooms:
    """Gives some of a batch's windows a random background and lighting, the same for all frames of a window."""

    random: ClassVar[bool] = True
    camera: str
    rooms: OtherRooms

    def __call__(self, batch: Batch) -> None:
        if (frames := batch.history.get(self.camera)) is None:  # Training on stored features has no frames.
            return
        draws = torch.rand(len(batch.windows), device=batch.windows.device)[batch.mine]
        changed = frames.flatten(0, 1).contiguous()
        self.rooms.change(changed, draws.repeat_interleave(frames.shape[1]))
        batch.history[self.camera] = changed.view(frames.shape)


def _repainted(background: Background, changes: RoomChanges, random: np.random.Generator) -> np.ndarray:
    """Draw one random background, as uint8 (height, width, 3)."""
    original, (height, width) = background.colours, background.busy.shape
    picture, side = original.copy(), max(height, width)
    busy = np.argwhere(background.busy)[:, ::-1]

    def random_pixel(in_workspace: bool) -> np.ndarray:
        return random.choice(busy) if in_workspace and len(busy) else random.integers([width, height])

    if random.random() < changes.repainted:
        # A surface is picked by a random pixel, so large ones are picked most. The last is in the workspace.
        for in_workspace in (False, False, True):
            x, y = random_pixel(in_workspace)
            colour = np.median(original[max(y - 3, 0) : y + 4, max(x - 3, 0) : x + 4], axis=(0, 1))
            tolerance = random.uniform(*SURFACE_LEVELS)
            surface = cv2.inRange(original, colour - tolerance, colour + tolerance)
            cv2.copyTo(_random_surface(original, colour, random), surface, picture)
    for _ in range(random.integers(changes.distractors + 1)):
        size = side * math.exp(random.uniform(*np.log(np.maximum(sorted(changes.distractor_sizes), 1e-3))))
        centre = random_pixel(random.random() < 0.5) + random.normal(0, 0.1 * side, 2)
        colour = random.uniform(0, 300, 3)  # Lit surfaces often saturate.
        for scale, shade in [(1, random.uniform(0.5, 1)), (random.uniform(0.3, 0.9), 1)]:
            offset = (1 - scale) * size * random.uniform(-0.4, 0.4, 2)
            _paint_shape(picture, centre + offset, scale * size, (shade * colour).clip(max=255).tolist(), random)
    if changes.shadow and random.random() < 0.5:
        light = np.full_like(picture, 255)
        for _ in range(3):
            level = 255 * (1 - changes.shadow * random.random())
            _paint_shape(light, random_pixel(True), side * random.uniform(0.05, 0.4), [level] * 3, random)
        picture = cv2.multiply(picture, light, scale=1 / 255)
    return picture


def _random_surface(original: np.ndarray, colour: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A frame of a random colour: plain, or with the grain that `original` has around `colour`, or with a pattern."""
    grain = random.uniform(0, 1.5) * (random.random() < 0.5)
    affine = np.column_stack([grain * np.eye(3), random.uniform(0, 300, 3) - grain * colour])
    surface = cv2.transform(original, affine)
    if random.random() < 0.25:
        pattern = random.normal(0, random.uniform(5, 30), (*random.integers(2, 32, 2), 3)).astype(np.float32)
        surface = cv2.add(surface, cv2.resize(pattern, original.shape[1::-1]), dtype=cv2.CV_8U)
    return surface


def _paint_shape(
    picture: np.ndarray, centre: np.ndarray, size: float, colour: list[float], random: np.random.Generator
) -> None:
    """Paint a convex shape about `size` pixels across: a triangle, a box, a hexagon or an ellipse."""
    corners = random.choice([3, 4, 4, 6, 16, 16])
    angles, turn = 2 * np.pi * (np.arange(corners) + 0.5) / corners, random.uniform(0, 2 * np.pi)
    outline = (np.cos(angles) + 1j * random.uniform(0.5, 1) * np.sin(angles)) * np.exp(1j * turn) * size / 2
    points = centre + np.column_stack([outline.real, outline.imag])
    cv2.fillConvexPoly(picture, np.rint(16 * points).astype(np.int32), colour, cv2.LINE_8, 4)
