"""Setting up a chooser's practice: the network with a chooser, the reward's scale, and the learner."""

import logging
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from diffusion_policy.errors import SettingsError
from diffusion_policy.models.config import Choosing
from diffusion_policy.models.network import ChoosingNetwork, Network, proposer_of
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.replay import n_step
from diffusion_policy.rl.chooser_actor import ChooserRunner, EpsilonGreedy
from diffusion_policy.rl.chooser_learners import Apex, ChooserLearner, Impala
from diffusion_policy.rl.experience import Experience
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.rl.team import TeamLearner, fit_extra_scaling, team_config
from diffusion_policy.runtime.policy import blocks
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.data import TrainingData

log = logging.getLogger(__name__)

FIRST_ROUND_EPISODES = 32
MAX_DEMONSTRATED_DECISIONS = 20_000


def with_chooser(start: Network, task: Task, settings: PracticeSettings) -> tuple[ChoosingNetwork, bool]:
    """Return the policy of `start` with a new chooser, and whether that reuses the weights of `start`'s chooser."""
    before, nudges = start.config, settings.algo == "apex-ddpg"
    choosing = Choosing(
        proposals=settings.proposals or (1 if nudges else 8),
        jitter=settings.jitter,
        width=settings.width,
        layers=settings.layers,
        offset=settings.offset * nudges,
        encoders=before.detail_encoders,
        team=team_config(before, task, settings) if settings.for_teams else None,
    )
    choosing = task.adviser.choosing(before, choosing) if task.adviser else choosing
    network, team = ChoosingNetwork(proposer_of(start), replace(before, chooser=choosing)), choosing.team
    fit_extra_scaling(network, task)
    if not isinstance(start, ChoosingNetwork):
        return network, False
    weights, wanted = start.chooser.state_dict(), network.chooser.state_dict()
    if team and not start.choosing.team:  # A team's own features come first, and start with zero weights.
        first = "scorer.features.weight"
        weights[first] = functional.pad(weights[first], (wanted[first].shape[1] - weights[first].shape[1], 0))
    fits = all(name in wanted and wanted[name].shape == value.shape for name, value in weights.items())
    alike = (before.training.get("algo") == "impala") == (settings.algo == "impala")  # Logits are not values.
    if not (fits and alike and start.choosing.team in (None, team)):
        log.warning("The policy's chooser has another shape or came from another kind of learner. A new one starts.")
        return network, False
    network.chooser.load_state_dict(weights, strict=False)
    network.partners = start.partners or network.partners
    log.info("Starting from the policy's own chooser.")
    return network, True


def first_round(network: ChoosingNetwork, task: Task, settings: PracticeSettings) -> Experience:
    """Play one round with random choices and unscaled rewards, to find the columns' shapes and the rewards' scale."""
    unscaled = replace(settings, reward_scale=1.0, round_episodes=min(settings.round_episodes, FIRST_ROUND_EPISODES))
    with closing(ChooserRunner(network, task, unscaled)) as runner:
        return runner.play(EpsilonGreedy(1.0), np.random.default_rng(settings.seed))


def with_reward_scale(settings: PracticeSettings, experience: Experience) -> PracticeSettings:
    """Fill in an unset `reward_scale`: 1 for success rewards, else 1 / the RMS return of `experience`."""
    if not experience.columns["reward"].any():
        log.warning("None of the first %d episodes got a reward, so learning may not start.", len(experience.lengths))
    scale = 1.0 if settings.reward == "success" else 1 / (_rms_return(experience, settings.discount) or 1.0)
    return replace(settings, reward_scale=settings.reward_scale or scale)


def _rms_return(experience: Experience, discount: float) -> float:
    rewards, lengths = experience.columns["reward"], experience.lengths
    returns = n_step(rewards, lengths, np.ones(len(lengths), bool), int(lengths.max()), discount).returns
    return float(np.sqrt(np.square(returns, dtype=np.float64).mean()))


def make_learner(
    network: ChoosingNetwork,
    task: Task,
    settings: PracticeSettings,
    example: Experience,
    data: TrainingData | None = None,
) -> ChooserLearner:
    """Build the learner of `settings.algo`. Ape-X starts its replay from any demonstrations in `data`."""
    if settings.for_teams:
        longest = math.ceil(task.max_steps / network.config.spec.action_horizon) + 1
        if settings.capacity < (least := longest * min(settings.round_episodes, task.most_side_by_side)):
            raise SettingsError(
                f"A team's episodes are padded to the step limit, so one round takes {least:,} decisions. Raise "
                "--capacity to that or more, or lower --round-episodes or the environment's max_episode_steps."
            )
        return TeamLearner(network.chooser, settings, example, longest)
    if settings.algo == "impala":
        return Impala(network.chooser, settings, example.columns.get("state"))
    learner = Apex(network.chooser, settings)
    if data and data.reaches_the_end().any():
        learner.store(_demonstrated_experience(network, data, settings.reward_scale or 1))
    return learner


@torch.no_grad()
def _demonstrated_experience(network: ChoosingNetwork, data: TrainingData, reward: float) -> Experience:
    """The demonstrations as experience for a critic. Each is taken to succeed, and earns `reward` at its end.

    At each decision the demonstrated chunk is the first proposal and the choice. The policy proposes the others.
    """
    policy, spec, episodes = TorchPolicy(network), data.spec, list[np.ndarray]()
    for start, stop in data.split.training[data.reaches_the_end()].tolist():
        if sum(map(len, episodes)) < MAX_DEMONSTRATED_DECISIONS:
            rows = np.arange(start, stop, spec.action_horizon)[:, None] + np.arange(spec.pred_horizon)
            episodes.append((rows - spec.executed.start).clip(start, stop - 1))
    windows, features, chunks = torch.from_numpy(np.concatenate(episodes)), [], []
    for block in blocks(spec, len(windows)):
        batch = data.batch(windows[block], spec.observations)
        data.complete(batch)
        noise = torch.randn(len(batch.actions), *network.noise_shape(policy.sample), device=policy.device)
        proposals = network.propose(batch.history, noise, policy.sample)
        proposals.samples[:, 0] = network.proposer.encode(batch.actions, proposals.seen)
        features.append(proposals.features.cpu())
        chunks.append(network.executed(proposals.samples).cpu())
    lengths, rewards = np.array([len(each) for each in episodes]), np.zeros(len(windows), np.float32)
    rewards[lengths.cumsum() - 1] = reward
    columns = {"features": torch.cat(features).numpy(), "chunks": torch.cat(chunks).numpy(), "reward": rewards}
    columns["choice"] = np.zeros(len(windows), np.int64)
    if network.chooser.nudger:
        columns["offset"] = np.zeros_like(columns["chunks"][:, 0])
    return Experience(columns, lengths, np.ones(len(lengths), bool))
