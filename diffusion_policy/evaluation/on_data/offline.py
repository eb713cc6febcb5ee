"""Judging a policy without a simulator, by how near it comes to recorded actions that it was not trained on."""

import logging
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from diffusion_policy.configs import SamplerName
from diffusion_policy.datasets.checks.findings import check_layout
from diffusion_policy.datasets.columns.texts import Texts
from diffusion_policy.datasets.identity import episode_mark, episode_spans
from diffusion_policy.datasets.instructed import read_instructions
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import Episodes
from diffusion_policy.errors import DataError, SettingsError, require_range
from diffusion_policy.evaluation.result import FORMAT_VERSION, RESULT_FILE, DataResult
from diffusion_policy.evaluation.told import require_instructed
from diffusion_policy.layers.rotations import aligned
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.senses.groups import turns
from diffusion_policy.storage import make_folder, require_unused, write_json
from diffusion_policy.tasks.catalogue import layout_for_policy
from diffusion_policy.tasks.loading import load_torch
from diffusion_policy.tasks.named_data import open_data
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)

BLOCK_WINDOWS = 32
PLOTTED_STRETCHES, PLOTTED_CHUNKS = 2, 30


def evaluate_on_data(
    policy: TorchPolicy | str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    windows: int = 256,
    skip_episodes: Episodes = None,
    instruction: str | None = None,
    sampler: SamplerName | None = None,
    sampling_steps: int | None = None,
    device: str = "auto",
    progress: bool = True,
) -> DataResult:
    """Measure up to `windows` windows. With `out`, write `eval.json`, `actions.png` and `report.html` there.

    An `instruction` replaces the dataset's own.
    """
    require_range("windows", windows, 2, 1_000_000)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        require_unused(folder)
    label = os.fspath(policy) if isinstance(policy, str | os.PathLike) else "Policy"
    policy = load_torch(policy, device=device).with_sampler(sampler, sampling_steps)
    if policy.spec.agents:
        raise SettingsError("A team is judged in its environment, not on one agent's data. Leave out --data.")
    if instruction is not None:
        require_instructed(policy.spec)
    with open_data(data, skip_episodes=skip_episodes) as source:
        replay = _Replay(policy, source, instruction)
        result = replay.measure(windows, progress)
        if folder:
            from diffusion_policy.evaluation.on_data.offline_report import write_data_report

            make_folder(folder)
            protocol = {
                "policy": label,
                "data": source.path.name,
                "sampler": policy.sampler,
                "sampling_steps": policy.sampling_steps,
            }
            write_json(folder / RESULT_FILE, {"format_version": FORMAT_VERSION, **asdict(result), "protocol": protocol})
            write_data_report(folder, result, protocol, policy, replay.traces())
    return result


