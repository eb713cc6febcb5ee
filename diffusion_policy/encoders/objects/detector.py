"""A keypoint detector for objects, and its training on the labels from `finding.py`.

Its receptive field is only 16 pixels, so it has to recognise an object and cannot infer it from the arm. For each point
it gives a heat map of logits L(c) over cells c, at half the frame's resolution. With q = softmax(L), and N the cells
within `PEAK_RADIUS_CELLS` of the peak,

    position = 2 * sum_N q(c) c / sum_N q(c) + 1/2,    height = max L - mean L,    mass = sum_N q(c),
    confidence = sigmoid(12 * (min(height / median height, mass / median mass) - 0.55)),

with medians over training frames. The height falls when nothing looks like the object. The mass falls when several
things do, as when it is hidden or has a twin. The loss is the cross-entropy of q with a Gaussian around the label.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.encoders.objects.finding import MIN_EPISODES, Candidate, find_objects, steps_at_rest
from diffusion_policy.models.augmentation.backgrounds import OtherRooms
from diffusion_policy.models.augmentation.state import time_warp
from diffusion_policy.models.layers import full_precision

Network = TypeVar("Network", bound="HeatMaps")
CHANNELS, STRIDE = 16, 2
LABEL_STD_CELLS = 0.7
"""The standard deviation of the Gaussian that a heat map is trained towards."""
PEAK_RADIUS_CELLS = 2.5
BATCH_SIZE, LEARNING_RATE = 12, 2e-2
MAX_ROTATION_DEGREES, MAX_ZOOM, MAX_BRIGHTNESS_CHANGE = 12, 0.13, 0.25
BLURS_PX = (0.3, 0.7)
"""Half of the training frames get a blur with a deviation in this range, as warping blurs a moved camera's frames."""
CROP, WHOLE_EVERY = 0.5, 6
"""Most updates see only a crop near one point, whose sides are the fraction `CROP` of the frame's.
Every `WHOLE_EVERY`-th sees whole frames, and so everything else that could be mistaken for an object."""
MAX_EPISODES = 100
STAGES, LATER_FRAMES = 24, 48
"""Episodes are aligned in time at `STAGES` points. `LATER_FRAMES` late frames help to estimate the empty scene."""
HOLD_OUT_EVERY = 4
"""One episode in this many is held out until the network has been checked."""
TOLERANCE, MIN_HIT_RATE = 0.025, 0.6
"""A keypoint is kept if, in the fraction `MIN_HIT_RATE` of held-out frames, its error is under the fraction `TOLERANCE`
of the frame's longer side."""


@dataclass(frozen=True)
class Examples:
    frames: np.ndarray
    """uint8 (examples, height, width, 3)."""
    places: np.ndarray
    """(examples, points, 2): each point's x and y in pixels, or NaN where it is not known."""

    def __getitem__(self, rows: np.ndarray) -> "Examples":
        return Examples(self.frames[rows], self.places[rows])


class HeatMaps(nn.Module):
    """A small fully convolutional network that gives one heat map for each point."""

    def __init__(self, points: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, CHANNELS, 4, STRIDE, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=2, dilation=2),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Conv2d(CHANNELS, points, 1, bias=False)

    def heat(self, frames: Tensor) -> Tensor:
        """Turn `frames` (batch, height, width, 3), 0 to 255, into logits (batch, points, height / 2, width / 2)."""
        levels = 1.5 * (frames.float() + 16).log() - 7  # On a log scale, dim light does not weaken the edges.
        return self.head(self.body(levels.permute(0, 3, 1, 2))).float()


class Detector(HeatMaps):
    """Turns uint8 frames (batch, height, width, 3) into (batch, points, 3): x and y in pixels, and the confidence."""

    usual_measures: Tensor
    """(points, 2): the median height and mass (see the module docstring) of each heat map's peak, when unoccluded."""

    def __init__(self, points: int) -> None:
        super().__init__(points)
        self.register_buffer("usual_measures", torch.ones(points, 2))

    def peaks(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return each peak's position in pixels (batch, points, 2), and its height and mass (batch, points, 2)."""
        heat = self.heat(frames)
        with full_precision(heat):
            cells, logits = _cells(heat), heat.flatten(2)
            peak, highest = logits.max(-1)
            near = ((cells - cells[highest][:, :, None]).square().sum(-1) <= PEAK_RADIUS_CELLS**2).float()
            weights = (logits - peak[..., None]).clamp(min=-30).exp()
            within = (weights * near).sum(-1)
            places = (weights * near) @ cells / within[..., None]
            measures = torch.stack([peak - logits.mean(-1), within / weights.sum(-1)], -1)
            return STRIDE * places + (STRIDE - 1) / 2, measures

    def forward(self, frames: Tensor) -> Tensor:
        places, measures = self.peaks(frames)
        confidence = torch.sigmoid(12 * ((measures / self.usual_measures).amin(-1, keepdim=True) - 0.55))
        return torch.cat([places, confidence], -1)

    def only(self, points: list[int]) -> "Detector":
        """Return a copy of the detector that finds only the given points."""
        smaller = Detector(len(points))
        chosen = {"head.weight": self.head.weight[points], "usual_measures": self.usual_measures[points]}
        smaller.load_state_dict(self.state_dict() | chosen)
        return smaller


def minimise(network: HeatMaps, loss: Callable[[int], Tensor], updates: int, rate: float) -> None:
    """Minimise `loss(update)` with a warm-up and a final decay, at the fraction `rate` of `LEARNING_RATE`."""
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, (0.8, 0.95), fused=True)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = rate * LEARNING_RATE * min((update + 1) / 10, 1, 2 * (1 - update / updates))
        optimizer.zero_grad()
        loss(update).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()


