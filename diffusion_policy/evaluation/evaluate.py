"""`evaluate()`: scoring a policy by rollouts in its environment."""

import logging
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np
import torch

from diffusion_policy.configs import SamplerName
from diffusion_policy.errors import CheckpointError, SettingsError, require_range
from diffusion_policy.evaluation.result import Result, SmoothnessMeter, summarise, write_result
from diffusion_policy.evaluation.rollout import Episode, Rollout, Timing, roll_out
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.evaluation.video import Highlights
from diffusion_policy.models.config import Environment
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime.chunks import Splicing
from diffusion_policy.runtime.pace import Pace
from diffusion_policy.runtime.policy import FixedInstruction, Policy, about
from diffusion_policy.storage import make_folder, require_unused
from diffusion_policy.tasks.catalogue import make_task, same_environment
from diffusion_policy.tasks.gym_task import import_env_module
from diffusion_policy.tasks.loading import load
from diffusion_policy.tasks.simulator import Simulator, SimulatorName
from diffusion_policy.tasks.task import Parallel, Task
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)

MAX_EPISODES = 1_000_000
MAX_BATCH = 4096
QUEUED_PER_SIMULATOR = 8
"""Seeds queued for each parallel simulator: enough that one long episode leaves none of them idle."""


def evaluate(
    policy: Policy | str | os.PathLike[str],
    episodes: int = 100,
    *,
    seed: int = REPORTING_SEEDS.start,
    out: str | os.PathLike[str] | None = None,
    videos: int | None = None,
    sim: SimulatorName = "reference",
    env: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    env_keys: dict[str, str] | None = None,
    instruction: str | None = None,
    sampler: SamplerName | None = None,
    sampling_steps: int | None = None,
    speed: float = 1.0,
    action_horizon: int | None = None,
    latency: int = 0,
    skip_stale: bool = True,
    blend: int = 0,
    candidates: int = 1,
    batch_size: int = 128,
    device: str = "auto",
    progress: bool = True,
) -> Result:
    """Score a policy over `episodes` rollouts, one for each consecutive seed from `seed`.

    With `out`, a new or empty folder, write `eval.json` there, then `videos` videos of the best and the worst episodes
    (4 by default), and `report.html`. `env` and its options default to what the policy was trained for. `device`
    applies to a policy given by name or path. With `latency`, each action chunk arrives that many steps after its
    observation; `skip_stale`, `blend` and `candidates` compensate as they do in a `Controller`. An `instruction`
    replaces the environment's own. `speed` and `action_horizon` also work as in a `Controller`, and the step limit is
    divided by `speed`.
    """
    require_range("episodes", episodes, 1, MAX_EPISODES)
    require_range("seed", seed, 0, REPORTING_SEEDS.stop - episodes)
    require_range("batch_size", batch_size, 1, MAX_BATCH)
    folder = None if out is None else Path(out).expanduser()
    if videos is None:
        videos = 4 if folder else 0
    require_range("videos", videos, 0)
    if folder:
        require_unused(folder)
    elif videos:
        raise SettingsError("Videos need a folder to go into. Pass out=...")
    timing = Timing(latency, Splicing(skip_stale=skip_stale, blend=blend, candidates=candidates))

    label = os.fspath(policy) if isinstance(policy, str | os.PathLike) else None
    policy = load(policy, device=device) if isinstance(policy, str | os.PathLike) else policy
    connection = policy if label and isinstance(policy, AbstractContextManager) else nullcontext()
    timing = replace(timing, pace=None if speed == 1 else Pace.of(policy.spec, speed), action_horizon=action_horizon)
    timing.interval(policy.spec)  # Refuses a latency that is too long, before any folder is made.
    if isinstance(policy, TorchPolicy):
        policy = policy.with_sampler(sampler, sampling_steps)
    elif sampler or sampling_steps:
        raise SettingsError("This policy's sampler cannot be changed. Leave out sampler and sampling_steps.")
    import_env_module(env)
    task = task_for_policy(policy, env, env_kwargs, env_keys)
    if task.agents and candidates > 1:
        raise SettingsError("--candidates is not simulated for a team. Leave it out.")
    if task.agents and timing.pace:
        raise SettingsError("--speed is not simulated for a team. Leave it out.")
    player = policy if instruction is None else FixedInstruction(policy, instruction)
    simulator = task.simulator(player.spec, sim)
    simulator.announce()
    if folder:
        make_folder(folder)

    played: list[Episode] = []
    highlights, smoothness = Highlights(videos), SmoothnessMeter()
    seeds = task.in_playing_order(range(seed, seed + episodes))
    batch_size = min(batch_size, task.most_side_by_side)
    rollouts = (
        _roll_out_on_every_core(player, task, seeds, task.max_steps, timing)
        if isinstance(task, Parallel) and min(episodes, torch.get_num_threads()) > 1
        else roll_out(player, simulator, seeds, task.max_steps, batch_size, timing=timing)
    )
    with (
        connection,
        closing(simulator),
        closing(rollouts),
        progress_bar("Evaluating", episodes, enabled=progress) as bar,
    ):
        for rollout in rollouts:
            played.append(rollout.episode)
            highlights.add(rollout)
            smoothness.add(rollout)
            bar(len(played), f"{len(played)} of {episodes} episodes")

    protocol = {"policy": label, "simulator": sim, "first_seed": seed, "episodes": episodes, **_protocol(policy, task)}
    protocol |= {"env_keys": simulator.keys, "latency": latency, **asdict(timing.splicing)}
    protocol |= {"speed": speed} if timing.pace else {}
    protocol |= {"action_horizon": action_horizon} if action_horizon else {}
    protocol |= {} if instruction is None else {"instruction": instruction}
    order = np.argsort([episode.seed for episode in played])
    result = replace(summarise([played[index] for index in order], protocol), smoothness=smoothness.result())
    if result.success_rate is None:
        log.info("%s gives no is_success in its info, so success is not reported. Go by the total reward.", task.name)
    if folder is None:
        return result
    write_result(result, folder)
    written = highlights.write_videos(task, folder / "videos")

    from diffusion_policy.evaluation.report import write_report  # matplotlib takes a moment to import

    write_report(folder, result, policy, task, np.stack(highlights.starts)[order], written)
    return replace(result, out=folder, videos=tuple(video.path for video in written))


