"""Displacing the robot in a training window, while the actions' targets stay where they are in the world.

A demonstrator is rarely off course, so the recordings do not show how to get back. Adding noise to the state, and not
to the targets, makes such a correction out of every window. The frames cannot follow, so this is only for training on
stored features, or without a camera.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.layers import Tensors
from diffusion_policy.layers.poses import (
    Pose,
    joined_feature,
    read_rotation,
    rotation_matrices,
    rotation_vectors,
    starts_in_state,
    write_rotation,
)
from diffusion_policy.layers.scaling import balanced_spread
from diffusion_policy.runtime.feedback import Feedback
from diffusion_policy.spec import Rotation, Spec
from diffusion_policy.transforms.base import Batch
from diffusion_policy.transforms.carrying import carried

MOST_ROWS, REWEIGHTINGS = 4000, 8
FOLLOWING_TOLERANCE = 0.2
"""An entry follows the displaced ones if they explain its usual change to within this fraction."""
CARRIED = "which hand carries which object"
"""The name under which a training batch holds that, as bool (windows, pairs)."""


@dataclass
class Displacement:
    random: ClassVar[bool] = True
    sizes: dict[str, int]
    """The size of each vector. Joined, they are the state."""
    mixing: Tensor
    """(displaced entries, state size): from standard normal numbers to a change of the state."""
    turns: dict[Rotation, float]
    """The standard deviation, in radians, by which each orientation is turned."""
    loads: list[tuple[Pose, Pose]]
    """Each pair of an object and a hand."""

    @classmethod
    def fitted(
        cls,
        spec: Spec,
        states: Tensor,
        stretches: np.ndarray,
        strength: float,
        feedback: Feedback | None,
        hands: Sequence[Pose] = (),
        objects: Sequence[Pose] = (),
    ) -> Self | None:
        """Displace what answers a position, or a step that is learnt as a target. None if nothing does.

        Each entry moves by about `strength` times its usual movement over the executed steps of a chunk.
        """
        starts, state = starts_in_state(spec, spec.vectors), joined_feature(spec, spec.vectors)
        answered = zip(spec.action.responses or (), spec.action.roles or (), strict=False)
        responses = [each for each, role in answered if each and role == "position" and each.index is not None]
        responses += [each.response for each in feedback.loops] if feedback else []
        answers = sorted({starts[each.feature] + (each.index or 0) for each in responses})
        steps = max(1, min(spec.action_horizon, int(np.diff(stretches).max()) - 1))
        rows = torch.from_numpy(np.concatenate([np.arange(start, stop - steps) for start, stop in stretches]))
        if not answers or not len(rows):
            return None
        rows = rows[:: 1 + len(rows) // MOST_ROWS]
        before, after = states[rows], states[rows + steps]
        turns = {
            each: strength * float(rotation_vectors(read_rotation(after, each) @ read_rotation(before, each).mT).std())
            for each in state.rotations
            if each.start in answers and each.kind != "angle"
        }
        moved = [index for index in answers if not state.rotation_at(index)]
        following = _following(states[rows + 1] - before, moved)
        following[:, [index for pose in objects for index in pose.entries]] = 0
        following[:, [index for index in range(state.shape[0]) if state.rotation_at(index)]] = 0
        mixing = strength * (after - before)[:, moved].square().mean(0).sqrt()[:, None] * following
        sizes = {name: spec.observations[name].shape[0] for name in spec.vectors}
        return cls(sizes, mixing, turns, [(each, hand) for each in objects for hand in hands])

    def columns(self, vectors: Tensors, stretches: np.ndarray) -> Tensors:
        """What a batch has to hold for its latest step, from each vector (rows, size)."""
        if not self.loads:
            return {}
        states = torch.cat([vectors[name] for name in self.sizes], -1)
        objects, hands = (dict.fromkeys(each) for each in zip(*self.loads, strict=True))
        things, holders = (torch.stack([states[:, pose.positions] for pose in each], 1) for each in (objects, hands))
        return {CARRIED: carried(things, holders, stretches).flatten(1)}

    def __call__(self, batch: Batch) -> None:
        count, device = len(batch.windows), batch.actions.device
        self.mixing = self.mixing.to(device)
        noise = torch.randn(count, 1, len(self.mixing) + 3 * len(self.turns), device=device)
        noise = (2 * torch.rand(count, 1, 1, device=device) * noise)[batch.mine]
        shifts, *angles = noise.split([len(self.mixing), *[3] * len(self.turns)], -1)
        recorded = torch.cat([batch.history[name] for name in self.sizes], -1)
        states, turned = recorded + shifts @ self.mixing, {}
        for (rotation, spread), angle in zip(self.turns.items(), angles, strict=True):
            turned[rotation] = rotation_matrices(spread * angle)
            write_rotation(states, rotation, turned[rotation] @ read_rotation(recorded, rotation))
        for pair, (load, hand) in enumerate(self.loads):
            along, lever = states.clone(), recorded[..., load.positions] - recorded[..., hand.positions]
            if (turn := turned.get(hand.rotation)) is not None:
                lever = (turn * lever[..., None, :]).sum(-1)
                write_rotation(along, load.rotation, turn @ read_rotation(recorded, load.rotation))
            along[..., load.positions] = states[..., hand.positions] + lever
            states = torch.where(batch.history[CARRIED][:, pair, None, None], along, states)
        batch.history.update(zip(self.sizes, states.split([*self.sizes.values()], -1), strict=True))


def _following(changes: Tensor, moved: list[int]) -> Tensor:
    """(moved, size): how each entry changes with each moved one, as a finger tip does with its hand, or else zero.

    The fit is by least absolute error, so the few steps in which the fingers open or close do not count.
    """
    following = torch.zeros(len(moved), changes.shape[1])
    spread = balanced_spread(changes).double()
    scaled = changes.double() / spread
    causes = scaled[:, moved]
    for index, effect in enumerate(scaled.T if moved else ()):
        weights = torch.ones_like(effect)
        for _ in range(REWEIGHTINGS):
            weighted = causes.T * weights
            slopes = torch.linalg.solve(
                weighted @ causes + 1e-6 * len(effect) * torch.eye(len(moved)), weighted @ effect
            )
            errors = (effect - causes @ slopes).abs()
            weights = 1 / errors.clamp(min=1e-3)
        if errors.median() < FOLLOWING_TOLERANCE * effect.abs().median():
            following[:, index] = slopes * spread[index] / spread[moved]
    following[:, moved] = torch.eye(len(moved))
    return following