def _train_detector(
    detector: Detector, examples: Examples, rooms: OtherRooms | None, updates: int, *, mixed: bool, rate: float = 1.0
) -> None:
    """Train `detector` on augmented `examples`, and then record the median height and mass of its peaks."""
    random = np.random.default_rng(0)

    def loss(update: int) -> Tensor:
        batch = examples[random.integers(len(examples.frames), size=BATCH_SIZE)]
        if rooms:
            rooms.change(torch.from_numpy(batch.frames), torch.from_numpy(random.random(BATCH_SIZE)))
        frames, places = _augmented(batch, CROP if (update + 1) % WHOLE_EVERY else 1, random)
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            heat = detector.heat(frames)
        known = ~places.isnan().any(-1)
        centres = (places[known] - (STRIDE - 1) / 2) / STRIDE
        wanted = (-0.5 * torch.cdist(centres, _cells(heat)).square() / LABEL_STD_CELLS**2).clamp(min=-30).softmax(-1)
        return functional.cross_entropy(heat.flatten(2)[known], wanted, reduction="sum") / BATCH_SIZE

    minimise(detector, loss, updates, rate)
    some = examples[random.permutation(len(examples.frames))[:64]]
    with torch.no_grad():
        measures = detector.peaks(torch.from_numpy(some.frames))[1]
    measures = measures.masked_fill(torch.from_numpy(some.places).isnan(), math.nan)
    detector.usual_measures.copy_(measures.nanmedian(0).values.nan_to_num(1).clamp(min=1e-3))


