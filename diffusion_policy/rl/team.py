"""Practice for a team: turning a policy into a team, and value decomposition by QMIX, VDN or IQL."""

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

MEMORY_WIDTH = 64
BATCHES_PER_SAMPLE, PASSES_PER_SAMPLE = 8, 4
"""TD targets cost several times what an update does, so they are computed for 8 batches, each then used 4 times."""
Episodes = dict[str, Tensor]
COLUMNS = ("features", "chunks", "choice", "available", "present", "state", "reward")


class EpisodeBuffer:
    """A replay of whole episodes, as (episode, time, agent, ...), padded to `longest` decisions.

    Beside the `COLUMNS`, a sample has `mask`, true where there is a decision, and `learnable`, true where that decision
    has a target. Both are (episode, time).
    """

    def __init__(self, replay: Buffer, longest: int) -> None:
        self.replay, self._longest = replay, longest

    def add(self, experience: Experience) -> None:
        mask = step_mask(experience.lengths, self._longest)
        items = {name: padded(experience.columns[name], mask) for name in COLUMNS}
        targeted = learnable(experience.lengths, experience.terminated, self._longest)
        self.replay.add(items | {"mask": mask, "learnable": targeted})

    def sample(self, count: int, progress: float) -> Sample:
        """Sample `count` episodes, and trim the padding to the longest of them."""
        items, ids, weights = self.replay.sample(count, progress)
        longest = int(np.count_nonzero(items["mask"].any(0)))
        return Sample({name: values[:, :longest] for name, values in items.items()}, ids, weights)


class NoMixer(nn.Module):
    """IQL (independent Q-learning): each agent's Q-value is trained separately on the team's reward."""

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        return utilities


class VDNMixer(nn.Module):
    """VDN (Sunehag et al., 2018): Q_tot is the sum of the agents' utilities Q_a, (..., agents) -> (..., 1)."""

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        return utilities.sum(-1, keepdim=True)


class QMixer(nn.Module):
    """QMIX (Rashid et al., 2018): Q_tot = |W_2| elu(|W_1| Q + b_1) + b_2, here with means in place of sums.

    Q is the agents' utilities (..., agents), and a hypernetwork computes W and b from the global state s. Since
    ∂Q_tot/∂Q_a >= 0, each agent's best choice is also the team's best.
    """

    def __init__(self, agents: int, state_size: int, width: int = 32, hidden: int = 64) -> None:
        super().__init__()
        self.agents, self.width = agents, width
        self.sizes = [agents * width, width, width, 1]
        last = nn.Linear(hidden, sum(self.sizes))
        self.hyper = nn.Sequential(nn.Linear(state_size, hidden), nn.ReLU(), last)
        with torch.no_grad():  # Start near the utilities' mean, so that a single-agent chooser's values stay valid.
            last.weight.mul_(0.3)
            for bias, start in zip(last.bias.split(self.sizes), (1, 0, 1, 0), strict=True):
                bias.fill_(start)

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        first, first_bias, second, second_bias = self.hyper(state).split(self.sizes, -1)
        first = first.abs().unflatten(-1, (self.agents, self.width))
        hidden = functional.elu((utilities[..., None] * first).mean(-2) + first_bias)
        return (hidden * second.abs()).mean(-1, keepdim=True) + second_bias


def td_lambda(rewards: Tensor, values: Tensor, learnable: Tensor, discount: float, trace: float) -> Tensor:
    """The TD(λ) returns (episode, time, ...): y_t = r_t + gamma ((1 - λ) V_{t+1} + λ y_{t+1}), with λ = `trace`.

    `values` V must be 0 after an episode's end. Wherever a step is not `learnable`, y_t = V_t.
    """
    returns = torch.empty_like(values)
    following = next_value = torch.zeros_like(values[:, 0])
    for t in reversed(range(values.shape[1])):
        estimate = rewards[:, t] + discount * ((1 - trace) * next_value + trace * following)
        returns[:, t] = following = torch.where(learnable[:, t], estimate, values[:, t])
        next_value = values[:, t]
    return returns


def _padded(values: Tensor, mask: Tensor) -> Tensor:
    """Reshape (decisions, ...) to (episode, time, ...), with zeros where `mask` is false."""
    table = values.new_zeros((*mask.shape, *values.shape[1:]))
    table[mask] = values
    return table