def task_for_policy(
    policy: Policy, env: str | None, env_kwargs: dict[str, Any] | None, env_keys: dict[str, str] | None = None
) -> Task:
    """Make the task that `policy` was trained for, or `env`. Given options override those stored with the policy."""
    try:
        stored = msgspec.convert(about(policy).get("environment"), Environment | None)
        goal = msgspec.convert(about(policy).get("goal"), tuple[float, float, float] | None)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The policy's environment is not valid ({error}). Export it again.") from error
    if env is None and stored is None:
        raise SettingsError(
            "The policy has no environment to run in: it was trained without one. Name one with --env, or "
            "measure it on recorded episodes with --data."
        )
    if stored is None or not same_environment(stored.id, env or stored.id):
        stored = Environment(env or "")
    if not all(isinstance(key, str) for key in (env_keys or {}).values()):
        raise SettingsError("""--env-keys maps names to text, as in '{"img": "pixels"}'.""")
    task = make_task(env or stored.id, stored.kwargs | (env_kwargs or {}), stored.keys | (env_keys or {}))
    if policy.spec.agents and not task.agents:
        raise SettingsError(f"The policy is a team, and {task.name} has one agent. Leave out --env.")
    if goal and not np.allclose(goal, getattr(task, "goal", goal), rtol=0, atol=1e-2):
        log.warning("The policy aims at the goal that it was trained for, (%g, %g, %.3g), not at this one.", *goal)
    return task


def _protocol(policy: Policy, task: Task) -> dict[str, Any]:
    """The conditions of an evaluation, as `eval.json` records them."""
    protocol = {
        "env": task.environment.id,
        "env_kwargs": task.protocol(),
        "max_steps": task.max_steps,
        "agents": list(task.agents),
        "observations": list(policy.spec.observations),
        "obs_horizon": policy.spec.obs_horizon,
        "action_horizon": policy.spec.action_horizon,
        "score": "mean over episodes of the best reward",
        "success": task.success(),
        "intervals": "95%: percentile bootstrap for score, Wilson for success",
        "versions": {name: version(name) for name in ("diffusion-policy", "torch", "pymunk", "numpy")},
    }
    reported = ("backend", "sampler", "sampling_steps", "after_practice")
    protocol |= {name: value for name, value in about(policy).items() if name in reported}
    return protocol | ({"device": policy.device.type} if isinstance(policy, TorchPolicy) else {})


class _LockedPolicy(Policy):
    """Serialises the calls to a policy, which need not be thread-safe."""

    def __init__(self, policy: Policy) -> None:
        self.spec, self.about = policy.spec, about(policy)
        self._policy, self._lock = policy, threading.Lock()

    def predict(self, *arguments: Any, **options: Any) -> np.ndarray:
        with self._lock:
            return self._policy.predict(*arguments, **options)


def _roll_out_on_every_core(
    policy: Policy, task: Parallel, seeds: Sequence[int], max_steps: int, timing: Timing
) -> Generator[Rollout, None, None]:
    """Run `roll_out` with one simulator process for each torch thread. Torch is limited to one thread meanwhile."""
    cores = torch.get_num_threads()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, cores)
        torch.set_num_threads(1)
        simulators = [stack.enter_context(closing(task.simulator_in_a_process(policy.spec))) for _ in seeds[:cores]]
        yield from _roll_out_in_threads(policy, simulators, seeds, max_steps, timing)


def _roll_out_in_threads(
    policy: Policy, simulators: Sequence[Simulator], seeds: Sequence[int], max_steps: int, timing: Timing
) -> Iterator[Rollout]:
    """Play each seed on whichever simulator is free, and yield the rollouts in the order of the seeds."""
    shared, pool = _LockedPolicy(policy), ThreadPoolExecutor(len(simulators), thread_name_prefix="rollout")
    free: SimpleQueue[Simulator] = SimpleQueue()
    for simulator in simulators:
        free.put(simulator)

    def play(seed: int) -> Rollout:
        simulator = free.get()
        try:
            return next(roll_out(shared, simulator, [seed], max_steps, timing=timing))
        finally:
            free.put(simulator)

    queued: deque[Future[Rollout]] = deque()
    try:
        for seed in seeds:
            queued.append(pool.submit(play, seed))
            if len(queued) > QUEUED_PER_SIMULATOR * len(simulators):
                yield queued.popleft().result()
        yield from (future.result() for future in queued)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
