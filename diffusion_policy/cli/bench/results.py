"""A bench's results: the success rates of its finished tasks and their means, in `bench.json` and on a page."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import msgspec

from diffusion_policy.cli.bench.job import (
    CHANGED,
    ENV_KWARGS,
    NUDGED,
    PLAIN,
    PRACTISED,
    REWORDED,
    read_trained,
    simulator_steps,
)
from diffusion_policy.cli.bench.suites import ALL, SUITES, TIER_MEAN, Plan, PublishedResult, Suite
from diffusion_policy.errors import DataError
from diffusion_policy.evaluation.report import REPORT_FILE, write_template
from diffusion_policy.evaluation.result import RESULT_FILE, read_result
from diffusion_policy.evaluation.rollout import Episode
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.evaluation.statistics import wilson_interval
from diffusion_policy.storage import read_versioned_json, write_json
from diffusion_policy.tasks.arms import room
from diffusion_policy.tasks.metaworld.names import TIERS

FORMAT_VERSION = 1
BENCH_FILE = "bench.json"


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


def write_results(plan: Plan, out: Path, failures: dict[str, str]) -> Bench:
    bench = gather(plan, out, failures)
    write_json(out / BENCH_FILE, {"format_version": FORMAT_VERSION, **msgspec.to_builtins(bench)})
    _write_page(bench, out)
    return bench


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


def read_plan(folder: Path) -> Plan:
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
