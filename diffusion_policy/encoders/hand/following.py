"""Following a camera that has moved: each frame is warped to the view in which the demonstrations were recorded.

The background alone is a poor guide, because its edges lie at many depths and often run one way. So the hands are
landmarks too: the state says where each should be and how it should look. With the move of `runtime/registration.py`,
the corrected frame shows at x what the camera sees at

    x + u(x) + sum_hands c exp(-|x - hand|^2 / 2 PARALLAX_REACH_PX^2),

so what lies beside a hand keeps its place relative to that hand, and what lies further off follows the table.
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

POSES, FRAMES_A_POSE = 24, 8
"""The hands' looks are kept for so many states, each from the frames whose states are nearest to it."""
HAND_LANDMARKS = 64
HAND_RADIUS_PX, HAND_FOCUS_PX = 22, 12.0
"""A hand's landmarks lie within the first of its pixel, and their weight fades over the second."""
HANDS_WEIGHT = 1.5
"""The total weight of all hands' landmarks in a registration. Those of the background add up to 1."""
AGREEMENTS = (0.45, 0.6)
"""A hand gets from none of that weight to all of it, as its landmarks agree so well with frames that they were not
chosen from. One that changes its looks, or whose pixel is only roughly known, would mislead."""
PARALLAX_REACH_PX = 6.0
BLOCK_ROWS = 8
STRAY_PX, MOST_STRAYS = 3.0, 0.15
"""A camera is not followed if over this fraction of the demonstrations' own frames seem to have moved this far."""


