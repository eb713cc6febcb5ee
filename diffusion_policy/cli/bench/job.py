"""Training and scoring one task of a bench, and running many such jobs in sequence, in processes or on a cluster.

A task's folder is a run folder. Each stage leaves a file there when it is done, and is then not run again.
"""

import platform
import re
import shutil
import tempfile
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import torch

from diffusion_policy.cli.bench.suites import Plan
from diffusion_policy.errors import DataError, UserError, require
from diffusion_policy.evaluation.evaluate import evaluate
from diffusion_policy.evaluation.report import REPORT_FILE
from diffusion_policy.evaluation.result import RESULT_FILE
from diffusion_policy.models.checkpoint import CONFIG_FILE, FORMAT_VERSION, RUN_CHECKPOINT
from diffusion_policy.rl.actors import ray_session
from diffusion_policy.rl.loop import TooFewSuccessesError
from diffusion_policy.rl.practise import practise
from diffusion_policy.storage import LOCK_FILE, make_folder, read_versioned_json, write_bytes, write_json
from diffusion_policy.tasks.arms import EXTRA
from diffusion_policy.tasks.arms.room import CHANGES
from diffusion_policy.tasks.arms.task import thread_limits
from diffusion_policy.tasks.named_data import locate_data
from diffusion_policy.training.run import torch_state
from diffusion_policy.training.train import train

TRAINED_FILE = "trained.json"
PRACTICE = "practice"
PLAIN, NUDGED, REWORDED, PRACTISED = "eval", "eval-nudged", "eval-reworded", f"{PRACTICE}/eval"
CHANGED = {change: f"eval-{change}" for change in CHANGES}
"""The name of the evaluation folder for each visual change to the scene, such as clutter or a moved camera."""
ENV_KWARGS: dict[str, dict] = {PLAIN: {}, NUDGED: {"nudged": True}, REWORDED: {"reworded": True}, PRACTISED: {}}
ENV_KWARGS |= {name: {"changed": change} for change, name in CHANGED.items()}
VIDEOS = 2
IDLE_TIMEOUT_S = 10
"""An idle worker exits after this long. If the bench is killed, its workers only finish their current tasks."""

Files = dict[str, bytes]
"""The contents of a folder, by relative path."""
Outcomes = Generator[tuple["Job", BaseException | None], None, None]
"""A generator that yields each job as it ends, with its error, or None if it succeeded."""


@dataclass(frozen=True)
class TrainingRecord:
    updates: int
    cpu: str
    """The processor's name, followed by the GPU's if one was used."""


