"""Running a bench: checking its settings, and running the jobs that have no result yet."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import msgspec

from diffusion_policy.cli.bench.job import (
    CHANGED,
    NUDGED,
    PLAIN,
    PRACTISED,
    REWORDED,
    Job,
    run_in_processes,
    run_in_sequence,
    run_on_cluster,
)
from diffusion_policy.cli.bench.results import BENCH_FILE, Bench, read_plan, write_results
from diffusion_policy.cli.bench.suites import SUITES, Plan
from diffusion_policy.datasets.download import digest
from diffusion_policy.errors import SettingsError, require, require_range
from diffusion_policy.evaluation.evaluate import MAX_EPISODES
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS, SELECTION_SEEDS
from diffusion_policy.models.devices import pick_device
from diffusion_policy.storage import require_unused
from diffusion_policy.tasks.arms import EXTRA
from diffusion_policy.tasks.arms.task import ArmTask
from diffusion_policy.tasks.catalogue import make_task
from diffusion_policy.tasks.named_data import open_data
from diffusion_policy.training.recipes.settings import read_settings_file
from diffusion_policy.training.run_folder import RunFolder

log = logging.getLogger(__name__)


HUB_OWNER = Path("lerobot")
"""This value of --data means LeRobot's datasets on the Hugging Face Hub, unless a local folder has the name."""
OWN_SETTINGS = ("data", "env", "out", "resume", "minutes", "threads", "seed", "device")
"""The settings of `train` that a bench sets itself."""


def run_bench(
    suite: str,
    out: Path,
    *,
    tasks: Sequence[str] = (),
    data: Path | None = None,
    minutes: float | None = None,
    threads: int | None = None,
    episodes: int | None = None,
    first_seed: int = REPORTING_SEEDS.start,
    seed: int = 0,
    device: str = "auto",
    config: Path | None = None,
    nudged: bool = False,
    changed: bool = False,
    practice: float | None = None,
    jobs: int | None = None,
    address: str | None = None,
) -> Bench:
    """Train and score the tasks that have no result in `out` yet, updating `bench.json` and the report after each."""
    if suite not in SUITES:
        raise SettingsError(f"There is no suite {suite!r}. Use one of {', '.join(SUITES)}.")
    definition, file = SUITES[suite], data
    if data and (data != HUB_OWNER or data.exists()):
        file = data.expanduser().absolute()
    chosen = definition.runs(definition.choose(tasks))
    if definition.one_policy and tasks:
        raise SettingsError(f"In {suite}, one policy learns all tasks. Leave out --tasks.")
    plan = Plan(
        suite=suite,
        minutes=definition.minutes if minutes is None else minutes,
        threads=definition.threads if threads is None else threads,
        episodes=definition.episodes if episodes is None else episodes,
        first_seed=first_seed,
        seed=seed,
        device=_device(device, out, address),
        config=_training_settings(config),
        data_digest=_data_digest(suite, file),
        practice_minutes=practice,
    )
    require_range("minutes", plan.minutes, 0.001)
    require_range("practice", 1 if practice is None else practice, 0.001)
    require_range("threads", plan.threads, 1, 1024)
    require_range("episodes", plan.episodes_a_run, 1, MAX_EPISODES)
    require_range("first_seed", first_seed, SELECTION_SEEDS.start, REPORTING_SEEDS.stop - plan.episodes_a_run)
    require_range("seed", seed, 0, REPORTING_SEEDS.start - 1)
    if (nudged or changed) and suite == "robomimic":
        flag = "--nudged" if nudged else "--changed"
        raise SettingsError(f"{flag} changes what the cameras see, and this suite has none. Use robomimic-cameras.")
    if address is None:
        jobs = _parallel_jobs(jobs, plan.threads)
        if practice and plan.threads > 1:  # Practice then collects episodes in Ray actors.
            require("ray", "ray")
        cast(ArmTask, make_task(plan.env(chosen[0]), {})).world()  # Fail before training if it cannot be made.
    elif jobs is not None:
        raise SettingsError("A cluster runs as many tasks as it has CPUs for. Leave out --jobs or --address.")

    if not (out / BENCH_FILE).exists():
        require_unused(out)
    with RunFolder(out).locked():
        if (out / BENCH_FILE).exists():
            stored = read_plan(out)  # Practice may be added later, and left out of a later command.
            plan = replace(plan, practice_minutes=practice or stored.practice_minutes)
            plan.require_same(replace(stored, practice_minutes=stored.practice_minutes or practice), out)
        evaluations = (PLAIN, *[NUDGED] * nudged, *[*CHANGED.values()] * changed)
        evaluations += (*[REWORDED] * definition.one_policy, *[PRACTISED] * bool(practice))
        wanted = [Job(plan, task, file, evaluations) for task in chosen]
        waiting = [job for job in wanted if not job.is_done(out / job.task)]
        failures: dict[str, str] = {}
        bench = write_results(plan, out, failures)
        log.info("%d of %d tasks are still to do, in %s.", len(waiting), len(wanted), out)
        if address is not None and waiting:
            outcomes = run_on_cluster(waiting, out, address)
        elif (processes := min(jobs or 1, len(waiting))) > 1:
            outcomes = run_in_processes(waiting, out, processes)
        else:
            outcomes = run_in_sequence(waiting, out)
        with closing(outcomes):
            for count, (job, error) in enumerate(outcomes, 1):
                if error:
                    failures[job.task] = str(error)
                    log.warning("%s failed. %s", job.task, error)
                bench = write_results(plan, out, failures)
                if not error:
                    rate = (bench.tasks.get(job.task) or bench.means[job.task]).ours
                    log.info("%s: %s. %d of %d.", job.task, rate, count, len(waiting))
    return bench


