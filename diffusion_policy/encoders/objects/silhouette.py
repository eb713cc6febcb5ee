"""The object that a hand goes to grasp, as a wrist camera sees it: its place, its size and its angle.

A small network marks the object's pixels, and the policy gets the moments of that silhouette.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
import torch
from msgspec import Meta
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from diffusion_policy.configs import Count
from diffusion_policy.encoders.base import Demonstrations, Encoder, Survey, precomputed
from diffusion_policy.encoders.hand.camera import hands_in, is_fixed_camera
from diffusion_policy.encoders.hand.views import draw_silhouettes, pictured_rows
from diffusion_policy.encoders.objects.detector import (
    BATCH_SIZE,
    FEWEST_EPISODES,
    STRIDE,
    HeatMaps,
    minimise,
    train_and_check,
)
from diffusion_policy.encoders.objects.encoder import DetectionConfig, detected_rows, main_task_episodes
from diffusion_policy.models.augmentation import ACTIONS
from diffusion_policy.models.augmentation.backgrounds import RoomChanges
from diffusion_policy.models.layers import Tensors, full_precision, normal
from diffusion_policy.models.layers.images import resize
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)


# MERGED Which pixels of a wrist camera's frames show the object that the hand goes to grasp, as labels for a segmenter.
# MERGED That object grows as the hand comes near, and stays large while it is held. The table and the fingers do not grow, and
# MERGED what only stands nearby is left behind. With n(c) the number of pixels of colour c in a frame, a colour's growth is
# MERGED     growth(c) = m / (m + n_start(c)),    m = min(n_grasp(c), n_held(c)),
# MERGED where each n is a mean over the episodes. The object is the patch of growing colours that lies at one place at most
# MERGED grasps. From each grasp it is followed, from frame to frame, back to the start and on until it is let go.


LEVELS, COLOUR_BLUR = 16, 0.8
"""Each of red, green and blue is cut into so many levels, and the counts are blurred by so many of those."""
LEAST_GROWTH = 0.6
LEAST_AGREEMENT, LEAST_AREA = 0.6, 0.003
"""The object lies where this fraction of the grasps show a growing colour, over at least this fraction of the frame."""
OWN_SHARE = 0.05
"""A colour is the object's if, at the grasps, this fraction of its pixels lie there."""
APPROACH_FRAMES, HELD_FRAMES = 12, 4
REACH = 0.06
"""How far the object may be from where it was in the frame before, as a fraction of the frame's longer side."""

FramesAt = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Masks:
    frames: np.ndarray
    """uint8 (episodes, APPROACH_FRAMES + HELD_FRAMES, height, width, 3). The approach ends with the grasp."""
    masks: np.ndarray
    """bool, the same without the colours."""


@dataclass(frozen=True)
class _Grasp:
    rows: np.ndarray
    """(episodes, APPROACH_FRAMES + HELD_FRAMES)."""
    growing: np.ndarray
    """bool (LEVELS ** 3,)."""
    place: np.ndarray
    """bool (height, width): where the object lies when it is grasped."""


def find_grasped(frames_at: FramesAt, grippers: np.ndarray, episodes: np.ndarray, fewest: int) -> Masks | None:
    """Return None unless something grows before a grasp in at least `fewest` of the `episodes` (episodes, 2).

    `grippers` (rows, grippers) are their commands. Which one carries the camera, and which way it closes, is not known.
    So the grasp is the first move of any of them before which something grows, or else the second.
    """
    for move in (0, 1):
        moves = (_rows_around(command, episodes, move) for command in grippers.T)
        grasps = [_grasp(frames_at, rows) for rows in moves if len(rows) >= max(fewest, len(episodes) / 2)]
        best = max(grasps, key=lambda each: each.place.sum(), default=None)
        if best and best.place.mean() >= LEAST_AREA:
            frames = np.stack([frames_at(rows) for rows in best.rows])
            return Masks(frames, np.stack([_followed(best.growing[_colours(each)], best.place) for each in frames]))
    return None


