"""From a trained policy and settings to what practice needs: a network with a chooser, rewards, and a learner."""

import logging
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version

import msgspec
import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.improve.apex import Apex
from diffusion_policy.improve.experience import Experience
from diffusion_policy.improve.exploration import EpsilonGreedy
from diffusion_policy.improve.impala import Impala
from diffusion_policy.improve.learner import Learner
from diffusion_policy.improve.runner import Runner
from diffusion_policy.improve.settings import Practice
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.replay import n_step
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)


def give_chooser(network: PolicyNetwork, task: Task, settings: Practice) -> None:
    """A new chooser, which starts from the weights of the policy's own if that has the same shape and meaning."""
    before, earlier = network.config, network.chooser
    network.set_chooser(replace(settings.choosing(), contacts=task.contacts))
    assert network.chooser is not None
    if earlier is None:
        return
    weights, wanted = earlier.state_dict(), network.chooser.state_dict()
    fits = all(name in wanted and wanted[name].shape == value.shape for name, value in weights.items())
    if fits and (before.training.get("algo") == "impala") == (settings.algo == "impala"):  # Logits are not values.
        network.chooser.load_state_dict(weights, strict=False)
        log.info("Starting from the policy's own chooser.")
    else:
        log.warning("The policy's chooser has another shape or came from another kind of learner. A new one starts.")


def with_rewards(settings: Practice, network: PolicyNetwork, task: Task) -> Practice:
    """Settle which reward counts and its scale, from one round of random choices."""
    settings = replace(settings, reward=settings.reward or task.practice_reward)
    with closing(Runner(network, task, replace(settings, reward_scale=1.0))) as runner:
        experience = runner.play(EpsilonGreedy(1.0), np.random.default_rng(settings.seed))
    if settings.reward == "success" and task.success() is None:
        raise SettingsError(f"{task.name} gives no is_success in its info, so nothing would pay. Use --reward env.")
    if not experience.columns["reward"].any():
        log.warning(
            "None of the first %d episodes earned anything, so learning may not start.", len(experience.lengths)
        )
    scale = 1.0 if settings.reward == "success" else 1 / (_typical_return(experience, settings.discount) or 1.0)
    return replace(settings, reward_scale=settings.reward_scale or scale)


def _typical_return(experience: Experience, discount: float) -> float:
    rewards, lengths = experience.columns["reward"], experience.lengths
    returns = n_step(rewards, lengths, np.ones(len(lengths), bool), int(lengths.max()), discount).returns
    return float(np.sqrt(np.square(returns, dtype=np.float64).mean()))


def note_provenance(network: PolicyNetwork, task: Task, settings: Practice) -> None:
    local = ("address",)  # It says where a cluster was, not how the policy was made.
    training = {
        "method": "practice",
        "algo": settings.algo,
        "settings": {name: value for name, value in msgspec.to_builtins(settings).items() if name not in local},
        "versions": {name: version(name) for name in ("diffusion-policy", "torch")},
        "started_from": network.config.training,
    }
    network.config = replace(network.config, environment=task.environment, training=training)


def make_learner(network: PolicyNetwork, settings: Practice) -> Learner:
    assert network.chooser is not None
    return (Impala if settings.algo == "impala" else Apex)(network.chooser, settings)
