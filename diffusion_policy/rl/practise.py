"""`practise()`: from a policy and flags to the settings, the learner and the finished run."""

import copy
import logging
import os
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import torch

from diffusion_policy.configs import with_changes
from diffusion_policy.errors import CheckpointError, DataError, SettingsError, SimulatorError, require
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.rollout import roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.models.checkpoint import find_checkpoint
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.devices import pick_device, suited_device
from diffusion_policy.models.network import ChoosingNetwork, Network, proposer_of
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.rl.actors import ActorsLostError, actor_pool, import_ray
from diffusion_policy.rl.chooser_setup import first_round, make_learner, with_chooser, with_reward_scale
from diffusion_policy.rl.distillation import TeacherLearner, demonstrated_windows
from diffusion_policy.rl.experience import GuardedSimulator, scene_layout
from diffusion_policy.rl.imitation_data import TrainingDemonstrations, data_paths_of, load_demonstrations, recipe_of
from diffusion_policy.rl.imitation_learner import ImitationLearner
from diffusion_policy.rl.loop import Learner, PracticeLoop, TooFewSuccessesError, stored_selection
from diffusion_policy.rl.settings import DEFAULT_MINUTES, PracticeSettings
from diffusion_policy.rl.team import as_team, require_matching_algo
from diffusion_policy.storage import numbered_folder, require_unused
from diffusion_policy.tasks.catalogue import make_task, task_class
from diffusion_policy.tasks.gym_task import import_env_module
from diffusion_policy.tasks.loading import load_torch
from diffusion_policy.tasks.named_data import absolute_data
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.metrics import OnMetrics
from diffusion_policy.training.run import Run, torch_state
from diffusion_policy.training.run_folder import RunFolder, has_begun, resumed_settings
from diffusion_policy.training.step import can_store, reads_sensors

log = logging.getLogger(__name__)

PROBE_SEEDS = RECORDING_SEEDS[:8]
"""Seeds played to find out whether an environment reports success, since some set the flag only on a success."""
SLOW_DEFAULTS: dict[str, Any] = {"round_episodes": 8, "rollouts": 64, "checks": 1}
"""The default settings where episodes are costly: for the teacher and self algorithms, and in a slow simulator."""
SLOW_REUSE = 32.0
RATE_FRACTION = 0.5
"""The teacher and self algorithms use this fraction of the learning rate that the policy was trained with."""
LARGEST_BATCH, BATCH_WITHOUT_FRAMES = 128, 256
SELF_AVERAGE_RATE = 0.005


HIDDEN_ADDRESS = "a cluster"
"""Saved instead of a Ray address: a cluster can run code on its clients, so no settings file may select one."""


def practise(
    policy: TorchPolicy | str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    on_metrics: OnMetrics | None = None,
    **changes: Any,
) -> Run:
    """Improve `policy` by practice in its environment. The policy given is not changed.

    `changes` are the other flags of `diffusion-policy improve`, such as `algo="impala"`, `minutes=5` or `actors=4`.
    The run goes into `out`, which must be new or empty, or into a new folder under `runs`. With `resume`, the run in
    `out` goes on with its own settings. `on_metrics` is as in `train`.
    """
    started = time.monotonic()
    import_env_module(changes.get("env"))
    folder = None if out is None else RunFolder(Path(out).expanduser())
    if changes.get("data"):
        paths = changes["data"] if isinstance(changes["data"], list | tuple) else [changes["data"]]
        changes["data"] = [absolute_data(path) for path in paths]
    settings, begun = _requested_settings(folder, resume, policy is not None, changes)
    if settings.tensorboard:
        require("tensorboard", "tensorboard")
    if settings.actors:
        import_ray(settings.address)
    saved = find_checkpoint(folder.checkpoint) if folder and begun else None
    if (source := saved or policy) is None:
        assert folder is not None
        raise CheckpointError(f"{folder.path} was stopped before its first save. Repeat its command, with --resume.")
    if saved and policy is not None:
        log.info("The run goes on with its own copy of the policy.")

    device = pick_device(settings.device)
    cores_left = torch.get_num_threads() - (0 if settings.address else settings.actors)
    with torch_state(settings.threads or max(cores_left, 1), device):
        torch.manual_seed(settings.seed)
        given = load_torch(source, device="cpu").with_sampler(settings.sampler, settings.sampling_steps)
        start = _frozen_copy(given)
        task = _task(start, settings)
        settings = settings if begun else _resolve_settings(changes, given, task)
        device = suited_device(device, settings.device, start)
        try:
            reads = settings.data and "data" not in settings.unread()
            demos = load_demonstrations(given, settings.data, device) if reads else None
        except DataError as error:
            if begun or changes.get("data"):
                raise
            log.warning("%s It goes on without them.", error)
            demos, settings = None, replace(settings, data=())
        network, learner = _network_and_learner(start, task, settings, demos, device, resumed=bool(saved))
        settings, start = learner.settings, as_team(start, task) if settings.for_teams else start
        for each in () if saved else (network, start):
            _note_provenance(each, task, settings)
        folder = folder or RunFolder(numbered_folder(Path("runs"), settings.algo))
        with folder.locked():
            if not begun:
                require_unused(folder.path)  # Again: another run may have taken it meanwhile.
            with closing(PracticeLoop(learner, start.to(device), network, task, folder, started)) as loop:
                loop.metrics.on_metrics = on_metrics
                return _run(loop, task, progress)


