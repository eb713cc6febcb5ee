"""Finding a robot's hands in a fixed camera as a function of its state, without calibration, names or units.

Corners that move rigidly with a hand lie near one point and move as it does. That point is f(s) W, where f(s) are the
`StateFeatures` of the state s, and W is (features, 2). A corner that is tracked from the pixel x_i in the state s_i,
and has moved by m_i in the state s_i', has the squared errors

    e_i = |f(s_i) W - x_i|^2 / (POSITION_TOLERANCE * the frame's longer side)^2,
    d_i = |f(s_i') W - f(s_i) W - m_i|^2 / (MOTION_TOLERANCE_PX + MOTION_TOLERANCE_FRACTION * |m_i|)^2.

Iteratively reweighted least squares, from many starts, alternates between

    W = argmin sum_i w_i (e_i + d_i + RIDGE |W|^2)    and    w_i = prior_i / ((1 + e_i / 2)^2 (1 + d_i)),

where prior_i is |m_i| over the largest in its frame. The rest of the arm disagrees with the point and loses its weight.
A track is near the point if e_i < 4, predicted if also d_i < 4, and an inlier if d_i < 1. The point is a hand if it
predicts tracks in held-out episodes. A second hand is then looked for among the tracks that are not near.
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
from diffusion_policy.runtime.frame_sizes import Size
from diffusion_policy.spec import Feature

HOPS = 4
"""A corner is tracked through this many frames after its first."""
MAX_START_FRAMES = 400
CORNERS_PER_FRAME = 40
TRAVEL = 0.35
"""A track lasts as long as the robot's state takes, on average, to move by this fraction of its standard deviation."""
CHANGE_LEVELS = 8
"""Corners are looked for only where the grey level, out of 255, changes by more than this between two frames."""
MAX_ROUND_TRIP_ERROR_PX = 0.4
MIN_MOTION_PX = 1.5
WAVES = 100
"""The number of random Fourier features."""
LENGTH_SCALE = 3.0
"""The length scale of the random Fourier features, in units of the standardised state."""
CONSTANT_GAIN, LINEAR_GAIN = 100.0, 3.0
"""Factors on the constant and linear features. They weaken those features' ridge penalty, favouring a linear map."""
RIDGE = 3e-6
POSITION_TOLERANCE = 0.08
"""The expected distance of a hand's corners from its predicted pixel, as a fraction of the frame's longer side."""
MOTION_TOLERANCE_PX, MOTION_TOLERANCE_FRACTION = 0.3, 0.15
RANDOM_STARTS, TRACKS_PER_START = 12, 6
"""Each random start gives two initial fits: to `TRACKS_PER_START` random tracks, and to all tracks near one of them."""
MIN_TRACKS = 100
FOLDS, PIECES = 3, 12
"""Cross-validation has `FOLDS` folds of segments or, with too few segments, of `PIECES` equal runs of tracks."""
MIN_PREDICTED, MIN_SUPPORT = 0.25, 0.05
"""Thresholds on the held-out tracks that a hand predicts: as a fraction of the nearby tracks, and of all tracks."""
GIVEN_TOLERANCE = 0.02
"""The assumed error of a hand's pixel that the user has labelled, as a fraction of the frame's longer side."""
SECOND_HAND_INLIERS = 0.09
"""The minimum fraction of all tracks that must be inliers of a candidate for the second hand."""
SECOND_HAND_SPEED, SECOND_HAND_COSINE = 0.4, 0.5
"""Unlike an elbow, a second hand has over `SECOND_HAND_SPEED` times the first's speed and moves independently:
the cosine between their motions over all frames is under `SECOND_HAND_COSINE`."""


@dataclass(frozen=True)
class Tracks:
    rows: np.ndarray
    """(tracks,): the row of the dataset at which each track starts."""
    pixels: np.ndarray
    """(tracks, 2): the x and y of each corner's pixel at the start of its track (x_i in the module's equations)."""
    motions: np.ndarray
    """(tracks, 2): each corner's displacement in pixels after `steps` rows (m_i in the module's equations)."""
    steps: int


def _rows_with_future(segments: np.ndarray, steps: int) -> np.ndarray:
    """The dataset rows that are followed by at least `steps` more rows of the same segment."""
    return np.concatenate([np.arange(start, stop - steps) for start, stop in segments])