def _augmented(examples: Examples, crop: float, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Rotate, zoom, crop, blur and recolour the examples. A point that leaves the picture becomes NaN."""
    whole = np.array(examples.frames.shape[2:0:-1])
    size, frames, places = np.ceil(crop * whole).astype(int), [], []
    for frame, points in zip(examples.frames, examples.places, strict=True):
        turn, zoom, light, *rest = random.uniform(-1, 1, 8)
        affine = cv2.getRotationMatrix2D((whole / 2).tolist(), MAX_ROTATION_DEGREES * turn, 1 + MAX_ZOOM * zoom)
        known = points[~np.isnan(points[:, 0])]
        kept = affine @ [*(random.choice(known) if len(known) else whole / 2), 1]
        corner = (kept - random.uniform(0.1, 0.9, 2) * size).clip(0, whole - size)
        affine[:, 2] += STRIDE * np.array(rest[:2]) - corner
        frame = cv2.warpAffine(frame, affine, size.tolist(), borderMode=cv2.BORDER_REPLICATE)
        if random.random() < 0.5:
            frame = cv2.GaussianBlur(frame, (3, 3), random.uniform(*BLURS_PX))
        gains = (1 + MAX_BRIGHTNESS_CHANGE * light) * (1 + MAX_BRIGHTNESS_CHANGE / 4 * np.array(rest[2:]))
        frames.append(cv2.transform(frame, np.diag(gains)))
        moved = points @ affine[:, :2].T + affine[:, 2]
        places.append(np.where(((moved >= 0) & (moved <= size - 1)).all(-1, keepdims=True), moved, np.nan))
    return torch.from_numpy(np.stack(frames)), torch.from_numpy(np.stack(places)).float()


def _cells(heat: Tensor) -> Tensor:
    """The column and row of each cell of `heat` (batch, points, height, width), as (height * width, 2)."""
    rows, columns = (torch.arange(side, device=heat.device, dtype=torch.float32) for side in heat.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


def train_and_check(
    build: Callable[[], Network],
    train: Callable[[Network, np.ndarray, int, float], None],
    check: Callable[[Network, np.ndarray], Network | None],
    episodes: np.ndarray,
    updates: int,
) -> Network | None:
    """Train a new network on most episodes, check it on the rest, and if it passes, train it further on all.

    Args:
        train: Takes the network, a bool mask of the examples to use, the updates, and a factor on the learning rate.
        check: Takes the network and a mask of the held-out examples. Returns the network to go on with, or None.
        episodes: (examples,), the episode of each example.
    """
    held_out = episodes % HOLD_OUT_EVERY == HOLD_OUT_EVERY - 1
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        train(network := build(), ~held_out, max(1, 2 * updates // 3), 1.0)
        if (kept := check(network, held_out)) is not None:
            train(kept, np.ones_like(held_out), max(1, updates // 3), 0.5)
    return kept


@dataclass(frozen=True)
class LearntObjects:
    detector: Detector
    points: list[Candidate]
    dropped: int
    """The number of candidate points that were discarded, because the detector missed them in held-out episodes."""


def learn_objects(
    frames_at: Callable[[np.ndarray], np.ndarray],
    hands: np.ndarray,
    motion: np.ndarray,
    episodes: np.ndarray,
    *,
    most: int,
    updates: int,
    mixed: bool,
    rooms: OtherRooms | None = None,
) -> LearntObjects | None:
    """Find the objects and train their detector. Return None if none is detected in held-out episodes.

    Args:
        frames_at: Gives RGB frames for rows of the dataset.
        hands: (rows, hands, 2), the hands' pixels.
        motion: (rows, size), the scaled states and actions by which episodes are aligned in time.
        episodes: (episodes, 2), the first row of each and the one after its last.
        rooms: Background augmentation for training. The detector is checked on the frames as they were recorded.
    """
    if len(episodes := episodes[:MAX_EPISODES]) < MIN_EPISODES:
        return None
    rows = _stage_rows(motion, episodes)
    later = np.random.default_rng(0).choice(rows[:, STAGES // 2 :].ravel(), LATER_FRAMES)
    if not (candidates := find_objects(frames_at(rows[:, 0]), frames_at(later), hands[rows], most)):
        return None
    examples, owners = _examples(frames_at, rows, np.stack([each.places for each in candidates], 1))
    kept = list(range(len(candidates)))

    def train(detector: Detector, chosen: np.ndarray, updates: int, rate: float) -> None:
        own = Examples(examples.frames[chosen], examples.places[chosen][:, kept])
        _train_detector(detector, own, rooms, updates, mixed=mixed, rate=rate)

    def check(detector: Detector, held_out: np.ndarray) -> Detector | None:
        kept[:] = np.flatnonzero(_hit_rates(detector, examples[held_out]) >= MIN_HIT_RATE).tolist()
        return detector.only(kept) if kept else None

    if not (detector := train_and_check(lambda: Detector(len(candidates)), train, check, owners, updates)):
        return None
    return LearntObjects(detector, [candidates[index] for index in kept], len(candidates) - len(kept))


def _stage_rows(motion: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Each episode's rows (episodes, STAGES) that match evenly spaced steps of the longest, by time warping."""
    stride = max(1, int(np.diff(episodes).max()) // (4 * STAGES))
    thinned = [motion[start:stop:stride] for start, stop in episodes]
    longest = max(thinned, key=len)
    stages = np.linspace(0, len(longest) - 1, STAGES).round().astype(int)
    return episodes[:, :1] + stride * np.stack([time_warp(longest, each)[stages] for each in thinned])


def _examples(
    frames_at: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, places: np.ndarray
) -> tuple[Examples, np.ndarray]:
    """Build examples from the frames in which any point is still at its initial pixel. Also return their episodes."""
    frames, labels, owners = [], [], []
    for episode, (own_rows, points) in enumerate(zip(rows, places, strict=True)):
        pictures = frames_at(np.unique(own_rows))
        resting = np.arange(len(pictures))[:, None] < [steps_at_rest(pictures, point) for point in points]
        useful = resting.any(1)
        frames.append(pictures[useful])
        labels.append(np.where(resting[useful, :, None], points, np.nan))
        owners += [episode] * int(useful.sum())
    return Examples(np.concatenate(frames), np.concatenate(labels)), np.array(owners)


def _hit_rates(detector: Detector, examples: Examples) -> np.ndarray:
    """The fraction (points,) of each point's labels that the detector finds."""
    with torch.no_grad():
        found = torch.cat([detector(block) for block in torch.from_numpy(examples.frames).split(32)])[..., :2]
    errors = np.linalg.norm(found.numpy() - examples.places, axis=-1) / max(examples.frames.shape[1:3])
    return (errors < TOLERANCE).sum(0) / np.isfinite(errors).sum(0).clip(min=1)
