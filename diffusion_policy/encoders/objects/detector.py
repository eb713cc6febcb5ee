"""A detector that sees only a few pixels around each place, so it has to recognise an object and cannot use the arm."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.encoders.objects.finding import Candidate, find_objects, steps_at_rest
from diffusion_policy.models.augmentation.backgrounds import OtherRooms
from diffusion_policy.models.augmentation.state import warp
from diffusion_policy.models.layers import full_precision

Network = TypeVar("Network", bound="HeatMaps")
CHANNELS, STRIDE = 16, 2
LABEL_SPREAD = 0.7
"""The standard deviation of the Gaussian that a heat map is trained towards, in its cells."""
WINDOW = 2.5
"""A place is the mean of the heat within this many cells of its peak."""
BATCH_SIZE, LEARNING_RATE = 12, 2e-2
LARGEST_TURN_DEGREES, LARGEST_ZOOM, LARGEST_RECOLOURING = 12, 0.13, 0.25
BLURS_PX = (0.3, 0.7)
"""Half of the training frames are blurred by this much, as the frames of a moved camera are when they are warped."""
CROP, WHOLE_EVERY = 0.5, 6
"""Most updates see only a crop near one point, whose sides are this fraction of the frame's. One in so many sees whole
frames, and so everything else that could be taken for an object."""


@dataclass(frozen=True)
class Examples:
    frames: np.ndarray
    """uint8 (examples, height, width, 3)."""
    places: np.ndarray
    """(examples, points, 2): each point's x and y in pixels, or NaN where it is not known."""

    def __getitem__(self, rows: np.ndarray) -> "Examples":
        return Examples(self.frames[rows], self.places[rows])


class HeatMaps(nn.Module):
    """A few convolutions, which see 16 pixels around each place."""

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
        """Logits, (batch, points, height / 2, width / 2)."""
        levels = 1.5 * (frames.float() + 16).log() - 7  # On this scale, dimmer light leaves each edge as strong.
        return self.head(self.body(levels.permute(0, 3, 1, 2))).float()


