"""Fits the training statistics of the out-of-distribution alarm. Each limit comes from episodes held out of its fit."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from diffusion_policy.datasets.camera_places import common_landmarks, is_fixed, sample_rows
from diffusion_policy.datasets.checks.findings import blank_frames, subsampled
from diffusion_policy.datasets.identity import episode_spans, segments_within
from diffusion_policy.models.augmentation import ACTIONS
from diffusion_policy.models.layers import balanced_spread
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime.alarm.freshness import FEWEST_STEPS, SHORTEST_PAUSE, SeenMotion, responses_to_motion
from diffusion_policy.runtime.alarm.statistics import (
    EDGES,
    LEAST_BACKGROUND,
    LEAST_MARGIN,
    MOST_SHIFT,
    SIDE,
    Extent,
    Pauses,
    PlanStatistics,
    StateStatistics,
    TrainingStatistics,
    ViewStatistics,
    contrast,
    thumbnails,
)
from diffusion_policy.runtime.balancing import entry_scales, rank_in_group
from diffusion_policy.runtime.clouds import measures
from diffusion_policy.runtime.holding import standing
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.rotations import difference
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.split import rows_of

Fit = TypeVar("Fit")
SENSOR_MARGIN, VECTOR_MARGIN = 2.0, 1.5
"""A sensor or a vector may repeat its value for this many times its longest pause in the demonstrations."""
FOLDS = 5
MOST_FRAMES, MOST_FITTED_FRAMES, MOST_STATES, MOST_PLANS, BLOCK_ROWS = 1200, 400, 4000, 96, 32
MOST_MEASURED_FRAMES, MOST_STARTS = 400, 64
AXES, VISITED, PAUSE_PLACES = 24, 256, 64
COVERAGE = 0.999
"""An alarm threshold is this quantile of the held-out distances, times a margin."""
LEAST_VIEW_SPREAD = 0.01
"""The minimum standard deviation of thumbnails, as a fraction of their mean. It allows for noise and resizing."""
UNSTEADY_SHIFT = 0.06
"""The apparent shift of a real camera's background even in its steadiest frames, in thumbnail pixels."""
SESSION_SHIFT = 16.0
"""A real camera's background may shift by this / (episodes + 2) pixels, as more episodes cover more sessions."""
LEAST_STATE_SPREAD = 0.05
LEAST_PLAN_SPREAD = 0.6
"""The minimum expected difference between consecutive plans, in standard deviations of the action. It is needed
because, with no episode held out, plans agree far better on the data than they will on the robot."""


def observation_statistics(data: TrainingData) -> TrainingStatistics:
    """Fit the alarm to the training and held-out episodes, with their idle steps, which a running robot has too."""
    spans, used = episode_spans(data.episode_ends), np.concatenate([data.split.training, data.split.held_out])
    spans = spans[np.unique(np.searchsorted(data.episode_ends, used[:, 0], side="right"))]
    rows = rows_of(spans)
    rows = rows[(data.demonstrated & data.inliers)[rows]]
    episodes = np.searchsorted(spans[:, 1], rows, side="right")
    folds = _fold_numbers(episodes, np.zeros(len(spans), int) if data.tasks is None else data.tasks[spans[:, 0]])
    views, states = {}, None
    for name in data.spec.images:
        thumbs, places = _thumbnails_of_live_frames(data, name, rows)
        views[name] = _with_landmarks(_view_statistics(thumbs, folds[places], len(spans)), data, name, spans)

    def states_at(places: np.ndarray) -> list[np.ndarray]:
        return [data.read_array(name, rows[places]) for name in data.spec.vectors]

    def places_of(paused_rows: np.ndarray) -> StateStatistics | None:
        if not states:
            return None
        places = np.searchsorted(rows, paused_rows[_sample(len(paused_rows), MOST_STATES)])
        fitted = _state_statistics(states_at(places), states.scale, folds[places], len(spans), PAUSE_PLACES)
        return replace(fitted, limit=max(fitted.limit, states.limit))

    if data.spec.vectors:
        vectors = states_at(places := _sample(len(rows), MOST_STATES))
        states = _state_statistics(vectors, _scale(vectors), folds[places], len(spans), VISITED)
    most_steps = round((1.2 + 2 / (len(spans) + 2)) * np.diff(spans).max())
    extents = {name: _extent(data, name, rows) for name in data.spec.of_kind("depth", "points")}
    statistics = TrainingStatistics(views, states, None, most_steps, extents=extents, starts=_starts(data))
    # Skip trials: they include a frozen camera's frames from before the robot was held, which are not normal pauses.
    demonstrated = rows[~data.in_trials[rows]]
    if not len(demonstrated) and data.earlier_statistics:
        earlier = TrainingStatistics.from_plain(data.earlier_statistics)
        kept = ("starts", "repeats", "pauses", "response_repeats")
        return replace(statistics, **{name: getattr(earlier, name) for name in kept})
    return _with_pauses(statistics, data, demonstrated if len(demonstrated) else rows, places_of)


