"""Value decomposition for a team: QMIX, VDN and IQL, with double Q and TD(lambda) targets."""

import math
from collections import deque

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.improve.choosing.learner import Learner, Networks, make_buffer
from diffusion_policy.improve.choosing.team.episode_buffer import EpisodeBuffer
from diffusion_policy.improve.choosing.team.mixers import Independent, Monotonic, Sum
from diffusion_policy.improve.experience import Experience
from diffusion_policy.improve.settings import Practice
from diffusion_policy.layers.scaling import MinMax
from diffusion_policy.policy.chooser import Chooser, best, pick

LESSON_BATCHES, LESSON_PASSES = 8, 4
"""Targets cost several times what an update does. So they are computed for a lesson, which is then gone over again."""

Episodes = dict[str, Tensor]


def td_lambda(rewards: Tensor, values: Tensor, learnable: Tensor, discount: float, trace: float) -> Tensor:
    """Returns (episode, time, ...). `values` are 0 after an episode's end, and stand wherever not `learnable`."""
    returns = torch.empty_like(values)
    following = next_value = torch.zeros_like(values[:, 0])
    for t in reversed(range(values.shape[1])):
        estimate = rewards[:, t] + discount * ((1 - trace) * next_value + trace * following)
        returns[:, t] = following = torch.where(learnable[:, t], estimate, values[:, t])
        next_value = values[:, t]
    return returns


def _spread(values: Tensor, mask: Tensor) -> Tensor:
    """(decisions, ...) as (episode, time, ...), with zeros where `mask` is off."""
    table = values.new_zeros((*mask.shape, *values.shape[1:]))
    table[mask] = values
    return table


class _Mixing(nn.Module):
    """The mixer's state is the environment's global one, scaled, and what all agents observe."""

    def __init__(self, algo: str, agents: int, feature_size: int, state_size: int) -> None:
        super().__init__()
        self.scaler = MinMax(state_size)
        self.mixer = (
            Monotonic(agents, state_size + agents * feature_size)
            if algo == "qmix"
            else {"vdn": Sum, "iql": Independent}[algo]()
        )

    def forward(self, utilities: Tensor, episodes: Episodes) -> Tensor:
        """From (decisions, agents). An absent agent adds nothing."""
        mask = episodes["mask"]
        state = torch.cat([self.scaler(episodes["state"][mask]), episodes["features"][mask].flatten(1)], -1)
        return self.mixer(utilities * episodes["present"][mask], state)


class TeamLearner(Learner):
    default_reuse = 8.0

    def __init__(self, chooser: Chooser, settings: Practice, example: Experience, longest: int) -> None:
        """`example` gives the shapes, and the scale of the global state. `longest` is in decisions."""
        _, agents, feature_size = example.columns["features"].shape
        states = example.columns["state"]
        mixing = _Mixing(settings.algo, agents, feature_size, states.shape[1])
        if states.size:
            mixing.scaler.fit(states)
        super().__init__(Networks(chooser, mixing.to(next(chooser.parameters()).device)), settings)
        self.buffer = EpisodeBuffer(make_buffer(settings, math.ceil(settings.capacity / longest)), longest)
        self._trace = settings.trace_in_force()
        self._random = np.random.default_rng(settings.seed)
        self._mean_length = 1.0
        self._batches: deque[tuple[Episodes, np.ndarray]] = deque()

    def store(self, experience: Experience) -> int:
        self.buffer.add(experience)
        self._mean_length = float(experience.lengths.mean())
        return experience.decisions

    def loss(self, progress: float) -> tuple[Tensor, int, dict[str, Tensor]]:
        if not self._batches:
            self._prepare_lesson(progress)
        episodes, ids = self._batches.popleft()
        loss, values, errors = self.errors(episodes)
        self.buffer.replay.update(ids, errors.nan_to_num(0, 0, 0).cpu().numpy())
        return loss, len(values), {"loss": loss, "value": values.mean()}

    def errors(self, episodes: Episodes) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, each decision's value, and each episode's mean absolute error."""
        mask, chooser = episodes["mask"], self.live.chooser
        utilities = chooser(self._features(chooser, episodes), self._taken(episodes)[:, :, None])[..., 0]
        values = self.live.helper(utilities, episodes)
        counted = self._counted(episodes)[mask]
        error = (episodes["target"][mask] - values) * counted
        weights = episodes["weight"][:, None].expand_as(mask)[mask]
        loss = (weights[:, None] * error.square()).sum() / counted.sum().clamp(min=1)
        return loss, values, _spread(error.detach().abs().mean(-1), mask).sum(1) / mask.sum(1)

    @torch.no_grad()
    def targets(self, episodes: Episodes) -> Tensor:
        """The online network picks among each agent's available choices; the target copies value and mix the picks."""
        mask, online, target = episodes["mask"], self.live.chooser, self.ema.chooser
        chunks = episodes["chunks"][mask]
        pairs = zip(self._features(online, episodes).split(256), chunks.split(256), strict=True)  # To stay in cache.
        utilities = torch.cat([online(*pair) for pair in pairs])
        choices = best(utilities, episodes["available"][mask])
        picked = target(self._features(target, episodes), pick(chunks, choices)[:, :, None])[..., 0]
        values, rewards = _spread(self.ema.helper(picked, episodes), mask), episodes["reward"][..., None]
        return td_lambda(rewards, values, self._counted(episodes), self.settings.discount, self._trace)

    def _counted(self, episodes: Episodes) -> Tensor:
        """(episode, time, values): which of the mixer's outputs have a target."""
        counted = (episodes["learnable"] & episodes["mask"])[..., None]
        return counted & episodes["present"] if self.settings.algo == "iql" else counted

    def _taken(self, episodes: Episodes) -> Tensor:
        mask = episodes["mask"]
        return (
            episodes["taken"][mask] if "taken" in episodes else pick(episodes["chunks"][mask], episodes["choice"][mask])
        )

    def _features(self, chooser: Chooser, episodes: Episodes) -> Tensor:
        """(decisions, agents, size), with what a recurrent chooser would have remembered by then."""
        mask = episodes["mask"]
        features = episodes["features"][mask]
        if chooser.cell is None:
            return features
        mask = mask[:, : int(mask.any(0).sum())]
        seen, taken = (_spread(each, mask).transpose(0, 1).flatten(1, 2) for each in (features, self._taken(episodes)))
        memory, recalled = seen.new_zeros((seen.shape[1], chooser.memory_size)), []
        for now, chunk in zip(seen, taken, strict=True):
            recalled.append(chooser.recall(now, memory))
            memory = chooser.remember(recalled[-1], chunk)
        return torch.stack(recalled).unflatten(1, (len(mask), -1)).transpose(0, 1)[mask]

    def _prepare_lesson(self, progress: float) -> None:
        count = max(round(self.settings.batch_size / self._mean_length), 1)
        items, ids, weights = self.buffer.sample(LESSON_BATCHES * count, progress)
        lesson = self.tensors({**items, "weight": weights})
        lesson["taken"] = pick(lesson["chunks"], lesson["choice"])
        lesson["target"] = self.targets(lesson)
        del lesson["chunks"], lesson["available"]
        for _ in range(LESSON_PASSES):
            for rows in self._random.permutation(len(ids)).reshape(LESSON_BATCHES, count):
                self._batches.append(({name: values[rows] for name, values in lesson.items()}, ids[rows]))
