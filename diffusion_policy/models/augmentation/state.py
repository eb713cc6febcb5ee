"""Two augmentations of the robot's state: displacement to teach recovery, and noise to prevent memorising episodes."""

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

CARRIED = "carried_by_hand"
"""The batch key of whether each hand carries each object, as bool (batch, pairs)."""
STATE_NOISE, STATE_NOISE_SCALE = "state_noise", "state_noise_scale"
"""The batch keys of the noise to add to the state, (batch, size), and of `StateNoise.scale`, (batch, 1)."""
MAX_FIT_ROWS, REWEIGHTINGS, MAX_PEERS = 4000, 8, 24
COUPLING_TOLERANCE = 0.2
"""A state entry is displaced along with others if its median regression residual on them is under this fraction of its
median change."""
MIN_TRAVEL = 0.15
"""Carrying is detected over a hand path of this length, as a fraction of the hand position's standard deviation."""
BAND_STEPS, THINNING = 512, 8
"""Time warping compares each step with at most `BAND_STEPS` others, around the match of every eighth step."""


@dataclass
class Displacement:
    """Moves the robot off course in a training window, while the actions' targets stay where they are in the world.

    A demonstrator is rarely off course, so the recordings do not show how to get back. This makes a correction out of
    every window. The frames cannot follow, so it is only for training on stored features, or without a camera. Each
    window draws u ~ U(0, 2) and standard normal z and w, once for all of its observed steps:

        s' = s + u z M                      the state s (batch, obs_horizon, size), with M = `mixing`
        R' = D R,  D = exp(u sigma w)       each orientation R, with its sigma in `rotation_stds`
        p' = h' + D (p - h),  Q' = D Q      the pose (p, Q) of an object that the hand at h carries
    """

    random: ClassVar[bool] = True
    sizes: dict[str, int]
    """The size of each observed vector. The state is their concatenation."""
    mixing: Tensor
    """(displaced entries, state size): maps standard normal numbers to a change of the state."""
    rotation_stds: dict[Rotation, float]
    """The standard deviation, in radians, by which each orientation is turned."""
    object_hand_pairs: list[tuple[Pose, Pose]]
    """Every combination of an object's pose and a hand's pose."""

    @classmethod
    def fitted(
        cls,
        spec: Spec,
        states: Tensor,
        segments: np.ndarray,
        strength: float,
        feedback: Feedback | None,
        hands: Sequence[Pose] = (),
        objects: Sequence[Pose] = (),
    ) -> Self | None:
        """Fit to `states` (rows, size), within `segments` (count, 2). Returns None if no entry can be displaced.

        A state entry is displaced if it tracks a position command, or a delta action that the `targets` codec encodes.
        It moves by about `strength` times its typical movement over the executed steps of a chunk.
        """
        starts, state = starts_in_state(spec, spec.vectors), joined_feature(spec, spec.vectors)
        entries = zip(spec.action.responses or (), spec.action.roles or (), strict=False)
        responses = [each for each, role in entries if each and role == "position" and each.index is not None]
        responses += [each.response for each in feedback.loops] if feedback else []
        tracking = sorted({starts[each.feature] + (each.index or 0) for each in responses})
        steps = max(1, min(spec.action_horizon, int(np.diff(segments).max()) - 1))
        rows = torch.from_numpy(np.concatenate([np.arange(start, stop - steps) for start, stop in segments]))
        if not tracking or not len(rows):
            return None
        rows = rows[:: 1 + len(rows) // MAX_FIT_ROWS]
        before, after = states[rows], states[rows + steps]
        rotation_stds = {
            each: strength * float(rotation_vectors(read_rotation(after, each) @ read_rotation(before, each).mT).std())
            for each in state.rotations
            if each.start in tracking and each.kind != "angle"
        }
        moved = [index for index in tracking if not state.rotation_at(index)]
        coupling = _coupling(states[rows + 1] - before, moved)
        coupling[:, [index for pose in objects for index in pose.entries]] = 0
        coupling[:, [index for index in range(state.shape[0]) if state.rotation_at(index)]] = 0
        mixing = strength * (after - before)[:, moved].square().mean(0).sqrt()[:, None] * coupling
        sizes = {name: spec.observations[name].shape[0] for name in spec.vectors}
        return cls(sizes, mixing, rotation_stds, [(each, hand) for each in objects for hand in hands])

    def columns(self, vectors: Tensors, segments: np.ndarray) -> Tensors:
        """Compute the batch's `CARRIED` column from `vectors`, name -> (rows, size). Empty without objects."""
        if not self.object_hand_pairs:
            return {}
        states = torch.cat([vectors[name] for name in self.sizes], -1)
        poses = (dict.fromkeys(each) for each in zip(*self.object_hand_pairs, strict=True))
        objects, hands = (torch.stack([states[:, pose.positions] for pose in each], 1) for each in poses)
        return {CARRIED: carried(objects, hands, segments).flatten(1)}

    def __call__(self, batch: Batch) -> None:
        count, device = len(batch.windows), batch.actions.device
        self.mixing = self.mixing.to(device)
        noise = torch.randn(count, 1, len(self.mixing) + 3 * len(self.rotation_stds), device=device)
        noise = (2 * torch.rand(count, 1, 1, device=device) * noise)[batch.mine]
        shifts, *angles = noise.split([len(self.mixing), *[3] * len(self.rotation_stds)], -1)
        recorded = torch.cat([batch.history[name] for name in self.sizes], -1)
        states, turned = recorded + shifts @ self.mixing, {}
        for (rotation, std), angle in zip(self.rotation_stds.items(), angles, strict=True):
            turned[rotation] = rotation_matrices(std * angle)
            write_rotation(states, rotation, turned[rotation] @ read_rotation(recorded, rotation))
        for pair, (held, hand) in enumerate(self.object_hand_pairs):
            with_object, lever = states.clone(), recorded[..., held.positions] - recorded[..., hand.positions]
            if (turn := turned.get(hand.rotation)) is not None:
                lever = (turn * lever[..., None, :]).sum(-1)
                write_rotation(with_object, held.rotation, turn @ read_rotation(recorded, held.rotation))
            with_object[..., held.positions] = states[..., hand.positions] + lever
            states = torch.where(batch.history[CARRIED][:, pair, None, None], with_object, states)
        batch.history.update(zip(self.sizes, states.split([*self.sizes.values()], -1), strict=True))


def carried(objects: Tensor, hands: Tensor, segments: np.ndarray) -> Tensor:
    """Whether each hand carries each object, as bool (rows, objects, hands).

    `objects` (rows, objects, axes) and `hands` (rows, hands, axes) are positions in the same units. An object is
    carried if it has moved with the hand since the hand was last some way off. So a grasp that has not lifted anything
    yet does not count, and a pause on the way does.
    """
    result = torch.zeros(*objects.shape[:2], hands.shape[1], dtype=torch.bool)
    rows = torch.from_numpy(np.concatenate([np.arange(start, stop) for start, stop in segments]))
    for number, hand in enumerate(hands.unbind(1)):
        travel = MIN_TRAVEL * hand[rows].std(0).norm()
        for start, stop in segments.tolist():
            hand_path, object_paths = hand[start:stop], objects[start:stop]
            covered = torch.cat([torch.zeros(1), hand_path.diff(dim=0).norm(dim=1).cumsum(0)])
            earlier = (torch.searchsorted(covered, covered - travel) - 1).clamp(min=0)
            moved = (hand_path - hand_path[earlier])[:, None]
            slipped = (object_paths - object_paths[earlier] - moved).norm(dim=-1)
            result[start:stop, :, number] = slipped < 0.5 * moved.norm(dim=-1)
    return result & (result.cumsum(-1) == 1)  # If two hands hold one object, the first carries it.


def _coupling(changes: Tensor, moved: list[int]) -> Tensor:
    """Regress every state entry's one-step `changes` (rows, size) on the `moved` entries'. Return (moved, size).

    A finger tip moves with its hand, for example. An entry that the moved ones do not explain gets zeros. The fit is by
    least absolute error, so the few steps in which the fingers open or close do not count.
    """
    coupling = torch.zeros(len(moved), changes.shape[1])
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
        if errors.median() < COUPLING_TOLERANCE * effect.abs().median():
            coupling[:, index] = slopes * spread[index] / spread[moved]
    coupling[:, moved] = torch.eye(len(moved))
    return coupling


@dataclass
class StateNoise:
    """Noise that hides which episode a state is from, so that the policy has to use its cameras.

    Each window draws z ~ N(0, 1) and two episodes i and j, whose states s_i and s_j are at the window's task stage:

        noise = scale z (s_j - s_i)         (batch, size), which the encoder adds to every observed step

    Episodes differ in where the objects lay, and agree in the hand's height and grip. So a noisy state still tells the
    stage, but only the camera tells where to go.
    """

    random: ClassVar[bool] = True
    states: Tensor
    """(rows, size): the recorded states, as their encoder scales them."""
    peers: Tensor
    """(rows, peers): for each row, the rows of some training episodes that are at the same stage."""
    now: int
    """The index of the latest observed step within a window."""
    scale: float = 1.0
    """The factor on this noise, and on the independent Gaussian noise that the `Proprioception` encoder adds."""

    @classmethod
    def aligned(cls, states: Tensor, steps: np.ndarray, tasks: list[tuple[np.ndarray, np.ndarray]], now: int) -> Self:
        """Build the noise, with `peers` from dynamic time warping of `steps` (rows, size), in comparable units.

        `tasks` holds each task's whole episodes and its corrections, as row spans (count, 2). Only whole episodes are
        warped. A step of a correction takes the stage of the nearest step in the task's longest episode.
        """
        tasks = [(whole, partial) if len(whole) else (partial, whole) for whole, partial in tasks]
        peers = np.zeros((len(steps), min(max(len(whole) for whole, _ in tasks), MAX_PEERS)), np.int64)
        for segments, corrections in tasks:
            longest = steps[slice(*segments[np.diff(segments).argmax()])]
            paths = np.stack([start + time_warp(longest, steps[start:stop]) for start, stop in segments], 1)
            chosen = paths[:, np.arange(peers.shape[1]) % len(segments)]
            for (start, stop), path in zip(segments, paths.T, strict=True):
                peers[start:stop] = chosen[np.searchsorted(path, np.arange(start, stop))]
            stride = -(-len(longest) // BAND_STEPS)
            for start, stop in corrections:
                gaps = torch.cdist(torch.from_numpy(steps[start:stop]), torch.from_numpy(longest[::stride]))
                peers[start:stop] = chosen[stride * gaps.argmin(1).numpy()]
        return cls(states, torch.from_numpy(peers), now)

    def faded(self, scale: float) -> Self:
        return replace(self, scale=scale * self.scale)

    def __call__(self, batch: Batch) -> None:
        count, device = len(batch.windows), batch.windows.device
        pairs = torch.randint(self.peers.shape[1], (count, 2), device=device)
        # The tables are copied to the device at the first update only.
        self.peers, self.states = self.peers.to(device), self.states.to(batch.actions.device)
        rows = self.peers[batch.windows[:, self.now, None], pairs][batch.mine]
        multiple = torch.randn(count, 1, device=batch.actions.device)[batch.mine]
        batch.history[STATE_NOISE_SCALE] = torch.full_like(multiple, self.scale)
        batch.history[STATE_NOISE] = self.scale * multiple * self.states[rows.to(self.states.device)].diff(dim=1)[:, 0]


def time_warp(longer: np.ndarray, shorter: np.ndarray) -> np.ndarray:
    """Dynamic time warping: for each step of `longer` (steps, size), the index of the matching step of `shorter`.

    The match goes from the first step to the last, by 0, 1 or 2 at a time. Long episodes are matched only within a band
    around the match of thinned copies of them, so the time grows in proportion to their length.
    """
    width, firsts = min(len(shorter), BAND_STEPS), np.zeros(len(longer), np.int64)
    if width < len(shorter):
        coarse = THINNING * time_warp(longer[::THINNING], shorter[::THINNING])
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
