"""Arithmetic on vectors that hold rotations, which lie on a sphere or a circle and can be written in several ways.

All functions take any leading axes. Quaternions that are passed between them have w first.
"""

import math

import numpy as np

from diffusion_policy.spec import QUATERNIONS, Feature, Rotation

SAME_ORIENTATION = 0.15
"""An orientation that typically lies within this many radians of an observed one is in the same frame."""
INTERLEAVED = [0, 2, 4, 1, 3, 5]
"""The indices that reorder a row-major 3 x 2 matrix into its first column and then its second."""


def difference(feature: Feature, to: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """`to - origin`, the short way round. A 3-D rotation gives a rotation vector in radians, padded with zeros."""
    gap = to - origin
    for each in feature.rotations:
        if each.kind == "angle":
            gap[..., each.start] -= each.period * np.round(gap[..., each.start] / each.period)
            continue
        first, second = (quaternion(values[..., each.entries], each) for values in (to, origin))
        gap[..., each.entries] = 0
        gap[..., each.start : each.start + 3] = turn(first, second)
    return gap


def distance(feature: Feature, to: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The size of each entry's `difference`. Every entry of a 3-D rotation holds the angle of its turn."""
    gap = np.abs(difference(feature, to, origin))
    for each in feature.rotations:
        gap[..., each.entries] = np.linalg.norm(gap[..., each.entries], axis=-1, keepdims=True)
    return gap


def shifted(feature: Feature, origin: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """`origin + gap`, where `gap` is a `difference` or a fraction of one."""
    total = origin + gap
    for each in feature.rotations:
        if each.kind == "angle":
            total[..., each.entries] = wrapped(total[..., each.entries], each)
            continue
        step = quaternion(gap[..., each.start : each.start + 3], Rotation(0, "axis-angle"))
        total[..., each.entries] = from_quaternion(_product(step, quaternion(origin[..., each.entries], each)), each)
    return total


def normalised(feature: Feature, values: np.ndarray) -> np.ndarray:
    """Make rotations valid: unit quaternions (the identity for a zero one), orthonormal axes and wrapped angles."""
    values = values.copy()
    for each in feature.rotations:
        own = values[..., each.entries]
        if each.kind in QUATERNIONS:
            length = np.linalg.norm(own, axis=-1, keepdims=True)
            own[:] = np.where(length > 1e-6, own / np.maximum(length, 1e-6), np.eye(4)[each.kind.index("w")])
        elif each.kind in ("angle", "euler"):
            own[:] = wrapped(own, each)
        elif each.kind != "axis-angle":
            own[:] = from_quaternion(quaternion(own, each), each)
    return values


def wrapped(angles: np.ndarray, rotation: Rotation) -> np.ndarray:
    """Wrap `angles` into the demonstrations' interval, which is one period from `rotation.lowest`."""
    return angles - rotation.period * np.floor((angles - rotation.lowest) / rotation.period)


def nearest_form(values: np.ndarray, other: np.ndarray, rotation: Rotation) -> np.ndarray:
    """The equivalent of the rotation `values` (by sign or whole turns) nearest to `other`. Angles are not wrapped."""
    if rotation.kind in QUATERNIONS:
        return np.where((values * other).sum(-1, keepdims=True) < 0, -values, values)
    if rotation.kind == "axis-angle":
        axis = _unit(values)
        turns = np.round(((other - values) * axis).sum(-1, keepdims=True) / rotation.period)
        return values + axis * rotation.period * turns
    if rotation.kind in ("angle", "euler"):
        return values + rotation.period * np.round((other - values) / rotation.period)
    return values


def aligned(feature: Feature, values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`values` with each rotation in the form that is nearest to `others`, ready to subtract."""
    values = np.array(np.broadcast_to(values, others.shape))
    for each in feature.rotations:
        values[..., each.entries] = nearest_form(values[..., each.entries], others[..., each.entries], each)
    return values


def as_recorded(feature: Feature, values: np.ndarray) -> np.ndarray:
    """`values` with each quaternion and axis-angle in the form that lies in the recorded range, or nearest to it."""
    if not (feature.rotations and feature.low and feature.high):
        return values
    low, high = np.array([feature.low, feature.high], values.dtype)
    values, central = values.copy(), aligned(feature, values, np.broadcast_to((low + high) / 2, values.shape))
    for each in (each for each in feature.rotations if each.kind in (*QUATERNIONS, "axis-angle")):
        own, other = values[..., each.entries], central[..., each.entries]
        ends = low[each.entries], high[each.entries]
        outside = [np.abs(form - form.clip(*ends)).sum(-1, keepdims=True) for form in (own, other)]
        own[:] = np.where(outside[1] < outside[0], other, own)
    return values


def turn(to: np.ndarray, origin: np.ndarray, *, in_body: bool = False) -> np.ndarray:
    """The shortest rotation vector from one quaternion to another, in the world's frame or in the body's."""
    inverse = origin * [1, -1, -1, -1]
    step = _product(inverse, to) if in_body else _product(to, inverse)
    return _vector(np.where(step[..., :1] < 0, -step, step))


def quaternion(values: np.ndarray, rotation: Rotation) -> np.ndarray:
    """Convert the entries (..., size) of a 3-D rotation of any kind to a quaternion (..., 4)."""
    if rotation.kind in QUATERNIONS:
        return np.roll(values, rotation.kind == "xyzw", -1)
    if rotation.kind in ("6d", "6d-interleaved"):
        return _from_axes(values if rotation.kind == "6d" else values[..., INTERLEAVED])
    halves = values * (math.pi / rotation.period)
    if rotation.kind == "euler":
        cosines, sines = np.cos(halves), np.sin(halves)
        roll, pitch, yaw = (np.concatenate([cosines[..., [at]], sines * np.eye(3)[at]], -1) for at in range(3))
        return _product(yaw, _product(pitch, roll))
    half = np.linalg.norm(halves, axis=-1, keepdims=True)
    return np.concatenate([np.cos(half), halves * np.sinc(half / math.pi)], -1)


def from_quaternion(turned: np.ndarray, rotation: Rotation) -> np.ndarray:
    """Convert a quaternion (..., 4) to the entries of `rotation`. It is the inverse of `quaternion`."""
    if rotation.kind in QUATERNIONS:
        return np.roll(turned, -(rotation.kind == "xyzw"), -1)
    if rotation.kind == "axis-angle":
        return _vector(turned) * (rotation.period / math.tau)
    w, x, y, z = np.moveaxis(_unit(turned), -1, 0)
    if rotation.kind == "euler":
        # Half the sum and half the difference of yaw and roll. One stays exact where the pitch is a right angle.
        total, gap = np.arctan2(z + x, w - y), np.arctan2(z - x, w + y)
        pitch = 2 * np.arctan2(np.hypot(w + y, z - x), np.hypot(w - y, z + x)) - math.pi / 2
        return wrapped(np.stack([total - gap, pitch, total + gap], -1) * (rotation.period / math.tau), rotation)
    first = [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)]
    axes = np.stack([*first, 2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)], -1)
    return axes if rotation.kind == "6d" else axes[..., np.argsort(INTERLEAVED)]


def _from_axes(six: np.ndarray) -> np.ndarray:
    x_axis = _unit(six[..., :3])
    z_axis = _unit(np.cross(x_axis, six[..., 3:]))
    (a, d, g), (b, e, h), (c, f, i) = (np.moveaxis(axis, -1, 0) for axis in (x_axis, np.cross(z_axis, x_axis), z_axis))
    # Each row is the quaternion times one of its entries. The row of the largest entry is the accurate one.
    rows = [
        [1 + a + e + i, h - f, c - g, d - b],
        [h - f, 1 + a - e - i, b + d, c + g],
        [c - g, b + d, 1 - a + e - i, f + h],
        [d - b, c + g, f + h, 1 - a - e + i],
    ]
    products = np.moveaxis(np.array(rows), (0, 1), (-2, -1))
    largest = products.diagonal(axis1=-2, axis2=-1).argmax(-1)
    return _unit(np.take_along_axis(products, largest[..., None, None], -2)[..., 0, :])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _vector(turned: np.ndarray) -> np.ndarray:
    sine = np.linalg.norm(turned[..., 1:], axis=-1, keepdims=True)
    return turned[..., 1:] * 2 * np.arctan2(sine, turned[..., :1]) / np.maximum(sine, 1e-12)


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    a, u, b, v = first[..., :1], first[..., 1:], second[..., :1], second[..., 1:]
    return np.concatenate([a * b - (u * v).sum(-1, keepdims=True), a * v + b * u + np.cross(u, v)], -1)
