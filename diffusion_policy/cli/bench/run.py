"""Running a bench: checking its settings, running its jobs, and gathering the results into `bench.json` and a page."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import msgspec

from diffusion_policy.cli.bench.job import (
    CHANGED,
    ENV_KWARGS,
    NUDGED,
    PLAIN,
    PRACTISED,
    REWORDED,
    Job,
    read_trained,
    run_in_processes,
    run_in_sequence,
    run_on_cluster,
    simulator_steps,
)
from diffusion_policy.cli.bench.suites import ALL, SUITES, TIER_MEAN, Plan, PublishedResult, Suite
from diffusion_policy.datasets.download import digest
from diffusion_policy.errors import DataError, SettingsError, require, require_range
from diffusion_policy.evaluation.evaluate import MAX_EPISODES
from diffusion_policy.evaluation.report import REPORT_FILE, write_template
from diffusion_policy.evaluation.result import RESULT_FILE, read_result
from diffusion_policy.evaluation.rollout import Episode
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS, SELECTION_SEEDS
from diffusion_policy.evaluation.statistics import wilson_interval
from diffusion_policy.models.devices import pick_device
from diffusion_policy.storage import read_versioned_json, require_unused, write_json
from diffusion_policy.tasks.arms import EXTRA, room
from diffusion_policy.tasks.arms.task import ArmTask
from diffusion_policy.tasks.catalogue import make_task
from diffusion_policy.tasks.metaworld.names import TIERS
from diffusion_policy.tasks.named_data import open_data
from diffusion_policy.training.recipes.settings import read_settings_file
from diffusion_policy.training.run_folder import RunFolder

log = logging.getLogger(__name__)


FORMAT_VERSION = 1
BENCH_FILE = "bench.json"
HUB_OWNER = Path("lerobot")
"""This value of --data means LeRobot's datasets on the Hugging Face Hub, unless a local folder has the name."""
OWN_SETTINGS = ("data", "env", "out", "resume", "minutes", "threads", "seed", "device")
"""The settings of `train` that a bench sets itself."""


@dataclass(frozen=True)
class Rate:
    """A success rate with its 95% Wilson interval."""

    successes: int
    episodes: int
    success_rate: float
    success_interval: tuple[float, float]

    @classmethod
    def of(cls, successes: int, episodes: int) -> "Rate":
        return cls(successes, episodes, successes / episodes, wilson_interval(successes, episodes))

    def __str__(self) -> str:
        return "{:.1%} (95%: {:.1%} to {:.1%})".format(self.success_rate, *self.success_interval)


@dataclass(frozen=True)
class TaskResult:
    ours: Rate
    nudged: Rate | None
    updates: int
    cpu: str
    published: dict[str, float]
    """The published success rate of each other system, by its name, from 0 to 1."""
    reworded: Rate | None = None
    changed: dict[str, Rate] = field(default_factory=dict)
    """The success rate under each change to the room."""


@dataclass(frozen=True)
class GroupResult:
    """The mean success rates over a group's finished tasks. A rate is left out unless every such task has it."""

    tasks_done: int
    tasks_in_group: int
    ours: Rate
    nudged: Rate | None
    published: dict[str, float]
    reworded: Rate | None = None
    changed: dict[str, Rate] = field(default_factory=dict)
    """The success rate under each change to the room."""


@dataclass(frozen=True)
class PracticeResult:
    """Success rates before and after practice (reinforcement learning), for one task or a group's practised tasks."""

    tasks: int
    before: Rate
    after: Rate
    simulator_steps: int
    """The mean number of simulator steps in one task's practice."""


@dataclass(frozen=True)
class Bench:
    """The contents of `bench.json`: the figures of the finished tasks, and the means over them."""

    plan: Plan
    tasks: dict[str, TaskResult]
    means: dict[str, GroupResult]
    not_done: tuple[str, ...]
    """The suite's tasks that have no result yet."""
    failures: dict[str, str]
    """The error of each task that failed the last time that the command ran."""
    practice: dict[str, PracticeResult]
    """Results by task and by group. Practice learns from simulated success, so it is kept apart from imitation."""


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
            stored = _read_plan(out)  # Practice may be added later, and left out of a later command.
            plan = replace(plan, practice_minutes=practice or stored.practice_minutes)
            plan.require_same(replace(stored, practice_minutes=stored.practice_minutes or practice), out)
        evaluations = (PLAIN, *[NUDGED] * nudged, *[*CHANGED.values()] * changed)
        evaluations += (*[REWORDED] * definition.one_policy, *[PRACTISED] * bool(practice))
        wanted = [Job(plan, task, file, evaluations) for task in chosen]
        waiting = [job for job in wanted if not job.is_done(out / job.task)]
        failures: dict[str, str] = {}
        bench = _write_results(plan, out, failures)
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
                bench = _write_results(plan, out, failures)
                if not error:
                    rate = (bench.tasks.get(job.task) or bench.means[job.task]).ours
                    log.info("%s: %s. %d of %d.", job.task, rate, count, len(waiting))
    return bench


def _write_results(plan: Plan, out: Path, failures: dict[str, str]) -> Bench:
    bench = gather(plan, out, failures)
    write_json(out / BENCH_FILE, {"format_version": FORMAT_VERSION, **msgspec.to_builtins(bench)})
    _write_page(bench, out)
    return bench


def _device(name: str, out: Path, address: str | None) -> str:
    """Choose one device for all tasks. With "auto", a resumed bench stays on the device that it began on."""
    if name == "auto" and (out / BENCH_FILE).exists():
        name = _read_plan(out).device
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