def _run(loop: PracticeLoop, task: Task, progress: bool) -> Run:
    settings = loop.learner.settings
    try:
        if not loop.position.finished:
            with actor_pool(loop.network, task, settings, loop.position.step) as loop.pool:
                # Written after the actors start, so that an unreachable cluster leaves the folder unused.
                loop.folder.write_settings(replace(settings, address=settings.address and HIDDEN_ADDRESS), "improve")
                loop.begin()
                loop.spend(progress=progress)
        return loop.finish()  # The actors have stopped, which frees their cores for the last check.
    except (SimulatorError, ActorsLostError, TooFewSuccessesError) as error:
        raise loop.give_up(error) from error.__cause__


def _network_and_learner(
    start: Network,
    task: Task,
    settings: PracticeSettings,
    demos: TrainingDemonstrations | None,
    device: torch.device,
    *,
    resumed: bool,
) -> tuple[Network, Learner]:
    """Build the network that practises, which shares no weights with `start`, and its learner."""
    network = copy.deepcopy(start)
    if settings.imitates:
        if demos is None:
            log.warning("Without its demonstrations the policy may forget what they taught. Name them with --data.")
        network, displacement = proposer_of(network).to(device), demos.displacement if demos else None
        frozen, recipe = _freezes_sensors(settings.algo, network.config), recipe_of(start.config)
        learner = ImitationLearner(network, settings, recipe, demos, displacement, frozen_sensors=frozen)
        if settings.algo == "self":
            log.info("The policy learns from its own successes. It is told nothing else by the simulator.")
            return network, learner
        log.info("A teacher learns from the simulator's state, and then teaches the policy, which never reads it.")
        layout = scene_layout(task, network.config.spec)
        assert layout is not None
        demo_windows = demonstrated_windows(demos, _as_demonstrated(task), network.config, layout) if demos else []
        return network, TeacherLearner(learner, task, layout, demos, demo_windows)
    full_state = " and the simulator's full state" * settings.privileged
    log.info("A chooser learns by %s. Its critic reads the policy's encoded observations%s.", settings.algo, full_state)
    # A resumed run whose best policy is still the starting one builds its chooser as a new run would.
    selection, warm = stored_selection(start) if resumed else None, True
    if not (resumed and isinstance(network, ChoosingNetwork)) or (selection and not selection.kept.update):
        network, warm = with_chooser(network, task, settings)
    if settings.for_teams and settings.first_epsilon is None:
        settings = replace(settings, first_epsilon=0.1 if warm else 1.0)
    example = first_round(network.to(device), task, settings)
    settings = with_reward_scale(settings, example)
    return network, make_learner(network, task, settings, example, demos.data if demos else None)


def _as_demonstrated(task: Task) -> Task:
    """The task without the options that change only how its room looks."""
    own = task.environment
    kwargs = {name: value for name, value in own.kwargs.items() if name not in task.looks}
    return task if kwargs == own.kwargs else make_task(own.id, kwargs, own.keys)


def _frozen_copy(policy: TorchPolicy) -> Network:
    """Return a frozen copy of the network with the current sampler in its config: a chooser learns its proposals."""
    network = copy.deepcopy(policy.network).cpu().requires_grad_(False)
    network.config = replace(network.config, objective=policy.objective)
    return network


def _task(network: Network, settings: PracticeSettings) -> Task:
    policy, own = TorchPolicy(network), network.config.environment
    env = settings.env or (task_class(own.id).team_env if settings.for_teams and own else None)
    task = task_for_policy(policy, env, settings.env_kwargs, settings.env_keys)
    require_matching_algo(task, settings)
    with closing(task.simulator(policy.spec, None)) as simulator:
        simulator.announce()
    return task


def _requested_settings(
    folder: RunFolder | None, resume: bool, has_policy: bool, changes: dict[str, Any]
) -> tuple[PracticeSettings, bool]:
    """Return the settings (the stored ones if the run in `folder` has begun), and whether that run has begun."""
    if has_begun(folder, resume, has_policy) and folder:
        stored, _ = folder.read_settings(PracticeSettings, "improve")
        if stored.address and not changes.keys() & {"address", "actors"}:
            raise SettingsError(
                "The run's actors were on a cluster. Give --address again, or --actors N for local ones."
            )
        return resumed_settings(replace(stored, address=None), changes, ("actors", "address", "data")), True
    if not has_policy:
        raise SettingsError("Name the policy to improve: a run folder, a checkpoint folder or a bundled name.")
    return with_changes(PracticeSettings(), changes), False


