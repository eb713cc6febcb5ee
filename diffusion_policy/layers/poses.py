"""The robot's vectors as one state, and the positions and orientations within it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from diffusion_policy.layers.rotations import SixD
from diffusion_policy.spec import QUATERNIONS, ROTATION_SIZES, Feature, Rotation, Spec


@dataclass(frozen=True)
class Pose:
    """Three entries of a state that are a position, and the entries of the orientation that goes with it."""

    position: int
    rotation: Rotation

    @property
    def positions(self) -> slice:
        return slice(self.position, self.position + 3)

    @property
    def entries(self) -> list[int]:
        return [*range(self.position, self.position + 3), *range(self.rotation.start, self.rotation.entries.stop)]


def starts_in_state(spec: Spec, vectors: Iterable[str]) -> dict[str, int]:
    """Where each of `vectors` begins when they are joined in this order."""
    starts, size = {}, 0
    for name in vectors:
        starts[name], size = size, size + spec.observations[name].shape[0]
    return starts


def joined_feature(spec: Spec, vectors: Iterable[str]) -> Feature:
    """`vectors` as one feature, with all of their rotations."""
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
    """The inverse of `read_rotation`, in place. Of the ways to write it, it takes that nearest to what was there."""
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
