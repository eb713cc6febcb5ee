"""One update of imitation learning, and the state that it carries from one to the next."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.errors import CheckpointError
from diffusion_policy.policy.checkpoint import load_weights
from diffusion_policy.policy.devices import has_bfloat16
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.tasks.task import Symmetry
from diffusion_policy.training.data import BatchOrder, TrainingData
from diffusion_policy.training.ema import Average, ema_rate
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


def make_optimizers(network: nn.Module, settings: Settings, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    rate, decay, betas = settings.learning_rate, settings.weight_decay, settings.betas
    if settings.optimizer == "adamw":
        return [torch.optim.AdamW(network.parameters(), rate, betas, weight_decay=decay)]
    outer = {
        parameter
        for module in network.modules()
        for layer in getattr(module, "outer_layers", list)()
        for parameter in layer.parameters()
    }
    hidden = {parameter: None for parameter in network.parameters() if parameter.ndim > 1 and parameter not in outer}
    rest = [parameter for parameter in network.parameters() if parameter not in hidden]
    return [Muon(hidden, rate, decay, dtype), torch.optim.AdamW(rest, rate, betas, weight_decay=0, fused=True)]


class Learner:
    def __init__(
        self, network: PolicyNetwork, data: TrainingData, settings: Settings, symmetry: Symmetry | None
    ) -> None:
        self.network, self.data, self.settings = network.train(), data, settings
        self.symmetry = symmetry if settings.symmetry else None
        self.mixed = has_bfloat16(data.device) if settings.precision == "auto" else settings.precision == "bfloat16"
        self.average = Average(network)
        self.optimizers = make_optimizers(network, settings, torch.bfloat16 if self.mixed else torch.float32)
        self._parameters = list(network.parameters())
        self._order = BatchOrder(len(data.training), settings.batch_size, settings.seed)

    def update(self, step: int, rate: float) -> dict[str, Tensor]:
        """Update number `step` at learning rate `rate`. Returns its losses, still on the device."""
        settings, device = self.settings, self.data.device
        self._seed(step)
        history, actions = self.data.gather(self.data.training[self._order(step)])
        if self.symmetry:
            half = len(actions) // 2
            mirrored, actions[:half] = self.symmetry({name: x[:half] for name, x in history.items()}, actions[:half])
            for name, values in mirrored.items():
                history[name][:half] = values
        noise = torch.randn((settings.noise_draws * len(actions), *actions.shape[1:]), device=device)
        level = torch.rand(len(noise), device=device)

        with torch.autocast(device.type, torch.bfloat16, enabled=self.mixed):
            loss = self.network.loss(history, actions, noise, level)
        loss.backward()
        if settings.max_grad_norm:
            nn.utils.clip_grad_norm_(self._parameters, settings.max_grad_norm)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        self.average.update(ema_rate(step, settings.ema_steps, settings.ema_power))
        return {"loss": loss.detach()}

    def _seed(self, step: int) -> None:
        """An update's random numbers depend only on the seed and the step, so resuming needs no generator state."""
        seed = int(np.random.SeedSequence([self.settings.seed, step, 1]).generate_state(1)[0])
        if self.data.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def state(self) -> dict[str, Tensor]:
        tensors = {f"live/{key}": value for key, value in self.network.state_dict().items()}
        tensors |= {f"average/{key}": value for key, value in self.average.network.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}/{index}/{key}": value for key, value in state.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor], source: Path) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

        load_weights(self.network, part("live/"), source)
        load_weights(self.average.network, part("average/"), source)
        for number, optimizer in enumerate(self.optimizers):
            state: dict[int, dict[str, Tensor]] = {}
            for name, value in part(f"optimizer{number}/").items():
                index, key = name.split("/")
                state.setdefault(int(index), {})[key] = value
            if not state:
                raise CheckpointError(f"{source} lacks the optimiser's state, so it cannot resume. Start a new run.")
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