def _note_provenance(network: Network, task: Task, settings: PracticeSettings) -> None:
    local = ("address", "data")  # These are locations, and do not describe how the policy was made.
    training = {
        "method": "practice",
        "algo": settings.algo,
        "settings": {name: value for name, value in msgspec.to_builtins(settings).items() if name not in local},
        "versions": {name: version(name) for name in ("diffusion-policy", "torch")},
        "started_from": network.config.training,
    }
    network.config = replace(network.config, environment=task.environment, training=training)


def _resolve_settings(given: Mapping[str, Any], policy: TorchPolicy, task: Task) -> PracticeSettings:
    """Fill in the settings that are not `given` with defaults that suit the policy and the task."""
    settings = with_changes(PracticeSettings(), given)
    reward = settings.reward or ("success" if _reports_success(policy, task) else task.practice_reward)
    if reward == "success" and not _reports_success(policy, task):
        raise SettingsError(f"{task.name} gives no is_success in its info, so nothing is rewarded. Use --reward env.")
    obstacle = _why_not_imitation(policy, task, reward)
    chosen: dict[str, Any] = {"reward": reward} | ({} if settings.steps else {"minutes": DEFAULT_MINUTES})
    # Giving a flag that only a chooser uses selects a chooser's algorithm.
    for_choosers = (PracticeSettings(algo="self").unread() - {"teacher_algo"}) & given.keys()
    if "algo" in given or "teacher_algo" in given:
        chosen["algo"] = given.get("algo", "teacher")
    elif obstacle or task.millions_of_steps or for_choosers:
        chosen["algo"] = "apex"
    else:
        chosen["algo"] = "self" if _why_no_teacher(policy, task) else "teacher"
    if chosen["algo"] in ("teacher", "self"):
        if obstacle:
            raise SettingsError(f"The policy cannot imitate successes, because {obstacle}. Use --algo apex.")
        if chosen["algo"] == "teacher" and (reason := _why_no_teacher(policy, task)):
            raise SettingsError(f"There can be no teacher, because {reason}. Use --algo self.")
        recipe = recipe_of(policy.config)
        frames = reads_sensors(policy.config) and not _freezes_sensors(chosen["algo"], policy.config)
        chosen |= SLOW_DEFAULTS | {
            "batch_size": min(recipe.batch_size, LARGEST_BATCH) if frames else BATCH_WITHOUT_FRAMES,
            "learning_rate": RATE_FRACTION * recipe.learning_rate,
            "average_rate": SELF_AVERAGE_RATE,
        }
    elif not task.quick_to_simulate:
        chosen |= SLOW_DEFAULTS | ({"reuse": SLOW_REUSE} if chosen["algo"].startswith("apex") else {})
    if not obstacle and chosen["algo"] in ("teacher", "self", "apex", "apex-ddpg"):
        chosen["data"] = data_paths_of(policy)
    settings = with_changes(settings, {name: value for name, value in chosen.items() if given.get(name) is None})
    for name in sorted(settings.unread() & given.keys()):
        log.warning("--%s has no effect on %s.", name.replace("_", "-"), settings.algo)
    if settings.data and obstacle:
        raise SettingsError(f"The demonstrations are of no use here, because {obstacle}. Leave out --data.")
    return settings


def _why_not_imitation(policy: TorchPolicy, task: Task, reward: str) -> str | None:
    """The reason why the policy cannot imitate successful episodes, or None if it can."""
    obstacles = {
        "the reward is not success": reward != "success",
        "the task has several agents": task.agents,
        "the policy has a chooser": policy.config.chooser,
        "its training reads more than it observes": set(policy.config.training_features) - {*policy.spec.observations},
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _why_no_teacher(policy: TorchPolicy, task: Task) -> str | None:
    if not policy.spec.sensors:
        return "the policy has no camera, and can practise as quickly itself"
    if policy.spec.instructions:
        return "the policy has several tasks"
    return None if scene_layout(task, policy.spec) else f"{task.name} does not give MuJoCo's model and data"


def _freezes_sensors(algo: str, config: PolicyConfig) -> bool:
    """Whether the sensors' encoders stay frozen, as in self-imitation: episodes that succeed cannot improve them."""
    return algo == "self" and can_store(config)


def _reports_success(policy: TorchPolicy, task: Task) -> bool:
    if not task.success():
        with closing(GuardedSimulator(task, policy.spec)) as simulator:
            try:
                list(roll_out(policy, simulator, PROBE_SEEDS, task.max_steps, task.most_side_by_side))
            except SimulatorError as error:
                raise SimulatorError(f"{error} Fix the environment. Nothing was written.") from error.__cause__
    return bool(task.success())
