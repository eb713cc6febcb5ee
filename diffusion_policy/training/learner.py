"""One update of imitation learning, and the state that it carries from one to the next."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.errors import SettingsError
from diffusion_policy.models.norms import SharedBatchNorm
from diffusion_policy.policy.body import POSE
from diffusion_policy.policy.devices import has_bfloat16
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.observers import Tensors
from diffusion_policy.tasks.task import Symmetry
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.ema import Average, ema_rate
from diffusion_policy.training.optimisation import Descent
from diffusion_policy.training.parallel import side_by_side
from diffusion_policy.training.priorities import PrioritizedOrder
from diffusion_policy.training.settings import Settings
from diffusion_policy.training.split import BatchOrder
from diffusion_policy.training.state import gather_state, part_of, restore_state
from diffusion_policy.training.team import Team

LOCATOR_RATE_GAIN = 1.7
POSE_JITTER = 0.5
"""The planner of an image policy sees recorded poses that are off by about this much, as located ones will be."""


class Learner:
    def __init__(
        self, network: PolicyNetwork, data: TrainingData, settings: Settings, symmetry: Symmetry | None, team: Team
    ) -> None:
        self.network, self.data, self.settings = network.train(), data, settings
        self.team = team
        if settings.prioritized and team.size > 1:
            raise SettingsError(
                f"--prioritized keeps its priorities in one process, and {team.size} were launched. "
                "Train in one process, or leave it out."
            )
        self._my_windows = team.share(settings.batch_size, "--batch-size")
        self._my_frames = team.share(settings.locator_batch_size if network.locator else 0, "--locator-batch-size")
        for module in network.modules():
            if isinstance(module, SharedBatchNorm):
                module.shared = team.size > 1
        self.symmetry = symmetry if settings.symmetry else None
        self.mixed = has_bfloat16(data.device) if settings.precision == "auto" else settings.precision == "bfloat16"
        self.average = Average(network)
        dtype = torch.bfloat16 if self.mixed else torch.float32
        planner = nn.ModuleList(module for module in network.children() if module is not network.locator)
        self._descents = [
            Descent(part, settings, dtype, team) for part in (planner, network.locator) if part is not None
        ]
        self.optimizers = [optimizer for descent in self._descents for optimizer in descent.optimizers]
        self._windows = BatchOrder(len(data.training), settings.batch_size, settings.seed, data.home)
        self._frames = BatchOrder(len(data.training_rows), settings.locator_batch_size, settings.seed, data.home)
        self.priorities = (
            PrioritizedOrder(len(data.training), settings.batch_size, settings.seed, data.home)
            if settings.prioritized
            else None
        )

    def update(self, step: int, rate: float, progress: float = 0.0) -> dict[str, Tensor]:
        """Update number `step` at learning rate `rate`, with the share `progress` of the budget gone.

        Returns its losses, still on the device.
        """
        self._seed(step)
        jobs = {"loss": partial(self._update_planner, step, rate, progress)}
        if self.network.locator:
            jobs["locator_loss"] = partial(self._update_locator, step, LOCATOR_RATE_GAIN * rate)
        average = partial(self.average.update, ema_rate(step, self.settings.ema_steps, self.settings.ema_power))
        return side_by_side(jobs, average, self.data.device.type == "cpu" and self.team.size == 1)

    def _update_planner(self, step: int, rate: float, progress: float) -> Tensor:
        """Every process draws the whole batch's random numbers, and keeps those of its own rows."""
        settings, data, mine = self.settings, self.data, self._my_windows
        numbers, upcoming = self.priorities.advance(step, progress) if self.priorities else (self._windows(step), None)
        windows = data.training[numbers]
        if settings.body_frame:
            history, actions = data.gather_with_poses(windows, hindsight=settings.hindsight)
            if self.network.locator and self.network.reach:
                jitter = POSE_JITTER * torch.randn_like(history[POSE])
                jitter[:, 2] /= self.network.reach
                history[POSE] += jitter
            history, actions = {name: values[mine] for name, values in history.items()}, actions[mine]
        else:
            history, actions = data.gather(windows[mine])
            if data.streams:
                upcoming = self._windows(step + 1) if upcoming is None else upcoming
                data.prefetch(data.training[upcoming[mine], : data.spec.obs_horizon][:, -data.frames :])
        self._mirror(history, actions, settings.batch_size // 2 - mine.start)
        shape = (settings.noise_draws, settings.batch_size, data.spec.pred_horizon, self.network.sample_size)
        noise = torch.randn(shape, device=data.device)[:, mine].flatten(0, 1)
        level = torch.rand(shape[:2], device=data.device)[:, mine].flatten()
        if self.team.size > 1:
            self._seed(step, 2 + self.team.rank)  # For crops, colours and dropout.
        with self._autocast():
            loss = self.network.loss(history, actions, noise, level, by_row=settings.prioritized)
        return self._descents[0].step(self.priorities.weigh(loss) if self.priorities else loss, rate)

    def _update_locator(self, step: int, rate: float) -> Tensor:
        data, locator, mine = self.data, self.network.locator, self._my_frames
        assert locator is not None and data.poses is not None
        rows, camera = data.training_rows[self._frames(step)[mine]], data.spec.images[0]
        batch = {camera: data.take(data.columns[camera], rows), POSE: data.take(data.poses, rows)}
        if data.streams:
            data.prefetch(data.training_rows[self._frames(step + 1)[mine]])
        self._mirror(batch, data.take(data.actions, rows), self.settings.locator_batch_size // 2 - mine.start)
        with self._autocast():
            loss = locator.loss(batch[camera], batch[POSE])
        return self._descents[1].step(loss, rate)

    def _autocast(self) -> AbstractContextManager:
        return torch.autocast(self.data.device.type, torch.bfloat16) if self.mixed else nullcontext()

    def _mirror(self, history: Tensors, actions: Tensor, half: int) -> None:
        """In place, those rows that belong to the whole batch's first half."""
        if self.symmetry and half > 0:
            mirrored, actions[:half] = self.symmetry({name: x[:half] for name, x in history.items()}, actions[:half])
            for name, values in mirrored.items():
                history[name][:half] = values

    def _seed(self, step: int, stream: int = 1) -> None:
        """An update's random numbers depend only on the seed and the step, so resuming needs no generator state."""
        seed = int(np.random.SeedSequence([self.settings.seed, step, stream]).generate_state(1)[0])
        if self.data.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def state(self) -> dict[str, Tensor]:
        tensors = gather_state({"live": self.network, "average": self.average.network}, self.optimizers)
        if self.priorities:
            tensors |= {f"priorities/{key}": value for key, value in self.priorities.state().items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor], source: Path) -> None:
        restore_state({"live": self.network, "average": self.average.network}, self.optimizers, tensors, source)
        if self.priorities:
            self.priorities.restore(part_of(tensors, "priorities"), source)
