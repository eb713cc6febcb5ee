"""Checking observations against the spec, and converting them: frames to its size, numbers to uint8 or float32."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import ObservationError
from diffusion_policy.runtime.clouds import thinned, without_holes
from diffusion_policy.runtime.frame_sizes import resized, without_padding
from diffusion_policy.runtime.instructions import fault_of, listed
from diffusion_policy.spec import FRAMES, SMALLEST_SIDE, Feature, Spec, describe_size

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
OPENPI_INSTRUCTION = "prompt"


def conform(spec: Spec, observation: Mapping[str, ArrayLike], *, history: bool) -> Arrays:
    """Check and convert the spec's features: one timestep of each or, with `history`, (batch, obs_horizon, ...)."""
    if not isinstance(observation, Mapping):
        raise ObservationError(f"Got a {type(observation).__name__}. Pass a dict with {list(spec.observations)}.")
    arrays: Arrays = {}
    leading: tuple[int, ...] | None = None if history else ()
    for name, feature in spec.observations.items():
        if feature.kind == "text":
            continue
        if name not in observation:
            raise ObservationError(f"The observation has {list(observation)} but no {name!r}, which the policy needs.")
        value = observation[name]
        array = _clouds(name, feature, value, 2 * history) if feature.kind == "points" else as_numbers(name, value)
        if leading is None:
            leading = (len(array) if array.ndim > len(feature.shape) + 1 else 1, spec.obs_horizon)
        arrays[name] = _conform_feature(name, feature, array, leading)
    for name in spec.of_kind("text"):
        arrays[name] = _texts(name, spec, instruction_in(observation, name), leading or ())
    return {name: arrays[name] for name in spec.observations}


def instruction_in(observation: Mapping[str, Any], name: str) -> Any:
    """The instruction under `name` or, failing that, under openpi's key."""
    return observation.get(OPENPI_INSTRUCTION) if observation.get(name) is None else observation[name]


def blank_history(spec: Spec, rows: int = 1) -> Arrays:
    """A placeholder observation history of `rows` rows, with constant values, which `conform` accepts."""

    def blank(feature: Feature) -> np.ndarray:
        values = {"image": np.uint8(0), "vector": np.float32(0), "text": (feature.names or ("",))[0]}
        return np.full((rows, spec.obs_horizon, *feature.shape), values.get(feature.kind, np.float32(1)))

    return {name: blank(feature) for name, feature in spec.observations.items()}


def _known_shapes(feature: Feature) -> list[tuple[int, ...]]:
    """The feature's own shape, and the same with the channel axis elsewhere."""
    shape = feature.shape
    return [shape, *{"image": [(3, *shape[:2])], "depth": [(*shape, 1), (1, *shape)]}.get(feature.kind, [])]


def is_one_step(feature: Feature, shape: tuple[int, ...]) -> bool:
    """Whether `shape` is that of one timestep of `feature`. `conform` checks a frame's height and width later."""
    return bool(_frame_size(feature, shape)) if feature.kind in FRAMES else feature.takes(shape)


def as_array(value: Any) -> np.ndarray:
    """Like `np.asarray`, but also for a torch tensor that needs gradients, lies on a GPU or is bfloat16."""
    if isinstance(value, list | tuple) and any(hasattr(each, "detach") for each in value):
        value = [as_array(each) for each in value]
    elif hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # JAX's


def as_numbers(name: str, value: ArrayLike) -> np.ndarray:
    try:
        array = as_array(value)
    except ValueError as error:
        raise ObservationError(f"{name!r} is ragged. Pass a rectangular array of numbers.") from error
    except (TypeError, RuntimeError) as error:
        raise ObservationError(f"{name!r} cannot be read ({error}). Pass one array or tensor.") from error
    if array.dtype.kind not in "biuf":
        raise ObservationError(f"{name!r} has dtype {array.dtype}. Pass an array of numbers.")
    return array


def _clouds(name: str, feature: Feature, value: Any, leading_axes: int) -> np.ndarray:
    """Check point clouds, and thin them to the recorded count. In lists, each may have its own number of points."""
    if leading_axes and isinstance(value, list | tuple):
        return as_numbers(name, [_clouds(name, feature, each, leading_axes - 1) for each in value])
    array, (count, size) = as_numbers(name, value), feature.shape
    if array.size and (array.ndim != leading_axes + 2 or array.shape[-1] != size):
        axes = ("", "obs_horizon, ", "batch, obs_horizon, ")[leading_axes]
        what = "x, y and z" + " with a colour" * (size > 3)
        raise ObservationError(f"{name!r} has shape {array.shape}. The policy needs {what}: ({axes}points, {size}).")
    if not array.size or not (array := thinned(array, count))[..., 0, :3].any(-1).all():
        raise ObservationError(f"{name!r} has no finite point, so there is no action. Check the camera and the crop.")
    return array


