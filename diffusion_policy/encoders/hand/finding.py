"""Where a robot's hands are in a fixed camera, as a function of its state. No calibration, names or units are needed.

What moves rigidly with a hand is near one point and moves as that point does. So one robust regression fits the point
W f(s), where f are features of the state s, to both the places x_i and the motions m_i of tracked corners:

    minimise  sum_i w_i (|W f(s_i) - x_i|^2 / place^2 + |W f(s_i') - W f(s_i) - m_i|^2 / motion_i^2),

where s_i' is the state at a track's end, and `place` and `motion` are tolerances. The rest of the arm disagrees with
the point, and loses its weight w_i. The point is a hand if it predicts the corners of episodes that were held out.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.models.layers import balanced_spread
from diffusion_policy.models.layers.poses import SixD
from diffusion_policy.spec import Feature

# MERGED Corners that move in a camera's frames, and how far.


HOPS = 4
"""A corner is followed through this many frames after its first."""
MOST_STARTS = 400
CORNERS = 40
TRAVEL = 0.35
"""A track lasts as long as the robot takes to cross this share of its state's spread."""
CHANGE_LEVELS = 8
ROUND_TRIP_PX = 0.4
LEAST_MOTION_PX = 1.5


@dataclass(frozen=True)
class Tracks:
    rows: np.ndarray
    """(tracks,): the row of the dataset at which each starts."""
    pixels: np.ndarray
    """(tracks, 2): its x and y there."""
    motions: np.ndarray
    """(tracks, 2): how far it has moved `steps` later."""
    steps: int


def rows_with_future(stretches: np.ndarray, steps: int) -> np.ndarray:
    """The rows whose episode goes on for at least `steps` more."""
    return np.concatenate([np.arange(start, stop - steps) for start, stop in stretches])


