"""Square crops of a frame and their keypoints, and pictures that show the user where hands and objects were found."""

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
from diffusion_policy.encoders.keypoints import SpatialSoftmax, conv_block
from diffusion_policy.models.layers import uniform

SHIFT = 0.012
"""In training, a crop's centre moves by up to this fraction of the frame, as it would if the camera were nudged."""
TWIST = 0.03
"""In training, a crop also rotates by up to this many radians, and zooms by up to this fraction."""
NOISE = 0.035
"""The amplitude of the uniform noise on each colour value in training, where white is 1."""
KEYPOINT_GAIN = 2.0
TILE_WIDTH, LEGEND_HEIGHT = 240, 54
COLOURS = ((0, 255, 255), (255, 0, 255), (255, 255, 0), (0, 255, 0), (255, 128, 0), (255, 255, 255))


@dataclass(frozen=True)
class Jitter:
    """A random augmentation for each row of a batch. All crops of a camera get the same one."""

    shift: Tensor
    """(batch, 2): the shift, as a fraction of the frame's longer side."""
    twist: Tensor
    """(batch, 2, 2): the rotation and the zoom."""
    gain: Tensor
    """(batch, 1, 1, 3): the factor on each colour."""
    offset: Tensor
    """(batch, 1, 1, 1): the brightness offset, which is added to all three channels."""

    @classmethod
    def draw(cls, frames: Tensor, colour: float) -> Self:
        draws = 2 * uniform(len(frames), 9, like=frames) - 1
        shift, turn, zoom, light, tint, offset = draws.split([2, 1, 1, 1, 3, 1], 1)
        twist = torch.cat([1 + TWIST * zoom, TWIST * turn, -TWIST * turn, 1 + TWIST * zoom], 1).view(-1, 2, 2)
        gain = (1 + colour * light) * (1 + colour / 5 * tint)
        return cls(SHIFT * shift, twist, gain[:, None, None], colour / 8 * offset[:, None, None])

    def lit(self, views: Tensor) -> Tensor:
        """Scale float `views` (batch, height, width, 3) from 0..255 to about 0..1, and add the lighting and noise."""
        # Broadcasting over a last axis of three is several times slower than over whole rows.
        gains = (self.gain / 255).expand(-1, -1, views.shape[2], -1).flatten(2)
        views = (views.flatten(2) * gains).clamp_(max=1).view(views.shape).add_(self.offset - NOISE)
        return views.add_(uniform(*views.shape[1:], like=views), alpha=2 * NOISE)


