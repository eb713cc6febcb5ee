"""Learning rates, and the optimisers of a set of weights."""

import math

import torch
from torch import Tensor, nn

from diffusion_policy.training.muon import Muon
from diffusion_policy.training.settings import Settings

DECAY_SHARE = 0.7


def learning_rate(settings: Settings, step: int, progress: float) -> float:
    """`progress` is the share of the budget that is spent."""
    warmup = min(1.0, (step + 1) / (settings.warmup_steps + 1))
    if settings.schedule == "trapezoid":
        return settings.learning_rate * warmup * min(1.0, (1 - progress) / DECAY_SHARE)
    # The cosine starts where the warm-up ends.
    warmup_share = progress * min(1.0, settings.warmup_steps / max(step, 1))
    angle = math.pi * (progress - warmup_share) / (1 - warmup_share)
    return settings.learning_rate * warmup * (1 + math.cos(angle)) / 2


class Descent:
    """Trains the weights of `modules` on a loss of their own."""

    def __init__(self, modules: nn.Module, settings: Settings, dtype: torch.dtype) -> None:
        self.parameters, self.max_grad_norm = list(modules.parameters()), settings.max_grad_norm
        rate, decay, betas = settings.learning_rate, settings.weight_decay, settings.betas
        self.optimizers: list[torch.optim.Optimizer]
        if settings.optimizer == "adamw":
            fused = self.parameters[0].is_cuda
            self.optimizers = [torch.optim.AdamW(self.parameters, rate, betas, weight_decay=decay, fused=fused)]
            return
        outer = {
            parameter
            for module in modules.modules()
            for layer in getattr(module, "outer_layers", list)()
            for parameter in layer.parameters()
        }
        hidden = {parameter: None for parameter in self.parameters if parameter.ndim > 1 and parameter not in outer}
        rest = [parameter for parameter in self.parameters if parameter not in hidden]
        self.optimizers = [
            Muon(hidden, rate, decay, dtype, settings.muon_steps),
            torch.optim.AdamW(rest, rate, betas, weight_decay=0, fused=True),
        ]

    def step(self, loss: Tensor, rate: float) -> Tensor:
        loss.backward()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()
