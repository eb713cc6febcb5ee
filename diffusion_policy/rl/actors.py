"""Running the actors: in this process, or as Ray processes on a private Ray or on a cluster."""

import copy
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch

from diffusion_policy.errors import SettingsError, SimulatorError, UserError, require
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.network import ChoosingNetwork, Network, build_network
from diffusion_policy.rl.chooser_actor import ChooserActor, ChooserRunner
from diffusion_policy.rl.distillation import TeachingActor
from diffusion_policy.rl.experience import Actor, Experience, Weights, arrays_of, load_arrays
from diffusion_policy.rl.imitation_data import ImitatingActor
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.tasks.catalogue import make_task
from diffusion_policy.tasks.gym_task import import_env_module
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)

LOCAL_ACTORS = 4
QUEUE_ROUNDS = 2
"""The most rounds (batches of episodes) that an actor queues for the learner. When full, the oldest is dropped."""
WAIT_S = 0.5
MAX_DEATHS = 3
"""The run ends once an actor has died this many times without delivering a round in between."""
FIRST_ROUND_S = 900.0
SILENCE_S, SILENT_ROUNDS = 60.0, 10
"""An actor has hung once it is silent for both `SILENCE_S` and `SILENT_ROUNDS` times the slowest round."""


def _make_actors(
    network: Network, task: Task, settings: PracticeSettings, seed_key: tuple[int, ...], index: int | None = None
) -> list[Actor]:
    """Build the Ray actor number `index`, or without an `index` all the actors of this process.

    `seed_key` gives a replacement, or an actor of a resumed run, other random numbers than its predecessor had.
    """
    if isinstance(network, ChoosingNetwork):
        runner, count = ChooserRunner(network, task, settings), LOCAL_ACTORS if index is None else settings.actors
        indices = range(count) if index is None else [index]
        return [ChooserActor(runner, settings, each, count, seed_key) for each in indices]
    if settings.algo == "self":
        return [ImitatingActor(network, task, settings, index or 0, seed_key)]
    choosing_actors = partial(_make_actors, seed_key=seed_key, index=index)
    return [TeachingActor(network, task, settings, index or 0, seed_key, choosing_actors)]


class LocalPool:
    """Actors that take turns in this process, and play only while the learner waits."""

    replaced = 0

    def __init__(self, actors: list[Actor]) -> None:
        self._actors, self._turns = actors, cycle(actors)

    def collect(self, weights: Callable[[], Weights], *, wait: bool) -> list[Experience]:
        return [next(self._turns).play(weights())] if wait else []

    def close(self) -> None:
        for actor in self._actors:
            actor.close()


class ActorsLostError(UserError):
    """An actor keeps dying."""


@dataclass(frozen=True)
class ActorSetup:
    """Everything that a Ray actor needs, since its machine shares no files with the learner's."""

    config: PolicyConfig
    arrays: dict[str, np.ndarray]
    settings: PracticeSettings
    registration: Any
    """The environment's entry in Gymnasium's registry, in case only the learner's script registered it."""


class Worker:
    """An actor in a Ray process. One thread plays without pause, while Ray's own thread answers the learner."""

    def __init__(self, setup: ActorSetup, index: int, seed_key: tuple[int, ...]) -> None:
        self._rounds: deque[Experience] = deque(maxlen=QUEUE_ROUNDS)
        self._changed = threading.Condition()
        self._dropped = 0
        self._failure: Exception | None = None
        self._weights: Weights | None = None
        self._thread = threading.Thread(target=self._play, args=(setup, index, seed_key), daemon=True)

    def exchange(self, weights: Weights) -> Experience | Exception:
        """Store `weights` for the next round. Block until there is a queued round or an error, and return it."""
        import ray

        first, self._weights = self._weights is None, weights
        if first:
            self._thread.start()
        with self._changed:
            self._changed.wait_for(lambda: self._rounds or self._failure)
            if self._failure:
                return self._failure
            dropped, self._dropped = self._dropped, 0
            return replace(self._rounds.popleft(), dropped=dropped, node=ray.get_runtime_context().get_node_id())

    def _play(self, setup: ActorSetup, index: int, seed_key: tuple[int, ...]) -> None:
        try:
            actor = _build_actor(setup, index, seed_key)
            while self._weights:
                experience = actor.play(self._weights)
                with self._changed:
                    self._dropped += len(self._rounds) == QUEUE_ROUNDS
                    self._rounds.append(experience)
                    self._changed.notify()
        except Exception as error:  # The error goes to the learner, which raises it or replaces the actor.
            with self._changed:
                self._failure = error if isinstance(error, UserError) else RuntimeError(repr(error))
                self._changed.notify()


