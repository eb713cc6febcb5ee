"""Small square views of a frame, each centred on a point, and the keypoints in them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Self

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.encoders.hand.following import Bump
from diffusion_policy.encoders.keypoints import SpatialSoftmax, stage
from diffusion_policy.models.layers import uniform

SHIFT = 0.012
"""In training a view's centre moves by up to this share of the frame, as it would if the camera were nudged."""
TWIST = 0.03
"""It also turns by up to this many radians, and zooms by this share."""
NOISE = 0.035
"""The most noise that is added to a level, of 1."""
KEYPOINT_GAIN = 2.0


@dataclass(frozen=True)
class Jitter:
    """One draw for each row of a batch. All views of a camera share it."""

    shift: Tensor
    """(batch, 2), as a share of the frame's longer side."""
    twist: Tensor
    """(batch, 2, 2)."""
    gain: Tensor
    """(batch, 1, 1, 3)."""
    offset: Tensor
    """(batch, 1, 1, 1)."""

    @classmethod
    def draw(cls, frames: Tensor, colour: float) -> Self:
        draws = 2 * uniform(len(frames), 9, like=frames) - 1
        shift, turn, zoom, light, tint, offset = draws.split([2, 1, 1, 1, 3, 1], 1)
        twist = torch.cat([1 + TWIST * zoom, TWIST * turn, -TWIST * turn, 1 + TWIST * zoom], 1).view(-1, 2, 2)
        gain = (1 + colour * light) * (1 + colour / 5 * tint)
        return cls(SHIFT * shift, twist, gain[:, None, None], colour / 8 * offset[:, None, None])

    def lit(self, views: Tensor) -> Tensor:
        """Scale float views (batch, height, width, 3) from 0 to 255 to about 0 to 1, under this draw's light."""
        # Broadcasting over a last axis of three is several times slower than over whole rows.
        gains = (self.gain / 255).expand(-1, -1, views.shape[2], -1).flatten(2)
        views = (views.flatten(2) * gains).clamp_(max=1).view(views.shape).add_(self.offset - NOISE)
        return views.add_(uniform(*views.shape[1:], like=views), alpha=2 * NOISE)


