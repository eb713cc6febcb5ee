"""Which rows are trained on and which are held out, their windows, and the order of batches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.windows import fewest_steps, window_rows
from diffusion_policy.policy.devices import move
from diffusion_policy.runtime.senses.groups import turns
from diffusion_policy.spec import Spec
from diffusion_policy.training.recipes.settings import FEW_EPISODES, Settings

HELD_OUT_TAIL = 0.1
"""With few episodes, at least this share of each one's end is held out."""
FEWEST_TO_SPARE = 4


@dataclass(frozen=True)
class Split:
    """Stretches of consecutive rows, (count, 2) of start and stop. No window crosses from one to another."""

    training: np.ndarray
    held_out: np.ndarray


def shortest_stretch(settings: Settings) -> int:
    """The fewest steps that give a window, once they are padded."""
    return fewest_steps(settings.pred_horizon, settings.obs_horizon, settings.action_horizon)


def split_episodes(
    episode_ends: np.ndarray,
    settings: Settings,
    validation: Sequence[int] | None = None,
    known: Sequence[int] = (),
    copies: Mapping[int, tuple[int, int]] | None = None,
    tasks: np.ndarray | None = None,
    corrected: Collection[int] = (),
    active: np.ndarray | None = None,
) -> Split:
    """The same for every training seed, so that held-out errors compare across runs.

    The data's own `validation` episodes win. The `known` ones, which a policy has already seen, are held out last.
    The `copies`, as `find_copies` gives them, take no part in the split: each is trained on as far as its original is.
    With each row's number of its `tasks`, every task gives its share, and keeps at least one episode to train on.
    The `corrected` episodes are always trained on. Given which rows are `active`, no idle end is held out.
    """
    spans, copies = episode_spans(episode_ends), copies or {}
    originals = np.array([copies.get(episode, (episode,))[0] for episode in range(len(spans))])
    always = np.unique(originals[list(corrected)])
    order = np.random.default_rng(0).permutation(np.setdiff1d(originals, always))
    episodes, marked = spans[order], np.isin(order, originals[list(validation or ())])
    if settings.holdout and 0 < marked.sum() < len(marked):
        training, held_out = episodes[~marked], episodes[marked]
    elif settings.holdout and len(episodes) < FEW_EPISODES:
        starts, stops = episodes.T
        if active is not None:
            stops = np.maximum.accumulate(np.arange(1, len(active) + 1) * active)[stops - 1]
        tails = np.floor((stops - starts) * max(settings.holdout, HELD_OUT_TAIL)).astype(np.int64)
        cuts = stops - np.maximum(tails, shortest_stretch(settings))
        # An episode too short to spare a window is trained on whole.
        cuts = np.where(cuts - starts >= settings.pred_horizon, cuts, stops)
        training, held_out = np.stack([starts, cuts], 1), np.stack([cuts, stops], 1)[cuts < stops]
    else:
        count = max(1, round(settings.holdout * len(episodes))) if settings.holdout else 0
        picks = np.argsort(np.isin(order, originals[list(known)]), kind="stable")
        picks = (
            picks[:count] if tasks is None else _from_each(picks, tasks[episodes[picks, 0]], settings.holdout, count)
        )
        held_out, training = episodes[picks], np.delete(episodes, picks, axis=0)
    demonstrated, training = len(training), np.concatenate([training, spans[always]])
    trained_steps = {start: stop - start for start, stop in training.tolist()}
    repeated = [
        (spans[copy, 0], min(spans[copy, 0] + steps, spans[copy, 1]))
        for copy, (original, step) in copies.items()
        if (steps := trained_steps.get(spans[original, 0], 0) - step) > 0
    ]
    training = np.concatenate([training[:demonstrated], np.array(repeated, np.int64).reshape(-1, 2)])
    if tasks is not None and settings.max_episodes:
        training = training[np.argsort(turns(tasks[training[:, 0]]), kind="stable")]
    return Split(np.concatenate([training[: settings.max_episodes], spans[always]]), held_out)


def _from_each(picks: np.ndarray, tasks: np.ndarray, share: float, count: int) -> np.ndarray:
    """If no task can spare an episode, `count` come from those that keep another."""
    sizes = np.bincount(tasks)[tasks]
    spared = turns(tasks) < np.maximum(np.round(share * sizes), (sizes >= FEWEST_TO_SPARE) * bool(share))
    return picks[spared] if spared.any() else picks[turns(tasks) < sizes - 1][:count]


def rows_of(stretches: np.ndarray) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(np.arange(start, stop) for start, stop in stretches)])


def windows_of(stretches: np.ndarray, spec: Spec) -> np.ndarray:
    if not len(stretches):
        return np.empty((0, spec.pred_horizon), np.int64)
    ends = np.cumsum(stretches[:, 1] - stretches[:, 0])
    return rows_of(stretches)[window_rows(ends, spec.pred_horizon, spec.obs_horizon - 1, spec.action_horizon - 1)]


class BatchOrder:
    """Shuffled passes over `count` windows. A batch depends only on the seed and the step, so it needs no saving."""

    def __init__(
        self,
        count: int,
        batch_size: int,
        seed: int,
        device: torch.device | str = "cpu",
        tasks: np.ndarray | None = None,
    ) -> None:
        """With the number of each window's task, a pass takes as many from each task, and repeats a small one's."""
        self._tasks = None if tasks is None else [np.flatnonzero(tasks == task) for task in np.unique(tasks)]
        self.count, self.batch_size, self.seed, self.device = count, batch_size, seed, torch.device(device)
        self._epoch, self._order = -1, torch.empty(0)

    def __call__(self, step: int) -> Tensor:
        start, stop, parts = step * self.batch_size, (step + 1) * self.batch_size, []
        for epoch in range(start // self.count, (stop - 1) // self.count + 1):
            if epoch != self._epoch:
                random = np.random.default_rng([self.seed, epoch])
                order = random.permutation(self.count)
                if self._tasks:
                    each = -(-self.count // len(self._tasks))
                    order = np.stack([np.resize(random.permutation(own), each) for own in self._tasks], 1).ravel()[
                        order
                    ]
                self._epoch, self._order = epoch, move(torch.from_numpy(order), self.device)
            parts.append(self._order[max(start - epoch * self.count, 0) : stop - epoch * self.count])
        return torch.cat(parts)
