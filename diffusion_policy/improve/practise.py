"""Setting up practice: from a policy and changes to a run."""

import copy
import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from diffusion_policy.errors import CheckpointError, SettingsError
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.extras import require
from diffusion_policy.improve.learner import Learner
from diffusion_policy.improve.loop import PracticeLoop
from diffusion_policy.improve.pool import LocalPool, Pool
from diffusion_policy.improve.ray_pool import RayPool
from diffusion_policy.improve.ray_session import import_ray, ray_session
from diffusion_policy.improve.runner import Runner
from diffusion_policy.improve.settings import DEFAULT_MINUTES, Practice
from diffusion_policy.improve.setup import first_round, give_chooser, make_learner, note_provenance, with_rewards
from diffusion_policy.improve.teams import require_fit
from diffusion_policy.policy.checkpoint import find_checkpoint
from diffusion_policy.policy.devices import pick_device
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.storage import numbered_folder, require_unused
from diffusion_policy.tasks import pusht
from diffusion_policy.tasks.gym_registry import import_typed
from diffusion_policy.tasks.loading import load_torch
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.board import Board
from diffusion_policy.training.changes import resumed_settings, with_changes
from diffusion_policy.training.journal import Journal
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.train import Run, torch_state

log = logging.getLogger(__name__)

FREE_ON_RESUME = ("actors", "address", "device", "threads", "save_every_s", "tensorboard")
"""A run may move to another machine."""
UNSTORED = "a cluster"
"""In place of its address: a cluster runs code on its clients, so a file must not choose one."""


def practise(
    policy: TorchPolicy | str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Improve `policy` by practice in its environment. The policy given is not changed.

    `changes` are the other flags of `diffusion-policy improve`, such as `algo="impala"`, `minutes=5` or `actors=4`.
    The run goes into `out`, which must be new or empty, or into a new folder under `runs`. With `resume`, the run in
    `out` goes on with its own settings.
    """
    started = time.monotonic()
    import_typed(changes.get("env"))
    folder = None if out is None else RunFolder(Path(out).expanduser())
    settings, begun = _plan(folder, resume, policy is not None, changes)
    if settings.tensorboard:
        require("tensorboard", "tensorboard")
    if settings.actors:
        import_ray(settings.address)
    folder = folder or RunFolder(numbered_folder(Path("runs"), settings.algo))
    saved = find_checkpoint(folder.checkpoint) if begun else None
    if (start := saved or policy) is None:
        raise CheckpointError(f"{folder.path} was stopped before its first save. Repeat its command, with --resume.")
    if saved and policy is not None:
        log.info("The run goes on with its own copy of the policy.")

    device = pick_device(settings.device)
    cores_left = torch.get_num_threads() - (0 if settings.address else settings.actors)
    with torch_state(settings.threads or max(cores_left, 1), device):
        torch.manual_seed(settings.seed)
        network = _frozen_copy(load_torch(start, device="cpu").with_sampler(settings.sampler, settings.sampling_steps))
        task = _task(network, settings)
        settings = replace(settings, reward=settings.reward or task.practice_reward)
        if not saved:
            warm = give_chooser(network, task, settings)
            if settings.for_teams and settings.first_epsilon is None:
                settings = replace(settings, first_epsilon=0.1 if warm else 1.0)
        example = first_round(network.to(device), task, settings)
        settings = with_rewards(settings, task, example)
        if not saved:
            note_provenance(network, task, settings)
        learner = make_learner(network, task, settings, example)
        with folder.locked():
            if not begun:
                require_unused(folder.path)  # Again: another run may have taken it meanwhile.
            return _run(learner, network, task, folder, started, progress)


def _frozen_copy(policy: TorchPolicy) -> PolicyNetwork:
    """A chooser knows the proposals of one sampler, so that becomes the network's own."""
    network = copy.deepcopy(policy.network).cpu().requires_grad_(False)
    model = replace(network.config.model, sampler=policy.sampler, sampling_steps=policy.sampling_steps)
    network.config = replace(network.config, model=model)
    return network


def _task(network: PolicyNetwork, settings: Practice) -> Task:
    policy, own = TorchPolicy(network), network.config.environment
    env = settings.env or (pusht.PAIR_ID if settings.for_teams and own and own.id in pusht.IDS else None)
    task = task_for_policy(policy, env, settings.env_kwargs, settings.env_keys)
    require_fit(task, settings)
    with closing(task.simulator(policy.spec, None)) as simulator:
        simulator.announce()
    return task


def _run(
    learner: Learner, network: PolicyNetwork, task: Task, folder: RunFolder, started: float, progress: bool
) -> Run:
    settings = learner.settings
    journal = Journal(
        folder, learner.restore, started, steps=settings.steps, minutes=settings.minutes, checks=settings.checks
    )
    loop = PracticeLoop(learner, network, task, journal)
    if not journal.position.finished:
        with _pool(network, task, settings, journal.position.step) as pool:
            # Only now, so that a cluster that cannot be reached leaves the folder free for the next attempt.
            folder.write_settings(replace(settings, address=settings.address and UNSTORED), "improve")
            journal.board = Board(folder.path, journal.position.step) if settings.tensorboard else None
            loop.run(pool, progress=progress)
    policy = loop.finish()
    if journal.board:
        journal.board.close()
    return Run(policy, folder.path, journal.position.step, journal.records)


@contextmanager
def _pool(network: PolicyNetwork, task: Task, settings: Practice, step: int) -> Iterator[Pool]:
    if settings.actors:
        with (
            ray_session(settings.address, settings.actors) as ray,
            closing(RayPool(ray, network, settings, step)) as pool,
        ):
            yield pool
    else:
        with closing(Runner(network, task, settings)) as runner:
            yield LocalPool(runner, settings, step)


def _plan(folder: RunFolder | None, resume: bool, has_policy: bool, changes: dict[str, Any]) -> tuple[Practice, bool]:
    """The run's settings, and whether it has already begun."""
    if resume and folder is None:
        raise SettingsError("--resume needs the run's folder. Give it with --out.")
    if resume and folder and folder.settings_file.exists():
        stored, _ = folder.read_settings(Practice, "improve")
        if stored.address and not changes.keys() & {"address", "actors"}:
            raise SettingsError(
                "The run's actors were on a cluster. Give --address again, or --actors N for local ones."
            )
        return resumed_settings(replace(stored, address=None), changes, FREE_ON_RESUME), True
    if not has_policy:
        if resume and folder:
            raise CheckpointError(
                f"{folder.path} holds no run to resume. Check --out, or repeat the command that began it."
            )
        raise SettingsError("Name the policy to improve: a run folder, a checkpoint folder or a bundled name.")
    if folder:
        require_unused(folder.path, "Choose another with --out, or add --resume to go on with a run that is there.")
    settings = with_changes(Practice(), changes)
    for name in sorted(settings.unread() & changes.keys()):
        log.warning("--%s has no effect on %s.", name.replace("_", "-"), settings.algo)
    return (settings if settings.steps or settings.minutes else replace(settings, minutes=DEFAULT_MINUTES)), False
