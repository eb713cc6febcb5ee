"""The ranking: each episode is scored by the measures in which it lies farthest from the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np

from diffusion_policy.datasets.checks.idle import active_spans, idle_and_still_rows
from diffusion_policy.datasets.checks.ranking.cameras import Camera, camera_measures
from diffusion_policy.datasets.checks.ranking.jerks import jerks
from diffusion_policy.datasets.checks.ranking.lateness import Lateness
from diffusion_policy.datasets.checks.ranking.measure import Fault, Measure
from diffusion_policy.datasets.checks.ranking.paths import paths
from diffusion_policy.datasets.checks.ranking.signals import make_signals
from diffusion_policy.datasets.checks.ranking.waiting import waiting
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.spec import Spec
from diffusion_policy.terminal import progress_bar

FEWEST_EPISODES = 5
"""Fewer have no usual episode to be measured against."""
FEWEST_STEPS = 8
NOTED, SUSPECT = 3.0, 5.0
"""In robust standard deviations: a fault is named from the one, and its episode is worth skipping from the other."""
EMPTY = 99.0
"""The highest score, which an episode with nothing in it gets."""


@dataclass(frozen=True)
class Ranked:
    place: int
    """In the dataset, from 0."""
    score: float
    faults: dict[Fault, str]
    """The worst first."""
    suspect: bool
    """An idle start or end alone does not make it so, because training trims those."""


@dataclass(frozen=True)
class Ranking:
    episodes: list[Ranked]
    """The worst first. Empty if there are too few."""
    idle_share: float
    trimmed_share: float
    """The part of all steps that lies in idle starts and ends."""
    lag_steps: float | None


def rank_episodes(
    actions: np.ndarray,
    vectors: Mapping[str, np.ndarray],
    episode_ends: np.ndarray,
    spec: Spec,
    *,
    cameras: Mapping[str, Camera] | None = None,
    tasks: np.ndarray | None = None,
    progress: bool = False,
) -> Ranking:
    """`spec` has the robot's profile. With the number of each episode's task, it is judged within that."""
    spans, cameras = episode_spans(episode_ends), cameras or {}
    with progress_bar("Ranking", 3 + len(cameras), enabled=progress) as bar:
        bar(0, "idle steps")
        idle, still = idle_and_still_rows(actions, vectors, episode_ends, spec.action)
        active = active_spans(idle, episode_ends)
        shares = float(idle.mean()), 1 - float(np.diff(active).sum()) / len(idle)
        empty = np.diff(active)[:, 0] < FEWEST_STEPS
        if (~empty).sum() < FEWEST_EPISODES:
            return Ranking([], *shares, None)
        groups = _groups(np.zeros(len(spans), int) if tasks is None else tasks, ~empty)
        active[empty] = spans[empty]
        bar(1, "motion")
        signals = make_signals(actions, vectors, spec, active)
        measures = [*waiting(still, spans, active), *jerks(signals, (active - spans)[:, 0]), *paths(signals, groups)]
        bar(2, "lag")
        lateness = Lateness(signals)
        measures += lateness.measures()
        ticks = count(1)
        for name, camera in cameras.items():
            measures += camera_measures(
                name, camera, spans, groups, still, lambda: bar(3 + next(ticks) / len(spans), "cameras")
            )
        bar(3 + len(cameras), "")
    ranked = [each for peers in groups for each in _scored(measures, peers)]
    for place in np.flatnonzero(empty).tolist():
        ranked.append(Ranked(place, EMPTY, {"idle": f"moves in fewer than {FEWEST_STEPS} steps"}, True))
    return Ranking(sorted(ranked, key=lambda each: (-each.score, each.place)), *shares, lateness.usual_lag)


def _groups(tasks: np.ndarray, usable: np.ndarray) -> list[np.ndarray]:
    """The places of each task's episodes. Rare tasks go together or, if even then they are few, with the commonest."""
    sizes = np.bincount(tasks, usable)
    rare = usable & (sizes[tasks] < FEWEST_EPISODES)
    merged = -1 if rare.sum() >= FEWEST_EPISODES else sizes.argmax()
    tasks = np.where(rare, merged, tasks)
    return [np.flatnonzero(usable & (tasks == task)) for task in np.unique(tasks[usable])]


def _scored(measures: list[Measure], peers: np.ndarray) -> list[Ranked]:
    deviations = [measure.deviations(peers) for measure in measures]
    ranked = []
    for index, (place, own) in enumerate(
        zip(peers.tolist(), np.stack([each.max(1) for each in deviations], 1), strict=True)
    ):
        scores: dict[Fault, float] = {}
        faults: dict[Fault, str] = {}
        for number in np.argsort(-own):
            if (measure := measures[number]).fault not in scores:
                scores[measure.fault] = max(float(own[number]), 0)
                if own[number] >= NOTED:
                    faults[measure.fault] = measure.describe(place, int(deviations[number][index].argmax()))
        lasting = max(score for fault, score in scores.items() if fault != "idle")
        score = float(np.linalg.norm(list(scores.values()), 3))
        ranked.append(Ranked(place, min(score, EMPTY), faults, lasting >= SUSPECT))
    return ranked
