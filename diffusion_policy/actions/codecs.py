"""The built-in action codecs. Each converts a chunk of actions (batch, steps, size) for the denoiser, and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Literal, Self

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn import functional

from diffusion_policy.actions.base import Codec, CodecConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.augmentation import path_key
from diffusion_policy.models.layers import MinMax, Tensors, full_precision
from diffusion_policy.models.layers.poses import (
    POSE_SIZE,
    SixD,
    into_frame,
    observed_poses,
    out_of_frame,
    read_rotation,
    require_poses,
    rotation_vectors,
    wrapped,
)
from diffusion_policy.runtime.chunks import Feedback
from diffusion_policy.spec import Spec


@dataclass(frozen=True, kw_only=True)
class ScaleConfig(CodecConfig):
    kind: str = "scale"
    by: Literal["range", "spread"] | Annotated[float, Meta(gt=0)] = "range"
    """How actions are normalised. "range" maps each entry's range to [-1, 1]. "spread" maps its mean +- one standard
    deviation to [-1, 1], which suits the long tails of offsets. A number divides all entries alike, which preserves
    directions."""

    def build(self, spec: Spec, size: int) -> Codec:
        return Scale(self.by, size)


class Scale(Codec):
    def __init__(self, by: str | float, size: int) -> None:
        super().__init__()
        self.by, self.scaling = by, MinMax(size)

    def fit(self, actions: Tensor) -> None:
        if isinstance(self.by, str):
            (self.scaling.fit if self.by == "range" else self.scaling.fit_spread)(actions.flatten(0, 1).numpy())
        else:
            self.scaling.half_range.fill_(self.by)

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return self.scaling(actions)

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return self.scaling.inverse(actions)


@dataclass(frozen=True, kw_only=True)
class OffsetsConfig(CodecConfig):
    """Learn position targets as offsets from the latest observation o of `feature`: y_t = a_t - o[start:stop].

    The same origin is subtracted from the leading stop - start entries at every step t, except from `skipped` entries
    and 3-D rotations. Decoding adds it back and wraps any angles.
    """

    kind: str = "offsets"
    feature: str
    start: int
    stop: int
    skipped: tuple[int, ...] = ()
    """Entries of the action that stay as they are, such as a gripper between two arms."""

    def build(self, spec: Spec, size: int) -> Codec:
        known = spec.observations[self.feature].shape[0] if self.feature in spec.vectors else 0
        if not 0 <= self.start < self.stop <= min(known, self.start + size) or set(self.skipped) - set(range(size)):
            raise SettingsError(f"{self.feature} has no entries {self.start} to {self.stop} to offset. Check the spec.")
        return Offsets(self, spec)

    def covers(self, spec: Spec) -> bool:
        """Whether every entry of the action is learnt as an offset, so that all zeros mean holding still."""
        return self.stop - self.start == spec.action_size and not (spec.action.rotations or self.skipped)


class Offsets(Codec):
    mask: Tensor

    def __init__(self, config: OffsetsConfig, spec: Spec) -> None:
        super().__init__()
        self.name, self.entries, self.whole = config.feature, slice(config.start, config.stop), config.covers(spec)
        mask = torch.ones(spec.action_size)
        mask[list(config.skipped)] = 0
        # Subtracting the entries of two 3-D rotations gives no rotation, whereas subtracting angles gives an angle.
        for rotation in spec.action.rotations:
            if rotation.learnt and rotation.kind != "angle":
                mask[rotation.entries] = 0
        self.angles = [each for each in spec.action.rotations if each.learnt and each.kind == "angle"]
        self.register_buffer("mask", mask, persistent=False)

    def _origin(self, seen: Tensors) -> Tensor:
        origin = seen[self.name][:, -1:, self.entries]
        return origin if self.whole else functional.pad(origin, (0, len(self.mask) - origin.shape[-1])) * self.mask

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return actions - self._origin(seen)

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        actions = actions + self._origin(seen)
        for each in self.angles:
            before, after = actions[..., : each.start], actions[..., each.start + 1 :]
            actions = torch.cat([before, wrapped(actions[..., each.entries], each), after], -1)
        return actions


@dataclass(frozen=True, kw_only=True)
class RotationsConfig(CodecConfig):
    """Learn each of the action's 3-D rotations in the 6D representation, and each angle as its cosine and sine."""

    kind: str = "rotations"

    def build(self, spec: Spec, size: int) -> Codec:
        return Rotations(spec)

    def added_size(self, spec: Spec) -> int:
        return SixD(spec.action).size - spec.action_size


class Rotations(Codec):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.six_d = SixD(spec.action)

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return self.six_d.expand(actions)

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return self.six_d.shrink(actions)


@dataclass(frozen=True, kw_only=True)
class GripperFrameConfig(CodecConfig):
    """Learn target poses relative to each gripper's latest pose (UMI, Chi et al., 2024). List it after `rotations`."""

    kind: str = "gripper-frame"
    features: tuple[str, ...]
    """The names of each gripper's observed position and then its axis-angle rotation."""
    starts: tuple[int, ...]
    """The index at which each gripper's pose begins in the action, after rotations are converted to 6D."""

    def build(self, spec: Spec, size: int) -> Codec:
        require_poses(self.features, spec)
        apart = all(start + POSE_SIZE <= then for start, then in pairwise([-POSE_SIZE, *self.starts, size]))
        if not apart or 2 * len(self.starts) != len(self.features):
            raise SettingsError(f"An action of {size} numbers has no poses at {self.starts}. Check the spec.")
        return GripperFrame(self)