def _rows_around(command: np.ndarray, episodes: np.ndarray, move: int) -> np.ndarray:
    """For each episode in which the gripper makes that `move`, counted from 0: rows up to it, and rows after it."""
    high, rows = command > np.mean(np.quantile(command, [0.02, 0.98])), []
    for start, stop in episodes:
        moves = [*(start + np.flatnonzero(np.diff(high[start:stop]))), stop - 1]
        if move + 1 < len(moves):
            held = np.linspace(moves[move], moves[move + 1], HELD_FRAMES + 2)[1:-1]
            rows.append([*np.linspace(start, moves[move], APPROACH_FRAMES), *held])
    return np.rint(rows).astype(np.int64)


def _colours(frames: np.ndarray) -> np.ndarray:
    """Each pixel's colour as one number."""
    return (frames // (256 // LEVELS)).astype(np.int16) @ np.array([LEVELS**2, LEVELS, 1], np.int16)


def _counts(colours: np.ndarray) -> np.ndarray:
    """(LEVELS ** 3,): the mean number of pixels of each colour in `colours` (frames, ...)."""
    counts = np.bincount(colours.ravel(), minlength=LEVELS**3) / len(colours)
    return ndimage.gaussian_filter(counts.reshape((LEVELS,) * 3), COLOUR_BLUR).ravel()


def _grasp(frames_at: FramesAt, rows: np.ndarray) -> _Grasp:
    stages = (0, APPROACH_FRAMES - 1, APPROACH_FRAMES + HELD_FRAMES // 2)
    frames = [frames_at(rows[:, stage]) for stage in stages]
    first, grasped, held = map(_colours, frames)
    kept = np.minimum(_counts(grasped), _counts(held))
    growing = kept > LEAST_GROWTH * (kept + _counts(first) + 0.01)
    # A part of the robot that falls into shade also seems to grow, but it changes less than where an object arrives.
    arrived = (growing[grasped] * np.abs(frames[1] - np.median(frames[0], axis=0)).max(-1)).mean(0)
    patches, count = ndimage.label((growing[grasped].mean(0) > LEAST_AGREEMENT) & (arrived > arrived.max() / 2))
    place = patches == 1 + np.argmax(ndimage.sum_labels(arrived, patches, range(1, 2 + count)))
    return _Grasp(rows, growing & (_counts(grasped[:, place]) > OWN_SHARE * _counts(grasped)), place)


def _followed(growing: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Return one episode's masks: the patches of `growing` (frames, height, width) that lead on from `place`."""
    masks, near = np.zeros_like(growing), np.ones((2 * round(REACH * max(place.shape)) + 1,) * 2, np.uint8)
    for frames in (range(APPROACH_FRAMES - 1, -1, -1), range(APPROACH_FRAMES, len(growing))):
        last = place
        for frame in frames:
            patches = ndimage.label(growing[frame], np.ones((3, 3)))[0]
            masks[frame] = np.isin(patches, patches[cv2.dilate(last.astype(np.uint8), near) > 0]) & (patches > 0)
            last = masks[frame] if masks[frame].any() else last
    return masks


SIDE = 80
"""Frames are thinned to a longer side of about this."""
MOST_EPISODES = 40
LEAST_OVERLAP = 0.5
"""The segmenter holds if, in approaches that it was not shown, its silhouettes share this much with the labels."""
MOMENTS, LEAST_SPREAD, CLOSE_GAIN = 10, 0.05, 3.0
NOISE = 0.05
"""In training, each moment gets this fraction of its spread as noise."""


def silhouette_of(camera: str) -> str:
    """The name under which a training batch holds the moments that were worked out beforehand."""
    return precomputed(f"silhouette/{camera}")


@dataclass(frozen=True, kw_only=True)
class SilhouetteConfig(DetectionConfig):
    kind: str = "silhouette"
    count: Annotated[int, Meta(ge=0, le=1)] = 1
    """With 0, no object is looked for."""
    updates: Count = 300
    """How long the segmenter is trained."""

    def survey(self, data: Demonstrations, earlier: Sequence[Survey]) -> Survey | None:
        assert data.spec is not None
        camera, episodes = self.features[0], main_task_episodes(data)
        grippers = [index for index, role in enumerate(data.spec.action.roles or ()) if role == "gripper"]
        if (
            not (self.count and grippers and len(episodes))
            or hands_in(camera, earlier)
            or is_fixed_camera(data, camera)
        ):
            return None
        labels = find_grasped(
            lambda rows: thinned(data.take(camera, torch.from_numpy(rows))).numpy(),
            data.joined([ACTIONS])[:, grippers].numpy(),
            episodes[:MOST_EPISODES],
            FEWEST_EPISODES,
        )
        if not (labels and (segmenter := learn_segmenter(labels, self.updates, mixed=data.mixed))):
            log.info("No object in %s grows before the grasp and can be recognised in other episodes.", camera)
            return None
        log.info("Found the object that is grasped in %s.", camera)
        at_grasp = segmenter.measure(torch.from_numpy(labels.frames[:, APPROACH_FRAMES - 1])).median(0).values
        return Survey(self, segmenter.state_dict(prefix="segmenter.") | {"at_grasp": at_grasp})

    def build(self, spec: Spec) -> Encoder:
        return Silhouette(self, spec)


def thinned(frames: Tensor) -> Tensor:
    """Every so many pixels of (batch, height, width, 3), each way."""
    step = max(1, round(max(int(side) for side in frames.shape[1:3]) / SIDE))
    return frames[:, ::step, ::step]


class Segmenter(HeatMaps):
    """Frames (batch, height, width, 3) to logits (batch, height / 2, width / 2)."""

    def __init__(self) -> None:
        super().__init__(1)

    def forward(self, frames: Tensor) -> Tensor:
        return self.heat(frames)[:, 0] - 4  # Most pixels are not the object, so that needs no learning.

    def segment(self, frames: Tensor) -> Tensor:
        """(batch, height, width) at the segmenter's resolution. Faint marks are cut, since they would add up."""
        with torch.no_grad():
            return (2 * self(thinned(frames)).sigmoid() - 0.5).clamp(0, 1)

    def measure(self, frames: Tensor) -> Tensor:
        silhouettes = self.segment(frames)
        with full_precision(silhouettes):
            return moments(silhouettes)


def learn_segmenter(labels: Masks, updates: int, *, mixed: bool) -> Segmenter | None:
    """Return None if it does not hold on the episodes that are kept from it at first."""
    frames, masks = torch.from_numpy(labels.frames), torch.from_numpy(labels.masks).float()

    def train(segmenter: Segmenter, episodes: np.ndarray, updates: int, rate: float) -> None:
        own_frames, own_masks = frames[episodes].flatten(0, 1), masks[episodes].flatten(0, 1)

        def loss(_: int) -> Tensor:
            rows = torch.randint(len(own_frames), (BATCH_SIZE,))
            with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
                heat = segmenter(_recoloured(own_frames[rows], own_masks[rows]))
            return functional.binary_cross_entropy_with_logits(heat, functional.avg_pool2d(own_masks[rows], STRIDE))

        minimise(segmenter, loss, updates, rate)

    def check(segmenter: Segmenter, checked: np.ndarray) -> Segmenter | None:
        with torch.no_grad():
            found = segmenter(frames[checked, :APPROACH_FRAMES].flatten(0, 1)).sigmoid()
        wanted = functional.avg_pool2d(masks[checked, :APPROACH_FRAMES].flatten(0, 1), STRIDE)
        return None if found.minimum(wanted).sum() < LEAST_OVERLAP * found.maximum(wanted).sum() else segmenter

    return train_and_check(Segmenter, train, check, np.arange(len(frames)), updates)


def _recoloured(frames: Tensor, masks: Tensor) -> Tensor:
    """`frames` (batch, height, width, 3) in other light. In some, what lies apart from `masks` takes another colour."""
    count, (dimmest, brightest) = len(frames), np.log(RoomChanges.brightness)
    apart = (functional.max_pool2d(masks, 3, 1, 1) == 0)[..., None] & (torch.rand(count, 1, 1, 1) < 0.25)
    frames = torch.where(apart, frames * (0.4 + 1.2 * torch.rand(count, 1, 1, 3)), frames)
    brightness = torch.empty(count, 1, 1, 1).uniform_(dimmest, brightest).exp()
    warmth = RoomChanges.warmth * (2 * torch.rand(count, 1, 1, 1) - 1) * torch.tensor([1, 0, -1])
    return (frames * brightness * (1 + warmth)).clamp(max=255)


def moments(silhouettes: Tensor) -> Tensor:
    """(batch, height, width), from 0 to 1, to (batch, MOMENTS). The frame reaches from -1 to 1 each way.

    With z = x + iy counted from the centroid, and r^2 the mean of |z|^2, they are: whether anything is seen, the square
    root of the area, r, the centroid, the mean of z^2 / r^2, which gives the long axis, and that of z |z|^2 / r^3,
    which tells its two ends apart. The last is the area over r^2, which falls when something else is marked too.
    """
    y, x = (torch.linspace(-1, 1, int(side), device=silhouettes.device) for side in silhouettes.shape[1:])
    total = silhouettes.sum((1, 2))
    weights = silhouettes / (total[:, None, None] + 1)

    def mean(values: Tensor) -> Tensor:
        return (weights * values).sum((1, 2))

    centre_x, centre_y, area = mean(x), mean(y[:, None]), total / (len(x) * len(y))
    x, y = x - centre_x[:, None, None], y[:, None] - centre_y[:, None, None]
    squares = x * x + y * y
    r_squared = mean(squares) + 1e-3
    axis = [mean(x * x - y * y) / r_squared, mean(2 * x * y) / r_squared]
    ends = [(3 * mean(each * squares) / r_squared**1.5).tanh() for each in (x, y)]
    sizes = [(total / 2).tanh(), area.sqrt(), r_squared.sqrt()]
    return torch.stack([*sizes, centre_x, centre_y, *axis, *ends, area / r_squared], 1)


class Silhouette(Encoder):
    """Gives how each moment differs from its usual value at the grasp: coarsely, and magnified and squashed."""

    at_grasp: Tensor
    spread: Tensor

    def __init__(self, config: SilhouetteConfig, spec: Spec) -> None:
        super().__init__()
        self.name, self.size = config.features[0], 2 * MOMENTS
        self.frame_size = config.frames(spec)[self.name].size
        self.segmenter = Segmenter().requires_grad_(False)
        self.register_buffer("at_grasp", torch.zeros(MOMENTS))
        self.register_buffer("spread", torch.ones(MOMENTS))

    def fit(self, data: Demonstrations) -> None:
        self.spread.copy_(
            self.segmenter.measure(data.take(self.name, data.spread_rows())).std(0).clamp(min=LEAST_SPREAD)
        )

    def precompute(self, data: Demonstrations) -> Tensors:
        return {silhouette_of(self.name): detected_rows(data, self.name, self.segmenter.measure)}

    def forward(self, seen: Tensors) -> Tensor:
        with full_precision(self.spread):
            if (found := seen.get(silhouette_of(self.name))) is None:
                found = self.segmenter.measure(resize(seen[self.name][:, -1], self.frame_size))
            scaled = (found - self.at_grasp) / self.spread
            if self.training:
                scaled = scaled + NOISE * normal(*scaled.shape, like=scaled)
            return torch.cat([scaled, (CLOSE_GAIN * scaled).tanh()], -1)

    def picture(self, data: Demonstrations) -> np.ndarray:
        frames = data.take(self.name, pictured_rows(data.stretches))
        found = self.segmenter.segment(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        return draw_silhouettes(frames.numpy(), found.numpy())
