"""`bench.json`: the figures of the tasks that are done, and the means over them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import msgspec

from diffusion_policy.bench.job import CHANGED, NUDGED, PLAIN, PRACTISED, REWORDED, read_trained, simulator_steps
from diffusion_policy.bench.plan import Plan
from diffusion_policy.bench.suites import ALL, SUITES, TIER_MEAN, Suite, System
from diffusion_policy.errors import DataError
from diffusion_policy.evaluation.result import RESULT_FILE, read_result
from diffusion_policy.evaluation.rollout import Episode
from diffusion_policy.evaluation.statistics import wilson_interval
from diffusion_policy.storage import read_versioned_json, write_json
from diffusion_policy.tasks.metaworld.tiers import TIERS

FORMAT_VERSION = 1
BENCH_FILE = "bench.json"


@dataclass(frozen=True)
class Rate:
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
    """Other people's success rates, from 0 to 1."""
    reworded: Rate | None = None
    changed: dict[str, Rate] = field(default_factory=dict)
    """The success under each change to the room."""


@dataclass(frozen=True)
class Mean:
    """Over the tasks of a group that are done. Every figure in it is over those same tasks, or is left out."""

    tasks_done: int
    tasks_in_group: int
    ours: Rate
    nudged: Rate | None
    published: dict[str, float]
    reworded: Rate | None = None
    changed: dict[str, Rate] = field(default_factory=dict)
    """The success under each change to the room."""


@dataclass(frozen=True)
class Practised:
    """Of a task, or of the tasks of a group that have practised."""

    tasks: int
    before: Rate
    after: Rate
    simulator_steps: int
    """Of a run, on average."""


@dataclass(frozen=True)
class Bench:
    plan: Plan
    tasks: dict[str, TaskResult]
    means: dict[str, Mean]
    not_done: tuple[str, ...]
    """The suite's other tasks."""
    failures: dict[str, str]
    """Why a task stopped, in the latest sitting."""
    practice: dict[str, Practised]
    """By task and by group. These learned from success in the simulator, so they stand apart from imitation."""


def gather(plan: Plan, folder: Path, failures: Mapping[str, str]) -> Bench:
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
        means[TIER_MEAN] = _mean([means[tier] for tier in TIERS], _evenly, len(tasks), len(tasks), published)
    not_done = tuple(task for task in suite.tasks if task not in tasks)
    return Bench(plan, tasks, means, not_done, dict(failures), _practice(suite, folder, tasks, played))


def _practice(
    suite: Suite, folder: Path, tasks: Mapping[str, TaskResult], played: Callable[[Path], Sequence[Episode]]
) -> dict[str, Practised]:
    own, groups = {}, {}
    for task, result in tasks.items():
        run = folder / suite.runs([task])[0]
        if after := _rate(suite, task, played(run / PRACTISED)):
            own[task] = Practised(1, result.ours, after, simulator_steps(run))
    for group, members in ({ALL: suite.tasks} | suite.groups).items():
        if len(done := [own[task] for task in members if task in own]) > 1:
            before, after = _pooled([each.before for each in done]), _pooled([each.after for each in done])
            groups[group] = Practised(len(done), before, after, round(fmean(each.simulator_steps for each in done)))
    return groups | own


def _mean(
    members: Sequence[TaskResult | Mean],
    join: Callable[[list[Rate]], Rate],
    done: int,
    tasks: int,
    published: dict[str, float],
) -> Mean:
    def if_all(rates: list[Rate | None]) -> Rate | None:
        return join(list(filter(None, rates))) if all(rates) else None

    nudged, reworded = if_all([each.nudged for each in members]), if_all([each.reworded for each in members])
    changed = {key: rate for key in CHANGED if (rate := if_all([each.changed.get(key) for each in members]))}
    return Mean(done, tasks, join([each.ours for each in members]), nudged, published, reworded, changed)


def write_bench(bench: Bench, folder: Path) -> None:
    write_json(folder / BENCH_FILE, {"format_version": FORMAT_VERSION, **msgspec.to_builtins(bench)})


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


def _evenly(rates: Sequence[Rate]) -> Rate:
    """Each counts alike, whatever its episodes. The interval is that of as many as would give the same variance."""
    pooled, mean = _pooled(rates), fmean(rate.success_rate for rate in rates)
    effective = round(len(rates) ** 2 / sum(1 / rate.episodes for rate in rates))
    return Rate(pooled.successes, pooled.episodes, mean, wilson_interval(round(mean * effective), effective))


def _pooled(rates: Sequence[Rate]) -> Rate:
    """The mean over tasks, as each has as many episodes. Where their rates differ, the interval is on the wide side."""
    return Rate.of(sum(rate.successes for rate in rates), sum(rate.episodes for rate in rates))


def _published(systems: Sequence[System], whole: str | None, tasks: Sequence[str]) -> dict[str, float]:
    """The figure that the source gives for `whole`, or else the mean of those for `tasks` if it gives them all."""
    found = {}
    for system in systems:
        given = system.success_percent
        keys = [whole] if whole is not None and whole in given else tasks
        if keys and all(key in given for key in keys):
            found[system.name] = round(fmean(given[key] for key in keys) / 100, 4)
    return found