def with_practised(
    statistics: TrainingStatistics, thumbs: Arrays, vectors: list[np.ndarray], episodes: np.ndarray
) -> TrainingStatistics:
    """Refit the camera and state statistics to steps of demonstrations and of practice. No threshold becomes tighter.

    `thumbs` has each camera's thumbnails at those steps, and `episodes` the number of each step's episode, from 0.
    """
    count = int(episodes.max()) + 1
    folds, views, states = episodes % FOLDS, {}, statistics.states
    for name, old in statistics.views.items():
        places = _sample(len(episodes), MOST_FRAMES)
        new = _view_statistics(thumbs[name][places], folds[places], count)
        limits = {key: max(getattr(new, key), getattr(old, key)) for key in ("limit", "background_limit")}
        least = {key: min(getattr(new, key), getattr(old, key)) for key in ("least_tint", "least_contrast")}
        views[name] = replace(new, landmarks=old.landmarks, **limits, **least)
    if states:
        places = _sample(len(episodes), MOST_STATES)
        fitted = _state_statistics([each[places] for each in vectors], states.scale, folds[places], count, VISITED)
        states = replace(fitted, limit=max(fitted.limit, states.limit))
    return replace(statistics, views=views, states=states)


def _with_pauses(
    statistics: TrainingStatistics,
    data: TrainingData,
    rows: np.ndarray,
    places_of: Callable[[np.ndarray], StateStatistics | None],
) -> TrainingStatistics:
    """Add how long, and where, each observation repeated exactly in the demonstrated `rows`, as pauses to expect.

    `places_of` summarises the robot's states at some of those rows.
    """
    spec, spans = data.spec, episode_spans(data.episode_ends)
    vectors = {name: data.read_array(name, np.arange(data.steps)) for name in spec.vectors}
    counted = np.isin(np.arange(data.steps), rows)
    counted[spans[:, 0]] = False  # An episode's first step repeats nothing.
    responses, motion = responses_to_motion(spec), SeenMotion(spec)

    def unchanged(values: np.ndarray) -> np.ndarray:
        """bool (steps,): where `values` (steps, size) equal those of the step before."""
        return counted & np.append(False, (values[1:] == values[:-1]).all(1))

    def moves_during(start: int, stop: int) -> bool:
        then = {name: values[start - 1] for name, values in vectors.items()}
        return motion.between(then, {name: values[start:stop] for name, values in vectors.items()})

    repeats: dict[str, int | None] = {}
    paused: dict[str, tuple[np.ndarray, float]] = {}
    for name, repeated_rows in data.repeated_rows.items():
        repeated = counted & np.isin(np.arange(data.steps), repeated_rows)
        repeats[name] = _typical_repeats(repeated, counted, spans)
        runs = _at_least(FEWEST_STEPS, segments_within(spans, repeated))
        # A repeated frame counts as a normal pause only if the robot was moving meanwhile.
        paused[name] = runs[[moves_during(*run) for run in runs.tolist()]] if responses else runs, SENSOR_MARGIN
    for name, values in vectors.items():
        paused[name] = _at_least(SHORTEST_PAUSE, runs := segments_within(spans, unchanged(values))), VECTOR_MARGIN
        repeats[name] = None if len(_at_least(FEWEST_STEPS, runs)) else 0
    pauses = {
        name: Pauses(round(margin * np.diff(runs).max()), places_of(rows_of(runs)))
        for name, (runs, margin) in paused.items()
        if len(runs)
    }
    longest = [0] * spec.action_size
    for index, response in responses.items():
        if response.index is not None:
            values = vectors[response.feature]
            runs = segments_within(spans, unchanged(values[:, [response.index]]))
            steps_in_motion = np.append(0, np.cumsum(~unchanged(values)))[runs]
            longest[index] = int(np.diff(steps_in_motion).max(initial=0))
    return replace(statistics, repeats=repeats, pauses=pauses, response_repeats=tuple(longest))