class TorchRegistration(Registration, nn.Module):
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
    """For frames of `size`. `states` are always scaled (batch, state size), and `hands` (batch, hands, 2) in pixels."""

    background: Tensor
    """(landmarks, COLUMNS)."""
    poses: Tensor
    """(POSES, state size)."""
    on_hands: Tensor
    """(POSES, hands, HAND_LANDMARKS, COLUMNS), each counted from its hand."""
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
        middle, pixels = (
            torch.tensor(registration.middle),
            centred_grid(size[0], size[1], registration.scale).reshape(-1, 2),
        )
        self.register_buffer("middle", middle, persistent=False)
        self.register_buffer("pixels", torch.from_numpy(pixels), persistent=False)
        self.register_buffer("to_grid", 1 / (registration.scale * middle.clamp(min=0.5)), persistent=False)

    def fit(self, frames: Tensor, states: Tensor, hands: Tensor) -> bool:
        """From uint8 frames (frames, height, width, 3) of one view. False if they do not register with themselves."""
        fields = torch.cat([self.registration.field(block) for block in frames.split(BLOCK_ROWS)]).numpy()
        steady = median(fields[:: 1 + len(fields) // 64])
        self.background.copy_(torch.from_numpy(background_landmarks(steady, len(self.background))))
        if self.hands:
            # What lies behind a hand that pauses would pass for a part of it.
            fields *= (fields * steady).sum(1, keepdims=True) < np.square(fields).sum(1, keepdims=True) / 2
            self._fit_hands(fields, states, self._centred(hands).numpy())
        checked = slice(None, None, 1 + len(frames) // 32)
        found = self.register(frames[checked], states[checked], hands[checked])
        strays = (found.moved * found.sizes_px > STRAY_PX).float().mean()
        return bool(self.background.any() and strays <= MOST_STRAYS)

    def forget(self) -> None:
        """Correct no frame from now on."""
        for table in (self.background, self.on_hands):
            table.zero_()

    def _fit_hands(self, fields: np.ndarray, states: Tensor, hands: np.ndarray) -> None:
        def focus(places: np.ndarray) -> np.ndarray:
            return np.exp(-0.5 * np.square(places / HAND_FOCUS_PX).sum(1))

        around, gaps = (
            centred_grid(2 * HAND_RADIUS_PX + 1, 2 * HAND_RADIUS_PX + 1),
            torch.full((len(states),), torch.inf),
        )
        agreements = np.zeros((POSES, self.hands))
        for pose in range(POSES):  # Each is the state that is farthest from those before it.
            distances = (states - states[gaps.argmax()]).norm(dim=1)
            order, gaps = distances.argsort().tolist(), gaps.minimum(distances)
            nearest, checks = order[:FRAMES_A_POSE], order[FRAMES_A_POSE : 2 * FRAMES_A_POSE] or order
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
        landmarks = self.background.expand(frames.shape[0], -1, -1)
        if self.hands:
            pose = (states[:, None] - self.poses).square().sum(2).argmin(1)
            on_hands = self.on_hands[pose] + functional.pad(self._centred(hands), (0, COLUMNS - 2))[:, :, None]
            landmarks = torch.cat([landmarks, on_hands.flatten(1, 2)], 1)
        return self.registration.register(self.registration.field(frames), landmarks)

    def forward(self, frames: Tensor, states: Tensor, hands: Tensor) -> tuple[Tensor, Tensor]:
        """The corrected uint8 frames, and where in the given one each of their pixels lies, (batch, height, width, 2)
        from -1 to 1. If the camera is in its place they are the same bytes. What is out of view repeats the border.
        """
        with full_precision(hands):
            found = self.register(frames, states, hands)
            moves = found.moves * found.moved[:, None]
            places = self.pixels + self.registration.flow(self.pixels, moves)
            if self.hands:
                gaps = (self.pixels.T - self._centred(hands)[..., None]).square().sum(2)
                near = (gaps * (-0.5 / PARALLAX_REACH_PX**2)).clamp(min=-20).exp()
                shares = near / near.sum(1, keepdim=True).clamp(min=1)
                places = places + shares.mT @ moves[:, 8:].unflatten(1, (-1, 2))
            grid = (places * self.to_grid).unflatten(1, self.size)
            # The clamp is border padding, which MPS lacks in torch 2.6.
            planes = functional.grid_sample(self.registration.planes(frames), grid.clamp(-1, 1), align_corners=True)
            return (planes + 0.5).permute(0, 2, 3, 1).to(torch.uint8), grid


# MERGED How checkpoints of format 2 measure a small bump to the camera. Nothing new is fitted with this.
# MERGED They hold grey levels at single points, from which the edges that `following.py` needs cannot be worked out. A few
# MERGED Gauss-Newton steps find the affine map and the gain that bring those levels back. `train --init` replaces them.


BLURS = (0.03, 0.01)
"""Of each stage, as shares of the frame's longer side. The first sets the largest bump, the last the precision."""
STEPS = 5
LEAST_FIT = 0.6
"""With a smaller share of the landmarks back in place, it is another scene, and nothing is corrected."""
MARGIN = 0.03
"""By this share a bump must explain the frame better than no bump does."""
FIRST_REACH, NARROWING = 1.5, 0.75
"""Whatever covers a landmark pulls less once it differs by this many tolerances, and by fewer with each step."""


@dataclass(frozen=True)
class Bump:
    maps: Tensor
    """(batch, 2, 3): from a pixel's (x, y, 1) in the demonstrations to its place in this frame."""
    gain: Tensor
    """(batch,): how much brighter this frame is."""


class Landmarks(nn.Module):
    def __init__(self, size: Sequence[int], count: int) -> None:
        super().__init__()
        self.coarse, self.fine = (_Stage(size, blur * max(size), count) for blur in BLURS)

    def forward(self, frames: Tensor) -> Bump:
        grey = frames.float() @ frames.new_full((3,), 1 / 3, dtype=torch.float32)
        same = torch.eye(2, 3, device=grey.device).expand(grey.shape[0], 1, 2, 3)
        # The fine stage also starts afresh, in case an arm misled the coarse one.
        maps, gains, fits, unmoved = self.fine(grey, torch.cat([same, self.coarse(grey, same)[0]], 1))
        to_beat = (unmoved[:, :1] + MARGIN).clamp(min=LEAST_FIT)
        best = functional.one_hot(torch.cat([to_beat, fits], 1).argmax(1), 3).float()
        gains = torch.cat([torch.where(fits[:, :1] > LEAST_FIT, gains[:, :1], 1.0), gains], 1)
        return Bump((best[..., None, None] * torch.cat([same, maps], 1)).sum(1), (best * gains).sum(1))


class _Stage(nn.Module):
    rows: Tensor
    columns: Tensor
    to_grid: Tensor
    places: Tensor
    """(count, 3): each landmark's x, y and 1."""
    levels: Tensor
    tolerances: Tensor
    """How much each one's grey changes over one blur."""
    solver: Tensor
    """(count, 7): from errors in those tolerances to changes of the map and of the gain."""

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
        """From guesses (batch, guesses, 2, 3): better maps, their gains, their fits up to 1, and the guesses' fits."""
        blurred, fits = self.rows @ grey @ self.columns, []
        for step in range(STEPS):
            levels = self._at(blurred, self.places @ maps.transpose(2, 3))
            if step == 0:
                gain = (levels.mean(2) / self.levels.mean()).clamp(min=0.1)
            errors = (levels / gain[..., None] - self.levels) / self.tolerances
            weights = _nearness(errors / (FIRST_REACH * NARROWING**step))
            if step in (0, STEPS - 1):
                fits.append(_nearness(errors / (FIRST_REACH * NARROWING ** (STEPS - 1))).mean(2))
            change = (errors * weights) @ self.solver / weights.mean(2, keepdim=True).clamp(min=0.5)
            maps, gain = maps - change[..., :6].unflatten(2, (2, 3)), gain * (1 + change[..., 6])
        return maps, gain, fits[1], fits[0]

    def _at(self, blurred: Tensor, pixels: Tensor) -> Tensor:
        grid = (pixels * self.to_grid - 1).clamp(-1, 1)  # This is border padding, which MPS lacks in torch 2.6.
        return functional.grid_sample(blurred[:, None], grid, align_corners=True)[:, 0]


def _nearness(errors: Tensor) -> Tensor:
    return 1 / (1 + errors.square())


def _shrinking(side: int, blur_px: float) -> Tensor:
    """(fewer, side): Gaussian means about points a blur apart, from the first pixel to the last."""
    centres = torch.linspace(0, side - 1, max(2, min(side, round(side / blur_px))))
    return (-0.5 * ((centres[:, None] - torch.arange(side)) / blur_px).square()).clamp(min=-40).softmax(1)
