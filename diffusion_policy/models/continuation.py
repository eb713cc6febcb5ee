"""Continuing from the actions that a robot has committed to, and executes while its next chunk is being planned.

This is training-time real-time chunking (Black et al., 2025), changed in two ways because a policy that is given its
own previous actions learns to extrapolate them and ignore its observations. The committed actions reach only a small
network that corrects the denoiser, so a policy that runs without delay is unaffected. And in training they drift from
the recorded actions, so the network learns how far to trust them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.configs import Width
from diffusion_policy.models.objectives import TIME_SCALE, Denoiser, Objective
from diffusion_policy.spec import Spec

DRIFT = 1.0
"""The largest standard deviation of the committed actions' drift in training, in the denoiser's units."""
DECAY = 0.25
"""The fraction of the drift that is left after each further step."""
RECENT_ACTIONS = 3
"""How many of the latest committed actions the network reads."""
GAIN = 3.0
"""The factor on two small inputs: the gaps (committed minus predicted actions), and the step-to-step changes."""
NEAR_WEIGHT = 4.0
"""The extra loss weight of the steps just after the committed ones, because those are executed."""
MOST_CARRIED = 2.0
"""Limits a correction to this multiple of the largest gap, since far from the training data it would grow unbounded."""
MAX_ESTIMATE = 10.0
"""Bounds the estimate of the clean actions. From nearly pure noise, a noise prediction implies actions of any size."""


@dataclass(frozen=True, kw_only=True)
class ContinuationConfig:
    steps: int
    """The largest number of committed actions, which is the longest inference delay in steps."""
    width: Width = 64


class Continuation(nn.Module):
    """Corrects the denoiser's estimate A of the clean chunk, so that it continues a prefix P of d committed actions.

        A'[i] = P[i]                                                  for i = 1 .. d
        A'[d + k] = A[d + k] + sum_j W[k, j] (P[d - j] - A[d - j])    for k >= 1, and 0 <= j < RECENT_ACTIONS

    An MLP computes W from the condition, the time, d, and A and P around step d. Its steps count from d, so that one
    delay teaches about all. At first W[k, 0] = DECAY^k, and the rest is zero. `prefix` is (batch, pred_horizon, size),
    in the denoiser's units, with NaN in the rows that are not committed.
    """

    def __init__(
        self, config: ContinuationConfig, spec: Spec, objective: Objective, sample_size: int, condition_size: int
    ) -> None:
        super().__init__()
        self.objective, self.steps, self.now, width = objective, config.steps, spec.executed.start, config.width
        self.ahead = spec.full_horizon - 1
        self.given = nn.Linear(RECENT_ACTIONS * sample_size + 1 + condition_size, width)
        self.first = nn.Linear((RECENT_ACTIONS + self.ahead) * sample_size + 1, width, bias=False)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        # Outputs W: how much of each recent gap carries over to each later step.
        self.last = nn.Linear(width, self.ahead * RECENT_ACTIONS)
        with torch.no_grad():
            self.last.weight.zero_()
            self.last.bias.zero_().view(self.ahead, -1)[:, 0] = DECAY ** torch.arange(1, self.ahead + 1)

    def around(self, denoiser: Denoiser, prefix: Tensor, condition: Tensor) -> Denoiser:
        """Wrap `denoiser` so that it is corrected in the rows of the batch that have committed to any action."""
        correct = self._corrector(prefix, condition, bounded=True)

        def corrected(sample: Tensor, time: Tensor, condition: Tensor) -> Tensor:
            output = denoiser(sample, time, condition)
            estimate, weight = self._estimate(sample, time, output)
            return output + correct(estimate, time) / weight

        return corrected

    def loss(self, denoiser: Denoiser, condition: Tensor, clean: Tensor, noise: Tensor, chances: Tensor) -> Tensor:
        """The weighted L1 error of the corrected estimate, on `clean` chunks (batch, pred_horizon, size) that drift.

        With a random delay d, s ~ U(0, DRIFT) and normal e1 and e2, the action k steps after d is moved by

            s (e1 DECAY^max(k, 0) + e2 min(k, 0) / steps)

        and its error has the weight 1 + NEAR_WEIGHT DECAY^k for k > 0, or else 0. `noise` is standard normal, and has
        two more steps than `clean`. `chances` (batch, 3) are uniform, and choose d, s and the noise level.
        """
        length, drift, level = chances[:, 0] * self.steps, DRIFT * chances[:, 1, None, None], chances[:, 2]
        rows = torch.arange(clean.shape[1], device=clean.device)[:, None]
        after = rows - self.now - length.long()[:, None, None]  # 0 at the last committed action.
        # The drift imitates a chunk planned from an older observation. The target returns smoothly to the recording.
        decay = DECAY ** after.clamp(min=0)
        clean = clean + drift * (noise[:, :1] * decay + noise[:, 1:2] * after.clamp(max=0) / self.steps)
        prefix = torch.where((after <= 0) & (rows >= self.now), clean, torch.nan)
        sample, time, _ = self.objective.corrupt(clean, noise[:, 2:], level)
        with torch.no_grad():
            estimate, _ = self._estimate(sample, time, denoiser(sample, time, condition).float())
        errors = (estimate + self._corrector(prefix, condition)(estimate, time) - clean).abs()
        return (errors * (after > 0) * (1 + NEAR_WEIGHT * decay)).mean()

    def _estimate(self, sample: Tensor, time: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the clean actions implied by the denoiser's `output`, and its coefficient (batch, 1, 1) in them."""
        a, b = (each[:, None, None] for each in self.objective.shares(time))
        return (a * sample + b * output).clamp(-MAX_ESTIMATE, MAX_ESTIMATE), b

    def _corrector(
        self, prefix: Tensor, condition: Tensor, *, bounded: bool = False
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function (estimate, time) -> the correction to add to the estimate. Inference sets `bounded`."""
        known, rows = ~prefix[..., :1].isnan(), torch.arange(prefix.shape[1], device=prefix.device)
        prefix, length = torch.where(known, prefix, 0), known.sum(1, keepdim=True)
        last = self.now + length - 1
        # Matrices that pick the latest committed rows, newest first, and the rows after them.
        recent = (
            (last - torch.arange(RECENT_ACTIONS, device=rows.device)[:, None]).clamp(min=self.now) == rows
        ).float()
        later = ((last + 1 + rows[: self.ahead, None] == rows) & (length > 0)).float()
        committed, exists = recent @ prefix, later.sum(-1, keepdim=True)
        latest = committed[:, :1]
        inputs = [latest, GAIN * committed.diff(dim=1), length / self.steps, condition]
        given = self.given(torch.cat([each.flatten(1) for each in inputs], -1))

        def correct(estimate: Tensor, time: Tensor) -> Tensor:
            gaps, level = committed - recent @ estimate, (time[:, None] / TIME_SCALE).expand(estimate.shape[0], 1)
            inputs = [GAIN * gaps, (later @ estimate - latest) * exists, level]
            hidden = given + self.first(torch.cat([each.flatten(1) for each in inputs], -1))
            gap_weights = self.last(functional.silu(hidden + self.block(hidden))).unflatten(1, (self.ahead, -1))
            onward = gap_weights @ gaps
            if bounded:
                bound = MOST_CARRIED * gaps.abs().amax(1, keepdim=True)
                onward = onward.minimum(bound).maximum(-bound)
            return torch.where(known, prefix - estimate, later.mT @ onward)

        return correct

    def outer_layers(self) -> list[nn.Module]:
        return [self]