def _texts(name: str, spec: Spec, value: Any, leading: tuple[int, ...]) -> np.ndarray:
    """Check one instruction, one for each row of a batch or one for each step, and broadcast to `leading`."""
    remedy = f"Say what to do, as in one of {listed(spec.instructions)}."
    texts = np.array(value, object)
    if value is None:
        raise ObservationError(f"The observation has no {name!r}, or {OPENPI_INSTRUCTION!r}. {remedy}")
    if texts.shape != leading[: texts.ndim] or not all(isinstance(text, str | bytes) for text in texts.flat):
        raise ObservationError(f"{name!r} must be one text{', or one for each row' * bool(leading)}. {remedy}")
    decoded = [text.decode(errors="replace") if isinstance(text, bytes) else text for text in texts.flat]
    if fault := next(filter(None, map(fault_of, set(decoded))), None):
        raise ObservationError(f"The instruction {fault}. {remedy}")
    return np.broadcast_to(np.array(decoded, str).reshape(texts.shape + (1,) * (len(leading) - texts.ndim)), leading)


def _conform_feature(name: str, feature: Feature, array: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
    expected, step = (*leading, *feature.shape), array.shape[len(leading) :]
    if array.shape[: len(leading)] != leading or not is_one_step(feature, step):
        axes = "(batch, obs_horizon, ...)" if leading else "one step"
        raise ObservationError(f"{name!r} has shape {array.shape}. The policy needs {expected}: {axes}.")
    if feature.kind == "image":
        frames = _as_bytes(name, array if step[:2] == _frame_size(feature, step) else np.moveaxis(array, -3, -1))
        return _at_recorded_size(name, feature, frames, leading)
    if feature.kind == "depth":
        depth = without_holes(array.reshape(*leading, *_frame_size(feature, step)))
        if not (depth := _at_recorded_size(name, feature, depth, leading)).any((-2, -1)).all():
            raise ObservationError(f"{name!r} is all holes (zero or NaN), so there is no action. Check the camera.")
        return depth
    array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise ObservationError(f"{name!r} holds NaN or infinity. Check the sensor that it comes from.")
    return array


def _frame_size(feature: Feature, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The height and the width of one frame of this shape, wherever its channels are. Empty if it is no frame."""
    channels = (3,) if feature.kind == "image" else (1,)
    if shape in _known_shapes(feature):
        return feature.shape[:2]
    if len(shape) == 3:
        shape = shape[:2] if shape[2:] == channels else shape[1:] if shape[:1] == channels else ()
    elif feature.kind == "image":
        return ()
    return shape if len(shape) == 2 and min(shape) >= SMALLEST_SIDE else ()


def _at_recorded_size(name: str, feature: Feature, array: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
    """Resize `array` (*leading, height, width), with an image's channels last, to the feature's size."""
    if (shape := array.shape[len(leading) :]) == feature.shape:
        return array
    frames, size = array.reshape(-1, *shape), (feature.shape[0], feature.shape[1])
    if (pictures := frames if feature.takes(shape) else without_padding(frames, size)) is None:
        raise ObservationError(
            f"{name!r} has frames of {shape}, which are {describe_size(shape)}, and the policy was trained on "
            f"{feature.shape}, {describe_size(size)}. Set the camera to any size of those proportions, or send such a "
            "picture padded to a square with black bars."
        )
    _note_resizing(name, pictures.shape[1:3], size)
    return resized(pictures, size).reshape(*leading, *feature.shape)


@lru_cache(64)  # Once, and not at every step.
def _note_resizing(name: str, given: tuple[int, ...], recorded: tuple[int, ...]) -> None:
    log.info(
        "The pictures of %r are %s, and are resized to the recorded %s. They must show the same field of view.",
        *(name, describe_size(given), describe_size(recorded)),
    )


def _as_bytes(name: str, image: np.ndarray) -> np.ndarray:
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind == "b":
        raise ObservationError(f"{name!r} has dtype bool. Pass uint8, or floats in [0, 1].")
    floating = image.dtype.kind == "f"
    low, high = image.min(initial=0), image.max(initial=0)
    # Resizing in floating point overshoots by a rounding error, so allow what still rounds to a byte.
    if not (low >= -0.001 and high <= (1.001 if floating else 255)):
        raise ObservationError(
            f"{name!r} is {image.dtype} with values from {low:g} to {high:g}. Pass uint8, or floats in [0, 1]."
        )
    return (image * np.float32(255) + np.float32(0.5) if floating else image).astype(np.uint8)
