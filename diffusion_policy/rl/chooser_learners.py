"""The learners of a single agent's chooser, Ape-X and IMPALA, and the base class that a team's learner shares."""

import copy
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.models.chooser import Chooser, head, pick
from diffusion_policy.models.layers import MinMax
from diffusion_policy.models.network import ChoosingNetwork
from diffusion_policy.replay import Buffer, NStep, ProportionalBuffer, RankBuffer, UniformBuffer, n_step
from diffusion_policy.rl.experience import Columns, Experience, Weights, arrays_of, learnable, padded, step_mask
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.training.step import gather_state, restore_state

MAX_GRAD_NORM = 1.0
FINAL_LR_FRACTION = 0.1


class Networks(nn.Module):
    """The chooser, and a `helper` that only training uses: a value function or a mixer."""

    def __init__(self, chooser: Chooser, helper: nn.Module | None = None) -> None:
        super().__init__()
        self.chooser, self.helper = chooser, helper or nn.Identity()


class ChooserLearner(ABC):
    """Holds the online (`live`) and target (`ema`) networks and their optimiser.

    A decision is one choice of a chunk. The learner trains on each `reuse` times on average, then waits for new ones.
    """

    default_reuse = 4.0
    has_replay = True

    def __init__(self, networks: Networks, settings: PracticeSettings) -> None:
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
        """The chooser that actors play with."""
        return self.ema.chooser

    def weights(self, version: int, progress: float) -> Weights:
        return Weights(arrays_of(self.acting), version, progress)

    def refit(self, network: ChoosingNetwork) -> None:  # noqa: B027
        """Do nothing: the alarm and guards fit the frozen policy, and a chooser only picks among its proposals."""

    def provenance(self) -> dict[str, Any]:
        return {}

    def trained(self, network: ChoosingNetwork) -> ChoosingNetwork:
        network.chooser.load_state_dict(self.ema.chooser.state_dict())
        return network

    @property
    def needs_experience(self) -> bool:
        return self._credit <= 0

    def absorb(self, experience: Experience, progress: float = 0.0) -> None:
        # The credit is capped, so that a learner that fell behind does not replay old decisions indefinitely.
        limit = self.reuse * self.settings.capacity
        self._credit = min(self._credit + self.reuse * self.store(experience), limit)

    def update(self, progress: float) -> dict[str, Tensor]:
        """Take one gradient step, and return its metrics. `progress` is the fraction of the budget that is spent."""
        loss, used, metrics = self.loss(progress)
        self._credit -= used
        self.optimizer.param_groups[0]["lr"] = self.learning_rate(progress)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRAD_NORM, foreach=self.device.type != "mps")
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self._averaged, self._parameters, self.settings.average_rate)
        return {name: value.detach() for name, value in metrics.items()}

    def learning_rate(self, progress: float) -> float:
        return self.settings.learning_rate * min(1, FINAL_LR_FRACTION + 2 * (1 - FINAL_LR_FRACTION) * (1 - progress))

    @abstractmethod
    def store(self, experience: Experience) -> int:
        """Keep the experience for later updates, and return how many decisions it adds."""

    @abstractmethod
    def loss(self, progress: float) -> tuple[Tensor, int, dict[str, Tensor]]:
        """Return the loss of one batch, the number of decisions in it, and metrics."""

    def tensors(self, columns: Columns) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values).to(self.device) for name, values in columns.items()}

    def state(self) -> dict[str, Tensor]:
        """The tensors to resume from. The replay is left out: it is far larger, and actors refill it in seconds."""
        return gather_state(self.live, self.ema, [self.optimizer])

    def restore(self, tensors: dict[str, Tensor], source: Path) -> None:
        restore_state(self.live, self.ema, [self.optimizer], tensors, source)


def make_buffer(settings: PracticeSettings, capacity: int) -> Buffer:
    kinds = {"uniform": UniformBuffer, "proportional": ProportionalBuffer, "rank": RankBuffer}
    return kinds[settings.replay](capacity, seed=settings.seed)


OFFSET_COST = 0.01
"""The weight of the L2 penalty that keeps DDPG's offsets near zero wherever the critic is indifferent."""


def _transitions(experience: Experience, settings: PracticeSettings) -> NStep:
    rewards = experience.columns["reward"]
    return n_step(rewards, experience.lengths, experience.terminated, settings.n_steps, settings.discount)


def first_errors(experience: Experience, settings: PracticeSettings) -> np.ndarray:
    """Return the initial priorities, the n-step TD errors of the actor's values, and remove the value columns."""
    value, best_value = experience.columns.pop("value"), experience.columns.pop("best_value")
    starts, returns, ends, discounts = _transitions(experience, settings)
    return (returns + discounts * best_value[ends] - value[starts]).astype(np.float32)


