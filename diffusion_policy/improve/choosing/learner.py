"""What a chooser's learners share: the weights with their average, the optimiser, and when to wait."""

import copy
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffusion_policy.improve.experience import Columns, Experience, Weights, arrays_of
from diffusion_policy.improve.settings import Practice
from diffusion_policy.policy.chooser import Chooser
from diffusion_policy.policy.choosing import ChoosingNetwork
from diffusion_policy.replay import Buffer, ProportionalBuffer, RankBuffer, UniformBuffer
from diffusion_policy.training.state import gather_state, restore_state

MAX_GRAD_NORM = 1.0
FINAL_RATE_SHARE = 0.1


class Networks(nn.Module):
    """The chooser, and a `helper` that only training uses: a value function or a mixer."""

    def __init__(self, chooser: Chooser, helper: nn.Module | None = None) -> None:
        super().__init__()
        self.chooser, self.helper = chooser, helper or nn.Identity()


class Learner(ABC):
    default_reuse = 4.0
    hoards = True

    def __init__(self, networks: Networks, settings: Practice) -> None:
        self.settings, self.device = settings, next(networks.parameters()).device
        self.live = copy.deepcopy(networks).requires_grad_(True)
        self.ema = copy.deepcopy(networks).requires_grad_(False)
        self._parameters: list[Tensor] = list(self.live.parameters())
        self._averaged: list[Tensor] = list(self.ema.parameters())
        self.optimizer = torch.optim.AdamW(self._parameters, settings.learning_rate, (0.9, 0.99), fused=True)
        self.reuse = settings.reuse or self.default_reuse
        self._credit = 0.0

    @property
    def acting(self) -> Chooser:
        return self.ema.chooser

    def weights(self, version: int, progress: float) -> Weights:
        return Weights(arrays_of(self.acting), version, progress)

    def refit(self, network: ChoosingNetwork) -> None:  # noqa: B027
        """A chooser keeps to the frozen policy's proposals, so its alarm and its guards still hold."""

    def facts(self) -> dict[str, Any]:
        return {}

    def trained(self, network: ChoosingNetwork) -> ChoosingNetwork:
        network.chooser.load_state_dict(self.ema.chooser.state_dict())
        return network

    @property
    def hungry(self) -> bool:
        return self._credit <= 0

    def absorb(self, experience: Experience, progress: float = 0.0) -> None:
        # Capped, so that a learner that fell behind does not later go over old decisions without end.
        limit = self.reuse * self.settings.capacity
        self._credit = min(self._credit + self.reuse * self.store(experience), limit)

    def update(self, progress: float) -> dict[str, Tensor]:
        """`progress` is the share of the budget that is spent. Returns figures for the metrics."""
        loss, used, figures = self.loss(progress)
        self._credit -= used
        self.optimizer.param_groups[0]["lr"] = self.learning_rate(progress)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRAD_NORM, foreach=self.device.type != "mps")
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self._averaged, self._parameters, self.settings.average_rate)
        return {name: value.detach() for name, value in figures.items()}

    def learning_rate(self, progress: float) -> float:
        return self.settings.learning_rate * min(1, FINAL_RATE_SHARE + 2 * (1 - FINAL_RATE_SHARE) * (1 - progress))

    @abstractmethod
    def store(self, experience: Experience) -> int:
        """Keep it for later updates. Returns how many decisions it adds."""

    @abstractmethod
    def loss(self, progress: float) -> tuple[Tensor, int, dict[str, Tensor]]:
        """What to minimise, how many decisions went into it, and figures for the metrics."""

    def tensors(self, columns: Columns) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values).to(self.device) for name, values in columns.items()}

    def state(self) -> dict[str, Tensor]:
        """The replay is left out: it is hundreds of times larger, and actors refill it in seconds."""
        return gather_state(self.live, self.ema, [self.optimizer])

    def restore(self, tensors: dict[str, Tensor], source: Path) -> None:
        restore_state(self.live, self.ema, [self.optimizer], tensors, source)


def make_buffer(settings: Practice, capacity: int) -> Buffer:
    kinds = {"uniform": UniformBuffer, "proportional": ProportionalBuffer, "rank": RankBuffer}
    return kinds[settings.replay](capacity, seed=settings.seed)
