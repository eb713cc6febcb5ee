"""IMPALA (Espeholt et al., 2018): an actor-critic whose V-trace targets make up for the actors' older weights."""

from collections import deque

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.improve.choosing.learner import Learner, Networks
from diffusion_policy.improve.experience import Experience, learnable, padded, step_mask
from diffusion_policy.improve.settings import Practice
from diffusion_policy.layers.scaling import MinMax
from diffusion_policy.policy.chooser import Chooser, head, pick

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
    """The value targets and the advantages. Arrays are (..., time), and `bootstrap` (...) follows the last value."""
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


def _scaling(features: int, states: np.ndarray) -> MinMax:
    """It leaves the features as they are."""
    scaling, ends = MinMax(features + states.shape[1]), np.array([states.min(0), states.max(0)])
    scaling.fit(np.hstack([np.tile([[-1], [1]], features), ends]))
    return scaling


class Impala(Learner):
    default_reuse = 2.0
    hoards = False

    def __init__(self, chooser: Chooser, settings: Practice, states: np.ndarray | None = None) -> None:
        """With examples of the simulator's full `states`, the value function reads those too."""
        first, inputs = chooser.scorer.features, chooser.scorer.features.in_features
        scaling = [] if states is None else [_scaling(inputs, states)]
        inputs += 0 if states is None else states.shape[1]
        value = nn.Sequential(*scaling, nn.Linear(inputs, settings.width), head(settings.width, settings.layers, 1))
        super().__init__(Networks(chooser, value.to(first.weight.device)), settings)
        self._batches: deque[Experience] = deque()

    @property
    def acting(self) -> Chooser:
        return self.live.chooser

    @property
    def hungry(self) -> bool:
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
        lesson = self.tensors(self._lesson(episodes, log_ratios.cpu().numpy(), values.detach().cpu().numpy()))
        entropy = -(log_probabilities.exp() * log_probabilities).sum(-1).mean()
        value_loss = (lesson["target"] - values).square().mean()
        policy_loss = -(lesson["advantage"] * chosen).mean()
        loss = policy_loss + VALUE_WEIGHT * value_loss - self.settings.entropy * entropy
        figures = {"loss": value_loss, "value": values.mean(), "entropy": entropy}
        return loss, len(values), figures | {"log_ratio": log_ratios.abs().mean()}

    def _lesson(self, episodes: Experience, log_ratios: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
        mask = step_mask(episodes.lengths)
        # A ratio of zero makes a step's target its own value and its advantage zero: right for padding and time-outs.
        ratios = np.where(learnable(episodes.lengths, episodes.terminated), padded(log_ratios, mask), -np.inf)
        rewards, discounts = padded(episodes.columns["reward"], mask), np.full(mask.shape, self.settings.discount)
        table, nothing = padded(values, mask), np.zeros(len(mask))
        targets, advantages = v_trace(ratios, rewards, table, nothing, discounts, c_max=self.settings.trace_in_force())
        return {"target": targets[mask], "advantage": advantages[mask]}
