"""The optimisers, the learning-rate schedule, and the moving average of the weights."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffusion_policy.models.network import PolicyNetwork
from diffusion_policy.training.parallel import ProcessGroup, on_threads
from diffusion_policy.training.recipes.settings import Settings

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
"""The coefficients (a, b, c): each iteration maps a singular value s to a s + b s^3 + c s^5, driving it towards 1."""
DECAY_FRACTION = 0.7
"""The trapezoid schedule decays over this last fraction of the budget."""
PRETRAINED_GAIN = 0.05
"""Pretrained layers use this fraction of the learning rate."""


def orthogonalise(matrices: Tensor, steps: int = 5) -> Tensor:
    """Bring the singular values of `matrices` (batch, rows, columns), with rows <= columns, near 1."""
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024): momentum, orthogonalised.

    It equals `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, but also takes convolutions, treats matrices of
    one shape as a batch, and does not insist on bfloat16, which many CPUs only emulate. It can also orthogonalise
    blocks of rows separately, which on a CPU costs a fraction of the whole matrix's time.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        weight_decay: float,
        dtype: torch.dtype,
        steps: int = 5,
        block_rows: int | None = None,
    ) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[tuple(sorted(parameter.flatten(1).shape))].append(parameter)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})
        self.dtype, self.steps, self.block_rows = dtype, steps, block_rows

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self.step_shard(0, 1)

    @torch.no_grad()
    def step_shard(self, shard: int, shards: int) -> None:
        """Update the parameters assigned to thread number `shard`, out of `shards` threads."""
        for number, group in enumerate(self.param_groups):
            mine = group["params"][(shard + number) % shards :: shards]
            if not (parameters := [parameter for parameter in mine if parameter.grad is not None]):
                continue
            rows, columns = sorted(parameters[0].flatten(1).shape)
            updates = parameters[0].new_empty((len(parameters), rows, columns), dtype=self.dtype)
            for parameter, update in zip(parameters, updates, strict=True):
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                momentum = state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
                _shaped_like(parameter, update).copy_(parameter.grad.lerp(momentum, MOMENTUM))
            # This scale gives the update the size of AdamW's, so that the two share a learning rate.
            size = group["lr"] * 0.2 * columns**0.5
            block = max(count for count in range(1, min(self.block_rows or rows, rows) + 1) if rows % count == 0)
            updates = orthogonalise(updates.view(-1, block, columns), self.steps).view(updates.shape)
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                    _shaped_like(parameter, update), alpha=size
                )


def _shaped_like(parameter: Tensor, wide: Tensor) -> Tensor:
    return (wide if len(wide) == len(parameter) else wide.T).view(parameter.shape)


def learning_rate(settings: Settings, step: int, progress: float) -> float:
    """The learning rate of update `step`, with the fraction `progress` of the budget spent."""
    warmup = min(1.0, (step + 1) / (settings.warmup_steps + 1))
    if settings.schedule == "trapezoid":
        return settings.learning_rate * warmup * min(1.0, (1 - progress) / DECAY_FRACTION)
    # The cosine starts where the warm-up ends.
    warmup_end = progress * min(1.0, settings.warmup_steps / max(step, 1))
    angle = math.pi * (progress - warmup_end) / (1 - warmup_end)
    return settings.learning_rate * warmup * (1 + math.cos(angle)) / 2


class OptimizerStep:
    """Backpropagates a loss and updates the weights of `modules`, except frozen ones and the submodules in `apart`."""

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

    def scale_weight_decay(self, factor: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["weight_decay"] *= factor

    def __call__(self, loss: Tensor, rate: float) -> Tensor:
        loss.backward()
        self.descend(rate)
        return loss.detach()

    def descend(self, rate: float, threads: int = 1) -> None:
        """Step along the gradients that the parameters hold, and clear them."""
        self.group.average([parameter.grad for parameter in self.parameters if parameter.grad is not None])
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("gain", 1)

        def step(shard: int) -> None:
            if self._muon:
                self._muon.step_shard(shard, threads)
            if shard == 0:
                self._adamw.step()

        on_threads([partial(step, shard) for shard in range(threads)])
        for parameter in self.parameters:
            parameter.grad = None


def ema_rate(updates: int, steps: int, power: float | None) -> float:
    """Return the moving average's rate after `updates` updates. It starts at 1, so the initial weights fade fast."""
    if power is not None:
        return max((1 + updates) ** -power, 1e-4)
    return max(9 / (updates + 9), 1 / steps)


class Ema:
    """An exponential moving average of a network. The averaged network is the one that is saved and run.

    It covers buffers too, because BatchNorm's statistics have to match the weights that they go with.
    """

    def __init__(self, network: PolicyNetwork) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self._averaged, self._live = _floats(self.network), _floats(network)

    def update(self, rate: float) -> None:
        torch._foreach_lerp_(self._averaged, self._live, rate)


def _floats(network: PolicyNetwork) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