def gather(plan: Plan, folder: Path, failures: Mapping[str, str]) -> Bench:
    """Read the results of the finished tasks in `folder`, and average them over each group."""
    suite, tasks, played = SUITES[plan.suite], {}, functools.cache(_episodes)
    for task in suite.tasks:
        run = folder / suite.runs([task])[0]
        ours, nudged, reworded = (_rate(suite, task, played(run / name)) for name in (PLAIN, NUDGED, REWORDED))
        if (trained := read_trained(run)) and ours:
            published = _published(suite.published, task, [task])
            changed = {key: rate for key, name in CHANGED.items() if (rate := _rate(suite, task, played(run / name)))}
            tasks[task] = TaskResult(ours, nudged, trained.updates, trained.cpu, published, reworded, changed)
    means = {}
    for group, members in ({ALL: suite.tasks} | suite.groups).items():
        if done := [task for task in members if task in tasks]:
            published = _published(suite.published, group if len(done) == len(members) else None, done)
            means[group] = _mean([tasks[task] for task in done], _pooled, len(done), len(members), published)
    if suite.one_policy and tasks:
        published = _published(suite.published, TIER_MEAN, [])
        means[TIER_MEAN] = _mean([means[tier] for tier in TIERS], _unweighted_mean, len(tasks), len(tasks), published)
    not_done = tuple(task for task in suite.tasks if task not in tasks)
    return Bench(plan, tasks, means, not_done, dict(failures), _practice(suite, folder, tasks, played))


def _practice(
    suite: Suite, folder: Path, tasks: Mapping[str, TaskResult], played: Callable[[Path], Sequence[Episode]]
) -> dict[str, PracticeResult]:
    own, groups = {}, {}
    for task, result in tasks.items():
        run = folder / suite.runs([task])[0]
        if after := _rate(suite, task, played(run / PRACTISED)):
            own[task] = PracticeResult(1, result.ours, after, simulator_steps(run))
    for group, members in ({ALL: suite.tasks} | suite.groups).items():
        if len(done := [own[task] for task in members if task in own]) > 1:
            before, after = _pooled([each.before for each in done]), _pooled([each.after for each in done])
            steps = round(fmean(each.simulator_steps for each in done))
            groups[group] = PracticeResult(len(done), before, after, steps)
    return groups | own


def _mean(
    members: Sequence[TaskResult | GroupResult],
    join: Callable[[list[Rate]], Rate],
    done: int,
    tasks: int,
    published: dict[str, float],
) -> GroupResult:
    def if_all(rates: list[Rate | None]) -> Rate | None:
        return join(list(filter(None, rates))) if all(rates) else None

    nudged, reworded = if_all([each.nudged for each in members]), if_all([each.reworded for each in members])
    changed = {key: rate for key in CHANGED if (rate := if_all([each.changed.get(key) for each in members]))}
    return GroupResult(done, tasks, join([each.ours for each in members]), nudged, published, reworded, changed)


def _read_plan(folder: Path) -> Plan:
    try:
        return msgspec.convert(read_versioned_json(folder / BENCH_FILE, FORMAT_VERSION).get("plan"), Plan)
    except msgspec.ValidationError as error:
        raise DataError(f"{folder / BENCH_FILE} is not valid ({error}). Undo the edit to resume.") from error


def _episodes(folder: Path) -> Sequence[Episode]:
    return read_result(folder).episodes if (folder / RESULT_FILE).exists() else ()


def _rate(suite: Suite, task: str, episodes: Sequence[Episode]) -> Rate | None:
    if suite.one_policy:
        episodes = [each for each in episodes if suite.tasks[each.seed % len(suite.tasks)] == task]
    return Rate.of(sum(bool(episode.success) for episode in episodes), len(episodes)) if episodes else None


def _unweighted_mean(rates: Sequence[Rate]) -> Rate:
    """Average the rates with equal weights. The interval uses the episode count that would give the same variance."""
    pooled, mean = _pooled(rates), fmean(rate.success_rate for rate in rates)
    effective = round(len(rates) ** 2 / sum(1 / rate.episodes for rate in rates))
    return Rate(pooled.successes, pooled.episodes, mean, wilson_interval(round(mean * effective), effective))


def _pooled(rates: Sequence[Rate]) -> Rate:
    """Pool the rates of tasks with equal numbers of episodes. If the rates differ, the interval is conservative."""
    return Rate.of(sum(rate.successes for rate in rates), sum(rate.episodes for rate in rates))


def _published(systems: Sequence[PublishedResult], whole: str | None, tasks: Sequence[str]) -> dict[str, float]:
    """Return each system's published rate for the task or group `whole`, or else its mean over all of `tasks`."""
    found = {}
    for system in systems:
        given = system.success_percent
        keys = [whole] if whole is not None and whole in given else tasks
        if keys and all(key in given for key in keys):
            found[system.name] = round(fmean(given[key] for key in keys) / 100, 4)
    return found


def _write_page(bench: Bench, folder: Path) -> None:
    suite = SUITES[bench.plan.suite]
    reports = [f"{task}/{name}/{REPORT_FILE}" for task in suite.runs([*bench.tasks]) for name in ENV_KWARGS]
    write_template(
        folder / REPORT_FILE,
        "bench.html.jinja",
        name=suite.title,
        suite=suite,
        bench=bench,
        plan=bench.plan,
        overall=bench.means.get(TIER_MEAN if suite.one_policy else ALL),
        nudged=any(task.nudged for task in bench.tasks.values()),
        nudge=room,
        changes=room.CHANGES if any(task.changed for task in bench.tasks.values()) else {},
        changed_folders=CHANGED,
        reporting=bench.plan.first_seed in REPORTING_SEEDS,
        cpus=sorted({task.cpu for task in bench.tasks.values()}),
        reports={path for path in reports if (folder / path).exists()},
    )