def _at_least(steps: int, runs: np.ndarray) -> np.ndarray:
    return runs[np.diff(runs)[:, 0] >= steps]


def _typical_repeats(repeated: np.ndarray, counted: np.ndarray, spans: np.ndarray) -> int | None:
    """Return a frame's median repeats, as from a slow camera. None if most episodes show one image, such as a goal."""
    steps, changes = (np.add.reduceat(each, spans[:, 0]) for each in (counted, counted & ~repeated))
    if not steps.any() or np.median(changes[steps > 0]) < 1:
        return None
    lengths = np.diff(segments_within(spans, repeated))[:, 0]
    return int(np.median(np.pad(lengths, (0, max(changes.sum() - len(lengths), 0)))))


def _starts(data: TrainingData) -> np.ndarray | None:
    """Return the actions (episodes, action_size) that hold the robot at the start of a sample of training episodes.

    Corrections and trials are left out, since they may begin anywhere.
    """
    demonstrations = data.demonstrations()
    whole = np.concatenate([segments[:, 0] for segments, _ in demonstrations.segments_by_task()])
    rows = episode_spans(data.episode_ends)[np.unique(np.searchsorted(data.episode_ends, whole, side="right")), 0]
    rows = rows[(data.demonstrated & data.inliers & ~data.in_trials)[rows]]
    if not len(rows := rows[_sample(len(rows), MOST_STARTS)]):
        return None
    seen = {name: data.read_array(name, rows) for name in data.spec.vectors}
    return standing(data.spec, seen, data.read_array(ACTIONS, rows))


def _chance_margin(episodes: int) -> float:
    """Return the margin on the largest held-out distance, which with few `episodes` a new one may exceed by chance."""
    return LEAST_MARGIN + 3 / episodes


def _session_margin(episodes: int) -> float:
    """Return the margin for a new recording session, which differs more than the episodes within one session do."""
    return LEAST_MARGIN + 20 / (episodes + 3)


def _least_gap(episodes: int) -> float:
    """Return the lower bound on the held-out distance, as a fraction of the standard deviation over all steps.

    Two or three episodes may be nearly the same by chance, and then say nothing of how far the next will be.
    """
    return 3 / max(episodes, 2) ** 2