def _build_actor(setup: ActorSetup, index: int, seed_key: tuple[int, ...]) -> Actor:
    torch.set_num_threads(1)
    environment = setup.config.environment
    assert environment is not None
    if setup.registration:
        gymnasium.registry[setup.registration.id] = setup.registration
    import_env_module(
        environment.id
    )  # The learner has made this environment, so its module is one that the user trusts.
    network = build_network(setup.config)
    load_arrays(network, setup.arrays)
    task = make_task(environment.id, environment.kwargs, environment.keys)
    return _make_actors(network, task, setup.settings, seed_key, index)[0]


class RayPool:
    """Actors that play in Ray processes into bounded queues. An actor that dies or hangs is replaced."""

    def __init__(self, ray: ModuleType, network: Network, settings: PracticeSettings, step: int) -> None:
        if (cpus := ray.cluster_resources().get("CPU", 0)) < settings.actors:
            log.warning("The cluster has %d CPUs, so some of the %d actors wait for more.", cpus, settings.actors)
        config = network.config
        arrays = arrays_of(network)
        registration = gymnasium.registry.get(config.environment.id) if config.environment else None
        self._ray, self._setup, self._step = ray, ray.put(ActorSetup(config, arrays, settings, registration)), step
        self._worker_class = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Worker)
        self.replaced = 0
        self._workers = [self._start(index) for index in range(settings.actors)]
        self._deaths = [0] * settings.actors
        self._requests: dict[Any, int] = {}
        """The actor's index for each pending Ray call, oldest first. An actor has at most one pending call."""
        self._requested_at = [time.monotonic()] * settings.actors
        self._heard: set[int] = set()
        """The actors that have delivered a round. The others may still be waiting for a CPU."""
        self._started_at, self._slowest_s = time.monotonic(), 0.0

    def _start(self, index: int) -> Any:
        return self._worker_class.remote(self._setup, index, (self._step, self.replaced))

    def collect(self, weights: Callable[[], Weights], *, wait: bool) -> list[Experience]:
        """Return the rounds played since the last call. With `wait`, block for up to `WAIT_S` until there is one."""
        self._request(weights)
        ready, _ = self._ray.wait(list(self._requests), timeout=WAIT_S * wait)
        rounds = [experience for request in ready if (experience := self._receive(request))]
        self._request(weights)
        if not self._slowest_s and time.monotonic() > self._started_at + FIRST_ROUND_S:
            raise SettingsError(
                f"No actor has delivered a round in {FIRST_ROUND_S / 60:g} minutes. Check that the cluster has free "
                "CPUs, or lower --round-episodes."
            )
        for request, index in list(self._requests.items()) if not ready else ():
            silent_s = time.monotonic() - self._requested_at[index]
            if index in self._heard and silent_s > max(SILENCE_S, SILENT_ROUNDS * self._slowest_s):
                del self._requests[request]
                self._replace(index, f"it hung for {silent_s:.0f} s")
        return rounds

    def _request(self, weights: Callable[[], Weights]) -> None:
        for index in set(range(len(self._workers))) - set(self._requests.values()):
            self._requested_at[index] = time.monotonic()
            self._requests[self._workers[index].exchange.remote(weights())] = index

    def _receive(self, request: Any) -> Experience | None:
        index = self._requests.pop(request)
        try:
            answer = self._ray.get(request)
        except self._ray.exceptions.RayError as error:
            answer = error
        if isinstance(answer, Experience):
            self._deaths[index], self._slowest_s = 0, max(self._slowest_s, time.monotonic() - self._requested_at[index])
            self._heard.add(index)
            return copy.deepcopy(answer)  # Ray's arrays are read-only, and each pins the whole round in its store.
        if isinstance(answer, UserError) and not isinstance(answer, SimulatorError):
            raise answer
        self._replace(index, str(answer).strip().splitlines()[-1])
        return None

    def _replace(self, index: int, cause: str) -> None:
        self._deaths[index] += 1
        if self._deaths[index] >= MAX_DEATHS:
            raise ActorsLostError(
                f"Actor {index} died {MAX_DEATHS} times in a row ({cause}). Every node needs this package, a "
                "working environment, and enough memory. Then go on with --resume."
            )
        log.warning("Actor %d died (%s), and a new one takes its place.", index, cause)
        self._ray.kill(self._workers[index])
        self.replaced += 1
        self._workers[index] = self._start(index)

    def close(self) -> None:
        for worker in self._workers:
            self._ray.kill(worker)


