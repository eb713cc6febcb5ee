"""Continuing from the actions that a robot carries out while its next chunk is being planned.

This is training-time real-time chunking (Black et al., 2025), changed in two ways because a policy that is shown its
own motion learns to carry on instead of looking. The committed actions reach only a small network that corrects the
denoiser, so a policy that runs without delay is just what it would have been. And in training they stray from the
recorded ones, so the network learns how far to trust them.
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
"""In training, the committed actions stray from the recorded ones by up to about this, in the denoiser's units."""
FADE = 0.25
"""The share of that which is left after each further step."""
RECENT = 3
"""The committed actions that it reads."""
GAIN = 3.0
"""Gaps and changes from step to step are small beside the actions themselves."""
NEAR_WEIGHT = 4.0
"""The steps just after the committed ones are those that are carried out."""
MOST_CARRIED = 2.0
"""No correction is more than this many times the largest gap. Far from the training data it would grow unbounded."""
WILDEST = 10.0
"""From nearly pure noise, a prediction of the noise implies actions of any size."""


@dataclass(frozen=True, kw_only=True)
class ContinuationConfig:
    steps: int
    """The most committed actions."""
    width: Width = 64


class Continuation(nn.Module):
    """A prefix is (batch, pred_horizon, size), in the denoiser's units, with NaN in the rows that are still open.

    It sees a chunk from the last committed action on, so that one delay teaches about all.
    """

    def __init__(
        self, config: ContinuationConfig, spec: Spec, objective: Objective, sample_size: int, condition_size: int
    ) -> None:
        super().__init__()
        self.objective, self.steps, self.now, width = objective, config.steps, spec.executed.start, config.width
        self.ahead = spec.full_horizon - 1
        self.given = nn.Linear(RECENT * sample_size + 1 + condition_size, width)
        self.first = nn.Linear((RECENT + self.ahead) * sample_size + 1, width, bias=False)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        # For each later step: how much of each recent gap to carry over.
        self.last = nn.Linear(width, self.ahead * RECENT)
        with torch.no_grad():
            self.last.weight.zero_()
            self.last.bias.zero_().view(self.ahead, -1)[:, 0] = FADE ** torch.arange(1, self.ahead + 1)

    def around(self, denoiser: Denoiser, prefix: Tensor, condition: Tensor) -> Denoiser:
        """`denoiser`, corrected in the rows of the batch that have committed to any action."""
        correct = self._corrector(prefix, condition, bounded=True)

        def corrected(sample: Tensor, time: Tensor, condition: Tensor) -> Tensor:
            output = denoiser(sample, time, condition)
            estimate, share = self._estimate(sample, time, output)
            return output + correct(estimate, time) / share

        return corrected

    def loss(self, denoiser: Denoiser, condition: Tensor, clean: Tensor, noise: Tensor, chances: Tensor) -> Tensor:
        """`noise` is standard normal, (batch, pred_horizon + 2, size), and `chances` are uniform, (batch, 3)."""
        length, spread, level = chances[:, 0] * self.steps, DRIFT * chances[:, 1, None, None], chances[:, 2]
        rows = torch.arange(clean.shape[1], device=clean.device)[:, None]
        after = rows - self.now - length.long()[:, None, None]  # 0 at the last committed action.
        # The old plan was made from an older observation. Having followed it, return to the recorded motion smoothly.
        fade = FADE ** after.clamp(min=0)
        clean = clean + spread * (noise[:, :1] * fade + noise[:, 1:2] * after.clamp(max=0) / self.steps)
        prefix = torch.where((after <= 0) & (rows >= self.now), clean, torch.nan)
        sample, time, _ = self.objective.corrupt(clean, noise[:, 2:], level)
        with torch.no_grad():
            estimate, _ = self._estimate(sample, time, denoiser(sample, time, condition).float())
        errors = (estimate + self._corrector(prefix, condition)(estimate, time) - clean).abs()
        return (errors * (after > 0) * (1 + NEAR_WEIGHT * fade)).mean()

    def _estimate(self, sample: Tensor, time: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Of the clean actions, and the share of the output in it."""
        of_sample, of_output = (share[:, None, None] for share in self.objective.shares(time))
        return (of_sample * sample + of_output * output).clamp(-WILDEST, WILDEST), of_output

    def _corrector(
        self, prefix: Tensor, condition: Tensor, *, bounded: bool = False
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """From an estimate of the clean actions and its time, to what has to be added. Training needs no bound."""
        known, rows = ~prefix[..., :1].isnan(), torch.arange(prefix.shape[1], device=prefix.device)
        prefix, length = torch.where(known, prefix, 0), known.sum(1, keepdim=True)
        last = self.now + length - 1
        # Matrices that pick the latest committed rows, newest first, and the rows after them.
        recent = ((last - torch.arange(RECENT, device=rows.device)[:, None]).clamp(min=self.now) == rows).float()
        later = ((last + 1 + rows[: self.ahead, None] == rows) & (length > 0)).float()
        committed, exists = recent @ prefix, later.sum(-1, keepdim=True)
        latest = committed[:, :1]
        facts = [latest, GAIN * committed.diff(dim=1), length / self.steps, condition]
        given = self.given(torch.cat([each.flatten(1) for each in facts], -1))

        def correct(estimate: Tensor, time: Tensor) -> Tensor:
            gaps, level = committed - recent @ estimate, (time[:, None] / TIME_SCALE).expand(estimate.shape[0], 1)
            facts = [GAIN * gaps, (later @ estimate - latest) * exists, level]
            hidden = given + self.first(torch.cat([each.flatten(1) for each in facts], -1))
            carried = self.last(functional.silu(hidden + self.block(hidden))).unflatten(1, (self.ahead, -1))
            onward = carried @ gaps
            if bounded:
                most = MOST_CARRIED * gaps.abs().amax(1, keepdim=True)
                onward = onward.minimum(most).maximum(-most)
            return torch.where(known, prefix - estimate, later.mT @ onward)

        return correct

    def outer_layers(self) -> list[nn.Module]:
        return [self]
