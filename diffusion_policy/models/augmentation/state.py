"""Displacing the robot in a training window, while the actions' targets stay where they are in the world.

A demonstrator is rarely off course, so the recordings do not show how to get back. Adding noise to the state, and not
to the targets, makes such a correction out of every window. The frames cannot follow, so this is only for training on
stored features, or without a camera.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.models.augmentation import Batch
from diffusion_policy.models.layers import Tensors, balanced_spread
from diffusion_policy.models.layers.poses import (
    Pose,
    joined_feature,
    read_rotation,
    rotation_matrices,
    rotation_vectors,
    starts_in_state,
    write_rotation,
)
from diffusion_policy.runtime.chunks import Feedback
from diffusion_policy.spec import Rotation, Spec

# MERGED Telling from their motions whether a hand carries an object.


LEAST_TRAVEL = 0.15
"""Motions are compared over a stretch in which a hand covers this fraction of its spread."""


def carried(objects: Tensor, hands: Tensor, stretches: np.ndarray) -> Tensor:
    """bool (rows, objects, hands), from positions (rows, objects, axes) and (rows, hands, axes) in the same units.

    An object is carried if it has moved as the hand has since the hand was last some way off, and will go on to, unless
    the hand goes nowhere else. So a grasp that has not lifted anything yet does not count, and a pause on the way does.
    """
    result = torch.zeros(*objects.shape[:2], hands.shape[1], dtype=torch.bool)
    rows = torch.from_numpy(np.concatenate([np.arange(start, stop) for start, stop in stretches]))
    for number, hand in enumerate(hands.unbind(1)):
        travel = LEAST_TRAVEL * hand[rows].std(0).norm()
        for start, stop in stretches.tolist():
            own, things = hand[start:stop], objects[start:stop]
            covered = torch.cat([torch.zeros(1), own.diff(dim=0).norm(dim=1).cumsum(0)])
            earlier = (torch.searchsorted(covered, covered - travel) - 1).clamp(min=0)
            moved = (own - own[earlier])[:, None]
            slipped = (things - things[earlier] - moved).norm(dim=-1)
            result[start:stop, :, number] = slipped < 0.5 * moved.norm(dim=-1)
    return result & (result.cumsum(-1) == 1)  # Of two hands that hold one object, the first carries it.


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


# MERGED Hiding which episode a state is from.


MOST_PEERS = 24
BAND_STEPS, THINNING = 512, 8
"""`warp` weighs at most so many matches for each step. They lie around the match of every eighth step."""
BLUR = "the blur of the state"
"""The name under which a batch's history holds what to add to the state."""
BLUR_SHARE = "the share of the blur that remains"
"""The name under which it holds that, (batch, 1), so that the encoder's own noise fades with the blur."""


@dataclass
class StateNoise:
    """Draws, for each window, a multiple of how two other episodes differ at the same stage of the task.

    They differ in where the objects lay, and agree in the hand's height and grip. So a blurred state still tells the
    stage, but only the camera tells where to go.
    """

    random: ClassVar[bool] = True
    states: Tensor
    """(rows, size), as their encoder scales them."""
    peers: Tensor
    """(rows, peers): the rows of some training episodes that are at the same stage."""
    now: int
    """A window's latest observed step."""
    share: float = 1.0

    @classmethod
    def aligned(cls, states: Tensor, steps: np.ndarray, tasks: list[tuple[np.ndarray, np.ndarray]], now: int) -> Self:
        """Stages are matched by warping time, among the whole episodes (count, 2) of each task.

        `steps` is (rows, size), in units that may be compared. A step of a correction is at the stage of its nearest.
        """
        tasks = [(whole, partial) if len(whole) else (partial, whole) for whole, partial in tasks]
        peers = np.zeros((len(steps), min(max(len(whole) for whole, _ in tasks), MOST_PEERS)), np.int64)
        for stretches, corrections in tasks:
            longest = steps[slice(*stretches[np.diff(stretches).argmax()])]
            paths = np.stack([start + warp(longest, steps[start:stop]) for start, stop in stretches], 1)
            chosen = paths[:, np.arange(peers.shape[1]) % len(stretches)]
            for (start, stop), path in zip(stretches, paths.T, strict=True):
                peers[start:stop] = chosen[np.searchsorted(path, np.arange(start, stop))]
            stride = -(-len(longest) // BAND_STEPS)
            for start, stop in corrections:
                gaps = torch.cdist(torch.from_numpy(steps[start:stop]), torch.from_numpy(longest[::stride]))
                peers[start:stop] = chosen[stride * gaps.argmin(1).numpy()]
        return cls(states, torch.from_numpy(peers), now)

    def faded(self, share: float) -> Self:
        return replace(self, share=share * self.share)

    def __call__(self, batch: Batch) -> None:
        count, home = len(batch.windows), batch.windows.device
        pairs = torch.randint(self.peers.shape[1], (count, 2), device=home)
        # The tables are copied to the device at the first update only.
        self.peers, self.states = self.peers.to(home), self.states.to(batch.actions.device)
        rows = self.peers[batch.windows[:, self.now, None], pairs][batch.mine]
        multiple = torch.randn(count, 1, device=batch.actions.device)[batch.mine]
        batch.history[BLUR_SHARE] = torch.full_like(multiple, self.share)
        batch.history[BLUR] = self.share * multiple * self.states[rows.to(self.states.device)].diff(dim=1)[:, 0]


def warp(longer: np.ndarray, shorter: np.ndarray) -> np.ndarray:
    """For each step of `longer`, the matching step of `shorter`. It goes from first to last, by 0, 1 or 2 at a time.

    This is dynamic time warping. Long episodes are matched only within a band around the match of thinned copies of
    them, so the time grows in proportion to their length.
    """
    width, firsts = min(len(shorter), BAND_STEPS), np.zeros(len(longer), np.int64)
    if width < len(shorter):
        coarse = THINNING * warp(longer[::THINNING], shorter[::THINNING])
        firsts = (coarse.repeat(THINNING)[: len(longer)] - width // 2).clip(0, len(shorter) - width)
    costs = np.full(2 + len(shorter), np.inf)
    before = np.lib.stride_tricks.sliding_window_view(costs, len(shorter))[::-1]  # After a move of 0, 1 and 2.
    costs[2], moves = 0, np.zeros((len(longer), width), np.int8)
    for row, (earlier, first) in enumerate(pairwise(firsts.tolist()), 1):
        band = slice(first, first + width)
        moves[row] = before[:, band].argmin(0)
        costs[2:][band] = before[:, band].min(0) + np.square(shorter[band] - longer[row]).sum(1)
        costs[2:][earlier:first] = np.inf  # The band has left these behind.
    path = np.full(len(longer), len(shorter) - 1)
    for row in range(len(longer) - 1, 0, -1):
        path[row - 1] = path[row] - moves[row, path[row] - firsts[row]]
    return path
