"""More demonstrations from the same ones."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from diffusion_policy.tasks.pusht.scene import GOAL, POSE
from diffusion_policy.transforms.base import ACTIONS, Batch
from diffusion_policy.transforms.other_episodes import BLUR, BLUR_SHARE
from pusht_sim.geometry import WORLD_SIZE

NEAR_GOAL_SHARE = 0.3
NEAR_GOAL_STEPS = (4, 64)
POSE_JITTER = 0.5
REFLECTED = {"image", "state", "agent_pos", POSE, GOAL}


@dataclass(frozen=True)
class Hindsight:
    """The goal is where the body went: at the episode's end or, sometimes, a little later than now.

    Demonstrators stop short of the true goal, but they reach these goals exactly.
    """

    random: ClassVar[bool] = True
    latest: int
    """The place in a window of the latest observation."""

    def __call__(self, batch: Batch) -> None:
        now = batch.windows[:, self.latest]
        assert batch.last_rows is not None and batch.take is not None
        last, soon = batch.last_rows[now], now + torch.randint_like(now, *NEAR_GOAL_STEPS)
        near = torch.rand(len(now), device=now.device) < NEAR_GOAL_SHARE
        goal = torch.where(near, soon.minimum(last), last)[batch.mine, None]
        batch.history[GOAL] = batch.take(POSE, goal)
        batch.actions = batch.take(ACTIONS, batch.windows[batch.mine].minimum(goal))  # Having arrived, stay.


@dataclass(frozen=True)
class PoseJitter:
    """The denoiser of an image policy sees recorded poses that are off by about as much as located ones will be."""

    random: ClassVar[bool] = True
    reach: float

    def __call__(self, batch: Batch) -> None:
        jitter = POSE_JITTER * torch.randn((len(batch.windows), 1, 3), device=batch.actions.device)[batch.mine]
        jitter[..., 2] /= self.reach
        batch.history[POSE] += jitter


class Mirror:
    """Reflects the whole batch's first half in the diagonal on which the goal lies.

    A batch is left alone if it holds what was worked out from the frames beforehand, which cannot be reflected.
    """

    random: ClassVar[bool] = False

    def __call__(self, batch: Batch) -> None:
        recorded = {name: values for name, values in batch.history.items() if name not in (BLUR, BLUR_SHARE)}
        if recorded.keys() <= REFLECTED and (half := len(batch.windows) // 2 - batch.mine.start) > 0:
            for name, values in [*recorded.items(), (ACTIONS, batch.actions)]:
                values[:half] = reflected(name, values[:half])


def reflected(name: str, values: Tensor) -> Tensor:
    """(x, y) becomes (512 - y, 512 - x)."""
    if name == "image":
        return values.flip(-3, -2).transpose(-3, -2)
    point = WORLD_SIZE - values[..., :2].flip(-1)
    if name == "state":
        return torch.cat([point, reflected(POSE, values[..., 2:])], -1)
    return torch.cat([point, (math.pi / 2 - values[..., 2:]) % math.tau], -1) if name in (POSE, GOAL) else point
