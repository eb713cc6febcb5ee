"""Presenting a recorded dataset to a policy, window by window, and telling its held-out windows from the others."""

import logging
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from diffusion_policy import kinds
from diffusion_policy.datasets.checks.findings import check_layout
from diffusion_policy.datasets.checks.idle import active_rows, profiled_action
from diffusion_policy.datasets.columns import Texts
from diffusion_policy.datasets.identity import episode_hash, episode_spans
from diffusion_policy.datasets.layout import read_instructions
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import CheckpointError, DataError
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.balancing import rank_in_group
from diffusion_policy.runtime.names import is_end_effector
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.runtime.rotations import aligned
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.catalogue import layout_for_policy

log = logging.getLogger(__name__)


PLOTTED_EPISODES, PLOTTED_CHUNKS = 2, 30
GOLDEN = (5**0.5 - 1) / 2

Trace = tuple[str, np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Stated:
    """The facts about its training data that a policy's metadata holds. The fields are those of `PolicyConfig`."""

    columns: dict[str, str] = field(default_factory=dict)
    action_columns: str | None = None
    layout_task: str | None = None
    task_texts: dict[str, str] = field(default_factory=dict)
    trained_on: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Origin(_Stated):
    spec: Spec


def origin_of(policy: Policy, source: EpisodeSource) -> Origin:
    """Read a policy's spec and the facts about its training data, from a checkpoint, an export or a server."""
    facts = about(policy)
    try:
        origin = Origin(spec=policy.spec, **vars(msgspec.convert(facts.get("data", {}), _Stated)))
        environment = msgspec.convert(facts.get("environment"), Environment | None)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The policy's description is damaged ({error}). Export or serve it again.") from error
    # In an export with no data metadata, features are named after dataset columns, unless its task renamed them.
    named = all(name.partition("[")[0] in source.columns for name in policy.spec.vectors + policy.spec.sensors)
    if "data" in facts or named or not environment or not kinds.lookup("tasks", environment.id):
        return origin
    return replace(origin, layout_task=environment.id)


class Replay:
    """A dataset as a policy would observe it.

    A window is an observation history and the action chunk that follows. It is identified by `now`, the dataset row of
    its latest observation and first action.
    """

    def __init__(self, policy: Policy, source: EpisodeSource, instruction: str | None) -> None:
        self.policy, self.source, self.spec = policy, source, policy.spec
        origin = origin_of(policy, source)
        self.layout = layout = layout_for_policy(origin, source, told=instruction is not None)
        self._text_names = self.spec.of_kind("text")
        self.vectors = {name: self.layout.observations[name].read(source) for name in self.spec.vectors}
        views = (layout.observations[name] for name in self._text_names if instruction is None)
        self.instructions = next((read_instructions(source, str(view.selection)) for view in views), None)
        if instruction is not None:
            self.instructions = Texts((instruction,), np.zeros(source.steps, np.int64))
        self.actions, spans = self.layout.action.read(source), episode_spans(source.episode_ends)
        self.episode_of = np.repeat(np.arange(len(spans)), spans[:, 1] - spans[:, 0])
        self.episode_start = spans[self.episode_of, 0]
        self.hashes = [episode_hash(self.actions[start:stop]) for start, stop in spans]
        known = self.spec.action.names or layout.action.feature.names
        self.names = list(known or (f"action[{index}]" for index in range(self.spec.action_size)))
        self.action = profiled_action(self.actions, self.vectors, source.episode_ends, self.spec.action)
        """The action's `Feature`, with the policy's robot profile or, if it has none, one fitted to this data."""
        self.roles = self.action.roles or ()

        # Training trims idle starts and ends, and any policy would be right there.
        action = replace(self.spec.action, roles=self.roles)
        self.active = active = active_rows(self.actions, self.vectors, source.episode_ends, action)
        """The start and stop rows of each episode after trimming its idle start and end, (episodes, 2)."""
        every = self._moments(spans[:, 0], spans[:, 1])
        if not len(every):
            raise DataError(
                f"No episode of {source.path} has more than {self.spec.action_horizon} steps. Use longer ones."
            )
        busy = every[(every >= active[self.episode_of[every], 0]) & (every < active[self.episode_of[every], 1])]
        every = self._without_outliers(busy if len(busy) else every)
        cuts = (spans[:, 0] + [origin.trained_on.get(each, 0) for each in self.hashes])[self.episode_of[every]]
        unseen = every >= cuts
        self.trained = np.array([each in origin.trained_on for each in self.hashes])
        """A boolean mask (episodes,) of the episodes that the policy is known to have trained on, even in part."""
        self.records_episodes = bool(origin.trained_on)
        self.held_out = bool(unseen.any()) and self.records_episodes
        self.judged = every[unseen] if self.held_out else every
        """The rows of the windows to evaluate: the held-out windows, or all windows if none is held out."""
        self.seen = every[(every + self.spec.action_horizon <= cuts) & self.held_out]
        """The rows of the windows that the policy was trained on. It is empty if no window is held out."""
        self.only_ends = self.held_out and bool((cuts > self.episode_start[every])[unseen].all())
        """Whether the only held-out windows are the ends of episodes that were trained on."""
        if not self.records_episodes:
            log.warning(
                "The policy does not record which episodes it saw, so there is no held-out figure. If you know that "
                "these are new to it, seen_action_error is that figure."
            )
        elif not self.held_out:
            log.warning(
                "The policy was trained on all of these episodes, so there is no held-out figure. For one, give "
                "--data two new episodes, or train with --holdout 0.1."
            )

    def _moments(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """List the rows that have an action before them and a whole chunk after them."""
        return np.concatenate(list(map(np.arange, starts + 1, stops - self.spec.action_horizon + 1)))

    def _without_outliers(self, moments: np.ndarray) -> np.ndarray:
        """Drop the windows that hold an outlier, since one outlier would be most of the mean error."""
        so_far = np.append(0, np.cumsum(check_layout(self.source, self.layout).outlier_rows))
        has_outlier = so_far[moments + self.spec.action_horizon] > so_far[(moments - self.spec.obs_horizon).clip(min=0)]
        if has_outlier.any() and not has_outlier.all():
            log.warning("%d windows hold outliers, and are left out. inspect names their steps.", has_outlier.sum())
            return moments[~has_outlier]
        return moments

    def parts(self) -> dict[str, list[int]]:
        """Divide the action's entries into the parts "joints" and "gripper", leaving out a part that has none."""
        grips = [role == "gripper" or is_end_effector(name) for name, role in zip(self.names, self.roles, strict=True)]
        parts = {"joints": np.flatnonzero(~np.array(grips)), "gripper": np.flatnonzero(grips)}
        return {name: entries.tolist() for name, entries in parts.items() if len(entries)}

    def spread(self, moments: np.ndarray, most: int) -> np.ndarray:
        """Choose up to `most` of the rows `moments`, evenly spaced and balanced over tasks, datasets and episodes."""
        if not len(moments):
            return moments
        _, episodes, counts = np.unique(self.episode_of[moments], return_inverse=True, return_counts=True)
        # Multiples of the golden ratio cover an interval evenly, however many of them are taken.
        visits = np.concatenate(
            [np.argsort(np.argsort((np.arange(count) + 7 * at + 1) * GOLDEN % 1)) for at, count in enumerate(counts)]
        )
        moments = moments[visits + (np.cumsum(counts) - counts)[episodes]]
        moments = moments[np.lexsort((episodes * GOLDEN % 1, rank_in_group(episodes)))]
        moments = moments[np.argsort(rank_in_group(self.dataset_of(moments)), kind="stable")]
        if self.instructions:
            moments = moments[np.argsort(rank_in_group(self.instructions.numbers[moments]), kind="stable")]
        return moments[:most]

    def dataset_of(self, now: np.ndarray) -> np.ndarray:
        """Return the index, in `source.parts`, of the dataset that holds each of the rows `now`."""
        return np.searchsorted(np.cumsum([part.steps for part in self.source.parts]), now, side="right")

    def observed_rows(self, now: np.ndarray) -> np.ndarray:
        return np.maximum(now[:, None] + np.arange(1 - self.spec.obs_horizon, 1), self.episode_start[now, None])

    def recorded(self, now: np.ndarray) -> np.ndarray:
        """Return the recorded action chunk that starts at each row of `now`, (windows, action_horizon, action size)."""
        return self.actions[now[:, None] + np.arange(self.spec.action_horizon)]

    def history(self, now: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """Return the usable rows of `now`, and their observation histories, each (windows, obs_horizon, ...).

        A window with an empty depth frame or point cloud is dropped, because a policy would reject it.
        """
        rows = self.observed_rows(now)
        history = {name: values[rows] for name, values in self.vectors.items()}
        if self.instructions:
            history |= dict.fromkeys(
                self._text_names, np.array(self.instructions.distinct)[self.instructions.numbers[rows]]
            )
        for name in self.spec.sensors:
            key = self.layout.observations[name].selection.parts[0].key
            history[name] = np.stack([self.source.read(key, each[0], each[-1] + 1)[each - each[0]] for each in rows])
        shown = [np.any(history[name], axis=(2, 3)).all(1) for name in self.spec.of_kind("depth", "points")]
        if (filled := np.all([np.ones(len(now), bool), *shown], axis=0)).all():
            return now, history
        return now[filled], {name: values[filled] for name, values in history.items()}

    def gaps(self, chunks: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return |chunks - others|, after writing each rotation in its equivalent form that is nearest to `others`."""
        return np.abs(aligned(self.spec.action, chunks, others) - others)

    def traces(self) -> list[Trace]:
        """Give a few episodes to plot: a title, the steps (chunks, horizon), and the recorded and predicted actions."""
        traces: list[Trace] = []
        for segment in np.split(self.judged, np.flatnonzero(np.diff(self.episode_of[self.judged])) + 1):
            if len(traces) == PLOTTED_EPISODES:
                break
            now, history = self.history(segment[:: self.spec.action_horizon][:PLOTTED_CHUNKS])
            if len(now):
                steps = now[:, None] + np.arange(self.spec.action_horizon) - self.episode_start[now[0]]
                predicted = aligned(self.spec.action, self.policy.predict(history, seed=now), self.recorded(now))
                traces.append((f"episode {self.source.locate(int(now[0]))[0]}", steps, self.recorded(now), predicted))
        return traces