def sample_crops(frames: Tensor, maps: Tensor, pixels: int, pool: int) -> Tensor:
    """Cut float crops (batch, pixels, pixels, 3) from uint8 `frames` (batch, height, width, 3), padded with black.

    Each crop is sampled at `pool` times its resolution, and then average-pooled. The affine `maps` (batch, 2, 3) take a
    sample's (x, y, 1) to its pixel in the frame.
    """
    line = torch.arange(pixels * pool, device=maps.device, dtype=maps.dtype)
    places = maps[:, None, None, :, 0] * line[:, None] + maps[:, None, None, :, 1] * line[:, None, None]
    x, y = (places + maps[:, None, None, :, 2]).unbind(-1)
    grid = torch.stack([(2 * x + 1) / frames.shape[2] - 1, (2 * y + 1) / frames.shape[1] - 1], -1)
    fine = functional.grid_sample(frames.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return functional.avg_pool2d(fine, pool).permute(0, 2, 3, 1)


def sample_crops_uint8(frames: Tensor, maps: Tensor, pixels: int, pool: int) -> Tensor:
    """A faster `sample_crops` for training on a CPU, equal to within rounding. Whole frames stay uint8."""
    views = np.empty((len(frames), pixels * pool, pixels * pool, 3), np.uint8)
    for frame, affine, view in zip(frames.numpy(), maps.numpy(), views, strict=True):
        cv2.warpAffine(frame, affine, view.shape[:2], view, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    column = cv2.resize(
        views.reshape(-1, pixels * pool, 3), (pixels, len(frames) * pixels), interpolation=cv2.INTER_AREA
    )
    return torch.from_numpy(column.astype(np.float32)).unflatten(0, (-1, pixels))


class CropEncoder(nn.Module):
    """Finds keypoints in a crop that is `pixels` wide and covers the fraction `span` of the frame's longer `side`."""

    axes: Tensor

    def __init__(self, side: int, span: float, pixels: int, channels: int, keypoints: int) -> None:
        super().__init__()
        # Bilinear sampling reads two pixels each way, so a coarser view would miss small things between its samples.
        self.side, self.pixels, self.pool = side, pixels, max(1, round(span * side / pixels / 2))
        self.register_buffer("axes", torch.eye(2) * span * side / (pixels * self.pool), persistent=False)
        self.body = nn.Sequential(
            conv_block(3, channels // 2, 4, 2, padding=1),
            conv_block(channels // 2, channels, 3, 2),
            conv_block(channels, channels, 3),
            conv_block(channels, channels, 3),
        )
        self.head = SpatialSoftmax(channels, keypoints)

    def maps(self, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        """The crop-to-frame affine maps (batch, 2, 3) around `centres` (batch, 2), with a jitter or a bump applied."""
        axes = self.axes.expand(centres.shape[0], 2, 2)
        if isinstance(change, Jitter):
            axes, centres = self.axes[0, 0] * change.twist, centres + self.side * change.shift
        corners = centres - axes.sum(-1) * ((self.pixels * self.pool - 1) / 2)
        maps = torch.cat([axes, corners[..., None]], -1)
        if isinstance(change, Bump):
            return change.maps[..., :2] @ maps + functional.pad(change.maps[..., 2:], (2, 0))
        return maps

    def crop(self, frames: Tensor, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        """Return the crops (batch, pixels, pixels, 3), with values from about 0 to 1."""
        sampler = sample_crops_uint8 if isinstance(change, Jitter) and frames.is_cpu else sample_crops
        views = sampler(frames, self.maps(centres, change), self.pixels, self.pool)
        if isinstance(change, Jitter):
            return change.lit(views)
        return views / (255 * change.gain[:, None, None, None] if change else 255)

    def forward(self, frames: Tensor, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        views = self.crop(frames, centres, change).permute(0, 3, 1, 2) - 0.5
        return KEYPOINT_GAIN * self.head(self.body(views))

    def outer_layers(self) -> list[nn.Module]:
        return [self.head]


def pictured_rows(segments: np.ndarray) -> Tensor:
    """The rows (episodes, steps) to draw: six from each of the first four segments."""
    starts, stops = segments[:4].T
    return torch.from_numpy(np.linspace(starts, stops - 1, 6, axis=1).astype(np.int64))


def draw_hands(frames: np.ndarray, centres: np.ndarray, span_px: float) -> np.ndarray:
    """Draw a ring on each of `centres` (episodes, steps, hands, 2), and a square of `span_px` for its closest crop."""
    zoom = TILE_WIDTH / frames.shape[3]
    half = round(zoom * span_px / 2)

    def draw(tile: np.ndarray, hands: np.ndarray) -> None:
        for (x, y), colour in zip(_tile_pixels(hands, zoom), cycle(COLOURS)):
            cv2.circle(tile, (x, y), 5, colour, 2, cv2.LINE_AA)
            cv2.rectangle(tile, (x - half, y - half), (x + half, y + half), colour)

    meaning = "Ring: where the policy takes the hand to be. Square: its close view."
    return _sheet(frames, centres, draw, meaning, [f"hand {number + 1}" for number in range(centres.shape[2])])


def draw_objects(frames: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Draw a cross on each confident detection in `found` (episodes, steps, points, 3)."""

    def draw(tile: np.ndarray, points: np.ndarray) -> None:
        pixels = _tile_pixels(points, TILE_WIDTH / frames.shape[3])
        for pixel, confidence, colour in zip(pixels, points[:, 2], cycle(COLOURS)):
            if confidence > 0.5:
                cv2.drawMarker(tile, pixel, colour, cv2.MARKER_TILTED_CROSS, 11, 2, cv2.LINE_AA)

    meaning = "Cross: a point that was found on an object. It is missing where the detector is unsure."
    return _sheet(frames, found, draw, meaning, [f"point {number + 1}" for number in range(found.shape[2])])


def draw_silhouettes(frames: np.ndarray, silhouettes: np.ndarray) -> np.ndarray:
    """Draw an outline around `silhouettes` (episodes, steps, height, width), which may have any resolution."""

    def draw(tile: np.ndarray, silhouette: np.ndarray) -> None:
        inside = (cv2.resize(silhouette, tile.shape[1::-1]) > 0.5).astype(np.uint8)
        cv2.drawContours(tile, cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0], -1, COLOURS[0], 2)

    meaning = "Outline: what the policy takes for the object that is grasped."
    return _sheet(frames, silhouettes, draw, meaning, ["object"])


def _tile_pixels(points: np.ndarray, zoom: float) -> list[list[int]]:
    return np.rint(zoom * (points[:, :2] + 0.5)).astype(int).tolist()


def _sheet(frames: np.ndarray, found: np.ndarray, draw: Callable, meaning: str, names: list[str]) -> np.ndarray:
    """Tile `frames` (episodes, steps, height, width, 3) into one RGB picture, with `draw(tile, found)` on each.

    A legend below says what the drawings mean, and gives each of the `names` in its colour.
    """
    size = TILE_WIDTH, max(1, round(TILE_WIDTH / frames.shape[3] * frames.shape[2]))
    tiles = np.array([[cv2.resize(frame, size) for frame in episode] for episode in frames])
    for index in np.ndindex(frames.shape[:2]):
        draw(tiles[index], found[index])
    legend = Image.new("RGB", (frames.shape[1] * TILE_WIDTH, LEGEND_HEIGHT), (32, 32, 32))
    pen, font, left = ImageDraw.Draw(legend), ImageFont.load_default(16), 10.0
    pen.text((left, 6), f"{meaning} Each row above is an episode, from its start to its end.", "white", font)
    for name, colour in zip(names, cycle(COLOURS)):
        pen.text((left, 28), name, colour, font)
        left += pen.textlength(name, font) + 20
    return np.vstack([*(np.hstack(list(episode)) for episode in tiles), np.asarray(legend)])