def _thumbnails_of_live_frames(data: TrainingData, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return thumbnails of a sample of the non-blank frames at `rows`, and their indices into `rows`."""
    places, thumbs, coarse = _sample(len(rows), MOST_FRAMES), [], []
    for start in range(0, len(places), BLOCK_ROWS):
        frames = data.read_array(name, rows[places[start : start + BLOCK_ROWS]])
        thumbs.append(thumbnails(frames))
        coarse.append(subsampled(frames))
    live = ~blank_frames(np.concatenate(coarse), np.searchsorted(data.episode_ends, rows[places], side="right"))
    return np.concatenate(thumbs)[live], places[live]


def _view_statistics(thumbs: np.ndarray, fold_numbers: np.ndarray, episodes: int) -> ViewStatistics:
    folds = _folds(_view, thumbs, fold_numbers)
    shifts = np.concatenate([fit.background_distance(own) for fit, own in folds])
    shift, margin = _largest([shifts]), _chance_margin(episodes)
    if shift > MOST_SHIFT:  # The camera moves with the robot, so it has no still background.
        background_limit = 2 * margin * shift
    else:
        # A background that jitters within a session (a rendered one does not) is likely to shift between sessions.
        unsteadiness = min(float(np.quantile(shifts, 0.1)) / UNSTEADY_SHIFT, 1) ** 2
        background_limit = max(1.3 * shift, unsteadiness * SESSION_SHIFT / (episodes + 2), LEAST_BACKGROUND)
        margin += unsteadiness * (_session_margin(episodes) - margin)
    least = max(_least_gap(episodes) * float(np.sqrt(thumbs.var(0).mean())), LEAST_VIEW_SPREAD)
    return replace(
        _view(thumbs),
        limit=margin * max(_largest(fit.distance(own) for fit, own in folds), least),
        margin=margin,
        background_limit=background_limit,
        least_tint=min(float(fit.tint(own).min()) for fit, own in folds),
        least_contrast=float(contrast(thumbs).min()),
    )


def _with_landmarks(view: ViewStatistics, data: TrainingData, name: str, spans: np.ndarray) -> ViewStatistics:
    rows = sample_rows(spans)

    def frames_of(episode: int) -> np.ndarray:
        return data.read_array(name, rows[episode])

    if not is_fixed(frames_of, len(spans)):
        return view
    landmarks = common_landmarks(frames_of, range(len(spans)))
    return replace(view, landmarks=landmarks) if landmarks.any() else view


def _scale(vectors: list[np.ndarray]) -> np.ndarray:
    """Return each dimension's scale. Unused joints take that of used ones, as they may rest elsewhere next session."""
    spreads = balanced_spread(torch.from_numpy(np.concatenate(vectors, 1))).numpy()
    parts = np.split(spreads, np.cumsum([each.shape[1] for each in vectors[:-1]], dtype=int))
    return np.concatenate([entry_scales(each) for each in parts])


def _state_statistics(
    vectors: list[np.ndarray], scale: np.ndarray, fold_numbers: np.ndarray, episodes: int, count: int
) -> StateStatistics:
    """Fit up to `count` reference states, and a cross-validated threshold on the distance to the nearest one."""
    states, margin = np.concatenate(vectors, 1), _session_margin(episodes)
    fit = partial(_states, scale=scale, count=count)
    distance = _largest(each.distance(own) for each, own in _folds(fit, states, fold_numbers))
    least = max(_least_gap(episodes) * float(np.linalg.norm(states.std(0) / scale)), LEAST_STATE_SPREAD)
    return replace(fit(states), limit=margin * max(distance, least), margin=margin)


def _extent(data: TrainingData, name: str, rows: np.ndarray) -> Extent:
    """Return the range of a depth or point sensor's `measures`, ignoring frames that are empty or nearly empty."""
    kind, rows = data.spec.observations[name].kind, rows[_sample(len(rows), MOST_MEASURED_FRAMES)]
    found = np.array([measures(kind, data.read_array(name, row)[0]) for row in rows[:, None]])
    found = found[found[:, 0] >= np.quantile(found[:, 0], 0.02)]
    found = found[found[:, 0] > 0] if found[:, 0].any() else found
    return Extent(found.min(0), found.max(0))


def plan_statistics(policy: TorchPolicy, data: TrainingData) -> PlanStatistics | None:
    """Fit the limit on how much a plan differs from the next one, in the steps that both cover."""
    spec, windows = policy.spec, data.held_out if len(data.held_out) else data.training
    later, steps = spec.action_horizon, min(spec.action_horizon, spec.full_horizon - spec.action_horizon)
    rows = windows[:, spec.executed.start].cpu().numpy()
    firsts = np.flatnonzero(rows[later:] - rows[:-later] == later)
    if not (steps and len(firsts)):
        return None
    firsts = np.random.default_rng(0).permutation(firsts)[:MOST_PLANS]
    old, new = (
        policy.predict_tensors(data.batch(windows[firsts + shift], spec.observations).history, seed=shift, full=True)
        for shift in (0, later)
    )
    actions = data.read(ACTIONS, data.training_rows).cpu()
    changes = difference(spec.action, actions.numpy(), actions[:1].numpy())
    plans = PlanStatistics(_scale([changes]), 1.0)
    distances = plans.distance(difference(spec.action, new[:, :steps], old[:, later : later + steps]))
    return replace(
        plans, limit=_chance_margin(len(data.split.training)) * max(_largest([distances]), LEAST_PLAN_SPREAD)
    )


def _sample(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def _fold_numbers(episodes: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """Return each row's cross-validation fold, from its episode and that episode's task. A lone episode is halved.

    A fold has consecutive episodes of each task, so that it differs from the others as a later session would.
    """
    if len(tasks) == 1:
        return np.arange(len(episodes)) * 2 // len(episodes)
    return ((rank_in_group(tasks) * FOLDS // np.bincount(tasks)[tasks] + tasks) % FOLDS)[episodes]


def _folds(fit: Callable[[np.ndarray], Fit], values: np.ndarray, numbers: np.ndarray) -> list[tuple[Fit, np.ndarray]]:
    """Cross-validate: return for each fold in `numbers` the `fit` to the other folds, and the fold's own `values`."""
    held_out = (numbers == fold for fold in range(FOLDS))
    return [(fit(values[~own]), values[own]) for own in held_out if 0 < own.mean() < 1] or [(fit(values), values)]


def _largest(distances: Iterable[np.ndarray]) -> float:
    return float(np.quantile(np.concatenate(list(distances)), COVERAGE))


def _view(thumbs: np.ndarray) -> ViewStatistics:
    """Fit the mean and principal axes of thumbnails (frames, size), and find the edge pixels that vary least."""
    thumbs = thumbs[_sample(len(thumbs), MOST_FITTED_FRAMES)]
    gaps = (thumbs - thumbs.mean(0)).astype(np.float64)
    squares, mixtures = np.linalg.eigh(gaps @ gaps.T)
    squares, mixtures = squares[::-1].clip(min=0), mixtures[:, ::-1]
    rest = max(squares[AXES:].sum() / thumbs.shape[1], len(thumbs) * LEAST_VIEW_SPREAD**2)
    axes = mixtures[:, :AXES].T @ gaps / np.sqrt(squares[:AXES, None] + rest)
    slopes = np.hypot(*np.gradient(thumbs.mean(0).reshape(SIDE, SIDE, 3), axis=(0, 1))).ravel() + LEAST_VIEW_SPREAD
    chosen, edges = np.argsort((thumbs.std(0) + LEAST_VIEW_SPREAD) / slopes)[:EDGES], np.zeros_like(slopes)
    edges[chosen] = 1 / slopes[chosen]
    return ViewStatistics(thumbs.mean(0), axes.astype(np.float32), edges)


def _states(states: np.ndarray, scale: np.ndarray, count: int) -> StateStatistics:
    """Keep `count` states by farthest-point sampling, so that rare places are kept."""
    scaled, gaps, chosen = states / scale, np.full(len(states), np.inf), list[int]()
    while len(chosen) < count and gaps.max() > 0:
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, np.square(scaled - scaled[chosen[-1]]).sum(1))
    return StateStatistics(scale, scaled[chosen])
