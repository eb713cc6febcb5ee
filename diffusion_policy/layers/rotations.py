"""Rotations as the first two columns of their matrix (Zhou et al., 2019), which never jump as the rotation turns."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from diffusion_policy.spec import QUATERNIONS, ROTATION_SIZES, Feature, Rotation, RotationKind


def to_six(rotation: Tensor, kind: RotationKind) -> Tensor:
    """From a quaternion, or from an axis-angle or Euler angles in radians."""
    if kind == "euler":
        (cx, cy, cz), (sx, sy, sz) = rotation.cos().unbind(-1), rotation.sin().unbind(-1)
        return torch.stack([cz * cy, sz * cy, -sy, cz * sy * sx - sz * cx, sz * sy * sx + cz * cx, cy * sx], -1)
    if kind == "axis-angle":
        half = rotation.norm(dim=-1, keepdim=True) / 2
        rotation = torch.cat([half.cos(), rotation * half.sin() / (2 * half).clamp(min=1e-12)], -1)
    w, x, y, z = functional.normalize(rotation.roll(1, -1) if kind == "xyzw" else rotation, dim=-1).unbind(-1)
    first = [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)]
    return torch.stack([*first, 2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)], -1)


def from_six(six: Tensor, kind: RotationKind) -> Tensor:
    """Any six numbers give a rotation: a unit quaternion with w >= 0, or angles of at most pi."""
    x_axis = functional.normalize(six[..., :3], dim=-1)
    z_axis = functional.normalize(torch.linalg.cross(x_axis, six[..., 3:]), dim=-1)
    (a, d, g), (b, e, h), (c, f, i) = (axis.unbind(-1) for axis in (x_axis, torch.linalg.cross(z_axis, x_axis), z_axis))
    if kind == "euler":
        # The roll is measured after undoing the yaw, so that the two agree even where the pitch is a right angle.
        yaw = torch.atan2(d, a)
        roll = torch.atan2(yaw.sin() * c - yaw.cos() * f, yaw.cos() * e - yaw.sin() * b)
        return torch.stack([roll, torch.atan2(-g, (a * a + d * d).sqrt()), yaw], -1)
    # Each row is the quaternion times one of its entries. That with the largest entry is the accurate one.
    rows = [
        [1 + a + e + i, h - f, c - g, d - b],
        [h - f, 1 + a - e - i, b + d, c + g],
        [c - g, b + d, 1 - a + e - i, f + h],
        [d - b, c + g, f + h, 1 - a - e + i],
    ]
    largest = torch.stack([row[index] for index, row in enumerate(rows)], -1).argmax(-1)
    products = torch.stack([torch.stack(row, -1) for row in rows], -2)
    # Not take_along_dim, which an export ties to one batch size.
    row = products.gather(-2, largest[..., None, None].expand(*largest.shape, 1, 4))[..., 0, :]
    quaternion = functional.normalize(row, dim=-1)
    quaternion = torch.where(quaternion[..., :1] < 0, -quaternion, quaternion)
    if kind != "axis-angle":
        return quaternion.roll(-1, -1) if kind == "xyzw" else quaternion
    sine = quaternion[..., 1:].norm(dim=-1, keepdim=True)
    return quaternion[..., 1:] * 2 * torch.atan2(sine, quaternion[..., :1]) / sine.clamp(min=1e-12)


def wrapped(angles: Tensor, rotation: Rotation) -> Tensor:
    """The same angles, written as the demonstrations write them."""
    return angles - rotation.period * ((angles - rotation.lowest) / rotation.period).floor()


def _expanded(values: Tensor, rotation: Rotation) -> Tensor:
    if rotation.kind in QUATERNIONS:
        return to_six(values, rotation.kind)
    radians = values * (math.tau / rotation.period)
    if rotation.kind == "angle":
        return torch.cat([radians.cos(), radians.sin()], -1)
    return to_six(radians, rotation.kind)


def _shrunk(wide: Tensor, rotation: Rotation) -> Tensor:
    if rotation.kind in QUATERNIONS:
        return from_six(wide, rotation.kind)
    radians = torch.atan2(wide[..., 1:], wide[..., :1]) if rotation.kind == "angle" else from_six(wide, rotation.kind)
    values = radians * (rotation.period / math.tau)
    return values if rotation.kind == "axis-angle" else wrapped(values, rotation)


class SixD:
    """Expands each rotation inside a vector to six numbers, and each angle to its cosine and sine.

    The other entries keep their order. A rotation that is already six numbers stays as it is.
    """

    def __init__(self, feature: Feature) -> None:
        self._pieces: list[tuple[int, int, Rotation | None]] = []
        """Each piece's raw size, its expanded size and its rotation."""
        done = 0
        for rotation in sorted(feature.rotations, key=lambda rotation: rotation.start):
            if rotation.learnt and (size := ROTATION_SIZES[rotation.kind]) < 6:
                self._pieces.append((rotation.start - done, rotation.start - done, None))
                self._pieces.append((size, 2 if rotation.kind == "angle" else 6, rotation))
                done = rotation.entries.stop
        self._pieces.append((feature.shape[0] - done, feature.shape[0] - done, None))
        self.size = sum(wide for _, wide, _ in self._pieces)

    def expand(self, raw: Tensor) -> Tensor:
        if len(self._pieces) == 1:
            return raw
        pieces = zip(raw.split([size for size, _, _ in self._pieces], -1), self._pieces, strict=True)
        return torch.cat([_expanded(piece, each) if each else piece for piece, (*_, each) in pieces], -1)

    def shrink(self, wide: Tensor) -> Tensor:
        if len(self._pieces) == 1:
            return wide
        pieces = zip(wide.split([size for _, size, _ in self._pieces], -1), self._pieces, strict=True)
        return torch.cat([_shrunk(piece, each) if each else piece for piece, (*_, each) in pieces], -1)