def track_corners(frames_at: Callable[[np.ndarray], np.ndarray], states: np.ndarray, stretches: np.ndarray) -> Tracks:
    """`frames_at` gives RGB frames for rows of the dataset, and `states` is (rows, size)."""
    hop = _hop(states, stretches)
    starts = rows_with_future(stretches, HOPS * hop)
    starts = starts[:: max(2 * hop, len(starts) // MOST_STARTS)]

    def follow(start: int) -> np.ndarray:
        frames = frames_at(start + hop * np.arange(HOPS + 1))
        return _follow([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Decoding and OpenCV both free the interpreter.
        ends = list(pool.map(follow, starts))
    rows = np.repeat(starts, [len(each) for each in ends])
    first, last = np.concatenate([np.empty((0, 2, 2)), *ends]).transpose(1, 0, 2)
    return Tracks(rows, first, last - first, HOPS * hop)


def _hop(states: np.ndarray, stretches: np.ndarray) -> int:
    spread = np.linalg.norm(states[rows_with_future(stretches, 0)].std(0))
    longest = max(1, int(np.median(np.diff(stretches))) // (4 * HOPS))
    for hop in range(1, longest):
        rows = rows_with_future(stretches, HOPS * hop)
        if np.linalg.norm(states[rows + HOPS * hop] - states[rows], axis=1).mean() >= TRAVEL * spread:
            return hop
    return longest


def _follow(frames: list[np.ndarray]) -> np.ndarray:
    """The first and last places (corners, 2, 2) of the corners that Lucas-Kanade also follows back."""
    changing = cv2.dilate((cv2.absdiff(frames[0], frames[1]) > CHANGE_LEVELS).astype(np.uint8), np.ones((3, 3)))
    first = cv2.goodFeaturesToTrack(frames[0], CORNERS, 0.01, 2, mask=changing)
    if first is None:
        return np.empty((0, 2, 2), np.float32)
    places, kept = first, np.ones(len(first), bool)
    for earlier, later in pairwise(frames):
        there, found = _flow(earlier, later, places)
        back, found_back = _flow(later, earlier, there)
        kept &= found & found_back & (np.linalg.norm(back - places, axis=2)[:, 0] < ROUND_TRIP_PX)
        places = there
    kept &= np.linalg.norm(places - first, axis=2)[:, 0] > LEAST_MOTION_PX
    return np.concatenate([first, places], 1)[kept]


def _flow(earlier: np.ndarray, later: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    there, found, _ = cv2.calcOpticalFlowPyrLK(earlier, later, places, places.copy(), winSize=(7, 7), maxLevel=1)
    return there, found[:, 0] > 0


WAVES = 100
WAVELENGTH = 3.0
"""The length scale of the random cosines, in units of the state's spread."""
CONSTANT_GAIN, LINEAR_GAIN = 100.0, 3.0
"""Larger features are penalised less, so the map bends only where it must."""
RIDGE = 3e-6
PLACE_TOLERANCE = 0.08
"""As a share of the frame's longer side."""
MOTION_TOLERANCE_PX, MOTION_TOLERANCE_SHARE = 0.3, 0.15
STARTS, CORNERS_A_START = 12, 6
FEWEST_TRACKS = 100
FOLDS, FEWEST_PIECES = 3, 12
"""With fewer episodes than folds, the recording is cut into this many pieces, which are held out in their place."""
LEAST_PREDICTED, LEAST_SUPPORT = 0.25, 0.05
"""The held-out corners that a hand has to predict, as a fraction of those near it, and as a fraction of all."""
GIVEN_TOLERANCE = 0.02
"""How exact a pixel that the user gives is taken to be, as a fraction of the frame's longer side."""
SECOND_HAND_AGREEMENT = 0.09
SECOND_HAND_SPEED, SECOND_HAND_LIKENESS = 0.4, 0.5
"""A second point is a hand, not an elbow, if it is this fast beside the first and its motion is no more alike."""


class StateFeatures(nn.Module):
    """States (..., size) to (..., self.size): a constant, the state, and random cosines of it.

    Each rotation of `state` is read as six numbers and each angle as two, so that none jumps where it wraps.
    """

    mean: Tensor
    spread: Tensor
    rates: Tensor
    phases: Tensor

    def __init__(self, state: Feature | None) -> None:
        super().__init__()
        self.six_d = SixD(state) if state else None
        self.state_size = size = self.six_d.size if self.six_d else 0
        self.linear_size, self.size = 1 + size, 1 + size + WAVES
        random = torch.Generator().manual_seed(0)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))
        self.register_buffer("rates", torch.randn(size, WAVES, generator=random) / WAVELENGTH)
        self.register_buffer("phases", 2 * math.pi * torch.rand(WAVES, generator=random))

    def _expanded(self, states: Tensor) -> Tensor:
        return self.six_d.expand(states) if self.six_d else states

    def fit(self, states: Tensor) -> None:
        states = self._expanded(states)
        self.mean.copy_(states.mean(0))
        self.spread.copy_(balanced_spread(states))

    def scaled(self, states: Tensor) -> Tensor:
        return (self._expanded(states) - self.mean) / self.spread

    def forward(self, states: Tensor) -> Tensor:
        scaled = self.scaled(states)
        waves = (scaled @ self.rates + self.phases).cos() * math.sqrt(2 / WAVES)
        return torch.cat([torch.full_like(scaled[..., :1], CONSTANT_GAIN), LINEAR_GAIN * scaled, waves], -1)


@dataclass(frozen=True)
class Hand:
    weights: np.ndarray
    """(features, 2): from `StateFeatures` to the x and y of a pixel."""
    agreement: float
    """The share of all tracks that lie near the point and move with it."""
    predicted: float = 0.0
    """The share of the tracks near the point whose motion it predicts, when their episode is held out of the fit."""


@dataclass(frozen=True)
class GivenPixels:
    """Where the user says that a hand is."""

    rows: np.ndarray
    pixels: np.ndarray
    """(rows, 2)."""


def find_hands(
    tracks: Tracks,
    features: StateFeatures,
    states: Tensor,
    size: tuple[int, int],
    stretches: np.ndarray,
    given: GivenPixels | None = None,
) -> list[Hand]:
    """None, one or two. `states` is (rows, state size), and `size` is the frame's height and width."""
    if len(tracks.rows) < FEWEST_TRACKS:
        if given is None:
            return []
        inputs = features(states[given.rows]).double().numpy()
        gram = inputs.T @ inputs + GIVEN_TOLERANCE * np.eye(features.size)
        return [Hand(np.linalg.solve(gram, inputs.T @ given.pixels), 0.0)]
    fit, folds = _Regression(tracks, features, states, size), _folds(tracks.rows, stretches)
    first = (_Regression(tracks, features, states, size, given) if given else fit).best(fit.prior)
    near, predicted = fit.held_out(first.weights, fit.prior, folds)
    first = replace(first, predicted=predicted / max(near, 1e-9))
    if not given and (first.predicted < LEAST_PREDICTED or predicted < LEAST_SUPPORT):
        return []
    far, other, motions = np.ones(len(tracks.rows), bool), first, fit.changes @ first.weights
    hands, speed_to_beat = [first], SECOND_HAND_SPEED * np.linalg.norm(motions)
    for _ in range(3):  # Either elbow may be better supported than the second hand.
        far &= fit.errors(other.weights)[0] > 4
        if far.sum() < FEWEST_TRACKS or (other := fit.best(fit.prior * far)).agreement < SECOND_HAND_AGREEMENT:
            break
        speed = np.linalg.norm(other_motions := fit.changes @ other.weights)
        likeness = (motions * other_motions).sum() / (speed * np.linalg.norm(motions))
        if speed > speed_to_beat and likeness < SECOND_HAND_LIKENESS:
            near, predicted = fit.held_out(other.weights, fit.prior * far, folds)
            if predicted >= LEAST_PREDICTED * near > 0:
                hands, speed_to_beat = [first, replace(other, predicted=predicted / near)], speed
    return hands


def _folds(rows: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    if len(stretches) >= FOLDS:
        return np.searchsorted(np.sort(stretches[:, 1]), rows, side="right") % FOLDS
    return np.arange(len(rows)) * FEWEST_PIECES // len(rows) % FOLDS


class _Regression:
    """Tracks that start in one frame share their features, so the normal equations are summed by frame."""

    def __init__(
        self,
        tracks: Tracks,
        features: StateFeatures,
        states: Tensor,
        size: tuple[int, int],
        given: GivenPixels | None = None,
    ) -> None:
        self.corner, side = np.array(size[::-1]), max(size)
        self.given = None if given is None else (features(states[given.rows]).double().numpy(), given.pixels)
        self.given_tolerance = GIVEN_TOLERANCE * side
        rows, self.frame = np.unique(tracks.rows, return_inverse=True)
        self.tracks, self.linear_size = tracks, features.linear_size
        self.values = features(states[rows]).double().numpy()
        self.changes = features(states[rows + tracks.steps]).double().numpy() - self.values
        speeds, fastest = np.linalg.norm(tracks.motions, axis=1), np.zeros(len(rows))
        np.maximum.at(fastest, self.frame, speeds)
        self.prior = speeds / fastest[self.frame]  # The hand moves more than the arm behind it.
        self.tolerances = (PLACE_TOLERANCE * side, MOTION_TOLERANCE_PX + MOTION_TOLERANCE_SHARE * speeds)

    def best(self, prior: np.ndarray) -> Hand:
        """Linear maps from many starts, since one may settle on the elbow. The best supported is then let bend."""
        random, starts = np.random.default_rng(0), [prior]
        for _ in range(STARTS):
            chosen = random.choice(len(prior), CORNERS_A_START, p=prior / prior.sum())
            starts.append(np.bincount(chosen, minlength=len(prior)).astype(np.float64))
            distances = np.linalg.norm(self.tracks.pixels - self.tracks.pixels[chosen[0]], axis=1)
            starts.append(prior * (distances < 3 * self.tolerances[0]))
        if self.given:  # The given pixels alone, too.
            starts.append(1e-3 * prior / prior.sum())
        _, support = max((self._reweigh(start, prior, self.linear_size, 6) for start in starts), key=self._merit)
        weights = self._reweigh(support, prior, self.values.shape[1], 10)[0]
        return Hand(weights, float((self.agreeing(weights) & (prior > 0)).mean()))

    def agreeing(self, weights: np.ndarray) -> np.ndarray:
        place, motion = self.errors(weights)
        return (place < 4) & (motion < 1)

    def held_out(self, weights: np.ndarray, prior: np.ndarray, folds: np.ndarray) -> tuple[float, float]:
        """Fit again without each fold. Return the fractions of all tracks that are then near, and also predicted."""
        support, near, predicted = self._support(weights, prior), 0, 0
        for fold in np.unique(folds):
            if not prior[others := folds != fold].any():
                continue
            place, motion = self.errors(self._reweigh(support * others, prior * others, len(weights), 2)[0])
            own = ~others & (prior > 0) & (place < 4)
            near, predicted = near + own.sum(), predicted + (own & (motion < 4)).sum()
        return float(near / len(folds)), float(predicted / len(folds))

    def _merit(self, fit: tuple[np.ndarray, np.ndarray]) -> float:
        """Support, marked down for motion that no corner shows. Otherwise a point may leap from one arm to another."""
        weights, support = fit
        place, motion = self.errors(weights)
        shown = np.bincount(self.frame, (place < 4) & (motion < 4)) > 0
        pixels = self.values[:, : len(weights)] @ weights
        in_view = ((pixels >= 0) & (pixels < self.corner)).all(1)
        speeds = np.linalg.norm(self.changes[:, : len(weights)] @ weights, axis=1) * (in_view | shown)
        return float(support.sum() * (speeds[shown].sum() / max(speeds.sum(), 1e-9)) ** 2)

    def errors(self, weights: np.ndarray) -> list[np.ndarray]:
        """Each track's squared errors of place and of motion, in their tolerances."""
        return [
            np.square((inputs[:, : len(weights)] @ weights)[self.frame] - targets).sum(1) / tolerance**2
            for inputs, targets, tolerance in self._terms()
        ]

    def _terms(self) -> list[tuple[np.ndarray, np.ndarray, float | np.ndarray]]:
        place, motion = self.tolerances
        return [(self.values, self.tracks.pixels, place), (self.changes, self.tracks.motions, motion)]

    def _reweigh(self, support: np.ndarray, prior: np.ndarray, size: int, rounds: int) -> tuple[np.ndarray, np.ndarray]:
        for _ in range(rounds):
            gram, moments = RIDGE * support.sum() * np.eye(size), np.zeros((size, 2))
            for inputs, targets, tolerance in self._terms():
                precision, columns = support / tolerance**2, inputs[:, :size].T
                gram += (columns * np.bincount(self.frame, precision)) @ columns.T
                moments += columns @ np.stack([np.bincount(self.frame, precision * each) for each in targets.T], 1)
            if self.given:  # Together they count as much as all corners do.
                inputs, pixels = self.given[0][:, :size], self.given[1]
                trust = max(support.sum(), 1) / len(pixels) / self.given_tolerance**2
                gram, moments = gram + trust * inputs.T @ inputs, moments + trust * inputs.T @ pixels
            support = self._support(weights := np.linalg.solve(gram, moments), prior)
        return weights, support

    def _support(self, weights: np.ndarray, prior: np.ndarray) -> np.ndarray:
        place, motion = self.errors(weights)
        return prior / ((1 + place / 2) ** 2 * (1 + motion))
