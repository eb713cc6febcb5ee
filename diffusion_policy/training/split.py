"""Which rows are trained on and which are held out, their windows, and the order of batches."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import as_ranges, named_episodes
from diffusion_policy.datasets.windows import fewest_steps, window_rows
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.devices import move
from diffusion_policy.runtime.balancing import rank_in_group
from diffusion_policy.spec import Spec
from diffusion_policy.training.recipes.settings import FEW_EPISODES, Settings

log = logging.getLogger(__name__)


HELD_OUT_TAIL = 0.1
"""With under `FEW_EPISODES` episodes, the end of each is held out: at least this fraction of its length."""
FEWEST_TO_SPARE = 4
"""A task with at least this many episodes always has one held out."""


@dataclass(frozen=True)
class Split:
    """Segments of consecutive rows, (count, 2) of start and stop. No window crosses from one to another."""

    training: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class Holdout:
    """Constraints on the held-out episodes from the user, the dataset and earlier runs, as lists of episode indices."""

    named: Sequence[int] = ()
    """The episodes to hold out. If there are any, none is drawn at random."""
    validation: Sequence[int] = ()
    """The dataset's own validation episodes, which replace a random draw."""
    earlier: Sequence[int] = ()
    """The episodes that the --init policy held out. They stay held out, with a fraction of the new episodes."""
    seen: Sequence[int] = ()
    """The episodes that the --init policy was trained on. They are the last to be drawn for holding out."""


def shortest_segment(settings: Settings) -> int:
    """Return the minimum length of a segment that yields one window, after padding."""
    return fewest_steps(settings.pred_horizon, settings.obs_horizon, settings.action_horizon)


def split_episodes(
    episode_ends: np.ndarray,
    settings: Settings,
    holdout: Holdout | None = None,
    copies: Mapping[int, tuple[int, int]] | None = None,
    tasks: np.ndarray | None = None,
    corrected: Collection[int] = (),
    active: np.ndarray | None = None,
) -> Split:
    """Split the episodes, the same way for every training seed, so that held-out errors compare across runs.

    The `copies` (duplicate episodes, from `find_copies`) are not split: each is trained on where its original is. With
    `tasks`, each row's instruction index, every task holds out its fraction and keeps at least one episode to train on.
    The `corrected` episodes are never drawn. With the row mask `active`, an episode's idle end is not held out.
    """
    spans, copies, holdout = episode_spans(episode_ends), copies or {}, holdout or Holdout()
    originals = np.array([copies.get(episode, (episode,))[0] for episode in range(len(spans))])
    required = originals[[*holdout.named, *holdout.earlier]]
    always = np.setdiff1d(originals[list(corrected)], required)
    order = np.random.default_rng(0).permutation(np.setdiff1d(originals, always))
    episodes, kept = spans[order], np.isin(order, required)
    validation, seen = (np.isin(order, originals[list(each)]) for each in (holdout.validation, holdout.seen))
    if kept.all() and kept.any() and not len(always):
        raise SettingsError(
            "--holdout-episodes leaves no episode to train on. Name fewer."
            if holdout.named
            else "The policy in --init held out all of these episodes. To train on them, add --holdout 0."
        )
    if holdout.named or not settings.holdout:
        training, held_out = episodes[~kept], episodes[kept]
    elif validation.any() and not (validation | kept).all():
        training, held_out = episodes[~(validation | kept)], episodes[validation | kept]
    elif len(episodes) < FEW_EPISODES and not kept.any():
        starts, stops = episodes.T
        if active is not None:
            stops = np.maximum.accumulate(np.arange(1, len(active) + 1) * active)[stops - 1]
        tails = np.floor((stops - starts) * max(settings.holdout, HELD_OUT_TAIL)).astype(np.int64)
        cuts = stops - np.maximum(tails, shortest_segment(settings))
        # An episode too short to spare a window is trained on whole.
        cuts = np.where(cuts - starts >= settings.pred_horizon, cuts, stops)
        training, held_out = np.stack([starts, cuts], 1), np.stack([cuts, stops], 1)[cuts < stops]
    else:
        if kept.any():
            picks = np.flatnonzero(~(kept | seen))
            count = round(settings.holdout * len(picks))
        else:
            picks, count = np.argsort(seen, kind="stable"), max(1, round(settings.holdout * len(episodes)))
        if tasks is not None and len(picks):
            picks = _from_each_task(picks, tasks[episodes[picks, 0]], settings.holdout, count)
        picks = np.union1d(picks[:count] if tasks is None else picks, np.flatnonzero(kept))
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
        training = training[np.argsort(rank_in_group(tasks[training[:, 0]]), kind="stable")]
    return Split(np.concatenate([training[: settings.max_episodes], spans[always]]), held_out)


def _from_each_task(picks: np.ndarray, tasks: np.ndarray, fraction: float, count: int) -> np.ndarray:
    """Return `fraction` of each task's episodes in `picks`, or if that is none, `count` from tasks with two or more."""
    sizes = np.bincount(tasks)[tasks]
    spared = rank_in_group(tasks) < np.maximum(np.round(fraction * sizes), (sizes >= FEWEST_TO_SPARE) * bool(fraction))
    return picks[spared] if spared.any() else picks[rank_in_group(tasks) < sizes - 1][:count]