class GripperFrame(Codec):
    def __init__(self, config: GripperFrameConfig) -> None:
        super().__init__()
        self.features, self.starts = config.features, config.starts

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return self._transformed(actions, seen, into_frame)

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return self._transformed(actions, seen, out_of_frame)

    def _transformed(self, actions: Tensor, seen: Tensors, transform: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        pieces, done = [], 0
        for start, poses in zip(self.starts, observed_poses(seen, self.features), strict=True):
            pieces += [actions[..., done:start], transform(actions[..., start : start + POSE_SIZE], poses[:, -1:])]
            done = start + POSE_SIZE
        return torch.cat([*pieces, actions[..., done:]], -1)


@dataclass(frozen=True, kw_only=True)
class TargetsConfig(CodecConfig):
    """Learn delta actions as target positions, measured from the robot's latest observed state.

    The same motion from a slightly different position needs different deltas, but has the same targets. For each entry
    in `feedback`, with `rest` its value when the robot holds still, the delta a_t at step t has the target

        T_t = a_t - rest + gain * p_t,

    where p_t is the robot's progress since the latest observation, in the action's units. Training reads it from the
    recorded states: p_t = (s_t - s_now) / scale, with the `Response`'s scale. For an orientation R, the difference is
    the rotation vector of R_t R_now^T in the world's frame, or of R_now^T R_t in the hand's.

    Decoding assumes that the robot follows the deltas, p = S (a - rest) with S[t, k] = (k < t) - (k < now), so

        a = (I + gain * S)^-1 T + rest.

    The decoded chunk can be played open loop. The controller then corrects each delta by the progress that it observes
    (`runtime/chunks.py`), which amounts to sending T_t - gain * p_t + rest.
    """

    kind: str = "targets"
    feedback: Feedback
    hand_frame: bool = True
    """Learn a world-frame rotation, and the translation just before it, in the hand's frame: R_now^T T_t."""

    def build(self, spec: Spec, size: int) -> Codec:
        return Targets(self, spec)

    def fine_tuned(self, spec: Spec) -> Self:
        return replace(self, feedback=self.feedback.refitted(spec))

    def paths(self) -> tuple[str, ...]:
        return self.feedback.features

    def facts(self) -> dict[str, object]:
        return {"feedback": self.feedback}


class Targets(Codec):
    is_delta: Tensor
    """bool (size,): the entries that have a feedback loop. The others pass through unchanged."""
    rest: Tensor
    summing: Tensor
    """(steps, steps): the matrix S of `TargetsConfig`, which sums deltas into the progress before each step."""
    undoing: Tensor
    """(steps, steps): (I + gain * S)^-1, which turns targets into deltas."""

    def __init__(self, config: TargetsConfig, spec: Spec) -> None:
        super().__init__()
        self.loops, self.gain = config.feedback.loops, config.feedback.gain
        is_delta, rest = torch.zeros(spec.action_size, dtype=torch.bool), torch.zeros(spec.action_size)
        for loop in self.loops:
            is_delta[loop.entries], rest[loop.entries] = True, loop.rest
        rows = torch.arange(spec.pred_horizon)
        summing = (rows < rows[:, None]).float() - (rows < spec.executed.start).float()
        undoing = torch.linalg.inv(torch.eye(len(rows)) + self.gain * summing).contiguous()
        for name, value in [("is_delta", is_delta), ("rest", rest), ("summing", summing), ("undoing", undoing)]:
            self.register_buffer(name, value, persistent=False)
        linear = {loop.entry for loop in self.loops if not loop.rotation}
        rotations = (each for each in self.loops if each.response.frame == "world" and config.hand_frame)
        self.hands = [each for each in rotations if linear >= set(range(each.entry - 3, each.entry))]

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        with full_precision(actions):
            steps = actions - self.rest
            if path_key(self.loops[0].response.feature) in seen:
                progress = self._recorded_progress(steps, seen)
            else:  # Committed actions are followed by NaN, which must not spread to the rows before it.
                progress = self.summing @ torch.where(self.is_delta & ~steps.isnan(), steps, 0)
            return self._rotated(steps + self.gain * progress, seen, into_hand=True)

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        with full_precision(actions):
            targets = self._rotated(actions, seen, into_hand=False)
            return torch.where(self.is_delta, self.undoing @ targets, targets) + self.rest

    def for_stationary_robot(self, actions: Tensor) -> Tensor:
        """Convert open-loop `actions` to the deltas that aim at the same targets from a robot that has not moved."""
        return actions + self.gain * self.summing @ torch.where(self.is_delta, actions - self.rest, 0)

    def _recorded_progress(self, steps: Tensor, seen: Tensors) -> Tensor:
        progress = torch.zeros_like(steps)
        for loop in self.loops:
            response = loop.response
            path, now = seen[path_key(response.feature)], seen[response.feature][:, -1:]
            if loop.rotation:
                later, back = read_rotation(path, loop.rotation), read_rotation(now, loop.rotation)[:, 0].mT
                if response.frame == "world":
                    rotations = (later.flatten(1, 2) @ back).view_as(later)
                else:
                    rotations = back[:, None] @ later
                progress[..., loop.entries] = rotation_vectors(rotations) / response.scale
            else:
                progress[..., loop.entry] = (path[..., response.index] - now[..., response.index]) / response.scale
        return progress

    def _rotated(self, targets: Tensor, seen: Tensors, *, into_hand: bool) -> Tensor:
        for hand in self.hands:
            assert hand.rotation is not None
            axes = read_rotation(seen[hand.response.feature][:, -1], hand.rotation)
            before, pose, after = targets.split([hand.entry - 3, 6, targets.shape[-1] - hand.entry - 3], -1)
            rotated = pose.reshape(-1, 2 * pose.shape[1], 3) @ (axes if into_hand else axes.mT)
            targets = torch.cat([before, rotated.reshape(-1, pose.shape[1], 6), after], -1)
        return targets