Pool = LocalPool | RayPool


@contextmanager
def actor_pool(network: Network, task: Task, settings: PracticeSettings, step: int) -> Iterator[Pool]:
    if settings.actors:
        with (
            ray_session(settings.address, settings.actors) as ray,
            closing(RayPool(ray, network, settings, step)) as pool,
        ):
            yield pool
    else:
        with closing(LocalPool(_make_actors(network, task, settings, (step,)))) as local:
            yield local


CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""Unless this environment variable is 0 at import, Ray replaces 127.0.0.1 by the machine's address, on Linux too."""
LOOPBACK = "127.0.0.1"
OBJECT_STORE_BYTES = 256 * 2**20
CONNECT_TIMEOUT_S = 5.0


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise SettingsError(f"--address is {address!r}. Give the head node as HOST:PORT, as `ray start` prints it.")
    return host.strip("[]"), int(port)


def import_ray(address: str | None) -> ModuleType:
    """Import Ray with usage statistics off and, unless `address` is another machine, bound to loopback."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return ray
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None or _host_and_port(address)[0] in (LOOPBACK, "localhost"):
        if ray and address is None and os.environ.get(CLUSTER_SWITCH) != "0":
            raise SettingsError(
                f"Ray is already imported, and would listen on the network. Set {CLUSTER_SWITCH}=0 before importing "
                "it, or call ray.init() yourself."
            )
        os.environ[CLUSTER_SWITCH] = "0"
    return require("ray", "ray")


@contextmanager
def ray_session(address: str | None, cpus: int) -> Iterator[ModuleType]:
    """Start a private Ray, or join the cluster at `address`. A Ray that already runs is used, and left running."""
    ray = import_ray(address)
    if ray.is_initialized():
        log.info("Using the Ray that this program has already started%s.", ", not --address" * bool(address))
        yield ray
        return
    options: dict[str, object] = {"address": address}
    if address is None:
        options = {"address": "local", "_node_ip_address": LOOPBACK, "include_dashboard": False}
        options |= {"num_cpus": cpus, "num_gpus": 0, "object_store_memory": OBJECT_STORE_BYTES}
        log.info("Starting Ray on this machine, on loopback only.")
        if cpus > (cores := os.cpu_count() or 1):
            log.warning("%d actors will share %d cores, and each takes about 0.5 GB of memory.", cpus, cores)
    else:
        _require_reachable(address)
        log.info("Joining the Ray cluster at %s. Policies are sent to and from its nodes.", address)
    psutil = require("psutil", "ray")
    children = set(psutil.Process().children())
    with ExitStack() as stack:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            ray.shutdown()
            raise SettingsError(f"Ray did not start ({error}). Fix that, or leave out --actors.") from error
        if started := [str(child.pid) for child in set(psutil.Process().children()) - children]:
            reaper = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), *started]
            stack.enter_context(subprocess.Popen(reaper, stdin=subprocess.PIPE))
        stack.callback(ray.shutdown)
        yield ray


def _require_reachable(address: str) -> None:
    """Fail at once if nothing listens at `address`. Ray itself would keep trying for minutes."""
    try:
        socket.create_connection(_host_and_port(address), CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise SettingsError(
            f"Nothing answers at {address} ({error}). Start the cluster with `ray start --head`, or check --address."
        ) from error
