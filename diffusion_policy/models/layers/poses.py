"""Rotations and poses in torch: the 6D representation, their places in the robot's state, and changes of frame."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from diffusion_policy.errors import SettingsError
from diffusion_policy.models.layers import Tensors
from diffusion_policy.spec import QUATERNIONS, ROTATION_SIZES, Feature, Rotation, RotationKind, Spec

POSE_SIZE = 9
"""A pose tensor is (..., 9): a position, and then the x and y axes of its rotation, as `to_six` gives them."""


def to_six(rotation: Tensor, kind: RotationKind) -> Tensor:
    """Convert a quaternion, or an axis-angle or Euler angles in radians, to the 6D representation (..., 6).

    That is the first two columns of the matrix (Zhou et al., 2019), which never jump as the rotation turns.
    """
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
    """The inverse of `to_six`. Any six numbers give a unit quaternion with w >= 0, or angles of at most pi."""
    x_axis = functional.normalize(six[..., :3], dim=-1)
    z_axis = functional.normalize(torch.linalg.cross(x_axis, six[..., 3:]), dim=-1)
    (a, d, g), (b, e, h), (c, f, i) = (axis.unbind(-1) for axis in (x_axis, torch.linalg.cross(z_axis, x_axis), z_axis))
    if kind == "euler":
        # The roll is measured after undoing the yaw, so that the two agree even where the pitch is a right angle.
        yaw = torch.atan2(d, a)
        roll = torch.atan2(yaw.sin() * c - yaw.cos() * f, yaw.cos() * e - yaw.sin() * b)
        return torch.stack([roll, torch.atan2(-g, (a * a + d * d).sqrt()), yaw], -1)
    # Row i is proportional to the quaternion q times q[i]. The row with the largest |q[i]| is the most accurate.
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
    """Wrap `angles` into [rotation.lowest, rotation.lowest + rotation.period), the range of the demonstrations."""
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
    """Converts each rotation inside a vector to the 6D representation, and each angle to its cosine and sine.

    The other entries keep their order. A rotation that is already six numbers stays as it is.
    """

    def __init__(self, feature: Feature) -> None:
        self._pieces: list[tuple[int, int, Rotation | None]] = []
        """The vector's consecutive slices, each as (recorded size, expanded size, its rotation or None)."""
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


@dataclass(frozen=True)
class Pose:
    """Where a state holds a pose: the index of the first of three position entries, and the orientation's entries."""

    position: int
    rotation: Rotation

    @property
    def positions(self) -> slice:
        return slice(self.position, self.position + 3)

    @property
    def entries(self) -> list[int]:
        return [*range(self.position, self.position + 3), *range(self.rotation.start, self.rotation.entries.stop)]


def starts_in_state(spec: Spec, vectors: Iterable[str]) -> dict[str, int]:
    """The index at which each of `vectors` begins when they are concatenated in this order."""
    starts, size = {}, 0
    for name in vectors:
        starts[name], size = size, size + spec.observations[name].shape[0]
    return starts


def joined_feature(spec: Spec, vectors: Iterable[str]) -> Feature:
    """The feature that describes the concatenation of `vectors`, with all of their rotations."""
    starts = starts_in_state(spec, vectors)
    features = [(spec.observations[name], start) for name, start in starts.items()]
    rotations = (replace(each, start=start + each.start) for feature, start in features for each in feature.rotations)
    return Feature("vector", (sum(feature.shape[0] for feature, _ in features),), rotations=tuple(rotations))


def _six_d(rotation: Rotation) -> SixD:
    alone = replace(rotation, start=0, learnt=True)
    return SixD(Feature("vector", (ROTATION_SIZES[rotation.kind],), rotations=(alone,)))


def read_rotation(vectors: Tensor, rotation: Rotation) -> Tensor:
    """The matrices (..., 3, 3) of the rotation that `vectors` (..., size) hold."""
    x_axis, y_axis = _six_d(rotation).expand(vectors[..., rotation.entries]).split(3, -1)
    return torch.stack([x_axis, y_axis, torch.linalg.cross(x_axis, y_axis)], -1)


def write_rotation(vectors: Tensor, rotation: Rotation, matrices: Tensor) -> None:
    """The inverse of `read_rotation`, in place. Among equivalent values, it writes those nearest to the old ones."""
    old, new = vectors[..., rotation.entries], _six_d(rotation).shrink(matrices.mT[..., :2, :].flatten(-2))
    if rotation.kind == "euler":
        new = new + rotation.period * ((old - new) / rotation.period).round()
    elif rotation.kind in (*QUATERNIONS, "axis-angle"):
        twin = -new if rotation.kind in QUATERNIONS else new - rotation.period * functional.normalize(new, dim=-1)
        new = torch.where((twin - old).norm(dim=-1, keepdim=True) < (new - old).norm(dim=-1, keepdim=True), twin, new)
    vectors[..., rotation.entries] = new


def rotation_vectors(matrices: Tensor) -> Tensor:
    """The axis times the angle, (..., 3), of `matrices` (..., 3, 3) that turn by less than half a turn."""
    (a, b, c), (d, e, f), (g, h, i) = (row.unbind(-1) for row in matrices.unbind(-2))
    axes = torch.stack([h - f, c - g, d - b], -1)
    sines = axes.norm(dim=-1, keepdim=True).clamp(min=1e-9)
    return axes * (torch.atan2(sines, (a + e + i - 1)[..., None]) / sines)


def rotation_matrices(vectors: Tensor) -> Tensor:
    """The inverse of `rotation_vectors`."""
    return read_rotation(vectors, Rotation(0, "axis-angle"))


def require_poses(features: tuple[str, ...], spec: Spec) -> None:
    """Check that `features` name each gripper's position and then its axis-angle rotation."""
    shapes = {spec.observations[name].shape if name in spec.vectors else None for name in features}
    if len(features) % 2 or shapes != {(3,)}:
        raise SettingsError(
            f"{features} are not pairs of a position and a rotation, of 3 numbers each. Check the spec."
        )


def observed_poses(seen: Tensors, features: tuple[str, ...]) -> list[Tensor]:
    """Each gripper's pose, (batch, steps, 9), from the pairs of a position and a rotation that `features` name."""
    pairs = zip(features[::2], features[1::2], strict=True)
    return [torch.cat([seen[position], to_six(seen[rotation], "axis-angle")], -1) for position, rotation in pairs]


def into_frame(poses: Tensor, frame: Tensor) -> Tensor:
    # Sums of products, which mixed precision leaves alone: a matrix product would be rounded to millimetres.
    """Express `poses` (..., 9) relative to the pose `frame`: `inverse(T_frame) @ T`."""
    vectors = torch.cat([poses[..., :3] - frame[..., :3], poses[..., 3:]], -1).unflatten(-1, (3, 3))
    return (vectors.unsqueeze(-2) * _axes(frame)).sum(-1).flatten(-2)


def out_of_frame(poses: Tensor, frame: Tensor) -> Tensor:
    """The inverse of `into_frame`: `T_frame @ T`."""
    vectors = (poses.unflatten(-1, (3, 3)).unsqueeze(-1) * _axes(frame)).sum(-2).flatten(-2)
    return torch.cat([vectors[..., :3] + frame[..., :3], vectors[..., 3:]], -1)


def _axes(frame: Tensor) -> Tensor:
    """The x, y and z axes of the pose `frame`, as the rows of (..., 1, 3, 3)."""
    x, y = frame[..., 3:6], frame[..., 6:]
    return torch.stack([x, y, torch.linalg.cross(x, y)], -2).unsqueeze(-3)
