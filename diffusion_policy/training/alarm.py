"""Setting the alarm from the demonstrations alone. Each limit comes from episodes that were held out of its fit."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from diffusion_policy.datasets.identity import stretches_within
from diffusion_policy.layers.scaling import balanced_spread
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.rotations import difference
from diffusion_policy.runtime.watch.usual import EDGES, SIDE, Usual, UsualPlans, UsualStates, UsualView, thumbnails
from diffusion_policy.training.batches.data import TrainingData
from diffusion_policy.training.batches.split import rows_of
from diffusion_policy.transforms.base import ACTIONS

Fit = TypeVar("Fit")

FOLDS = 5
MOST_FRAMES, MOST_STATES, MOST_PLANS, BLOCK_ROWS = 600, 4000, 96, 32
AXES, VISITED = 24, 256
USUAL_SHARE = 0.999
"""Of the held-out steps, a limit covers this share, and then has a margin."""
MARGIN, BACKGROUND_MARGIN, LENGTH_MARGIN = 1.1, 1.3, 1.2
LEAST_VIEW_SPREAD = 0.01
"""As a share of a thumbnail's mean: sensor noise, and frames that were resized in another way."""
LEAST_BACKGROUND = 0.12
"""Of a thumbnail's pixel, which makes under 1% of the frame."""
LEAST_STATE_SPREAD = 0.05
LEAST_PLAN_SPREAD = 0.6
"""In standard deviations of the action. With no episode held out, plans agree far better than they will later."""


def usual_observations(data: TrainingData) -> Usual:
    stretches = np.concatenate([data.split.training, data.split.held_out])
    views, states = {}, None
    for name in data.spec.images:
        rows, episodes = _spread_over(stretches, data.tame, MOST_FRAMES)
        small = np.concatenate([thumbnails(data.read(name, block).numpy()) for block in rows.split(BLOCK_ROWS)])
        view, folds = _view(small), _folds(_view, small, episodes)
        views[name] = replace(
            view,
            limit=MARGIN * _limit((fit.distance(own) for fit, own in folds), LEAST_VIEW_SPREAD),
            background_limit=BACKGROUND_MARGIN
            * _limit((fit.background_distance(own) for fit, own in folds), LEAST_BACKGROUND),
            least_tint=min(float(fit.tint(own).min()) for fit, own in folds),
        )
    if data.spec.vectors:
        rows, episodes = _spread_over(stretches, data.tame, MOST_STATES)
        vectors = torch.cat([data.read(name, rows) for name in data.spec.vectors], -1)
        fit = partial(_states, scale=balanced_spread(vectors).numpy())
        distances = (each.distance(own) for each, own in _folds(fit, vectors.numpy(), episodes))
        states = replace(fit(vectors.numpy()), limit=MARGIN * _limit(distances, LEAST_STATE_SPREAD))
    repeats = {name: _usual_repeats(rows, stretches, data.steps) for name, rows in data.repeated_rows.items()}
    return Usual(views, states, None, round(LENGTH_MARGIN * data.longest_steps), repeats)


def _usual_repeats(repeated_rows: list[int], stretches: np.ndarray, steps: int) -> int | None:
    repeated = np.isin(np.arange(steps), repeated_rows)
    longest = np.array([np.diff(stretches_within(each[None], repeated)).max(initial=0) for each in stretches])
    return None if np.median(longest / np.diff(stretches)[:, 0]) > 0.5 else int(np.median(longest))


def usual_plans(policy: TorchPolicy, data: TrainingData) -> UsualPlans | None:
    """From how a plan differs from the next, in the steps that both cover."""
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
    plans = UsualPlans(balanced_spread(torch.from_numpy(changes)).numpy(), 1.0)
    distances = plans.distance(difference(spec.action, new[:, :steps], old[:, later : later + steps]))
    return replace(plans, limit=MARGIN * _limit([distances], LEAST_PLAN_SPREAD))


def _spread_over(stretches: np.ndarray, tame: np.ndarray, most: int) -> tuple[torch.Tensor, np.ndarray]:
    """Rows, and the number of each one's stretch."""
    rows, episodes = rows_of(stretches), np.repeat(np.arange(len(stretches)), np.diff(stretches)[:, 0])
    places = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(tame[rows]))[:most])
    return torch.from_numpy(rows[places]), episodes[places]


def _folds(fit: Callable[[np.ndarray], Fit], values: np.ndarray, episodes: np.ndarray) -> list[tuple[Fit, np.ndarray]]:
    """Each fit, with the values that were held out of it. A lone episode has to judge itself."""
    held_out = (episodes % FOLDS == fold for fold in range(FOLDS))
    return [(fit(values[~own]), values[own]) for own in held_out if 0 < own.mean() < 1] or [(fit(values), values)]


def _limit(distances: Iterable[np.ndarray], least: float) -> float:
    return max(float(np.quantile(np.concatenate(list(distances)), USUAL_SHARE)), least)


def _view(small: np.ndarray) -> UsualView:
    gaps = (small - small.mean(0)).astype(np.float64)
    squares, mixtures = np.linalg.eigh(gaps @ gaps.T)
    squares, mixtures = squares[::-1].clip(min=0), mixtures[:, ::-1]
    rest = max(squares[AXES:].sum() / small.shape[1], len(small) * LEAST_VIEW_SPREAD**2)
    axes = mixtures[:, :AXES].T @ gaps / np.sqrt(squares[:AXES, None] + rest)
    slopes = np.hypot(*np.gradient(small.mean(0).reshape(SIDE, SIDE, 3), axis=(0, 1))).ravel() + LEAST_VIEW_SPREAD
    chosen, edges = np.argsort((small.std(0) + LEAST_VIEW_SPREAD) / slopes)[:EDGES], np.zeros_like(slopes)
    edges[chosen] = 1 / slopes[chosen]
    return UsualView(small.mean(0), axes.astype(np.float32), edges)


def _states(states: np.ndarray, scale: np.ndarray) -> UsualStates:
    """Each visited state is the farthest from those before it, so that rare places are kept."""
    scaled, gaps, chosen = states / scale, np.full(len(states), np.inf), list[int]()
    while len(chosen) < VISITED and gaps.max() > 0:
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, np.square(scaled - scaled[chosen[-1]]).sum(1))
    return UsualStates(scale, scaled[chosen])
