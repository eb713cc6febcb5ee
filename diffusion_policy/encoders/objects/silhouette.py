"""The encoder of the object that a hand is about to grasp, as a wrist camera sees it: its position, size and angle.

A small network predicts the object's segmentation mask, or silhouette, and the policy gets the mask's `moments`.

The segmenter's labels come from the demonstrations. The object grows as the hand comes near, and stays large while it
is held. The table and the fingers do not grow, and what only stands nearby is left behind. With n(c) the number of
pixels of colour c in a frame, averaged over the episodes, a colour's growth is

    growth(c) = m / (m + n_start(c)),    m = min(n_grasp(c), n_held(c)).

The object is the patch of growing colours that lies at one position in most grasps. From each grasp it is tracked from
frame to frame, back to the start and on until it is released.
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
from diffusion_policy.encoders.objects.detector import BATCH_SIZE, STRIDE, HeatMaps, minimise, train_and_check
from diffusion_policy.encoders.objects.encoder import DetectionConfig, detected_rows, main_task_episodes
from diffusion_policy.encoders.objects.finding import MIN_EPISODES
from diffusion_policy.models.augmentation import ACTIONS
from diffusion_policy.models.augmentation.backgrounds import RoomChanges
from diffusion_policy.models.layers import Tensors, full_precision, normal
from diffusion_policy.models.layers.images import resize
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

LEVELS, COLOUR_BLUR = 16, 0.8
"""The colour histogram has `LEVELS` bins a channel, and a Gaussian blur with a deviation of `COLOUR_BLUR` bins."""
MIN_GROWTH = 0.6
MIN_AGREEMENT, MIN_AREA = 0.6, 0.003
"""The object's region is where over the fraction `MIN_AGREEMENT` of the grasps show a colour whose growth exceeds
`MIN_GROWTH`. The region must cover the fraction `MIN_AREA` of the frame."""
MIN_ON_OBJECT = 0.05
"""A colour belongs to the object if, at the grasps, over this fraction of its pixels lie on the object."""
APPROACH_FRAMES, HELD_FRAMES = 12, 4
MAX_MOTION = 0.06
"""How far the object may move between two labelled frames, as a fraction of the frame's longer side."""

SIDE_PX = 80
"""Frames are subsampled to a longer side of about this."""
MAX_EPISODES = 40
MIN_IOU = 0.5
"""The segmenter is kept if it reaches this intersection over union with the labels of held-out approaches."""
MOMENTS, MIN_SPREAD, CLOSE_GAIN = 10, 0.05, 3.0
"""Each moment is divided by its standard deviation, at least `MIN_SPREAD`, and given as x and tanh(CLOSE_GAIN x)."""
NOISE = 0.05
"""The standard deviation of the noise on each moment in training, as a fraction of that moment's own."""
FramesAt = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Masks:
    frames: np.ndarray
    """uint8 (episodes, APPROACH_FRAMES + HELD_FRAMES, height, width, 3). The approach ends with the grasp."""
    masks: np.ndarray
    """bool (episodes, APPROACH_FRAMES + HELD_FRAMES, height, width): the object's pixels."""


@dataclass(frozen=True)
class _Grasp:
    rows: np.ndarray
    """(episodes, APPROACH_FRAMES + HELD_FRAMES): the dataset's rows around each episode's grasp."""
    growing: np.ndarray
    """bool (LEVELS ** 3,): the object's colours."""
    region: np.ndarray
    """bool (height, width): where the object lies when it is grasped."""


def find_grasped(frames_at: FramesAt, grippers: np.ndarray, episodes: np.ndarray, fewest: int) -> Masks | None:
    """Return segmentation masks of the grasped object, or None if under `fewest` of the `episodes` show a grasp.

    `episodes` (episodes, 2) are row spans, and `grippers` (rows, grippers) holds the grippers' commands. It is not
    known which gripper carries the camera, or which way it closes. So the grasp is the first opening or closing of any
    gripper if an object grows in the image before it, or else the second. The result is also None if no object grows.
    """
    for move in (0, 1):
        moves = (_rows_around(command, episodes, move) for command in grippers.T)
        grasps = [_grasp(frames_at, rows) for rows in moves if len(rows) >= max(fewest, len(episodes) / 2)]
        best = max(grasps, key=lambda each: each.region.sum(), default=None)
        if best and best.region.mean() >= MIN_AREA:
            frames = np.stack([frames_at(rows) for rows in best.rows])
            return Masks(frames, np.stack([_tracked(best.growing[_colours(each)], best.region) for each in frames]))
    return None


