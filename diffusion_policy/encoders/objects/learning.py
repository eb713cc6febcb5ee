"""From demonstrations to a detector of their objects, keeping only the points that hold on episodes it did not see."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from diffusion_policy.encoders.objects.detector import Detector, Examples, train_detector
from diffusion_policy.encoders.objects.finding import Candidate, find_objects, steps_at_rest
from diffusion_policy.transforms.other_episodes import warp
from diffusion_policy.transforms.other_rooms import OtherRooms

FEWEST_EPISODES, MOST_EPISODES = 5, 100
STAGES, LATER_FRAMES = 24, 48
CHECKED_EVERY = 4
"""One episode in so many is kept from the detector, until each point has been checked on those."""
TOLERANCE, LEAST_HITS = 0.025, 0.6
"""A point holds if this fraction of the checks find it within the tolerance, a fraction of the frame's longer side."""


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
    checked = owners % CHECKED_EVERY == CHECKED_EVERY - 1
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        detector = Detector(len(candidates))
        train_detector(detector, examples[~checked], rooms, max(1, 2 * updates // 3), mixed=mixed)
        if not (kept := np.flatnonzero(_hit_rates(detector, examples[checked]) >= LEAST_HITS).tolist()):
            return None
        detector, examples = detector.only(kept), Examples(examples.frames, examples.places[:, kept])
        train_detector(detector, examples, rooms, max(1, updates // 3), mixed=mixed, rate=0.5)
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