class _Replay:
    """A window is known by its row `now`, at which the policy plans."""

    def __init__(self, policy: TorchPolicy, source: EpisodeSource, instruction: str | None) -> None:
        self.policy, self.source, self.spec = policy, source, policy.spec
        layout = layout_for_policy(policy.config, source, told=instruction is not None)
        self.layout, self._told_names = layout, self.spec.of_kind("text")
        self.vectors = {name: self.layout.observations[name].read(source) for name in self.spec.vectors}
        views = (layout.observations[name] for name in self._told_names if instruction is None)
        self.told = next((read_instructions(source, str(view.selection)) for view in views), None)
        if instruction is not None:
            self.told = Texts((instruction,), np.zeros(source.steps, np.int64))
        raw, spans = self.layout.action.read(source), episode_spans(source.episode_ends)
        self.actions, self._aligned = raw, partial(aligned, self.spec.action)
        self.episode_start = np.repeat(spans[:, 0], spans[:, 1] - spans[:, 0])
        trained_on = policy.config.trained_on
        unseen = spans + [(trained_on.get(episode_mark(raw[start:stop]), 0), 0) for start, stop in spans]
        self.stretches = self._moments(unseen)
        self.held_out = bool(self.stretches and trained_on)
        self.stretches = self.stretches or self._moments(spans)
        if not self.stretches:
            raise DataError(
                f"No episode of {source.path} has more than {self.spec.action_horizon} steps. Use longer ones."
            )
        if not trained_on:
            log.warning(
                "The policy does not record which episodes it saw, so there is no held-out figure. If you know that "
                "these are new to it, seen_action_error is that figure."
            )
        elif not self.held_out:
            log.warning(
                "The policy was trained on all of these episodes, so there is no held-out figure. For one, give "
                "--data new episodes, or train with --holdout 0.1."
            )

    def _moments(self, spans: np.ndarray) -> list[range]:
        """The rows that have an action before them and a whole chunk after."""
        firsts = np.maximum(spans[:, 0], self.episode_start[spans[:, 1] - 1] + 1)
        moments = map(range, firsts.tolist(), (spans[:, 1] - self.spec.action_horizon + 1).tolist())
        return [rows for rows in moments if rows]

    def _without_wild(self, moments: np.ndarray) -> np.ndarray:
        """One wild value would be most of the mean error."""
        rows = moments[:, None] + np.arange(-self.spec.obs_horizon, self.spec.action_horizon)
        wild = check_layout(self.source, self.layout).wild_rows[rows.clip(min=0)].any(axis=1)
        if wild.any() and not wild.all():
            log.warning("%d windows hold wild values, and are left out. inspect names their steps.", wild.sum())
            return moments[~wild]
        return moments

    def _history(self, now: np.ndarray) -> Arrays:
        rows = np.maximum(now[:, None] + np.arange(1 - self.spec.obs_horizon, 1), self.episode_start[now, None])
        history = {name: values[rows] for name, values in self.vectors.items()}
        if self.told:
            history |= dict.fromkeys(self._told_names, np.array(self.told.distinct)[self.told.numbers[rows]])
        for name in self.spec.sensors:
            key = self.layout.observations[name].selection.parts[0].key
            history[name] = np.stack([self.source.read(key, each[0], each[-1] + 1)[each - each[0]] for each in rows])
        return history

    def measure(self, most: int, progress: bool) -> DataResult:
        moments = np.random.default_rng(0).permutation(self._without_wild(np.concatenate(self.stretches)))
        if self.told:  # As many from each task.
            moments = moments[np.argsort(turns(self.told.numbers[moments]), kind="stable")]
        moments, measured = moments[:most], []
        errors: dict[str | None, list[np.ndarray]] = {name: [] for name in (None, *self.spec.sensors)}
        repeated = []
        with progress_bar("Evaluating", len(moments), enabled=progress) as bar:
            for block in np.array_split(moments, -(-len(moments) // BLOCK_WINDOWS)):
                now = np.sort(block)  # Video is quicker to read in order.
                history = self._history(now)
                if not (filled := self._filled(history)).any():
                    continue
                block, now = block[np.isin(block, now[filled])], now[filled]
                history = {name: values[filled] for name, values in history.items()}
                recorded = self.actions[now[:, None] + np.arange(self.spec.action_horizon)]
                measured.append(now)
                repeated.append(np.abs(self._aligned(self.actions[now - 1, None], recorded) - recorded).mean(1))
                order = np.searchsorted(now, block)
                others = np.roll(order, 1)[np.argsort(order)]
                for name, found in errors.items():
                    shown = history if name is None else history | {name: history[name][others]}
                    predicted = self._aligned(self.policy.predict(shown, seed=now), recorded)
                    found.append(np.abs(predicted - recorded).mean(1))
                bar(sum(map(len, repeated)), "")
        if not measured:
            raise DataError(f"The depth or the points of {self.source.path} are empty. inspect names the episodes.")
        means = {name: np.concatenate(found).mean(0, dtype=float) for name, found in errors.items()}
        baseline = np.concatenate(repeated).mean(0, dtype=float)
        error = float(means[None].mean())
        return DataResult(
            action_error=error if self.held_out else None,
            seen_action_error=None if self.held_out else error,
            repeat_last_action_error=float(baseline.mean()),
            shuffled_camera_errors={name: float(means[name].mean()) for name in self.spec.sensors},
            errors_by_dimension=means[None].tolist(),
            repeat_errors_by_dimension=baseline.tolist(),
            errors_by_task=self._by_task(measured, errors[None]),
            repeat_errors_by_task=self._by_task(measured, repeated),
            held_out=self.held_out,
            windows=sum(map(len, measured)),
        )

    def _filled(self, history: Arrays) -> np.ndarray:
        """The windows with something in each depth frame and cloud. A policy refuses the others."""
        shown = [np.any(history[name], axis=(2, 3)).all(1) for name in self.spec.of_kind("depth", "points")]
        return np.all(shown, axis=0) if shown else np.ones(len(next(iter(history.values()))), bool)

    def _by_task(self, moments: list[np.ndarray], errors: list[np.ndarray]) -> dict[str, float]:
        if not self.told:
            return {}
        tasks, found = self.told.numbers[np.concatenate(moments)], np.concatenate(errors)
        return {self.told.distinct[task]: float(found[tasks == task].mean()) for task in np.unique(tasks)}

    def traces(self) -> list[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """For a few stretches: a title, and the steps (chunks, horizon) with their recorded and predicted actions."""
        traces: list[tuple[str, np.ndarray, np.ndarray, np.ndarray]] = []
        for stretch in self.stretches:
            if len(traces) == PLOTTED_STRETCHES:
                break
            now = np.array(stretch[:: self.spec.action_horizon][:PLOTTED_CHUNKS])
            if not (filled := self._filled(history := self._history(now))).any():
                continue
            now, history = now[filled], {name: values[filled] for name, values in history.items()}
            rows = now[:, None] + np.arange(self.spec.action_horizon)
            title = f"episode {self.source.locate(int(now[0]))[0]}"
            predicted = self._aligned(self.policy.predict(history, seed=now), self.actions[rows])
            traces.append((title, rows - self.episode_start[now[0]], self.actions[rows], predicted))
        return traces