class _Mixing(nn.Module):
    """Feeds a mixer, which only training uses, with the scaled global state and all agents' features."""

    def __init__(self, algo: str, agents: int, feature_size: int, state_size: int) -> None:
        super().__init__()
        self.scaler = MinMax(state_size)
        inputs = state_size + agents * feature_size
        self.mixer = QMixer(agents, inputs) if algo == "qmix" else VDNMixer() if algo == "vdn" else NoMixer()

    def forward(self, utilities: Tensor, episodes: Episodes) -> Tensor:
        """Mix the utilities (decisions, agents). An absent agent adds nothing."""
        mask = episodes["mask"]
        state = torch.cat([self.scaler(episodes["state"][mask]), episodes["features"][mask].flatten(1)], -1)
        return self.mixer(utilities * episodes["present"][mask], state)


class TeamLearner(ChooserLearner):
    """Trains one chooser for all agents on the team's reward, with double Q-learning and TD(λ) targets.

    With agent a's history τ^a and choice u^a, the global state s, online weights θ and target weights θ⁻:

        V_t = Q_tot(τ_t, u*, s_t; θ⁻),  where u*^a = argmax_u Q_a(τ_t^a, u; θ) over the available choices
        loss = mean of (y_t - Q_tot(τ_t, u_t, s_t; θ))²,  with y_t from `td_lambda`. For λ = 0 it is QMIX's y^tot.
    """

    default_reuse = 8.0

    def __init__(self, chooser: Chooser, settings: PracticeSettings, example: Experience, longest: int) -> None:
        """`example` gives the shapes and the global state's scale. `longest` is the most decisions in an episode."""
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
            self._queue_batches(progress)
        episodes, ids = self._batches.popleft()
        loss, values, errors = self.errors(episodes)
        self.buffer.replay.update(ids, errors.nan_to_num(0, 0, 0).cpu().numpy())
        return loss, len(values), {"loss": loss, "value": values.mean()}

    def errors(self, episodes: Episodes) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, each decision's value, and each episode's mean absolute error."""
        mask, chooser = episodes["mask"], self.live.chooser
        utilities = chooser(self._features(chooser, episodes), self._taken(episodes)[:, :, None])[..., 0]
        values = self.live.helper(utilities, episodes)
        has_target = self._has_target(episodes)[mask]
        error = (episodes["target"][mask] - values) * has_target
        weights = episodes["weight"][:, None].expand_as(mask)[mask]
        loss = (weights[:, None] * error.square()).sum() / has_target.sum().clamp(min=1)
        return loss, values, _padded(error.detach().abs().mean(-1), mask).sum(1) / mask.sum(1)

    @torch.no_grad()
    def targets(self, episodes: Episodes) -> Tensor:
        """Return the TD(λ) targets, (episode, time, 1), or for IQL (episode, time, agents)."""
        mask, online, target = episodes["mask"], self.live.chooser, self.ema.chooser
        chunks = episodes["chunks"][mask]
        pairs = zip(self._features(online, episodes).split(256), chunks.split(256), strict=True)  # To stay in cache.
        utilities = torch.cat([online(*pair) for pair in pairs])
        choices = best(utilities, episodes["available"][mask])
        picked = target(self._features(target, episodes), pick(chunks, choices)[:, :, None])[..., 0]
        values, rewards = _padded(self.ema.helper(picked, episodes), mask), episodes["reward"][..., None]
        return td_lambda(rewards, values, self._has_target(episodes), self.settings.discount, self._trace)

    def _has_target(self, episodes: Episodes) -> Tensor:
        """bool (episode, time, outputs): which of the mixer's outputs have a target."""
        has_target = (episodes["learnable"] & episodes["mask"])[..., None]
        return has_target & episodes["present"] if self.settings.algo == "iql" else has_target

    def _taken(self, episodes: Episodes) -> Tensor:
        mask = episodes["mask"]
        if "taken" in episodes:
            return episodes["taken"][mask]
        return pick(episodes["chunks"][mask], episodes["choice"][mask])

    def _features(self, chooser: Chooser, episodes: Episodes) -> Tensor:
        """Return the features (decisions, agents, size), combined with a recurrent chooser's unrolled GRU state."""
        mask = episodes["mask"]
        features = episodes["features"][mask]
        if chooser.cell is None:
            return features
        mask = mask[:, : int(mask.any(0).sum())]
        seen, taken = (_padded(each, mask).transpose(0, 1).flatten(1, 2) for each in (features, self._taken(episodes)))
        memory, recalled = seen.new_zeros((seen.shape[1], chooser.memory_size)), []
        for now, chunk in zip(seen, taken, strict=True):
            recalled.append(chooser.recall(now, memory))
            memory = chooser.remember(recalled[-1], chunk)
        return torch.stack(recalled).unflatten(1, (len(mask), -1)).transpose(0, 1)[mask]

    def _queue_batches(self, progress: float) -> None:
        count = max(round(self.settings.batch_size / self._mean_length), 1)
        items, ids, weights = self.buffer.sample(BATCHES_PER_SAMPLE * count, progress)
        sample = self.tensors({**items, "weight": weights})
        sample["taken"] = pick(sample["chunks"], sample["choice"])
        sample["target"] = self.targets(sample)
        del sample["chunks"], sample["available"]
        for _ in range(PASSES_PER_SAMPLE):
            for rows in self._random.permutation(len(ids)).reshape(BATCHES_PER_SAMPLE, count):
                self._batches.append(({name: values[rows] for name, values in sample.items()}, ids[rows]))


