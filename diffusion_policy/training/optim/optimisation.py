"""Learning rates, and the optimisers of a set of weights."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffusion_policy.training.optim.distributed import ProcessGroup
from diffusion_policy.training.optim.muon import Muon
from diffusion_policy.training.optim.parallel import on_threads
from diffusion_policy.training.recipes.settings import Settings

DECAY_SHARE = 0.7
PRETRAINED_GAIN = 0.05
"""Pretrained layers learn at this share of the rate."""


def learning_rate(settings: Settings, step: int, progress: float) -> float:
    """`progress` is the share of the budget that is spent."""
    warmup = min(1.0, (step + 1) / (settings.warmup_steps + 1))
    if settings.schedule == "trapezoid":
        return settings.learning_rate * warmup * min(1.0, (1 - progress) / DECAY_SHARE)
    # The cosine starts where the warm-up ends.
    warmup_share = progress * min(1.0, settings.warmup_steps / max(step, 1))
    angle = math.pi * (progress - warmup_share) / (1 - warmup_share)
    return settings.learning_rate * warmup * (1 + math.cos(angle)) / 2


class OptimizerStep:
    """Trains the weights of `modules` on a loss of their own, but for frozen ones and those `apart`."""

    def __init__(
        self,
        modules: nn.Module,
        settings: Settings,
        dtype: torch.dtype,
        group: ProcessGroup,
        apart: Sequence[nn.Module] = (),
    ) -> None:
        others = set(nn.ModuleList(apart).parameters())
        self.parameters = [each for each in modules.parameters() if each.requires_grad and each not in others]
        self.max_grad_norm, self.group = settings.max_grad_norm, group
        rate, decay, muon = settings.learning_rate, settings.weight_decay, settings.optimizer == "muon"

        def declared(method: str) -> set[nn.Parameter]:
            layers = (layer for module in modules.modules() for layer in getattr(module, method, list)())
            return {parameter for layer in layers for parameter in layer.parameters()}

        slow, outer = declared("pretrained_layers"), declared("outer_layers")
        fresh = [parameter for parameter in self.parameters if parameter not in slow]
        hidden = {parameter: None for parameter in fresh if muon and parameter.ndim > 1 and parameter not in outer}
        groups: list[dict[str, Any]] = [{"params": [parameter for parameter in fresh if parameter not in hidden]}]
        if slow:
            groups.append(
                {"params": [parameter for parameter in self.parameters if parameter in slow], "gain": PRETRAINED_GAIN}
            )
        fused = muon or self.parameters[0].is_cuda  # The published recipes stay unfused on a CPU.
        adamw = torch.optim.AdamW(groups, rate, settings.betas, weight_decay=0 if muon else decay, fused=fused)
        self._adamw = adamw
        self._muon = Muon(hidden, rate, decay, dtype, settings.muon_steps, settings.muon_rows) if hidden else None
        self.optimizers = [self._muon, adamw] if self._muon else [adamw]

    def freeze(self, module: nn.Module) -> None:
        """Leave the weights of `module` as they are from now on."""
        frozen = set(module.requires_grad_(False).parameters())
        self.parameters = [each for each in self.parameters if each not in frozen]

    def __call__(self, loss: Tensor, rate: float) -> Tensor:
        loss.backward()
        self.descend(rate)
        return loss.detach()

    def descend(self, rate: float, threads: int = 1) -> None:
        """Along the gradients that the parameters hold."""
        self.group.average([parameter.grad for parameter in self.parameters if parameter.grad is not None])
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("gain", 1)

        def step(share: int) -> None:
            if self._muon:
                self._muon.step_share(share, threads)
            if share == 0:
                self._adamw.step()

        on_threads([partial(step, share) for share in range(threads)])
        for parameter in self.parameters:
            parameter.grad = None