@dataclass(frozen=True)
class Job:
    plan: Plan
    task: str
    file: Path | None
    evaluations: tuple[str, ...]

    def is_done(self, folder: Path) -> bool:
        return all(_is_evaluated(folder / name) for name in self.evaluations)

    def run(self, folder: Path, *, progress: bool = False, actors: bool = True) -> None:
        """Train and evaluate, skipping what `folder` already has. With `actors` False, practice does not start Ray."""
        plan, device = self.plan, torch.device(self.plan.device)
        if read_trained(folder) is None:
            data = plan.data(self.task, self.file)
            locate_data(data)  # Make the demonstrations first, so that this does not count as training time.
            settings: dict = {"rollouts": 0, **plan.config, "env": plan.env(self.task)}
            settings |= {"minutes": plan.minutes, "threads": plan.threads, "seed": plan.seed}
            run = train(data, out=folder, resume=True, device=plan.device, progress=progress, **settings)
            write_json(folder / TRAINED_FILE, asdict(TrainingRecord(run.steps, _hardware_name(device))))
        for name in self.evaluations:
            if not _is_evaluated(folder / name):
                if (folder / name).exists():  # It was stopped halfway. The same seeds are played and filmed again.
                    shutil.rmtree(folder / name)
                with torch_state(plan.threads, device):
                    if name == PRACTISED:
                        self._practise(folder, progress, plan.threads * (actors and plan.threads > 1))
                    evaluate(
                        (folder / name).parent,
                        plan.episodes_a_run,
                        seed=plan.first_seed,
                        out=folder / name,
                        videos=VIDEOS,
                        env_kwargs=ENV_KWARGS[name],
                        device=plan.device,
                        progress=progress,
                    )

    def _practise(self, folder: Path, progress: bool, actors: int) -> None:
        plan = self.plan
        settings: dict = {"data": plan.data(self.task, self.file), "minutes": plan.practice_minutes, "seed": plan.seed}
        settings |= {"actors": actors, "device": plan.device}
        with suppress(TooFewSuccessesError):  # The starting policy is then scored, so the means keep hard tasks.
            practise(folder, out=folder / PRACTICE, resume=True, progress=progress, **settings)

    def run_elsewhere(self, files: Files) -> Files:
        """Run on a machine with no shared folder. Takes the task's files, and returns the new or changed ones."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, self.task)
            write_files(folder, files)
            self.run(folder, actors=False)
            return {name: content for name, content in read_files(folder).items() if content != files.get(name)}


def _is_evaluated(folder: Path) -> bool:
    """Whether an evaluation finished. It writes its result first, then its videos, and its report last."""
    return (folder / RESULT_FILE).exists() and (folder / REPORT_FILE).exists()


def read_trained(folder: Path) -> TrainingRecord | None:
    if not (path := folder / TRAINED_FILE).exists():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=TrainingRecord)
    except msgspec.DecodeError as error:
        raise DataError(f"{path} is damaged ({error}). Delete {folder}, to train that task again.") from error


def simulator_steps(folder: Path) -> int:
    """Return the simulator steps that a task's reinforcement learning took, not counting its evaluations."""
    path = folder / PRACTICE / RUN_CHECKPOINT / CONFIG_FILE
    return read_versioned_json(path, FORMAT_VERSION).get("training", {}).get("simulator_steps", 0)


def read_files(folder: Path) -> Files:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != LOCK_FILE)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Files) -> None:
    # The files that mark a stage as done go last.
    last = {TRAINED_FILE: 1, RESULT_FILE: 2, REPORT_FILE: 3}
    for name in sorted(files, key=lambda name: last.get(Path(name).name, 0)):
        make_folder((folder / name).parent)
        write_bytes(folder / name, files[name])


def _hardware_name(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    name = named[1].strip() if named else platform.processor() or platform.machine()
    cpu = f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    if device.type == "cpu":
        return cpu
    return f"{cpu} with {torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type.upper()}"


def run_in_sequence(jobs: Sequence[Job], folder: Path) -> Outcomes:
    for job in jobs:
        try:
            job.run(folder / job.task, progress=True)
        except UserError as error:
            yield job, error
        else:
            yield job, None


def run_in_processes(jobs: Sequence[Job], folder: Path, processes: int) -> Outcomes:
    pool = require("loky", EXTRA).ProcessPoolExecutor(
        processes, timeout=IDLE_TIMEOUT_S, env=thread_limits(jobs[0].plan.threads)
    )
    try:
        futures = {pool.submit(job.run, folder / job.task): job for job in jobs}
        for future in as_completed(futures):
            if not isinstance(error := future.exception(), UserError | BrokenExecutor | None):
                raise error
            yield futures[future], error
    finally:
        pool.shutdown(kill_workers=True)


def run_on_cluster(jobs: Sequence[Job], folder: Path, address: str) -> Outcomes:
    threads = jobs[0].plan.threads
    with ray_session(address, threads) as ray:
        if not any(node["Alive"] and node["Resources"].get("CPU", 0) >= threads for node in ray.nodes()):
            raise UserError(f"No node of the cluster at {address} has {threads} CPUs for a task. Lower --threads.")
        run = ray.remote(num_cpus=threads)(_run_elsewhere)
        waiting = {run.remote(job, read_files(folder / job.task)): job for job in jobs}
        while waiting:
            (ready,), _ = ray.wait(list(waiting))
            job = waiting.pop(ready)
            try:
                write_files(folder / job.task, ray.get(ready))
            except ray.exceptions.RayError as error:
                yield job, getattr(error, "cause", error)
            else:
                yield job, None


def _run_elsewhere(job: Job, files: Files) -> Files:
    return job.run_elsewhere(files)