class Detector(HeatMaps):
    """uint8 frames (batch, height, width, 3) to (batch, points, 3): each point's x, y and confidence (0 to 1)."""

    usual_measures: Tensor
    """(points, 2): what `peaks` measures when each object is in plain view."""

    def __init__(self, points: int) -> None:
        super().__init__(points)
        self.register_buffer("usual_measures", torch.ones(points, 2))

    def peaks(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Each heat map's peak: its place in pixels (batch, points, 2), and two measures of it (batch, points, 2).

        The first is its height above the mean, which falls when nothing looks like the object. The second is its
        share of the softmax, which falls when several things do, as when it is hidden or has a twin.
        """
        heat = self.heat(frames)
        with full_precision(heat):
            cells, logits = _cells(heat), heat.flatten(2)
            peak, highest = logits.max(-1)
            near = ((cells - cells[highest][:, :, None]).square().sum(-1) <= WINDOW**2).float()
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
        """The same detector for some of its points."""
        smaller = Detector(len(points))
        chosen = {"head.weight": self.head.weight[points], "usual_measures": self.usual_measures[points]}
        smaller.load_state_dict(self.state_dict() | chosen)
        return smaller


def minimise(network: HeatMaps, loss: Callable[[int], Tensor], updates: int, rate: float) -> None:
    """Train on `loss(update)`, at the fraction `rate` of the usual learning rate."""
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, (0.8, 0.95), fused=True)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = rate * LEARNING_RATE * min((update + 1) / 10, 1, 2 * (1 - update / updates))
        optimizer.zero_grad()
        loss(update).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()


def train_detector(
    detector: Detector, examples: Examples, rooms: OtherRooms | None, updates: int, *, mixed: bool, rate: float = 1.0
) -> None:
    """Minimise the cross-entropy, over the whole frame, between each heat map and a Gaussian at its point."""
    random = np.random.default_rng(0)

    def loss(update: int) -> Tensor:
        batch = examples[random.integers(len(examples.frames), size=BATCH_SIZE)]
        if rooms:
            rooms.change(torch.from_numpy(batch.frames), torch.from_numpy(random.random(BATCH_SIZE)))
        frames, places = _varied(batch, CROP if (update + 1) % WHOLE_EVERY else 1, random)
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            heat = detector.heat(frames)
        known = ~places.isnan().any(-1)
        centres = (places[known] - (STRIDE - 1) / 2) / STRIDE
        wanted = (-0.5 * torch.cdist(centres, _cells(heat)).square() / LABEL_SPREAD**2).clamp(min=-30).softmax(-1)
        return functional.cross_entropy(heat.flatten(2)[known], wanted, reduction="sum") / BATCH_SIZE

    minimise(detector, loss, updates, rate)
    some = examples[random.permutation(len(examples.frames))[:64]]
    with torch.no_grad():
        measures = detector.peaks(torch.from_numpy(some.frames))[1]
    measures = measures.masked_fill(torch.from_numpy(some.places).isnan(), math.nan)
    detector.usual_measures.copy_(measures.nanmedian(0).values.nan_to_num(1).clamp(min=1e-3))


def _varied(examples: Examples, crop: float, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The examples turned, zoomed, cropped and recoloured. A point that leaves the picture becomes NaN."""
    whole = np.array(examples.frames.shape[2:0:-1])
    size, frames, places = np.ceil(crop * whole).astype(int), [], []
    for frame, points in zip(examples.frames, examples.places, strict=True):
        turn, zoom, light, *rest = random.uniform(-1, 1, 8)
        affine = cv2.getRotationMatrix2D((whole / 2).tolist(), LARGEST_TURN_DEGREES * turn, 1 + LARGEST_ZOOM * zoom)
        known = points[~np.isnan(points[:, 0])]
        kept = affine @ [*(random.choice(known) if len(known) else whole / 2), 1]
        corner = (kept - random.uniform(0.1, 0.9, 2) * size).clip(0, whole - size)
        affine[:, 2] += STRIDE * np.array(rest[:2]) - corner
        frame = cv2.warpAffine(frame, affine, size.tolist(), borderMode=cv2.BORDER_REPLICATE)
        if random.random() < 0.5:
            frame = cv2.GaussianBlur(frame, (3, 3), random.uniform(*BLURS_PX))
        gains = (1 + LARGEST_RECOLOURING * light) * (1 + LARGEST_RECOLOURING / 4 * np.array(rest[2:]))
        frames.append(cv2.transform(frame, np.diag(gains)))
        moved = points @ affine[:, :2].T + affine[:, 2]
        places.append(np.where(((moved >= 0) & (moved <= size - 1)).all(-1, keepdims=True), moved, np.nan))
    return torch.from_numpy(np.stack(frames)), torch.from_numpy(np.stack(places)).float()


def _cells(heat: Tensor) -> Tensor:
    """The column and row of each cell of (batch, points, height, width), as (height * width, 2)."""
    rows, columns = (torch.arange(side, device=heat.device, dtype=torch.float32) for side in heat.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


# MERGED From demonstrations to a detector of their objects, keeping only the points that hold on episodes it did not see.


FEWEST_EPISODES, MOST_EPISODES = 5, 100
STAGES, LATER_FRAMES = 24, 48
CHECKED_EVERY = 4
"""One episode in so many is kept from the detector, until each point has been checked on those."""
TOLERANCE, LEAST_HITS = 0.025, 0.6
"""A point holds if this fraction of the checks find it within the tolerance, a fraction of the frame's longer side."""


def train_and_check(
    build: Callable[[], Network],
    train: Callable[[Network, np.ndarray, int, float], None],
    check: Callable[[Network, np.ndarray], Network | None],
    episodes: np.ndarray,
    updates: int,
) -> Network | None:
    """Train a new network on most episodes, check it on the rest, and then train what holds on all of them.

    Args:
        train: Takes the network, a bool mask of the examples to use, the updates, and a factor on the learning rate.
        check: Takes the network and a mask of the held-out examples. Returns the network to go on with, or None.
        episodes: (examples,), the episode of each example.
    """
    held_out = episodes % CHECKED_EVERY == CHECKED_EVERY - 1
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
    """How many further candidates did not hold."""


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
    """Return None if no object is found, or none holds.

    Args:
        frames_at: Gives RGB frames for rows of the dataset.
        hands: (rows, hands, 2), in pixels.
        motion: (rows, size), by which episodes are aligned in time.
        episodes: (episodes, 2), the first row of each and the one after its last.
        rooms: Those that the detector is also trained in. It is checked on the frames as they were recorded.
    """
    if len(episodes := episodes[:MOST_EPISODES]) < FEWEST_EPISODES:
        return None
    rows = _stage_rows(motion, episodes)
    later = np.random.default_rng(0).choice(rows[:, STAGES // 2 :].ravel(), LATER_FRAMES)
    if not (candidates := find_objects(frames_at(rows[:, 0]), frames_at(later), hands[rows], most)):
        return None
    examples, owners = _examples(frames_at, rows, np.stack([each.places for each in candidates], 1))
    kept = list(range(len(candidates)))

    def train(detector: Detector, chosen: np.ndarray, updates: int, rate: float) -> None:
        own = Examples(examples.frames[chosen], examples.places[chosen][:, kept])
        train_detector(detector, own, rooms, updates, mixed=mixed, rate=rate)

    def check(detector: Detector, held_out: np.ndarray) -> Detector | None:
        kept[:] = np.flatnonzero(_hit_rates(detector, examples[held_out]) >= LEAST_HITS).tolist()
        return detector.only(kept) if kept else None

    if not (detector := train_and_check(lambda: Detector(len(candidates)), train, check, owners, updates)):
        return None
    return LearntObjects(detector, [candidates[index] for index in kept], len(candidates) - len(kept))


def _stage_rows(motion: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """(episodes, STAGES): each episode's row at evenly spaced stages of the longest."""
    stride = max(1, int(np.diff(episodes).max()) // (4 * STAGES))
    thinned = [motion[start:stop:stride] for start, stop in episodes]
    longest = max(thinned, key=len)
    stages = np.linspace(0, len(longest) - 1, STAGES).round().astype(int)
    return episodes[:, :1] + stride * np.stack([warp(longest, each)[stages] for each in thinned])


def _examples(
    frames_at: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, places: np.ndarray
) -> tuple[Examples, np.ndarray]:
    """The frames in which any point still lies where it did at first, and the episode of each."""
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
    """(points,): the fraction of each point's labels that the detector finds."""
    with torch.no_grad():
        found = torch.cat([detector(block) for block in torch.from_numpy(examples.frames).split(32)])[..., :2]
    errors = np.linalg.norm(found.numpy() - examples.places, axis=-1) / max(examples.frames.shape[1:3])
    return (errors < TOLERANCE).sum(0) / np.isfinite(errors).sum(0).clip(min=1)