def track_corners(frames_at: Callable[[np.ndarray], np.ndarray], states: np.ndarray, segments: np.ndarray) -> Tracks:
    """Track moving corners. `frames_at` gives RGB frames for rows of the dataset, and `states` is (rows, size)."""
    hop = _hop(states, segments)
    starts = _rows_with_future(segments, HOPS * hop)
    starts = starts[:: max(2 * hop, len(starts) // MAX_START_FRAMES)]

    def track(start: int) -> np.ndarray:
        frames = frames_at(start + hop * np.arange(HOPS + 1))
        return _track([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Decoding and OpenCV both free the interpreter.
        ends = list(pool.map(track, starts))
    rows = np.repeat(starts, [len(each) for each in ends])
    first, last = np.concatenate([np.empty((0, 2, 2)), *ends]).transpose(1, 0, 2)
    return Tracks(rows, first, last - first, HOPS * hop)


def _hop(states: np.ndarray, segments: np.ndarray) -> int:
    """The number of rows between the frames of a track."""
    spread = np.linalg.norm(states[_rows_with_future(segments, 0)].std(0))
    longest = max(1, int(np.median(np.diff(segments))) // (4 * HOPS))
    for hop in range(1, longest):
        rows = _rows_with_future(segments, HOPS * hop)
        if np.linalg.norm(states[rows + HOPS * hop] - states[rows], axis=1).mean() >= TRAVEL * spread:
            return hop
    return longest


def _track(frames: list[np.ndarray]) -> np.ndarray:
    """The first and last pixels (corners, 2, 2) of the moving corners that Lucas-Kanade also tracks backwards."""
    changing = cv2.dilate((cv2.absdiff(frames[0], frames[1]) > CHANGE_LEVELS).astype(np.uint8), np.ones((3, 3)))
    first = cv2.goodFeaturesToTrack(frames[0], CORNERS_PER_FRAME, 0.01, 2, mask=changing)
    if first is None:
        return np.empty((0, 2, 2), np.float32)
    positions, kept = first, np.ones(len(first), bool)
    for earlier, later in pairwise(frames):
        there, found = _flow(earlier, later, positions)
        back, found_back = _flow(later, earlier, there)
        kept &= found & found_back & (np.linalg.norm(back - positions, axis=2)[:, 0] < MAX_ROUND_TRIP_ERROR_PX)
        positions = there
    kept &= np.linalg.norm(positions - first, axis=2)[:, 0] > MIN_MOTION_PX
    return np.concatenate([first, positions], 1)[kept]


def _flow(earlier: np.ndarray, later: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    there, found, _ = cv2.calcOpticalFlowPyrLK(earlier, later, positions, positions.copy(), winSize=(7, 7), maxLevel=1)
    return there, found[:, 0] > 0


class StateFeatures(nn.Module):
    """Maps states (..., size) to f = [CONSTANT_GAIN, LINEAR_GAIN z, sqrt(2 / WAVES) cos(z rates + phases)].

    z is the standardised state, with each rotation as six numbers and each angle as two, so that none jumps where it
    wraps. The random Fourier features have rates ~ N(0, 1 / LENGTH_SCALE^2) and phases ~ U(0, 2 pi).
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
        self.register_buffer("rates", torch.randn(size, WAVES, generator=random) / LENGTH_SCALE)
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
    """(features, 2): W, which maps `StateFeatures` to the x and y of a pixel."""
    inliers: float
    """The fraction of all tracks that lie near the hand's predicted pixel and move with it."""
    predicted: float = 0.0
    """The fraction of the tracks near the hand whose motion is predicted correctly when their episode is held out."""


@dataclass(frozen=True)
class GivenPixels:
    """The `pixels` (count, 2) at which the user says that a hand is, in `rows` (count,) of the dataset."""

    rows: np.ndarray
    pixels: np.ndarray


def find_hands(
    tracks: Tracks, features: StateFeatures, states: Tensor, size: Size, segments: np.ndarray, given: GivenPixels | None
) -> list[Hand]:
    """Find up to two hands. `states` is (rows, state size), and `size` is the frame's height and width."""
    if len(tracks.rows) < MIN_TRACKS:
        if given is None:
            return []
        inputs = features(states[given.rows]).double().numpy()
        gram = inputs.T @ inputs + GIVEN_TOLERANCE * np.eye(features.size)
        return [Hand(np.linalg.solve(gram, inputs.T @ given.pixels), 0.0)]
    fit, folds = _Regression(tracks, features, states, size), _folds(tracks.rows, segments)
    first = (_Regression(tracks, features, states, size, given) if given else fit).best(fit.prior)
    near, predicted = fit.held_out(first.weights, fit.prior, folds)
    first = replace(first, predicted=predicted / max(near, 1e-9))
    if not given and (first.predicted < MIN_PREDICTED or predicted < MIN_SUPPORT):
        return []
    far, other, motions = np.ones(len(tracks.rows), bool), first, fit.changes @ first.weights
    hands, speed_to_beat = [first], SECOND_HAND_SPEED * np.linalg.norm(motions)
    for _ in range(3):  # Either elbow may be better supported than the second hand.
        far &= fit.errors(other.weights)[0] > 4
        if far.sum() < MIN_TRACKS or (other := fit.best(fit.prior * far)).inliers < SECOND_HAND_INLIERS:
            break
        speed = np.linalg.norm(other_motions := fit.changes @ other.weights)
        cosine = (motions * other_motions).sum() / (speed * np.linalg.norm(motions))
        if speed > speed_to_beat and cosine < SECOND_HAND_COSINE:
            near, predicted = fit.held_out(other.weights, fit.prior * far, folds)
            if predicted >= MIN_PREDICTED * near > 0:
                hands, speed_to_beat = [first, replace(other, predicted=predicted / near)], speed
    return hands


def _folds(rows: np.ndarray, segments: np.ndarray) -> np.ndarray:
    if len(segments) >= FOLDS:
        return np.searchsorted(np.sort(segments[:, 1]), rows, side="right") % FOLDS
    return np.arange(len(rows)) * PIECES // len(rows) % FOLDS


class _Regression:
    """Fits W as the module docstring describes. Tracks from one frame share features, so are summed by frame."""

    def __init__(
        self, tracks: Tracks, features: StateFeatures, states: Tensor, size: Size, given: GivenPixels | None = None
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
        self.tolerance_px = POSITION_TOLERANCE * side
        self.terms: list[tuple[np.ndarray, np.ndarray, float | np.ndarray]] = [
            (self.values, tracks.pixels, self.tolerance_px),
            (self.changes, tracks.motions, MOTION_TOLERANCE_PX + MOTION_TOLERANCE_FRACTION * speeds),
        ]

    def best(self, prior: np.ndarray) -> Hand:
        """Fit linear maps from many starts, since one may settle on the elbow. Refit the best with all features."""
        random, starts = np.random.default_rng(0), [prior]
        for _ in range(RANDOM_STARTS):
            chosen = random.choice(len(prior), TRACKS_PER_START, p=prior / prior.sum())
            starts.append(np.bincount(chosen, minlength=len(prior)).astype(np.float64))
            distances = np.linalg.norm(self.tracks.pixels - self.tracks.pixels[chosen[0]], axis=1)
            starts.append(prior * (distances < 3 * self.tolerance_px))
        if self.given:  # This start fits the given pixels almost alone.
            starts.append(1e-3 * prior / prior.sum())
        _, support = max((self._reweigh(start, prior, self.linear_size, 6) for start in starts), key=self._merit)
        weights = self._reweigh(support, prior, self.values.shape[1], 10)[0]
        position, motion = self.errors(weights)
        return Hand(weights, float(((position < 4) & (motion < 1) & (prior > 0)).mean()))

    def held_out(self, weights: np.ndarray, prior: np.ndarray, folds: np.ndarray) -> tuple[float, float]:
        """Cross-validate the fit. Return the fractions of all tracks that, held out, are near and are predicted."""
        support, near, predicted = self._support(weights, prior), 0, 0
        for fold in np.unique(folds):
            if not prior[others := folds != fold].any():
                continue
            position, motion = self.errors(self._reweigh(support * others, prior * others, len(weights), 2)[0])
            own = ~others & (prior > 0) & (position < 4)
            near, predicted = near + own.sum(), predicted + (own & (motion < 4)).sum()
        return float(near / len(folds)), float(predicted / len(folds))

    def _merit(self, fit: tuple[np.ndarray, np.ndarray]) -> float:
        """Score a fit: the sum of track weights, times the squared fraction of its visible motion that tracks confirm.

        Without the second factor, the fitted point could jump from one arm to the other.
        """
        weights, support = fit
        position, motion = self.errors(weights)
        shown = np.bincount(self.frame, (position < 4) & (motion < 4)) > 0
        pixels = self.values[:, : len(weights)] @ weights
        in_view = ((pixels >= 0) & (pixels < self.corner)).all(1)
        speeds = np.linalg.norm(self.changes[:, : len(weights)] @ weights, axis=1) * (in_view | shown)
        return float(support.sum() * (speeds[shown].sum() / max(speeds.sum(), 1e-9)) ** 2)

    def errors(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return the squared position errors e_i and motion errors d_i, each (tracks,), for W = `weights`."""
        return [
            np.square((inputs[:, : len(weights)] @ weights)[self.frame] - targets).sum(1) / tolerance**2
            for inputs, targets, tolerance in self.terms
        ]

    def _reweigh(self, support: np.ndarray, prior: np.ndarray, size: int, rounds: int) -> tuple[np.ndarray, np.ndarray]:
        """Run reweighted least squares on the first `size` features. Return W and `support`, the tracks' weights."""
        for _ in range(rounds):
            gram, moments = RIDGE * support.sum() * np.eye(size), np.zeros((size, 2))
            for inputs, targets, tolerance in self.terms:
                precision, columns = support / tolerance**2, inputs[:, :size].T
                gram += (columns * np.bincount(self.frame, precision)) @ columns.T
                moments += columns @ np.stack([np.bincount(self.frame, precision * each) for each in targets.T], 1)
            if self.given:  # Together, the given pixels weigh as much as all tracks do.
                inputs, pixels = self.given[0][:, :size], self.given[1]
                trust = max(support.sum(), 1) / len(pixels) / self.given_tolerance**2
                gram, moments = gram + trust * inputs.T @ inputs, moments + trust * inputs.T @ pixels
            support = self._support(weights := np.linalg.solve(gram, moments), prior)
        return weights, support

    def _support(self, weights: np.ndarray, prior: np.ndarray) -> np.ndarray:
        position, motion = self.errors(weights)
        return prior / ((1 + position / 2) ** 2 * (1 + motion))
