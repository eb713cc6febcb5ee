"""Correcting for a camera that has moved: each frame is warped to the view in which the demonstrations were recorded.

Frames are aligned by landmarks, which are points on edges. The background alone is a poor guide, because its edges lie
at many depths and often run one way. So the hands have landmarks too: the state predicts each hand's pixel, and the
nearest of `POSES` stored states gives its appearance. `runtime/registration.py` gives the displacement u(x) of each
pixel x, each hand's extra displacement (parallax) c_h, and `moved`, from 0 (in place) to 1 (moved). Then

    corrected(x) = frame(x + moved * (u(x) + sum_h k_h(x) c_h / max(1, sum_h k_h(x)))),
    k_h(x) = exp(-|x - hand_h|^2 / (2 PARALLAX_REACH_PX^2)).

So what lies beside a hand keeps its position relative to that hand, and what lies further off follows the table.
Lengths in `_PX` are in the registration's pixels, of which the frame's longer side has 128.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.datasets.camera_places import background_landmarks, choose_landmarks, median, sampled
from diffusion_policy.models.layers import full_precision
from diffusion_policy.runtime.registration import COLUMNS, Registered, Registration, centred_grid, registration_for

POSES, FRAMES_PER_POSE = 24, 8
"""Each hand's landmarks are stored for `POSES` states, each from the `FRAMES_PER_POSE` frames nearest in state."""
HAND_LANDMARKS = 64
HAND_RADIUS_PX, HAND_FOCUS_PX = 22, 12.0
"""A hand's landmarks lie within `HAND_RADIUS_PX` of it, with Gaussian weights of deviation `HAND_FOCUS_PX`."""
HANDS_WEIGHT = 1.5
"""The total weight of all hands' landmarks in a registration. Those of the background add up to 1."""
AGREEMENTS = (0.45, 0.6)
"""A hand's weight rises from none to full over this range of agreement between its landmarks and held-out frames.
A hand whose appearance changes, or whose pixel is only roughly known, would mislead the registration."""
PARALLAX_REACH_PX = 6.0
BLOCK_ROWS = 8
FALSE_MOVE_PX, MAX_FALSE_MOVES = 3.0, 0.15
"""Correction is turned off if over the fraction `MAX_FALSE_MOVES` of training frames seem moved by `FALSE_MOVE_PX`."""


class TorchRegistration(Registration, nn.Module):
    """The registration of `runtime/registration.py` as a torch module, so that it is exported with the policy."""

    xp = torch

    def __init__(self, size: Sequence[int], owners: Sequence[int]) -> None:
        nn.Module.__init__(self)
        Registration.__init__(self, size, owners)
        self.keep("to_grid", 2 / np.array(self.shape[::-1], np.float32))

    def keep(self, name: str, values: np.ndarray) -> None:
        self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def planes(self, frames: Tensor) -> Tensor:
        return frames.permute(0, 3, 1, 2).contiguous().float()

    def sample(self, fields: Tensor, places: Tensor) -> Tensor:
        return functional.grid_sample(fields, places * self.get_buffer("to_grid"), align_corners=False)

    def windows(self, fields: Tensor) -> Tensor:
        return fields.unfold(2, self.cells[0], 1).unfold(3, self.cells[1], 1)


