"""Ranking a dataset's episodes, worst first. Each is scored by the measures in which it lies farthest from the rest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import cv2
import numpy as np

from diffusion_policy.datasets.camera_places import common_landmarks, episode_moves, is_fixed
from diffusion_policy.datasets.checks.idle import active_spans, idle_and_still_rows
from diffusion_policy.datasets.checks.measures import (
    Fault,
    LagFit,
    Measure,
    idle_measures,
    jerk_measures,
    make_signals,
    path_measures,
)
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.runtime.registration import SIDE
from diffusion_policy.spec import Spec
from diffusion_policy.terminal import progress_bar

FEWEST_EPISODES = 5
"""The minimum number of episodes to rank. With fewer, there is no typical episode to compare against."""
FEWEST_STEPS = 8
NOTED, SUSPECT = 3.0, 5.0
"""The score thresholds, in robust standard deviations, for reporting a fault and for marking its episode suspect."""
EMPTY = 99.0
"""The highest score, which goes to an episode in which nothing happens."""


@dataclass(frozen=True)
class CameraSummary:
    frame: Callable[[int], np.ndarray]
    """Reads a row's picture, uint8 (height, width, 3)."""
    repeats: Sequence[int] = ()
    """The rows whose frame equals the one before."""


@dataclass(frozen=True)
class RankedEpisode:
    place: int
    """The episode's index in the dataset, from 0."""
    score: float
    faults: dict[Fault, str]
    """A description of each fault, the worst first."""
    suspect: bool
    """Whether to skip the episode. An idle start or end is no reason to, because training trims those."""


@dataclass(frozen=True)
class EpisodeRanking:
    episodes: list[RankedEpisode]
    """The episodes, worst first. The list is empty if there are too few to rank."""
    idle_share: float
    trimmed_share: float
    """The fraction of all steps that lie in idle starts and ends."""
    lag_steps: float | None


def rank_episodes(
    actions: np.ndarray,
    vectors: Mapping[str, np.ndarray],
    episode_ends: np.ndarray,
    spec: Spec,
    *,
    cameras: Mapping[str, CameraSummary] | None = None,
    tasks: np.ndarray | None = None,
    progress: bool = False,
) -> EpisodeRanking:
    """Rank the episodes, worst first. `spec` must have the robot profile.

    If `tasks` (episodes,) gives each episode's task index, an episode is compared only with those of the same task.
    """
    spans, cameras = episode_spans(episode_ends), cameras or {}
    with progress_bar("Ranking", 3 + len(cameras), enabled=progress) as bar:
        bar(0, "idle steps")
        idle, still = idle_and_still_rows(actions, vectors, episode_ends, spec.action)
        active = active_spans(idle, episode_ends)
        fractions = float(idle.mean()), 1 - float(np.diff(active).sum()) / len(idle)
        empty = np.diff(active)[:, 0] < FEWEST_STEPS
        if (~empty).sum() < FEWEST_EPISODES:
            return EpisodeRanking([], *fractions, None)
        groups = _groups(np.zeros(len(spans), int) if tasks is None else tasks, ~empty)
        active[empty] = spans[empty]
        bar(1, "motion")
        signals = make_signals(actions, vectors, spec, active)
        measures = [*idle_measures(still, spans, active), *jerk_measures(signals, (active - spans)[:, 0])]
        measures += path_measures(signals, groups)
        bar(2, "lag")
        lag_fit = LagFit(signals)
        measures += lag_fit.measures()
        ticks = count(1)
        for name, camera in cameras.items():
            measures += _camera_measures(
                name, camera, spans, groups, still, lambda: bar(3 + next(ticks) / len(spans), "cameras")
            )
        bar(3 + len(cameras), "")
    ranked = [each for peers in groups for each in _scored(measures, peers)]
    for place in np.flatnonzero(empty).tolist():
        ranked.append(RankedEpisode(place, EMPTY, {"idle": f"moves in fewer than {FEWEST_STEPS} steps"}, True))
    return EpisodeRanking(sorted(ranked, key=lambda each: (-each.score, each.place)), *fractions, lag_fit.usual_lag)


def _groups(tasks: np.ndarray, usable: np.ndarray) -> list[np.ndarray]:
    """Group the episodes' indices by task. Rare tasks are pooled or, if they are still few, join the commonest task."""
    sizes = np.bincount(tasks, usable)
    rare = usable & (sizes[tasks] < FEWEST_EPISODES)
    merged = -1 if rare.sum() >= FEWEST_EPISODES else sizes.argmax()
    tasks = np.where(rare, merged, tasks)
    return [np.flatnonzero(usable & (tasks == task)) for task in np.unique(tasks[usable])]