def _device(name: str, out: Path, address: str | None) -> str:
    """Choose one device for all tasks. With "auto", a resumed bench stays on the device that it began on."""
    if name == "auto" and (out / BENCH_FILE).exists():
        name = read_plan(out).device
    if address is not None:
        if name not in ("auto", "cpu"):
            raise SettingsError(f"A cluster runs a bench on CPUs, and this one is on {name}. Leave out --address.")
        return "cpu"
    device = pick_device(name)
    # As in training, the default recipe's small networks get MPS only if it is named.
    return "cpu" if name == "auto" and device.type == "mps" else str(device)


def _parallel_jobs(jobs: int | None, threads: int) -> int:
    cores = require("loky", EXTRA).cpu_count()
    jobs = max(cores // threads, 1) if jobs is None else jobs
    require_range("jobs", jobs, 1, 1024)
    if jobs * threads > cores:
        raise SettingsError(
            f"{jobs} tasks at once, with {threads} threads each, would get less than their budget from {cores} cores. "
            "Lower --jobs or --threads."
        )
    return jobs


def _training_settings(config: Path | None) -> dict[str, Any]:
    written = read_settings_file(config.expanduser()) if config else {}
    if own := [name for name in OWN_SETTINGS if name in written]:
        raise SettingsError(f"{config} sets {own[0]}, which a bench sets itself. Remove it from the file.")
    return msgspec.to_builtins(written)


def _data_digest(suite: str, file: Path | None) -> str | None:
    """Hash the actions in the user's data for all of the suite's tasks. Returns None if the suite needs no data."""
    definition = SUITES[suite]
    if definition.required_data and file is None:
        raise SettingsError(f"The suite {suite} needs {definition.required_data}. Give it with --data.")
    if file is None:
        return None
    if not definition.required_data:
        raise SettingsError(f"The suite {suite} makes its own demonstrations. Leave out --data.")
    digests = []
    for task in definition.tasks:
        name = definition.dataset(task, file)
        with open_data(name[definition.data.index("{file}") :]) as source:  # The recording, before frames are drawn.
            digests.append(digest(source, source.action_keys)[:16])
    return "-".join(digests)