def sample(frames: Tensor, maps: Tensor, pixels: int, pool: int) -> Tensor:
    """Float views (batch, pixels, pixels, 3) of uint8 `frames` (batch, height, width, 3). Beyond a frame is black.

    A view is the mean over blocks of `pool` in a finer one, whose (x, y, 1) `maps` (batch, 2, 3) take to the frame's.
    """
    line = torch.arange(pixels * pool, device=maps.device, dtype=maps.dtype)
    places = maps[:, None, None, :, 0] * line[:, None] + maps[:, None, None, :, 1] * line[:, None, None]
    x, y = (places + maps[:, None, None, :, 2]).unbind(-1)
    grid = torch.stack([(2 * x + 1) / frames.shape[2] - 1, (2 * y + 1) / frames.shape[1] - 1], -1)
    fine = functional.grid_sample(frames.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return functional.avg_pool2d(fine, pool).permute(0, 2, 3, 1)


def sample_bytes(frames: Tensor, maps: Tensor, pixels: int, pool: int) -> Tensor:
    """The same to within rounding, for a training batch on a CPU. It never turns whole frames into floats."""
    views = np.empty((len(frames), pixels * pool, pixels * pool, 3), np.uint8)
    for frame, affine, view in zip(frames.numpy(), maps.numpy(), views, strict=True):
        cv2.warpAffine(frame, affine, view.shape[:2], view, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    column = cv2.resize(
        views.reshape(-1, pixels * pool, 3), (pixels, len(frames) * pixels), interpolation=cv2.INTER_AREA
    )
    return torch.from_numpy(column.astype(np.float32)).unflatten(0, (-1, pixels))


class CropEncoder(nn.Module):
    """`pixels` across, it spans the share `span` of the frame's longer `side`."""

    axes: Tensor

    def __init__(self, side: int, span: float, pixels: int, channels: int, keypoints: int) -> None:
        super().__init__()
        # Bilinear sampling reads two pixels each way, so a coarser view would miss small things between its samples.
        self.side, self.pixels, self.pool = side, pixels, max(1, round(span * side / pixels / 2))
        self.register_buffer("axes", torch.eye(2) * span * side / (pixels * self.pool), persistent=False)
        self.body = nn.Sequential(
            stage(3, channels // 2, 4, 2, padding=1),
            stage(channels // 2, channels, 3, 2),
            stage(channels, channels, 3),
            stage(channels, channels, 3),
        )
        self.head = SpatialSoftmax(channels, keypoints)

    def maps(self, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        """For `sample`, around `centres` (batch, 2), in the frames' pixels. A jitter is applied, and a bump undone."""
        axes = self.axes.expand(centres.shape[0], 2, 2)
        if isinstance(change, Jitter):
            axes, centres = self.axes[0, 0] * change.twist, centres + self.side * change.shift
        corners = centres - axes.sum(-1) * ((self.pixels * self.pool - 1) / 2)
        maps = torch.cat([axes, corners[..., None]], -1)
        if isinstance(change, Bump):
            return change.maps[..., :2] @ maps + functional.pad(change.maps[..., 2:], (2, 0))
        return maps

    def crop(self, frames: Tensor, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        """(batch, pixels, pixels, 3) of about 0 to 1."""
        sampler = sample_bytes if isinstance(change, Jitter) and frames.is_cpu else sample
        views = sampler(frames, self.maps(centres, change), self.pixels, self.pool)
        if isinstance(change, Jitter):
            return change.lit(views)
        return views / (255 * change.gain[:, None, None, None] if change else 255)

    def forward(self, frames: Tensor, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        views = self.crop(frames, centres, change).permute(0, 3, 1, 2) - 0.5
        return KEYPOINT_GAIN * self.head(self.body(views))

    def outer_layers(self) -> list[nn.Module]:
        return [self.head]


# MERGED The hands and the objects that were found, drawn on frames of the demonstrations.


Colour = tuple[int, int, int]
TILE_WIDTH, LEGEND_HEIGHT = 240, 54
COLOURS = ((0, 255, 255), (255, 0, 255), (255, 255, 0), (0, 255, 0), (255, 128, 0), (255, 255, 255))


def pictured_rows(stretches: np.ndarray) -> Tensor:
    """(episodes, steps): six rows of each of the first four episodes."""
    starts, stops = stretches[:4].T
    return torch.from_numpy(np.linspace(starts, stops - 1, 6, axis=1).astype(np.int64))


def draw_hands(frames: np.ndarray, centres: np.ndarray, span_px: float) -> np.ndarray:
    """One RGB picture from `frames` (episodes, steps, height, width, 3) and `centres` (episodes, steps, hands, 2).

    A ring marks each hand, and a square its closest view.
    """
    half = round(TILE_WIDTH / frames.shape[3] * span_px / 2)

    def mark(picture: np.ndarray, x: int, y: int, colour: Colour, _: np.ndarray) -> None:
        cv2.circle(picture, (x, y), 5, colour, 2, cv2.LINE_AA)
        cv2.rectangle(picture, (x - half, y - half), (x + half, y + half), colour)

    names = [f"hand {number + 1}" for number in range(centres.shape[2])]
    meaning = "Ring: where the policy takes the hand to be. Square: its close view."
    return _with_legend(_tiled(frames, centres, mark), meaning, names)


def draw_objects(frames: np.ndarray, found: np.ndarray) -> np.ndarray:
    """As `draw_hands`, with a cross on each point of `found` (episodes, steps, points, 3) that is confidently seen."""

    def mark(picture: np.ndarray, x: int, y: int, colour: Colour, point: np.ndarray) -> None:
        if point[2] > 0.5:
            cv2.drawMarker(picture, (x, y), colour, cv2.MARKER_TILTED_CROSS, 11, 2, cv2.LINE_AA)

    names = [f"point {number + 1}" for number in range(found.shape[2])]
    meaning = "Cross: a point that was found on an object. It is missing where the detector is unsure."
    return _with_legend(_tiled(frames, found, mark), meaning, names)


def draw_silhouettes(frames: np.ndarray, silhouettes: np.ndarray) -> np.ndarray:
    """As `draw_hands`, with an outline around `silhouettes` (episodes, steps, height, width), of any resolution."""

    def tile(frame: np.ndarray, silhouette: np.ndarray) -> np.ndarray:
        picture = _tile(frame)
        inside = (cv2.resize(silhouette, picture.shape[1::-1]) > 0.5).astype(np.uint8)
        return cv2.drawContours(
            picture, cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0], -1, COLOURS[0], 2
        )

    meaning = "Outline: what the policy takes for the object that is grasped."
    return _with_legend(_grid(tile, frames, silhouettes), meaning, ["object"])


def _with_legend(picture: np.ndarray, meaning: str, names: list[str]) -> np.ndarray:
    """Adds a strip below, which says what the marks mean and gives each of the `names` in its colour."""
    strip = Image.new("RGB", (picture.shape[1], LEGEND_HEIGHT), (32, 32, 32))
    pen, font, left = ImageDraw.Draw(strip), ImageFont.load_default(16), 10.0
    pen.text((left, 6), f"{meaning} Each row above is an episode, from its start to its end.", "white", font)
    for name, colour in zip(names, cycle(COLOURS)):
        pen.text((left, 28), name, colour, font)
        left += pen.textlength(name, font) + 20
    return np.vstack([picture, np.asarray(strip)])


def _tiled(
    frames: np.ndarray, points: np.ndarray, mark: Callable[[np.ndarray, int, int, Colour, np.ndarray], None]
) -> np.ndarray:
    zoom = TILE_WIDTH / frames.shape[3]

    def tile(frame: np.ndarray, own: np.ndarray) -> np.ndarray:
        picture = _tile(frame)
        for point, colour in zip(own, cycle(COLOURS)):
            x, y = np.rint(zoom * (point[:2] + 0.5)).astype(int).tolist()
            mark(picture, x, y, colour, point)
        return picture

    return _grid(tile, frames, points)


def _tile(frame: np.ndarray) -> np.ndarray:
    return cv2.resize(frame, (TILE_WIDTH, max(1, round(TILE_WIDTH / frame.shape[1] * len(frame)))))


def _grid(tile: Callable[[np.ndarray, np.ndarray], np.ndarray], frames: np.ndarray, found: np.ndarray) -> np.ndarray:
    """One row an episode, of `tile` for each of its frames and what was found in that."""
    return np.vstack([np.hstack(list(map(tile, *episode))) for episode in zip(frames, found, strict=True)])
