"""Value decomposition for a team: QMIX, VDN and IQL, with double Q and TD(lambda) targets."""

import math
from collections import deque
from contextlib import closing
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.actions.codecs import OffsetsConfig
from diffusion_policy.encoders.vector import Vector, VectorConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.models.chooser import Chooser, best, pick
from diffusion_policy.models.config import Choosing, PolicyConfig, Teamwork
from diffusion_policy.models.layers import MinMax
from diffusion_policy.models.network import ChoosingNetwork, Network, build_network, proposer_of
from diffusion_policy.replay import Buffer, Sample
from diffusion_policy.rl.chooser_learners import ChooserLearner, Networks, make_buffer
from diffusion_policy.rl.experience import Experience, learnable, padded, step_mask
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.tasks.keys import match_keys
from diffusion_policy.tasks.task import Task, TeamTask

# MERGED Whole episodes of a team, as (episode, time, agent, ...).


COLUMNS = ("features", "chunks", "choice", "available", "present", "state", "reward")


class EpisodeBuffer:
    """Pads episodes to `longest` decisions, and keeps them in any of the replay buffers.

    Beside the `COLUMNS`, a sample has `mask` for the places that hold a decision and `learnable` for those of them that
    have a target, both (episode, time).
    """

    def __init__(self, replay: Buffer, longest: int) -> None:
        self.replay, self._longest = replay, longest

    def add(self, experience: Experience) -> None:
        mask = step_mask(experience.lengths, self._longest)
        items = {name: padded(experience.columns[name], mask) for name in COLUMNS}
        targeted = learnable(experience.lengths, experience.terminated, self._longest)
        self.replay.add(items | {"mask": mask, "learnable": targeted})

    def sample(self, count: int, progress: float) -> Sample:
        """Cut to the longest episode in it."""
        items, ids, weights = self.replay.sample(count, progress)
        longest = int(np.count_nonzero(items["mask"].any(0)))
        return Sample({name: values[:, :longest] for name, values in items.items()}, ids, weights)


# MERGED From each agent's utility (..., agents) to the values that the team's reward trains. Only training uses them.


class Independent(nn.Module):
    """IQL: each utility is trained on the team's reward by itself."""

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        return utilities


class Sum(nn.Module):
    """VDN (Sunehag et al., 2018)."""

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        return utilities.sum(-1, keepdim=True)


class Monotonic(nn.Module):
    """QMIX (Rashid et al., 2018): a hypernetwork on the global state gives a small network non-negative weights.

    So the team's value never falls as a utility rises, and each agent's best choice is the team's best.
    """

    def __init__(self, agents: int, state_size: int, width: int = 32, hidden: int = 64) -> None:
        super().__init__()
        self.agents, self.width = agents, width
        self.sizes = [agents * width, width, width, 1]
        last = nn.Linear(hidden, sum(self.sizes))
        self.hyper = nn.Sequential(nn.Linear(state_size, hidden), nn.ReLU(), last)
        with torch.no_grad():  # It starts near the utilities' mean, so that those of a lone agent keep their meaning.
            last.weight.mul_(0.3)
            for bias, start in zip(last.bias.split(self.sizes), (1, 0, 1, 0), strict=True):
                bias.fill_(start)

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        first, first_bias, second, second_bias = self.hyper(state).split(self.sizes, -1)
        first = first.abs().unflatten(-1, (self.agents, self.width))
        hidden = functional.elu((utilities[..., None] * first).mean(-2) + first_bias)
        return (hidden * second.abs()).mean(-1, keepdim=True) + second_bias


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


class TeamLearner(ChooserLearner):
    default_reuse = 8.0

    def __init__(self, chooser: Chooser, settings: PracticeSettings, example: Experience, longest: int) -> None:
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


# MERGED Making a member of a team out of a single-agent policy.


MEMORY_WIDTH = 64


def require_fit(task: Task, settings: PracticeSettings) -> None:
    if settings.for_teams and not task.agents:
        raise SettingsError(
            f"{settings.algo} trains a team, and {task.name} has one agent. Use --algo apex, or name a team's "
            f"environment with --env {task.team_env or 'pettingzoo:ID'}."
        )
    if task.agents and not settings.for_teams:
        raise SettingsError(f"{task.name} has several agents, and {settings.algo} trains one. Use --algo qmix.")


def teamwork(config: PolicyConfig, task: Task, settings: PracticeSettings) -> Teamwork:
    """The chooser also sees each vector of an agent's observation that the policy does not take whole."""
    spec, offered = config.spec, cast(TeamTask, task).offered(config.spec)
    keys = {name: key for name, key in task.environment.keys.items() if name in spec.observations}
    parts = [part for selection in match_keys(spec, offered, keys)[0].values() for part in selection.parts]
    taken = {part.key for part in parts if part.span is None} | spec.observations.keys()
    extras = {key: shape[0] for key, shape in offered.items() if len(shape) == 1 and key not in taken}
    return Teamwork(
        agents=task.agents,
        extras=extras,
        # Their scale comes from starts alone, which a velocity soon leaves far behind.
        encoders=tuple(VectorConfig(features=(name,), squashed=True) for name in extras),
        # Only where an action is a place that the policy observes is it known what holding still means.
        hold=isinstance(config.codecs[0], OffsetsConfig) and config.codecs[0].covers(spec),
        memory=MEMORY_WIDTH * settings.recurrent,
    )


def fit_extras(network: ChoosingNetwork, task: Task) -> None:
    """Scale them by their range over some starts."""
    if vectors := [encoder for encoder in network.partners if isinstance(encoder, Vector)]:
        with closing(task.simulator(network.config.outer_spec, None)) as simulator:
            simulator.reset(seeds := RECORDING_SEEDS[: min(64, task.most_side_by_side)])
            seen = simulator.observe(np.arange(len(seeds)))
        for encoder in vectors:
            [name] = encoder.six_d
            encoder.scaling.fit(seen[name].reshape(-1, seen[name].shape[-1]).astype(np.float32))


def as_team(network: Network, task: Task) -> Network:
    """Copies of a single policy, which act as it does, in the form of a team."""
    config = network.config
    if config.outer_spec.agents:
        return network
    alone = config.chooser or Choosing(proposals=1, jitter=0, width=2, layers=1)
    team = build_network(replace(config, chooser=replace(alone, team=Teamwork(agents=task.agents, extras={}))))
    (team if config.chooser else proposer_of(team)).load_state_dict(network.state_dict())
    return team
