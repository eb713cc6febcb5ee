"""Depth and point clouds. A depth of zero is a hole, and a point at the origin is padding."""

import math

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import ObservationError, require_range
from diffusion_policy.runtime.balancing import rank_in_group
from diffusion_policy.runtime.frame_sizes import resized_intrinsics
from diffusion_policy.spec import describe_size, same_aspect_ratio

CLOUD_POINTS = 1024
"""A policy reads at most this many points of a cloud."""
MOST_PIXELS = 80_000
CANDIDATES = 6
"""The number of candidate points that are sampled from, for each point that is kept."""
CELLS = 32
"""The cells of the sampling grid along a cloud's longest side."""
SAMPLED_SIDE = 48
"""A depth frame is measured on a sample of at least this many pixels each way."""
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def without_holes(depth: np.ndarray) -> np.ndarray:
    """Convert depth to float32, with zero for NaN, infinity, negative values and uint16's 65535 (no reading)."""
    with np.errstate(over="ignore"):
        values = depth.astype(np.float32)
    values[~((values > 0) & (values < (65535 if depth.dtype == np.uint16 else np.inf)))] = 0
    return values


def without_bad_points(clouds: np.ndarray) -> np.ndarray:
    """Convert clouds (..., points, 3 or 6) to float32, with zeros (padding) for each point that has NaN or infinity."""
    with np.errstate(over="ignore"):
        values = clouds.astype(np.float32)
    values[~(np.isfinite(values).all(-1) & values[..., :3].any(-1))] = 0
    return values


def thinned(clouds: np.ndarray, count: int) -> np.ndarray:
    """Sample `count` points of each cloud uniformly, (..., count, size), zero-padded. Input order has no effect."""
    values = without_bad_points(clouds)
    order = np.argsort(_point_hashes(values), axis=-1)[..., :count]
    padded = np.zeros((*values.shape[:-2], count, values.shape[-1]), np.float32)
    padded[..., : order.shape[-1], :] = np.take_along_axis(values, order[..., None], -2)
    return padded


def _point_hashes(points: np.ndarray) -> np.ndarray:
    """A uint64 hash of each point. A padding point has the highest hash, so it sorts last."""
    keys = np.zeros(points.shape[:-1], np.uint64)
    for bits in np.moveaxis(np.ascontiguousarray(points).view(np.uint32), -1, 0):
        keys = (keys ^ (keys >> np.uint64(29)) ^ bits) * _HASH_MULTIPLIER
    return ~keys


