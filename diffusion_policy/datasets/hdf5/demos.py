"""The episodes of any HDF5 layout: what each holds, and which of them are whole and alike."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.columns import roles
from diffusion_policy.datasets.hdf5.tree import datasets, is_written
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.pictures import decode_picture, is_picture
from diffusion_policy.errors import DataError

_NOT_STEPS = frozenset({"next_obs", "initial_state", "compress_len"})
_SHORTEST_PICTURE_BYTES = 64


@dataclass(frozen=True)
class Demo:
    name: str
    number: int
    length: int
    shapes: dict[str, tuple[int, ...] | None]
    """Of one row of each dataset; None if it has not one row a step, or some were never written."""
    dtypes: dict[str, np.dtype]
    pictures: frozenset[str]
    """The datasets whose rows are JPEG or PNG files. Their shapes and types are those of the decoded frames."""
    failed: bool = False
    """Whether its recorder says that it did not succeed."""


def is_observation(key: str) -> bool:
    """Isaac Lab may concatenate all of them into one dataset, `obs`."""
    return key.partition("/")[0] in ("obs", "observations")


def describe(
    name: str, number: int, group: Any, *, ignored: frozenset[str] = frozenset(), final_observation: bool = False
) -> Demo:
    """With `final_observation`, observations may have one more row, from after the last action."""
    found = dict(datasets(group, _NOT_STEPS | ignored))
    pacers = roles.action_keys(found) or [key for key in found if is_observation(key)]
    length = len(found[pacers[0]]) if pacers else 0
    shapes, dtypes, pictures = {}, {}, set()
    for key, dataset in found.items():
        spare = final_observation and is_observation(key)
        whole = length <= len(dataset) <= length + spare and is_written(dataset)
        shapes[key], dtypes[key] = dataset.shape[1:] if whole else None, dataset.dtype
        if whole and length and is_observation(key) and (frame := _first_picture(dataset)) is not None:
            shapes[key], dtypes[key] = frame.shape, frame.dtype
            pictures.add(key)
    success = np.ravel(group.attrs.get("success", True))
    failed = success.dtype.kind in "biuf" and success.tolist() == [0]
    return Demo(name, number, length, shapes, dtypes, frozenset(pictures), failed)


def usable_demos(demos: list[Demo], path: Path, layout: str) -> tuple[list[Demo], list[str], list[str]]:
    """The demos that are whole and did not fail, the keys that all of those have, and warnings of what is left out."""
    failed, warnings = [demo.name for demo in demos if demo.failed], []
    if failed and not (demos := [demo for demo in demos if not demo.failed]):
        raise DataError(
            f"Every demo of {path} is marked as failed, and a policy would learn to fail. Pass those that succeeded. "
            "If the marks are wrong, as where the task had no test of success, delete each demo's `success` in a copy."
        )
    if failed:
        warnings.append(f"{some(failed)} of {path} are left out: they are marked as failed.")
    recorded = [demo for demo in demos if demo.length]
    # A column that most demos lack costs the column; one that a few lack costs those demos.
    votes = Counter((key, shape) for demo in recorded for key, shape in demo.shapes.items() if shape is not None)
    usual = {key: shape for (key, shape), count in votes.most_common()[::-1] if 2 * count >= len(recorded)}
    needed = [key for key in usual if is_observation(key) or roles.action_keys([key])]
    whole = [demo for demo in recorded if all(demo.shapes.get(key) == usual[key] for key in needed)]
    keys = [key for key in sorted(usual) if all(demo.shapes.get(key) == usual[key] for demo in whole)]
    if not (whole and keys):
        raise DataError(f"{path} has no usable demo: they are empty, or their columns differ. Pass {layout}.")
    kept = {demo.name for demo in whole}
    if lost := [demo.name for demo in demos if demo.name not in kept]:
        warnings.append(
            f"{some(lost)} of {path} are left out: they are empty, or lack rows or columns that the rest have, "
            "or those were never written."
        )
    # robomimic asks for an empty or dummy `states` where there is no simulator.
    if uneven := sorted({key for demo in whole for key in demo.shapes} - {*keys, "states"}):
        warnings.append(
            f"{some(uneven)} of {path} are left out: they lack one written row a step, of one shape, in some demo."
        )
    return whole, keys, warnings


def frame_of(row: Any, label: str) -> np.ndarray:
    """The recorders hand their RGB frames to OpenCV, which takes them for BGR. So the files have the two swapped."""
    frame = decode_picture(bytes(row), label)
    return frame[..., ::-1] if frame.ndim == 3 else frame


def _first_picture(dataset: Any) -> np.ndarray | None:
    """Rows of bytes are padded to one length, or each has its own."""
    padded = dataset.dtype == np.uint8 and dataset.ndim == 2 and dataset.shape[1] >= _SHORTEST_PICTURE_BYTES
    if not (padded or (dataset.ndim == 1 and dataset.dtype.kind in "SVO")):
        return None
    row = dataset[0]
    if not is_picture(row if isinstance(row, bytes) else np.asarray(row).tobytes()):
        return None
    return frame_of(row, f"{dataset.name} in {dataset.file.filename}")
