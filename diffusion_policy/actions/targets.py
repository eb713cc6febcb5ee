"""Steps, learnt as the targets that they head for.

Where an action is a step, the same motion from a slightly different place needs different steps, but has the same
targets. With p_t the robot's progress since the chunk began, in the action's units, the target of step a_t is

    T_t = a_t + gain * p_t.

Training reads p_t from the recorded states. Decoding takes it for the sum of the steps so far, which gives a chunk that
can be played open loop. The controller then corrects each step by the progress that it observes
(`runtime/feedback.py`), which amounts to sending T_t - gain * p_t.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from diffusion_policy.actions.base import Codec, CodecConfig
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.poses import read_rotation, rotation_vectors
from diffusion_policy.layers.precision import full_precision
from diffusion_policy.runtime.feedback import Feedback
from diffusion_policy.spec import Spec
from diffusion_policy.transforms.base import path_of


@dataclass(frozen=True, kw_only=True)
class TargetsConfig(CodecConfig):
    kind: str = "targets"
    feedback: Feedback
    hand_frame: bool = True
    """Where three steps are followed by a turn in the world's frame, learn both along the hand's own axes."""

    def build(self, spec: Spec, size: int) -> Codec:
        return Targets(self, spec)

    def fine_tuned(self, spec: Spec) -> Self:
        return replace(self, feedback=self.feedback.refitted(spec))

    def paths(self) -> tuple[str, ...]:
        return self.feedback.features

    def facts(self) -> dict[str, object]:
        return {"feedback": self.feedback}


class Targets(Codec):
    stepping: Tensor
    """bool (size,): the entries that are steps."""
    rest: Tensor
    summing: Tensor
    """(steps, steps): from a chunk's steps to the progress before each, which is zero at the latest observation."""
    undoing: Tensor
    """(steps, steps): from targets to steps."""

    def __init__(self, config: TargetsConfig, spec: Spec) -> None:
        super().__init__()
        self.loops, self.gain = config.feedback.loops, config.feedback.gain
        stepping, rest = torch.zeros(spec.action_size, dtype=torch.bool), torch.zeros(spec.action_size)
        for loop in self.loops:
            stepping[loop.entries], rest[loop.entries] = True, loop.rest
        rows = torch.arange(spec.pred_horizon)
        summing = (rows < rows[:, None]).float() - (rows < spec.executed.start).float()
        undoing = torch.linalg.inv(torch.eye(len(rows)) + self.gain * summing).contiguous()
        for name, value in [("stepping", stepping), ("rest", rest), ("summing", summing), ("undoing", undoing)]:
            self.register_buffer(name, value, persistent=False)
        linear = {loop.entry for loop in self.loops if not loop.rotation}
        turns = (each for each in self.loops if each.response.frame == "world" and config.hand_frame)
        self.hands = [each for each in turns if linear >= set(range(each.entry - 3, each.entry))]

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        with full_precision(actions):
            steps = actions - self.rest
            if path_of(self.loops[0].response.feature) in seen:
                progress = self._recorded_progress(steps, seen)
            else:  # Committed actions are followed by NaN, which must not spread to the rows before it.
                progress = self.summing @ torch.where(self.stepping & ~steps.isnan(), steps, 0)
            return self._turned(steps + self.gain * progress, seen, into_hand=True)

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        with full_precision(actions):
            targets = self._turned(actions, seen, into_hand=False)
            return torch.where(self.stepping, self.undoing @ targets, targets) + self.rest

    def from_standing(self, actions: Tensor) -> Tensor:
        """The steps that have the same targets as the open-loop `actions`, if the robot's path stands still."""
        return actions + self.gain * self.summing @ torch.where(self.stepping, actions - self.rest, 0)

    def _recorded_progress(self, steps: Tensor, seen: Tensors) -> Tensor:
        progress = torch.zeros_like(steps)
        for loop in self.loops:
            response = loop.response
            path, now = seen[path_of(response.feature)], seen[response.feature][:, -1:]
            if loop.rotation:
                later, back = read_rotation(path, loop.rotation), read_rotation(now, loop.rotation)[:, 0].mT
                if response.frame == "world":
                    turns = (later.flatten(1, 2) @ back).view_as(later)
                else:
                    turns = back[:, None] @ later
                progress[..., loop.entries] = rotation_vectors(turns) / response.scale
            else:
                progress[..., loop.entry] = (path[..., response.index] - now[..., response.index]) / response.scale
        return progress

    def _turned(self, targets: Tensor, seen: Tensors, *, into_hand: bool) -> Tensor:
        for hand in self.hands:
            assert hand.rotation is not None
            axes = read_rotation(seen[hand.response.feature][:, -1], hand.rotation)
            before, pose, after = targets.split([hand.entry - 3, 6, targets.shape[-1] - hand.entry - 3], -1)
            turned = pose.reshape(-1, 2 * pose.shape[1], 3) @ (axes if into_hand else axes.mT)
            targets = torch.cat([before, turned.reshape(-1, pose.shape[1], 6), after], -1)
        return targets
