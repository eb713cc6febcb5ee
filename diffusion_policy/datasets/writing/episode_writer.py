"""Recording from a robot's own loop, one step at a time."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from diffusion_policy.datasets.columns import pixels, ranging
from diffusion_policy.datasets.plausible import valid_fps
from diffusion_policy.datasets.writing.append import append_episode, appendable_episodes, first_step
from diffusion_policy.datasets.zarr.chunks import conformed_frames, require_array_name
from diffusion_policy.errors import DataError, OutputError, SettingsError
from diffusion_policy.runtime.senses.instructions import fault_of
from diffusion_policy.storage import require_writable

logger = logging.getLogger(__name__)


class EpisodeWriter:
    """Adds episodes to the zarr folder `path`, which appears with the first. `source` labels where they come from.

    An episode stays in memory until `end_episode` saves it, so a kill or an exception loses only that one.
    """

    def __init__(self, path: str | os.PathLike[str], *, fps: float | None = None, source: str | None = None) -> None:
        if fps is not None and valid_fps(fps) is None:
            raise SettingsError(f"fps is {fps!r}. Give the steps a second as a positive number, or None.")
        self.path = Path(path).expanduser().absolute()
        self._attributes = {key: value for key, value in [("fps", valid_fps(fps)), ("source", source)] if value}
        self.episodes = appendable_episodes(self.path, {"source": None} | self._attributes)
        """How many are saved, those of earlier recordings included."""
        try:
            require_writable(self.path)
        except OutputError as error:
            raise OutputError(f"Cannot write {self.path}: its folder is not writable. Choose another path.") from error
        self._saved = first_step(self.path) if self.episodes else {}  # The others must have its shapes and types.
        self._steps: list[dict[str, np.ndarray]] = []
        self._closed = False

    def add(self, step: Mapping[str, Any]) -> None:
        """Copy one step: the observations, and the action taken after them. A refused step changes nothing.

        An image is (H, W, 3) or (3, H, W) in RGB, as integers from 0 to 255 or floats from 0 to 1. Other
        numbers of that shape are stored as they are. Depth and point clouds, known by their names, may hold NaN. A
        cloud may have fewer points than the first, and is padded with zeros. A string is stored as text.
        """
        if self._closed:
            raise OutputError(f"The writer of {self.path} is closed. Make a new one to add episodes.")
        where = f"step {len(self._steps)} of episode {self.episodes}"
        if not isinstance(step, Mapping) or not step or not all(isinstance(key, str) for key in step):
            raise DataError(f"Cannot add {where}. Pass a dictionary of named values, such as {{'action': [0.5, 1]}}.")
        model = self._saved or (self._steps[0] if self._steps else {})
        if model and step.keys() != model.keys():
            raise DataError(f"The keys of {where} are {sorted(step)}. Give it those of the others: {sorted(model)}.")
        if not model:
            for key in step:
                require_array_name(key)
                if any(other.startswith(f"{key}/") for other in step):
                    raise DataError(f"'{key}' names both a value and a group of values. Rename one of them.")
        self._steps.append({key: _copied(key, value, model.get(key), where) for key, value in step.items()})

    def end_episode(self) -> None:
        """Save the steps added since the last episode. If the disk refuses, they are kept for another try."""
        if not self._steps:
            raise DataError(f"Episode {self.episodes} has no steps to save. Call add() before end_episode().")
        episode = {key: np.stack([step[key] for step in self._steps]) for key in self._steps[0]}
        append_episode(self.path, episode, self._attributes)
        self._steps = []
        self.episodes += 1
        self._saved = self._saved or first_step(self.path)

    def discard_episode(self) -> None:
        """Forget the steps added since the last episode."""
        self._steps = []

    def close(self) -> None:
        """An episode that was not ended is discarded: half a demonstration would teach the policy to stop."""
        if self._steps:
            logger.warning("Discarding %d steps for %s: end_episode() was not called.", len(self._steps), self.path)
        self._steps, self._closed = [], True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _copied(key: str, value: Any, model: np.ndarray | None, where: str) -> np.ndarray:
    """`value` as a new array, with the shape and the type of `model` if there is one."""
    label = f"'{key}' in {where}"
    if isinstance(value, str) and (model is None or model.dtype.kind == "U"):
        if fault := fault_of(value):
            raise DataError(f"{label} {fault}. Pass a short instruction.")
        return np.array(value)
    if model is not None and model.dtype.kind == "U":
        raise DataError(f"{label} is a {type(value).__name__}, and the earlier steps' is text. Pass a string.")
    try:
        row = np.asarray(value).copy()
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{label} is not an array ({error}). Pass numbers, or a NumPy array.") from error
    ranged = ranging.by_name(key, row.shape if model is None else model.shape)
    if ranged and ranged[0] == "points" and model is not None and row.shape[1:] == model.shape[1:]:
        if len(row) > len(model):
            raise DataError(
                f"{label} has {len(row):,} points, and the dataset holds {len(model):,} a step. Sample each cloud to "
                "that many, as points_from_depth does."
            )
        row = np.pad(row, [(0, len(model) - len(row)), (0, 0)])
    if row.dtype.kind not in "biuf" or not row.size:
        raise DataError(f"{label} holds {row.dtype} of shape {row.shape}. Pass numbers, or a NumPy array.")
    if not (ranged or np.isfinite(row).all()):
        raise DataError(f"{label} holds NaN or infinity. Check the sensor, then skip the step or discard the episode.")
    camera = pixels.named_as_image(key, row.shape)
    if row.dtype.kind != "b" and (image := pixels.image_shape(row.shape)):
        if camera and row.dtype.kind == "f":
            pixels.to_bytes(row[None], 1, label)  # Refuses another range now, rather than in training.
        if (row if model is None else model).dtype == np.uint8:
            row = conformed_frames(key, row[None], label)[0]
        elif camera and model is not None and model.dtype.kind == "f" and row.dtype.kind != "f":
            row = pixels.to_bytes(row[None], 255, label)[0] / 255
            row = row if model.shape == image else np.moveaxis(row, -1, 0)
    whole = row.dtype.kind == "i" and not hasattr(value, "dtype") and np.abs(row).max() < 2**53
    if whole and model is None and not camera:
        row = row.astype(np.float64)  # A robot at rest reports [0, 0], and fractions follow.
    if model is None:
        return row
    if row.shape != model.shape and not row.size == model.size == 1:
        raise DataError(f"{label} has shape {row.shape}. Match the earlier steps' {model.shape}.")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = row.astype(model.dtype, copy=False)
    if not (np.isfinite(cast) == np.isfinite(row) if cast.dtype.kind == "f" else cast == row).all():
        raise DataError(f"{label} has values that the earlier steps' {model.dtype} cannot hold. Keep to one type.")
    return cast.reshape(model.shape)