class Apex(ChooserLearner):
    """Ape-X (Horgan et al., 2018): n-step double Q-learning from one prioritized replay, and its DDPG form.

    An action A is one of the chunks proposed in state S. With online weights θ, target weights θ⁻ (a moving average of
    θ) and the replay's importance weights w:

        G_t = R_{t+1} + gamma R_{t+2} + ... + gamma^(n-1) R_{t+n} + gamma^n q(S_{t+n}, argmax_a q(S_{t+n}, a, θ), θ⁻)
        loss = mean of w (G_t - q(S_t, A_t, θ))²,  and a transition's priority is |G_t - q(S_t, A_t, θ)|

    The DDPG form adds a learned offset π(S, a, φ) to each proposal a, and trains φ to raise q(S, a + π(S, a, φ), θ⁻).
    """

    def __init__(self, chooser: Chooser, settings: PracticeSettings) -> None:
        super().__init__(Networks(chooser), settings)
        self.replay = make_buffer(settings, settings.capacity)

    def store(self, experience: Experience) -> int:
        columns = experience.columns
        starts, returns, ends, discounts = _transitions(experience, self.settings)
        proposed = columns["chunks"][starts, columns["choice"][starts]]
        items = {
            "features": columns["features"][starts],
            "taken": proposed,
            "return": returns.astype(np.float32),
            "discount": discounts.astype(np.float32),
            "next_features": columns["features"][ends],
            "next_chunks": columns["chunks"][ends],
        }
        if "offset" in columns:
            items |= {"proposed": proposed, "taken": proposed + columns["offset"][starts]}
        self.replay.add(items, experience.first_errors)
        return len(starts)

    def loss(self, progress: float) -> tuple[Tensor, int, dict[str, Tensor]]:
        sample = self.replay.sample(self.settings.batch_size, progress)
        batch = self.tensors({**sample.items, "weight": sample.weights})
        value = self.live.chooser(batch["features"], batch["taken"][:, None])[:, 0]
        error = self.targets(batch) - value
        # Keep non-finite TD errors out of the priorities. The run detects them in the loss.
        self.replay.update(sample.ids, error.detach().nan_to_num(0, 0, 0).cpu().numpy())
        loss = (batch["weight"] * error.square()).mean()
        return loss + self._offset_loss(batch), len(value), {"loss": loss, "value": value.mean()}

    @torch.no_grad()
    def targets(self, batch: dict[str, Tensor]) -> Tensor:
        """Return the n-step targets (batch,): the online network picks the next proposal, the target one values it."""
        features, chunks, target = batch["next_features"], batch["next_chunks"], self.ema.chooser
        if target.nudger:
            chunks = chunks + target.offsets(features, chunks)
        if chunks.shape[1] > 1:
            chunks = pick(chunks, self.live.chooser(features, chunks).argmax(-1))[:, None]
        return batch["return"] + batch["discount"] * target(features, chunks)[:, 0]

    def _offset_loss(self, batch: dict[str, Tensor]) -> Tensor | float:
        """DDPG's actor loss. It uses the target critic, which takes no gradient."""
        chooser = self.live.chooser
        if chooser.nudger is None:
            return 0.0
        proposed = batch["proposed"][:, None]
        offsets = chooser.offsets(batch["features"], proposed)
        value = self.ema.chooser(batch["features"], proposed + offsets)
        return OFFSET_COST * (offsets / chooser.offset).square().mean() - value.mean()


VALUE_WEIGHT = 0.5


