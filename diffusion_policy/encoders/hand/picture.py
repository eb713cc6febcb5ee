"""The hands and the objects that were found, drawn on frames of the demonstrations."""

from collections.abc import Callable
from itertools import cycle

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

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