def require_matching_algo(task: Task, settings: PracticeSettings) -> None:
    if settings.for_teams and not task.agents:
        raise SettingsError(
            f"{settings.algo} trains a team, and {task.name} has one agent. Use --algo apex, or name a team's "
            f"environment with --env {task.team_env or 'pettingzoo:ID'}."
        )
    if task.agents and not settings.for_teams:
        raise SettingsError(f"{task.name} has several agents, and {settings.algo} trains one. Use --algo qmix.")


def team_config(config: PolicyConfig, task: Task, settings: PracticeSettings) -> Teamwork:
    """Return the team's config. The chooser also gets each observed vector that the policy does not read in full."""
    spec, offered = config.spec, cast(TeamTask, task).offered(config.spec)
    keys = {name: key for name, key in task.environment.keys.items() if name in spec.observations}
    parts = [part for selection in match_keys(spec, offered, keys)[0].values() for part in selection.parts]
    taken = {part.key for part in parts if part.span is None} | spec.observations.keys()
    extras = {key: shape[0] for key, shape in offered.items() if len(shape) == 1 and key not in taken}
    return Teamwork(
        agents=task.agents,
        extras=extras,
        # Squashed, since their scale is fitted to initial states only, which a velocity soon far exceeds.
        encoders=tuple(VectorConfig(features=(name,), squashed=True) for name in extras),
        # Holding still is defined only where an action is a position that the policy observes.
        hold=isinstance(config.codecs[0], OffsetsConfig) and config.codecs[0].covers(spec),
        memory=MEMORY_WIDTH * settings.recurrent,
    )


def fit_extra_scaling(network: ChoosingNetwork, task: Task) -> None:
    """Fit the scaling of the vectors that only the chooser sees to their range over some starting states."""
    if vectors := [encoder for encoder in network.partners if isinstance(encoder, Vector)]:
        with closing(task.simulator(network.config.outer_spec, None)) as simulator:
            simulator.reset(seeds := RECORDING_SEEDS[: min(64, task.most_side_by_side)])
            seen = simulator.observe(np.arange(len(seeds)))
        for encoder in vectors:
            [name] = encoder.six_d
            encoder.scaling.fit(seen[name].reshape(-1, seen[name].shape[-1]).astype(np.float32))


def as_team(network: Network, task: Task) -> Network:
    """Wrap a single-agent policy as a team whose members each act as it does."""
    config = network.config
    if config.outer_spec.agents:
        return network
    alone = config.chooser or Choosing(proposals=1, jitter=0, width=2, layers=1)
    team = build_network(replace(config, chooser=replace(alone, team=Teamwork(agents=task.agents, extras={}))))
    (team if config.chooser else proposer_of(team)).load_state_dict(network.state_dict())
    return team