def v_trace(
    log_ratios: np.ndarray,
    rewards: np.ndarray,
    values: np.ndarray,
    bootstrap: np.ndarray,
    discounts: np.ndarray,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    rho_pg: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """V-trace's value targets v_s and policy-gradient advantages (Espeholt et al., 2018).

    The arrays are (..., time), except `bootstrap` (...), the value after the last step. `log_ratios` is log π/μ of each
    action taken, where π is the learner's policy and μ the actor's older one.

        rho_t = min(rho_max, π/μ),  c_t = min(c_max, π/μ),  δ_t V = rho_t (r_t + gamma V(x_{t+1}) - V(x_t))
        v_s = V(x_s) + δ_s V + gamma c_s (v_{s+1} - V(x_{s+1}))
        advantage_s = min(rho_pg, π/μ) (r_s + gamma v_{s+1} - V(x_s))
    """
    ratios = np.exp(log_ratios.clip(max=50))
    targets, advantages = np.empty_like(values), np.empty_like(values)
    next_value = next_target = bootstrap
    for t in reversed(range(values.shape[-1])):
        r, reward, value, gamma = ratios[..., t], rewards[..., t], values[..., t], discounts[..., t]
        delta = np.minimum(rho_max, r) * (reward + gamma * next_value - value)
        targets[..., t] = value + delta + gamma * np.minimum(c_max, r) * (next_target - next_value)
        advantages[..., t] = np.minimum(rho_pg, r) * (reward + gamma * next_target - value)
        next_value, next_target = value, targets[..., t]
    return targets, advantages


def _state_scaling(features: int, states: np.ndarray) -> MinMax:
    """A scaling of [features, state] that fits the range of `states`, and leaves the features unchanged."""
    scaling, ends = MinMax(features + states.shape[1]), np.array([states.min(0), states.max(0)])
    scaling.fit(np.hstack([np.tile([[-1], [1]], features), ends]))
    return scaling


class Impala(ChooserLearner):
    """IMPALA (Espeholt et al., 2018): an actor-critic whose `v_trace` targets correct for the actors' older weights.

    loss = -advantage_s log π(a_s | x_s) + VALUE_WEIGHT (v_s - V(x_s))² - entropy H(π(· | x_s))
    """

    default_reuse = 2.0
    has_replay = False

    def __init__(self, chooser: Chooser, settings: PracticeSettings, states: np.ndarray | None = None) -> None:
        """Build the value function. If sample simulator `states` (steps, size) are given, it also reads the state."""
        first, inputs = chooser.scorer.features, chooser.scorer.features.in_features
        scaling = [] if states is None else [_state_scaling(inputs, states)]
        inputs += 0 if states is None else states.shape[1]
        value = nn.Sequential(*scaling, nn.Linear(inputs, settings.width), head(settings.width, settings.layers, 1))
        super().__init__(Networks(chooser, value.to(first.weight.device)), settings)
        self._batches: deque[Experience] = deque()

    @property
    def acting(self) -> Chooser:
        return self.live.chooser

    @property
    def needs_experience(self) -> bool:
        return not self._batches

    def store(self, experience: Experience) -> int:
        """Cut a round into batches of whole episodes."""
        ends = np.concatenate([[0], experience.lengths.cumsum()])
        count = min(max(round(experience.decisions / self.settings.batch_size), 1), len(experience.lengths))
        batches = []
        for rows in np.array_split(np.arange(len(experience.lengths)), count):
            columns = {name: values[ends[rows[0]] : ends[rows[-1] + 1]] for name, values in experience.columns.items()}
            batches.append(Experience(columns, experience.lengths[rows], experience.terminated[rows]))
        self._batches += [batches[index % count] for index in range(max(round(self.reuse * count), 1))]
        return experience.decisions

    def loss(self, progress: float) -> tuple[Tensor, int, dict[str, Tensor]]:
        episodes = self._batches.popleft()
        batch = self.tensors(episodes.columns)
        log_probabilities = self.live.chooser(batch["features"], batch["chunks"]).log_softmax(-1)
        known = torch.cat([batch["features"], batch["state"]], -1) if "state" in batch else batch["features"]
        chosen, values = pick(log_probabilities, batch["choice"]), self.live.helper(known)[:, 0]
        log_ratios = (chosen - batch["log_probability"]).detach()
        targets = self.tensors(self._targets(episodes, log_ratios.cpu().numpy(), values.detach().cpu().numpy()))
        entropy = -(log_probabilities.exp() * log_probabilities).sum(-1).mean()
        value_loss = (targets["target"] - values).square().mean()
        policy_loss = -(targets["advantage"] * chosen).mean()
        loss = policy_loss + VALUE_WEIGHT * value_loss - self.settings.entropy * entropy
        metrics = {"loss": value_loss, "value": values.mean(), "entropy": entropy}
        return loss, len(values), metrics | {"log_ratio": log_ratios.abs().mean()}

    def _targets(self, episodes: Experience, log_ratios: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
        mask = step_mask(episodes.lengths)
        # A ratio of zero makes a step's target its own value and its advantage zero: right for padding and time-outs.
        ratios = np.where(learnable(episodes.lengths, episodes.terminated), padded(log_ratios, mask), -np.inf)
        rewards, discounts = padded(episodes.columns["reward"], mask), np.full(mask.shape, self.settings.discount)
        table, zeros = padded(values, mask), np.zeros(len(mask))
        targets, advantages = v_trace(ratios, rewards, table, zeros, discounts, c_max=self.settings.trace_in_force())
        return {"target": targets[mask], "advantage": advantages[mask]}