def _rows_around(command: np.ndarray, episodes: np.ndarray, move: int) -> np.ndarray:
    """The rows before and after the gripper's opening or closing number `move` (from 0), in each episode with one."""
    high, rows = command > np.mean(np.quantile(command, [0.02, 0.98])), []
    for start, stop in episodes:
        moves = [*(start + np.flatnonzero(np.diff(high[start:stop]))), stop - 1]
        if move + 1 < len(moves):
            held = np.linspace(moves[move], moves[move + 1], HELD_FRAMES + 2)[1:-1]
            rows.append([*np.linspace(start, moves[move], APPROACH_FRAMES), *held])
    return np.rint(rows).astype(np.int64)


def _colours(frames: np.ndarray) -> np.ndarray:
    """The index of each pixel's bin in the colour histogram."""
    return (frames // (256 // LEVELS)).astype(np.int16) @ np.array([LEVELS**2, LEVELS, 1], np.int16)


def _counts(colours: np.ndarray) -> np.ndarray:
    """The mean number of pixels (LEVELS ** 3,) in each bin, over `colours` (frames, ...)."""
    counts = np.bincount(colours.ravel(), minlength=LEVELS**3) / len(colours)
    return ndimage.gaussian_filter(counts.reshape((LEVELS,) * 3), COLOUR_BLUR).ravel()


def _grasp(frames_at: FramesAt, rows: np.ndarray) -> _Grasp:
    stages = (0, APPROACH_FRAMES - 1, APPROACH_FRAMES + HELD_FRAMES // 2)
    frames = [frames_at(rows[:, stage]) for stage in stages]
    first, grasped, held = map(_colours, frames)
    kept = np.minimum(_counts(grasped), _counts(held))
    growing = kept > MIN_GROWTH * (kept + _counts(first) + 0.01)
    # A part of the robot that falls into shade also seems to grow, but it changes less than where an object arrives.
    arrived = (growing[grasped] * np.abs(frames[1] - np.median(frames[0], axis=0)).max(-1)).mean(0)
    patches, count = ndimage.label((growing[grasped].mean(0) > MIN_AGREEMENT) & (arrived > arrived.max() / 2))
    region = patches == 1 + np.argmax(ndimage.sum_labels(arrived, patches, range(1, 2 + count)))
    return _Grasp(rows, growing & (_counts(grasped[:, region]) > MIN_ON_OBJECT * _counts(grasped)), region)


def _tracked(growing: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return one episode's masks: the components of `growing` (frames, height, width), tracked from `region`."""
    masks, near = np.zeros_like(growing), np.ones((2 * round(MAX_MOTION * max(region.shape)) + 1,) * 2, np.uint8)
    for frames in (range(APPROACH_FRAMES - 1, -1, -1), range(APPROACH_FRAMES, len(growing))):
        last = region
        for frame in frames:
            patches = ndimage.label(growing[frame], np.ones((3, 3)))[0]
            masks[frame] = np.isin(patches, patches[cv2.dilate(last.astype(np.uint8), near) > 0]) & (patches > 0)
            last = masks[frame] if masks[frame].any() else last
    return masks


@dataclass(frozen=True, kw_only=True)
class SilhouetteConfig(DetectionConfig):
    kind: str = "silhouette"
    count: Annotated[int, Meta(ge=0, le=1)] = 1
    """The number of objects to look for. 0 turns this encoder off."""
    updates: Count = 300
    """The segmenter's training steps."""

    def survey(self, data: Demonstrations, earlier: Sequence[Survey]) -> Survey | None:
        assert data.spec is not None
        camera, episodes = self.features[0], main_task_episodes(data)
        grippers = [index for index, role in enumerate(data.spec.action.roles or ()) if role == "gripper"]
        if not (self.count and grippers and len(episodes)):
            return None
        if hands_in(camera, earlier) or is_fixed_camera(data, camera):
            return None
        labels = find_grasped(
            lambda rows: _subsampled(data.take(camera, torch.from_numpy(rows))).numpy(),
            data.joined([ACTIONS])[:, grippers].numpy(),
            episodes[:MAX_EPISODES],
            MIN_EPISODES,
        )
        if not (labels and (segmenter := learn_segmenter(labels, self.updates, mixed=data.mixed))):
            log.info("No object in %s grows before the grasp and can be recognised in other episodes.", camera)
            return None
        log.info("Found the object that is grasped in %s.", camera)
        at_grasp = segmenter.measure(torch.from_numpy(labels.frames[:, APPROACH_FRAMES - 1])).median(0).values
        return Survey(self, segmenter.state_dict(prefix="segmenter.") | {"at_grasp": at_grasp})

    def build(self, spec: Spec) -> Encoder:
        return Silhouette(self, spec)


def _subsampled(frames: Tensor) -> Tensor:
    """Take every n-th row and column of `frames` (batch, height, width, 3), for a longer side near `SIDE_PX`."""
    step = max(1, round(max(int(side) for side in frames.shape[1:3]) / SIDE_PX))
    return frames[:, ::step, ::step]


class Segmenter(HeatMaps):
    """Turns frames (batch, height, width, 3) into logits (batch, height / 2, width / 2)."""

    def __init__(self) -> None:
        super().__init__(1)

    def forward(self, frames: Tensor) -> Tensor:
        return self.heat(frames)[:, 0] - 4  # The bias is a prior: most pixels are not the object.

    def segment(self, frames: Tensor) -> Tensor:
        """Return soft segmentation masks (batch, height, width) at the segmenter's resolution.

        Probabilities under 0.25 become 0, because over a whole frame they would add up and bias the moments.
        """
        with torch.no_grad():
            return (2 * self(_subsampled(frames)).sigmoid() - 0.5).clamp(0, 1)

    def measure(self, frames: Tensor) -> Tensor:
        silhouettes = self.segment(frames)
        with full_precision(silhouettes):
            return moments(silhouettes)


def learn_segmenter(labels: Masks, updates: int, *, mixed: bool) -> Segmenter | None:
    """Train a segmenter on `labels`. Return None if it fails on held-out episodes."""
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
        return None if found.minimum(wanted).sum() < MIN_IOU * found.maximum(wanted).sum() else segmenter

    return train_and_check(Segmenter, train, check, np.arange(len(frames)), updates)


def _recoloured(frames: Tensor, masks: Tensor) -> Tensor:
    """Relight `frames` (batch, height, width, 3). In a quarter of them, also recolour what lies outside `masks`."""
    count, (dimmest, brightest) = len(frames), np.log(RoomChanges.brightness)
    apart = (functional.max_pool2d(masks, 3, 1, 1) == 0)[..., None] & (torch.rand(count, 1, 1, 1) < 0.25)
    frames = torch.where(apart, frames * (0.4 + 1.2 * torch.rand(count, 1, 1, 3)), frames)
    brightness = torch.empty(count, 1, 1, 1).uniform_(dimmest, brightest).exp()
    warmth = RoomChanges.warmth * (2 * torch.rand(count, 1, 1, 1) - 1) * torch.tensor([1, 0, -1])
    return (frames * brightness * (1 + warmth)).clamp(max=255)


def moments(silhouettes: Tensor) -> Tensor:
    """Describe soft masks m (batch, height, width), from 0 to 1, by (batch, MOMENTS) numbers.

    x and y run from -1 to 1 across the frame. With M = sum m, area = M / (height * width), E[v] = sum m v / (M + 1),
    the centroid c = E[x + iy], z = x + iy - c and r^2 = E[|z|^2] + 0.001, the numbers are

        0      tanh(M / 2)                    whether anything is seen
        1, 2   sqrt(area), r                  the size
        3, 4   c                              the position; a complex number gives its real and imaginary parts
        5, 6   E[z^2] / r^2                   the long axis, at twice its angle
        7, 8   tanh(3 E[z |z|^2] / r^3)       which end of that axis is which; tanh applies to each part
        9      area / r^2                     the compactness, which falls when something else is segmented too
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
    """Gives each mask moment's standardised difference x from its median at the grasp, and tanh(CLOSE_GAIN x)."""

    at_grasp: Tensor
    spread: Tensor

    def __init__(self, config: SilhouetteConfig, spec: Spec) -> None:
        super().__init__()
        self.name, self.size = config.features[0], 2 * MOMENTS
        self.frame_size, self.key = config.frames(spec)[self.name].size, precomputed(f"silhouette/{self.name}")
        self.segmenter = Segmenter().requires_grad_(False)
        self.register_buffer("at_grasp", torch.zeros(MOMENTS))
        self.register_buffer("spread", torch.ones(MOMENTS))

    def fit(self, data: Demonstrations) -> None:
        measured = self.segmenter.measure(data.take(self.name, data.spread_rows()))
        self.spread.copy_(measured.std(0).clamp(min=MIN_SPREAD))

    def precompute(self, data: Demonstrations) -> Tensors:
        return {self.key: detected_rows(data, self.name, self.segmenter.measure)}

    def forward(self, seen: Tensors) -> Tensor:
        with full_precision(self.spread):
            if (found := seen.get(self.key)) is None:
                found = self.segmenter.measure(resize(seen[self.name][:, -1], self.frame_size))
            scaled = (found - self.at_grasp) / self.spread
            if self.training:
                scaled = scaled + NOISE * normal(*scaled.shape, like=scaled)
            return torch.cat([scaled, (CLOSE_GAIN * scaled).tanh()], -1)

    def picture(self, data: Demonstrations) -> np.ndarray:
        frames = data.take(self.name, pictured_rows(data.segments))
        found = self.segmenter.segment(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        return draw_silhouettes(frames.numpy(), found.numpy())
