"""Self-imitation (after Oh et al., 2018): the whole policy, encoders included, learns from what it got right."""

import copy
import math
from pathlib import Path

import torch
from torch import Tensor, nn

from diffusion_policy.improve.demonstrations import Taught
from diffusion_policy.improve.experience import Experience
from diffusion_policy.improve.imitating.actor import WORTH
from diffusion_policy.improve.settings import Practice
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.replay import ProportionalBuffer
from diffusion_policy.training.optim.distributed import ProcessGroup
from diffusion_policy.training.optim.ema import Ema
from diffusion_policy.training.optim.optimisation import OptimizerStep
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.state import gather_state, restore_state
from diffusion_policy.transforms.base import ACTIONS

UPDATES_A_STEP = 0.05
"""Of the simulator."""
FEWEST_SUCCESSES, BURST_SUCCESSES, BURST_EPISODES, LAST_BURST = 8, 120, 300, 0.83
"""It learns in bursts: after so many more successes or episodes, and once this share of the budget is gone.

A policy that learnt from each success as it came would learn its random shifts by heart, and then add more to those.
"""
DEMONSTRATED_SHARE = 0.25
OWN_BLUR = 0.5
"""With more starts to learn from, the state needs less hiding than in the demonstrations."""
WARMUP_STEPS, DECAY_SHARE = 30, 0.7
REPLAY_BYTES = 10**9


class SelfImitation:
    hoards = True

    def __init__(self, network: PolicyNetwork, settings: Practice, recipe: Settings, taught: Taught | None) -> None:
        """`recipe` is how the policy was trained."""
        self.settings, self._recipe, self._taught = settings, recipe, taught
        self.live, self.device = copy.deepcopy(network).requires_grad_(True).train(), next(network.parameters()).device
        self._ema, apart = Ema(self.live), [*filter(None, [self.live.continuation])]
        self._step = OptimizerStep(self.live, recipe, torch.float32, ProcessGroup(self.device), apart)
        self._replay: ProportionalBuffer | None = None
        self._successes, self._news, self._credit = 0, list[bool](), 0.0
        """The news are the outcomes since the last burst, and the credit is the rows that they have earned."""
        self._burst, self._done, self._began = 0, 0, 0.0
        """Its updates, those that are done, and the progress at its start."""
        steps = network.config.spec.action_horizon
        self._reuse = settings.reuse or UPDATES_A_STEP * steps * settings.batch_size

    @property
    def acting(self) -> nn.Module:
        return self._ema.network

    def trained(self, network: PolicyNetwork) -> PolicyNetwork:
        network.load_state_dict(self._ema.network.state_dict())
        return network

    @property
    def hungry(self) -> bool:
        return self._done >= self._burst

    def absorb(self, experience: Experience, progress: float) -> None:
        outcomes = [bool(episode.success) for episode in experience.episodes]
        self._successes, self._news = self._successes + sum(outcomes), self._news + outcomes
        self._credit += self._reuse * experience.decisions
        due = sum(self._news) >= BURST_SUCCESSES or len(self._news) >= BURST_EPISODES
        last = progress >= LAST_BURST > self._began
        if self.hungry and self._successes >= FEWEST_SUCCESSES and (due or last):
            self._burst, self._done, self._began = math.ceil(self._credit / self.settings.batch_size), 0, progress
            self._news, self._credit = [], 0.0
        if not (windows := dict(experience.columns)):
            return
        worth = windows.pop(WORTH)
        if self._replay is None:
            fitting = REPLAY_BYTES // sum(column[0].nbytes for column in windows.values())
            capacity = max(min(self.settings.capacity, fitting), 1)
            self._replay = ProportionalBuffer(capacity, alpha=1, epsilon=0, seed=self.settings.seed)
        self._replay.add(windows, worth)

    def update(self, progress: float) -> dict[str, Tensor]:
        history, actions = self._batch(self.settings.batch_size)
        rows = self._recipe.noise_draws * len(actions)
        noise = torch.randn(rows, actions.shape[1], self.live.config.sample_size, device=self.device)
        loss = self.live.denoise(history, actions, noise, torch.rand(rows, device=self.device)).losses.mean()
        loss = self._step(loss, self.learning_rate(progress))
        self._done += 1
        self._ema.update(self.settings.average_rate)
        return {"loss": loss}

    def learning_rate(self, progress: float) -> float:
        """It falls to zero by the end of each burst, also of one that the budget cuts short."""
        left = min(1 - self._done / max(self._burst, 1), (1 - progress) / (1 - self._began))
        return self.settings.learning_rate * min(1, (self._done + 1) / WARMUP_STEPS, left / DECAY_SHARE)

    def _batch(self, size: int) -> tuple[Tensors, Tensor]:
        assert self._replay is not None
        shown = int(DEMONSTRATED_SHARE * size) if self._taught else 0
        own = {
            name: torch.from_numpy(rows).to(self.device)
            for name, rows in self._replay.sample(size - shown).items.items()
        }
        if not (self._taught and shown):
            return own, own.pop(ACTIONS)
        batch = self._taught.batch(shown)
        for name in batch.history.keys() - own.keys():  # What a transform added: the blur of a state.
            own[name] = OWN_BLUR * batch.history[name][torch.arange(size - shown) % shown]
        history = {name: torch.cat([rows, own[name]]) for name, rows in batch.history.items()}
        return history, torch.cat([batch.actions, own[ACTIONS]])

    def state(self) -> Tensors:
        return gather_state(self.live, self._ema.network, self._step.optimizers)

    def restore(self, tensors: Tensors, source: Path) -> None:
        restore_state(self.live, self._ema.network, self._step.optimizers, tensors, source)
