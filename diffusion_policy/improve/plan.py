"""From the user's flags, the policy and the task to the final settings of practice."""

import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import msgspec

from diffusion_policy.configs import with_changes
from diffusion_policy.errors import SettingsError, SimulatorError
from diffusion_policy.evaluation.rollout import roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.improve.guard import Guarded, scene_layout
from diffusion_policy.improve.imitating.demonstrations import data_of, recipe_of
from diffusion_policy.improve.settings import DEFAULT_MINUTES, Practice
from diffusion_policy.policy.choosing import Network
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.stored_features import can_store, reads_sensors

log = logging.getLogger(__name__)

PROBES = 8
"""Episodes in which to find out whether an environment reports success. Some say so only when it comes."""
SLOW: dict[str, Any] = {"round_episodes": 8, "rollouts": 64, "checks": 1}
SLOW_REUSE = 32.0
RATE_SHARE = 0.5
"""Of the learning rate that the policy was trained with."""
LARGEST_BATCH, BATCH_WITHOUT_FRAMES = 128, 256
SELF_AVERAGE_RATE = 0.005


def settled(given: Mapping[str, Any], policy: TorchPolicy, task: Task) -> Practice:
    """Changes nothing that is `given`."""
    settings = with_changes(Practice(), given)
    reward = settings.reward or ("success" if _reports_success(policy, task) else task.practice_reward)
    if reward == "success" and not _reports_success(policy, task):
        raise SettingsError(f"{task.name} gives no is_success in its info, so nothing would pay. Use --reward env.")
    obstacle = _obstacle(policy, task, reward)
    chosen: dict[str, Any] = {"reward": reward} | ({} if settings.steps else {"minutes": DEFAULT_MINUTES})
    # A flag that only a chooser reads asks for one.
    for_choosers = (Practice(algo="self").unread() - {"teacher_algo"}) & given.keys()
    if "algo" in given or "teacher_algo" in given:
        chosen["algo"] = given.get("algo", "teacher")
    elif obstacle or task.millions_of_steps or for_choosers:
        chosen["algo"] = "apex"
    else:
        chosen["algo"] = "self" if _teachers_obstacle(policy, task) else "teacher"
    if chosen["algo"] in ("teacher", "self"):
        if obstacle:
            raise SettingsError(f"The policy cannot imitate successes, because {obstacle}. Use --algo apex.")
        if chosen["algo"] == "teacher" and (reason := _teachers_obstacle(policy, task)):
            raise SettingsError(f"There can be no teacher, because {reason}. Use --algo self.")
        recipe = recipe_of(policy.config)
        frames = reads_sensors(policy.config) and not stores_features(chosen["algo"], policy.config)
        chosen |= SLOW | {
            "batch_size": min(recipe.batch_size, LARGEST_BATCH) if frames else BATCH_WITHOUT_FRAMES,
            "learning_rate": RATE_SHARE * recipe.learning_rate,
            "average_rate": SELF_AVERAGE_RATE,
        }
    elif not task.quick_to_simulate:
        chosen |= SLOW | ({"reuse": SLOW_REUSE} if chosen["algo"].startswith("apex") else {})
    if not obstacle and chosen["algo"] in ("teacher", "self", "apex", "apex-ddpg"):
        chosen["data"] = data_of(policy)
    settings = with_changes(settings, {name: value for name, value in chosen.items() if given.get(name) is None})
    for name in sorted(settings.unread() & given.keys()):
        log.warning("--%s has no effect on %s.", name.replace("_", "-"), settings.algo)
    if settings.data and obstacle:
        raise SettingsError(f"The demonstrations are of no use here, because {obstacle}. Leave out --data.")
    return settings


def _obstacle(policy: TorchPolicy, task: Task, reward: str) -> str | None:
    """Why successful episodes cannot be learnt from as they are."""
    obstacles = {
        "the reward is not success": reward != "success",
        "the task has several agents": task.agents,
        "the policy has a chooser": policy.config.chooser,
        "its training reads more than it observes": set(policy.config.training_features) - {*policy.spec.observations},
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _teachers_obstacle(policy: TorchPolicy, task: Task) -> str | None:
    if not policy.spec.sensors:
        return "the policy has no camera, and can practise as quickly itself"
    if policy.spec.instructions:
        return "the policy has several tasks"
    return None if scene_layout(task, policy.spec) else f"{task.name} does not give MuJoCo's model and data"


def stores_features(algo: str, config: PolicyConfig) -> bool:
    """Whether only the denoiser learns. A policy's own successes show its encoders nothing that they do not see."""
    return algo == "self" and can_store(config)


def _reports_success(policy: TorchPolicy, task: Task) -> bool:
    if not task.success():
        with closing(Guarded(task, policy.spec)) as simulator:
            try:
                list(roll_out(policy, simulator, RECORDING_SEEDS[:PROBES], task.max_steps, task.most_side_by_side))
            except SimulatorError as error:
                raise SimulatorError(f"{error} Mend the environment. Nothing was written.") from error.__cause__
    return bool(task.success())


def note_provenance(network: Network, task: Task, settings: Practice) -> None:
    local = ("address", "data")  # They say where things were, not how the policy was made.
    training = {
        "method": "practice",
        "algo": settings.algo,
        "settings": {name: value for name, value in msgspec.to_builtins(settings).items() if name not in local},
        "versions": {name: version(name) for name in ("diffusion-policy", "torch")},
        "started_from": network.config.training,
    }
    network.config = replace(network.config, environment=task.environment, training=training)