class Follower(nn.Module):
    """Warps a moved camera's frames, whose height and width are `size`, back to the demonstrations' view.

    The methods take standardised `states` (batch, state size), and `hands` (batch, hands, 2) in pixels.
    """

    background: Tensor
    """(landmarks, COLUMNS): the background's landmarks."""
    poses: Tensor
    """(POSES, state size): the states for which the hands' landmarks are stored."""
    on_hands: Tensor
    """(POSES, hands, HAND_LANDMARKS, COLUMNS): the hands' landmarks, relative to each hand's pixel."""
    middle: Tensor
    pixels: Tensor
    to_grid: Tensor

    def __init__(self, size: Sequence[int], landmarks: int, state_size: int, hands: int) -> None:
        super().__init__()
        self.size, self.hands = tuple(size), hands
        owners = np.repeat(range(1 + hands), [landmarks] + [HAND_LANDMARKS] * hands).tolist()
        self.registration = registration = TorchRegistration(size, owners)
        self.register_buffer("background", torch.zeros(landmarks, COLUMNS))
        self.register_buffer("poses", torch.zeros(POSES, state_size))
        self.register_buffer("on_hands", torch.zeros(POSES, hands, HAND_LANDMARKS, COLUMNS))
        middle = torch.tensor(registration.middle)
        pixels = centred_grid(size[0], size[1], registration.scale).reshape(-1, 2)
        self.register_buffer("middle", middle, persistent=False)
        self.register_buffer("pixels", torch.from_numpy(pixels), persistent=False)
        self.register_buffer("to_grid", 1 / (registration.scale * middle.clamp(min=0.5)), persistent=False)

    def fit(self, frames: Tensor, states: Tensor, hands: Tensor) -> bool:
        """Choose landmarks in uint8 `frames` (frames, height, width, 3) of one view. Return False if unreliable."""
        fields = torch.cat([self.registration.field(block) for block in frames.split(BLOCK_ROWS)]).numpy()
        steady = median(fields[:: 1 + len(fields) // 64])
        self.background.copy_(torch.from_numpy(background_landmarks(steady, len(self.background))))
        if self.hands:
            # Drop the background's edges, which would pass for part of a hand that pauses in front of them.
            fields *= (fields * steady).sum(1, keepdims=True) < np.square(fields).sum(1, keepdims=True) / 2
            self._fit_hands(fields, states, self._centred(hands).numpy())
        checked = slice(None, None, 1 + len(frames) // 32)
        found = self.register(frames[checked], states[checked], hands[checked])
        false_moves = (found.moved * found.sizes_px > FALSE_MOVE_PX).float().mean()
        return bool(self.background.any() and false_moves <= MAX_FALSE_MOVES)

    def forget(self) -> None:
        """Clear all landmarks, so that frames pass through unchanged from now on."""
        for table in (self.background, self.on_hands):
            table.zero_()

    def _fit_hands(self, fields: np.ndarray, states: Tensor, hands: np.ndarray) -> None:
        def focus(places: np.ndarray) -> np.ndarray:
            return np.exp(-0.5 * np.square(places / HAND_FOCUS_PX).sum(1))

        around = centred_grid(2 * HAND_RADIUS_PX + 1, 2 * HAND_RADIUS_PX + 1)
        gaps, agreements = torch.full((len(states),), torch.inf), np.zeros((POSES, self.hands))
        for pose in range(POSES):  # Farthest-point sampling of the states.
            distances = (states - states[gaps.argmax()]).norm(dim=1)
            order, gaps = distances.argsort().tolist(), gaps.minimum(distances)
            nearest, checks = order[:FRAMES_PER_POSE], order[FRAMES_PER_POSE : 2 * FRAMES_PER_POSE] or order
            self.poses[pose] = states[nearest].mean(0)
            for hand in range(self.hands):
                patches = np.stack([sampled(fields[row], around + hands[row, hand]) for row in nearest])
                landmarks = choose_landmarks(median(patches), HAND_LANDMARKS, focus)
                self.on_hands[pose, hand] = torch.from_numpy(landmarks)
                places = landmarks[:, :2] + hands[checks, hand, None, None]
                found = registration_for(self.size).agreement(fields[checks], landmarks[None], places)
                agreements[pose, hand] = found.mean()
        trust = np.interp(np.median(agreements, axis=0), AGREEMENTS, (0, 1))
        self.on_hands[..., -1] *= torch.from_numpy(HANDS_WEIGHT / self.hands * trust).float()[:, None]

    def _centred(self, pixels: Tensor) -> Tensor:
        return (pixels - self.middle) * self.registration.scale

    def register(self, frames: Tensor, states: Tensor, hands: Tensor) -> Registered:
        """Measure the camera's move in each of the uint8 `frames` (batch, height, width, 3)."""
        landmarks = self.background.expand(frames.shape[0], -1, -1)
        if self.hands:
            pose = (states[:, None] - self.poses).square().sum(2).argmin(1)
            on_hands = self.on_hands[pose] + functional.pad(self._centred(hands), (0, COLUMNS - 2))[:, :, None]
            landmarks = torch.cat([landmarks, on_hands.flatten(1, 2)], 1)
        return self.registration.register(self.registration.field(frames), landmarks)

    def forward(self, frames: Tensor, states: Tensor, hands: Tensor) -> tuple[Tensor, Tensor]:
        """Return the corrected uint8 frames, and each pixel's source (batch, height, width, 2) from -1 to 1.

        If the camera has not moved, the frames are unchanged. What is out of view repeats the border.
        """
        with full_precision(hands):
            found = self.register(frames, states, hands)
            moves = found.moves * found.moved[:, None]
            places = self.pixels + self.registration.flow(self.pixels, moves)
            if self.hands:
                gaps = (self.pixels.T - self._centred(hands)[..., None]).square().sum(2)
                near = (gaps * (-0.5 / PARALLAX_REACH_PX**2)).clamp(min=-20).exp()
                weights = near / near.sum(1, keepdim=True).clamp(min=1)
                places = places + weights.mT @ moves[:, 8:].unflatten(1, (-1, 2))
            grid = (places * self.to_grid).unflatten(1, self.size)
            # The clamp is border padding, which MPS lacks in torch 2.6.
            planes = functional.grid_sample(self.registration.planes(frames), grid.clamp(-1, 1), align_corners=True)
            return (planes + 0.5).permute(0, 2, 3, 1).to(torch.uint8), grid


# The rest of this file serves only checkpoints of format 2. Nothing new is fitted with it.
BUMP_BLURS = (0.03, 0.01)
"""The coarse and the fine stage's blur, as fractions of the frame's longer side. They set the largest camera shift
(bump) that can be measured, and the precision."""
BUMP_STEPS = 5
BUMP_MIN_FIT = 0.6
"""A frame is corrected only if the estimated bump matches this fraction of the landmarks, so not in another scene."""
BUMP_MARGIN = 0.03
"""An estimated bump is used only if it raises the fraction of matched landmarks by at least this much."""
FIRST_REACH, NARROWING = 1.5, 0.75
"""Occluded landmarks are down-weighted. Weight halves at an error of FIRST_REACH * NARROWING^step tolerances."""


@dataclass(frozen=True)
class Bump:
    maps: Tensor
    """(batch, 2, 3): affine maps from a pixel's (x, y, 1) in the demonstrations to its position in this frame."""
    gain: Tensor
    """(batch,): the ratio of this frame's brightness to the demonstrations'."""


class BumpEstimator(nn.Module):
    """Measures a small bump to the camera by Gauss-Newton steps on an affine map and a gain, to match grey levels.

    Format 2 stores single grey levels, which do not give the edges that `Follower` needs. `train --init` replaces them.
    """

    def __init__(self, size: Sequence[int], count: int) -> None:
        super().__init__()
        self.coarse, self.fine = (_Stage(size, blur * max(size), count) for blur in BUMP_BLURS)

    def forward(self, frames: Tensor) -> Bump:
        grey = frames.float() @ frames.new_full((3,), 1 / 3, dtype=torch.float32)
        same = torch.eye(2, 3, device=grey.device).expand(grey.shape[0], 1, 2, 3)
        # The fine stage also starts afresh, in case an arm misled the coarse one.
        maps, gains, fits, unmoved = self.fine(grey, torch.cat([same, self.coarse(grey, same)[0]], 1))
        to_beat = (unmoved[:, :1] + BUMP_MARGIN).clamp(min=BUMP_MIN_FIT)
        best = functional.one_hot(torch.cat([to_beat, fits], 1).argmax(1), 3).float()
        gains = torch.cat([torch.where(fits[:, :1] > BUMP_MIN_FIT, gains[:, :1], 1.0), gains], 1)
        return Bump((best[..., None, None] * torch.cat([same, maps], 1)).sum(1), (best * gains).sum(1))


class _Stage(nn.Module):
    rows: Tensor
    columns: Tensor
    to_grid: Tensor
    places: Tensor
    """(count, 3): each landmark's x, y and 1."""
    levels: Tensor
    tolerances: Tensor
    """(count,): how much each landmark's grey level changes over the length of one blur."""
    solver: Tensor
    """(count, 7): maps grey-level errors, in units of `tolerances`, to changes of the affine map and the gain."""

    def __init__(self, size: Sequence[int], blur_px: float, count: int) -> None:
        super().__init__()
        self.size = tuple(size)
        self.register_buffer("rows", _shrinking(size[0], blur_px), persistent=False)
        self.register_buffer("columns", _shrinking(size[1], blur_px).T.contiguous(), persistent=False)
        self.register_buffer("to_grid", 2 / (torch.tensor(self.size[::-1]) - 1), persistent=False)
        shapes = {"places": (count, 3), "levels": (count,), "tolerances": (count,), "solver": (count, 7)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.ones(shape))

    def forward(self, grey: Tensor, maps: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Refine `maps` (batch, guesses, 2, 3). Return them, their gains, and the fraction matched after and before."""
        blurred, fits = self.rows @ grey @ self.columns, []
        for step in range(BUMP_STEPS):
            levels = self._at(blurred, self.places @ maps.transpose(2, 3))
            if step == 0:
                gain = (levels.mean(2) / self.levels.mean()).clamp(min=0.1)
            errors = (levels / gain[..., None] - self.levels) / self.tolerances
            weights = _nearness(errors / (FIRST_REACH * NARROWING**step))
            if step in (0, BUMP_STEPS - 1):
                fits.append(_nearness(errors / (FIRST_REACH * NARROWING ** (BUMP_STEPS - 1))).mean(2))
            change = (errors * weights) @ self.solver / weights.mean(2, keepdim=True).clamp(min=0.5)
            maps, gain = maps - change[..., :6].unflatten(2, (2, 3)), gain * (1 + change[..., 6])
        return maps, gain, fits[1], fits[0]

    def _at(self, blurred: Tensor, pixels: Tensor) -> Tensor:
        grid = (pixels * self.to_grid - 1).clamp(-1, 1)  # This is border padding, which MPS lacks in torch 2.6.
        return functional.grid_sample(blurred[:, None], grid, align_corners=True)[:, 0]


def _nearness(errors: Tensor) -> Tensor:
    return 1 / (1 + errors.square())


def _shrinking(side: int, blur_px: float) -> Tensor:
    """A matrix (samples, side) that blurs a line of `side` pixels and samples it about every `blur_px` pixels."""
    centres = torch.linspace(0, side - 1, max(2, min(side, round(side / blur_px))))
    return (-0.5 * ((centres[:, None] - torch.arange(side)) / blur_px).square()).clamp(min=-40).softmax(1)