def rows_of(segments: np.ndarray) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(np.arange(start, stop) for start, stop in segments)])


def windows_of(segments: np.ndarray, spec: Spec) -> np.ndarray:
    if not len(segments):
        return np.empty((0, spec.pred_horizon), np.int64)
    ends = np.cumsum(segments[:, 1] - segments[:, 0])
    return rows_of(segments)[window_rows(ends, spec.pred_horizon, spec.obs_horizon - 1, spec.action_horizon - 1)]


class BatchOrder:
    """Shuffled passes over `count` windows. A batch depends only on the seed and the step, so it needs no saving."""

    def __init__(
        self,
        count: int,
        batch_size: int,
        seed: int,
        device: torch.device | str = "cpu",
        groups: np.ndarray | None = None,
        fractions: np.ndarray | None = None,
    ) -> None:
        """`groups` (count,) assigns each window to a group, and `fractions` gives each group's share of a pass.

        The shares are equal by default. A small group's windows are repeated to fill its share.
        """
        self._groups = None if groups is None else [np.flatnonzero(groups == each) for each in np.unique(groups)]
        self._fractions = fractions
        self.count, self.batch_size, self.seed, self.device = count, batch_size, seed, torch.device(device)
        self._epoch, self._order = -1, torch.empty(0)

    def __call__(self, step: int) -> Tensor:
        start, stop, parts = step * self.batch_size, (step + 1) * self.batch_size, []
        for epoch in range(start // self.count, (stop - 1) // self.count + 1):
            if epoch != self._epoch:
                random = np.random.default_rng([self.seed, epoch])
                order = random.permutation(self.count)
                if self._groups:
                    order = self._from_groups(self._groups, random)[order]
                self._epoch, self._order = epoch, move(torch.from_numpy(order), self.device)
            parts.append(self._order[max(start - epoch * self.count, 0) : stop - epoch * self.count])
        return torch.cat(parts)

    def _from_groups(self, groups: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
        """Return at least `count` window indices, of which the first `count` hold each group in its share."""
        if self._fractions is None:
            each = -(-self.count // len(groups))
            return np.stack([np.resize(random.permutation(own), each) for own in groups], 1).ravel()
        # Stochastic rounding, so that a group whose share is under one window is still sampled sometimes.
        borders = (np.cumsum(self._fractions[:-1]) * self.count + random.random()).astype(int).clip(max=self.count)
        sizes = np.diff(borders, prepend=0, append=self.count)
        return np.concatenate(
            [np.resize(random.permutation(own), size) for own, size in zip(groups, sizes, strict=True)]
        )


def holdout_of(
    source: EpisodeSource, hashes: Sequence[str], config: PolicyConfig, settings: Settings, *, again: bool
) -> Holdout:
    """Collect the constraints on held-out episodes. `hashes` identify the episodes. `config` is the starting policy's.

    With `again`, that policy came from this very split, as when a run resumes.
    """
    earlier = np.flatnonzero(np.isin(hashes, config.held_out or [])).tolist()
    if again and earlier:
        return Holdout(named=earlier)
    named = []
    if settings.holdout_episodes is not None:
        named = np.flatnonzero(named_episodes([source], settings.holdout_episodes, "--holdout-episodes")).tolist()
    seen = np.flatnonzero(np.isin(hashes, list(config.trained_on) if settings.init else [])).tolist()
    return Holdout(named, source.validation_episodes or (), earlier, seen)


def log_holdout(
    hashes: Mapping[int, str], held_out: Sequence[str], trained_on: Mapping[str, int], parent: PolicyConfig | None
) -> None:
    """Log the held-out episodes, and warn of training on what `parent`, a policy that is fine-tuned, held out."""
    earlier = set(parent.held_out or ()) if parent else set()
    if numbers := [number for number, each in hashes.items() if each in held_out]:
        kept = as_ranges(number for number in numbers if hashes[number] in earlier)
        log.info(
            f"Holding out episode{'s' * (len(numbers) > 1)} {as_ranges(numbers)}."
            + f" The policy in --init held out {kept} too, so they show what fine-tuning forgets." * bool(kept)
        )
    if parent is None:
        return
    # Fine-tuning trains on these, and the earlier policy saw none or only a part of them.
    further = {
        number: each for number, each in hashes.items() if trained_on.get(each, 0) > parent.trained_on.get(each, 0)
    }
    if lost := as_ranges(number for number, each in further.items() if each in earlier or each in parent.trained_on):
        log.warning(
            f"Training on what the policy in --init held out of episodes {lost}, so those can no longer show what it "
            "forgets. To measure that, evaluate both policies on new episodes of the old task."
        )
    if parent.held_out is None and parent.trained_on.keys() & hashes.values():
        first_episodes = list(hashes)[: parent.training.get("data", {}).get("episodes", 0)]
        unseen = [number for number in first_episodes if hashes[number] not in parent.trained_on]
        if trained := as_ranges(further.keys() & set(unseen)):
            log.warning(
                f"Training on episodes {trained}, which the policy in --init may have held out: it does not record "
                f"which it did. To measure what it forgets, add --holdout-episodes {as_ranges(unseen)}."
            )