def magnitudes(kind: str, values: np.ndarray) -> np.ndarray:
    """Typical values for checking units: the median depth, or a cloud's median radius and largest colour value."""
    if kind == "depth":
        return np.array([np.median(seen) if (seen := values[values > 0]).size else 0])
    points = values[values[..., :3].any(-1)]
    if not len(points):
        return np.zeros(values.shape[-1] // 3)
    radius = np.median(np.linalg.norm(points[:, :3] - np.median(points[:, :3], axis=0), axis=1))
    return np.array([radius, *([np.abs(points[:, 3:]).max()] if points.shape[1] > 3 else [])])


def measures(kind: str, frame: np.ndarray) -> np.ndarray:
    """Summarise one depth frame or cloud: its fullness, its `magnitudes` and, for a cloud, its centre (x, y, z).

    A depth frame's fullness is its fraction of valid pixels. A cloud's is its number of distinct points. The cloud must
    come from `thinned`, so that equal points are neighbours.
    """
    if kind == "depth":
        sample = frame[:: max(1, len(frame) // SAMPLED_SIDE), :: max(1, frame.shape[1] // SAMPLED_SIDE)]
        return np.array([np.count_nonzero(sample) / sample.size, *magnitudes(kind, sample)])
    places = frame[frame[:, :3].any(1), :3]
    different = len(places) and 1 + np.diff(places, axis=0).any(1).sum()
    return np.array([different, *magnitudes(kind, frame), *(np.median(places, axis=0) if different else np.zeros(3))])


def points_from_depth(
    depth: ArrayLike,
    intrinsics: ArrayLike,
    *,
    colour: ArrayLike | None = None,
    depth_scale: float = 1.0,
    camera_pose: ArrayLike | None = None,
    crop: ArrayLike | None = None,
    count: int = CLOUD_POINTS,
    calibrated_size: tuple[int, int] | None = None,
) -> np.ndarray:
    """Convert a depth frame to a point cloud, float32 (count, 3) or (count, 6) with `colour`, padded with zero rows.

    Args:
        depth: (height, width), along the camera's axis. Zero, NaN and infinity are holes.
        intrinsics: The 3 x 3 camera matrix, or (fx, fy, cx, cy), in pixels.
        colour: (height, width, 3), aligned with the depth, at any size of the same aspect ratio. Its values are kept.
        depth_scale: The factor from the depth's units to the cloud's: 0.001 from millimetres to metres.
        camera_pose: 4 x 4, from the camera's frame (x right, y down, z ahead) to the robot's. In the robot's frame,
            training can centre the cloud on the hand.
        crop: The lowest and the highest corner of the box to keep, in the cloud's frame.
        count: The number of points. They are spread evenly in space, so a small object keeps some beside a large one.
        calibrated_size: The height and width of the frames that the intrinsics describe, if the depth has another size.
    """
    require_range("count", count, 1, 1_000_000)
    require_range("depth_scale", depth_scale, 1e-9, 1e9)
    image, lens = np.asarray(depth), _numbers("intrinsics", intrinsics, (3, 3), (4,))
    image = image[..., 0] if image.shape[2:] == (1,) else image
    if image.ndim != 2 or image.dtype.kind not in "iuf":
        raise ObservationError(f"The depth is {image.dtype} of shape {image.shape}. Pass numbers, (height, width).")
    if calibrated_size is not None:
        height, width = _numbers("calibrated_size", calibrated_size, (2,)).astype(int).tolist()
        if not same_aspect_ratio((height, width), image.shape):
            raise ObservationError(
                f"The depth is {describe_size(image.shape)}, and the intrinsics are for frames that are "
                f"{describe_size((height, width))}. Calibrate the camera in a mode of the depth's proportions."
            )
        lens = resized_intrinsics(lens, (height, width), (image.shape[0], image.shape[1])).astype(np.float32)
    fx, fy, cx, cy = lens if lens.ndim == 1 else lens[[0, 1, 0, 1], [0, 1, 2, 2]]
    if not fx or not fy:
        raise ObservationError("The intrinsics have a focal length of zero. Pass the camera matrix, or fx, fy, cx, cy.")
    if colour is not None and not (np.shape(colour)[2:] == (3,) and same_aspect_ratio(np.shape(colour), image.shape)):
        raise ObservationError(f"The colour has shape {np.shape(colour)}. Align it with the depth, {image.shape}.")

    stride = max(1, math.ceil(math.sqrt(image.size / max(MOST_PIXELS, CANDIDATES * count))))
    distances = without_holes(image[::stride, ::stride]) * np.float32(depth_scale)
    rows, columns = (stride * each.astype(np.float32) for each in np.nonzero(distances))
    places = np.stack([(columns - cx) / fx, (rows - cy) / fy, np.ones_like(rows)]) * distances[distances > 0]
    if camera_pose is not None:
        pose = _numbers("camera_pose", camera_pose, (4, 4))
        places = pose[:3, :3] @ places + pose[:3, 3:]
    kept = np.arange(len(rows))
    if crop is not None:
        low, high = _numbers("crop", crop, (2, 3))[..., None]
        kept = np.flatnonzero(((low <= places) & (places <= high)).all(0))
    kept = kept[:: max(1, len(kept) // (CANDIDATES * count))]
    points = places.T[kept]
    if colour is not None:
        scales = np.divide(np.shape(colour)[:2], image.shape)
        pixels = ((np.stack([rows[kept], columns[kept]]) + 0.5) * scales[:, None]).astype(int)
        points = np.hstack([points, np.asarray(colour)[pixels[0], pixels[1]]])
    return thinned(_spread_evenly(points.astype(np.float32), count), count)


def _numbers(name: str, value: ArrayLike, *shapes: tuple[int, ...]) -> np.ndarray:
    problem = f"{name} is {value!r}. Pass numbers of shape {' or '.join(map(str, shapes))}."
    try:
        array = np.asarray(value, np.float32)
    except (TypeError, ValueError) as error:
        raise ObservationError(problem) from error
    if array.shape not in shapes or np.isnan(array).any() or (name != "crop" and np.isinf(array).any()):
        raise ObservationError(problem)
    return array


def _spread_evenly(points: np.ndarray, count: int) -> np.ndarray:
    """Choose `count` points: one from each cell of a grid, then a second from each, and so on."""
    if len(points) <= count:
        return points
    points = points[np.argsort(_point_hashes(points))]
    places = points[:, :3] - points[:, :3].min(0)
    cells = (places * (CELLS / max(places.max(), 1e-20))).astype(np.int64) @ (CELLS + 1) ** np.arange(3)
    return points[np.argsort(rank_in_group(cells), kind="stable")[:count]]