def _scored(measures: list[Measure], peers: np.ndarray) -> list[RankedEpisode]:
    deviations = [measure.deviations(peers) for measure in measures]
    worst, ranked = np.stack([each.max(1) for each in deviations], 1), []
    for index, (place, own) in enumerate(zip(peers.tolist(), worst, strict=True)):
        scores: dict[Fault, float] = {}
        faults: dict[Fault, str] = {}
        for number in np.argsort(-own):
            if (measure := measures[number]).fault not in scores:
                scores[measure.fault] = max(float(own[number]), 0)
                if own[number] >= NOTED:
                    faults[measure.fault] = measure.describe(place, int(deviations[number][index].argmax()))
        lasting = max(score for fault, score in scores.items() if fault != "idle")
        score = float(np.linalg.norm(list(scores.values()), 3))
        ranked.append(RankedEpisode(place, min(score, EMPTY), faults, lasting >= SUSPECT))
    return ranked


MOMENTS = (0, 0.25, 0.5, 0.8, 1)
KEPT_EPISODES = 64
AT_USUAL_RADIUS = (1, 1, 0.7, 0.7)
"""The weights of a camera move's x, y, zoom and roll. Zoom and roll are given at the frame's edge, so weigh less."""
SURE_FIT = 0.3
"""An estimated camera move is trusted only if it matches over this fraction of the background's landmarks."""


def _camera_measures(
    name: str,
    camera: CameraSummary,
    spans: np.ndarray,
    groups: list[np.ndarray],
    still: np.ndarray,
    tick: Callable[[], None],
) -> Iterator[Measure]:
    """Measure whether a camera moved, froze, or shows other colours, by registering it to the commonest background.

    `still`, bool (steps,), marks the rows in which the robot does not move. `tick` is called once for each episode.
    """
    shifts, in_place, tints = found = np.zeros((3, len(spans), 1))
    for peers in groups:
        found[:, peers, 0] = _compare_frames(camera, spans[peers], tick)
    yield Measure("camera", shifts, 0.003, lambda at, _: f"{name} has moved, by {shifts[at, 0]:.0%} of the picture")
    yield Measure("camera", -in_place, 0.08, lambda *_: f"{name} shows little of the usual background")
    yield Measure("picture", np.log(tints + 4), 0.2, lambda *_: f"{name} shows other colours or light than usual")
    stuck = np.isin(np.arange(len(still)), camera.repeats) & ~still
    frozen = np.add.reduceat(stuck, spans[:, 0], dtype=int)[:, None]
    fractions = frozen / np.diff(spans)
    yield Measure(
        "picture", fractions, 0.02, lambda at, _: f"{name} repeats {frozen[at, 0]} frames while the robot moves"
    )


def _compare_frames(camera: CameraSummary, spans: np.ndarray, tick: Callable[[], None]) -> np.ndarray:
    """Measure each episode's camera shift, fraction of landmarks found and deviation in mean colour: (3, episodes)."""
    rows = spans[:, :1] + np.round((np.diff(spans) - 1) * MOMENTS).astype(int)
    frames_of = lru_cache(KEPT_EPISODES)(lambda episode: _frames(camera, rows[episode]))
    landmarks = common_landmarks(frames_of, range(len(rows))) if is_fixed(frames_of, len(rows)) else None
    shifts, in_place, colours = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros((len(rows), 3))
    for episode in range(len(rows)):
        colours[episode] = (frames := frames_of(episode)).mean((0, 1, 2))
        if landmarks is not None:
            # The last two sampled frames are also registered alone, to catch a camera knocked during the episode.
            found = episode_moves([frames, frames[-2:-1], frames[-1:]], landmarks)
            sizes_px = np.linalg.norm(found.moves[:, :4] * AT_USUAL_RADIUS, axis=1)
            whole, *late = sizes_px * (found.moved > 0.5) * (found.fits > SURE_FIT) / SIDE
            shifts[episode], in_place[episode] = max(whole, min(late)), found.fits[0]
        tick()
    return np.stack([shifts, in_place, np.abs(colours - np.median(colours, axis=0)).max(1)])


def _frames(camera: CameraSummary, rows: np.ndarray) -> np.ndarray:
    frames = [camera.frame(row) for row in rows.tolist()]
    size = [max(4, round(side * SIDE / max(frames[0].shape[:2]))) for side in frames[0].shape[1::-1]]
    return np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])
