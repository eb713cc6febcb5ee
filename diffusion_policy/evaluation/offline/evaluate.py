"""Evaluating a policy by how near it comes to recorded actions that it was not trained on, and writing the report."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from diffusion_policy.configs import SamplerName
from diffusion_policy.datasets.columns import Texts
from diffusion_policy.datasets.subset import Episodes
from diffusion_policy.errors import SettingsError, require_range
from diffusion_policy.evaluation.offline.probes import Errors, measure_errors
from diffusion_policy.evaluation.offline.replay import Replay, Trace
from diffusion_policy.evaluation.offline.result import DataResult, DatasetErrors, EpisodeErrors
from diffusion_policy.evaluation.offline.verdict import Evidence, judge
from diffusion_policy.evaluation.report import png, run_folder, write_page
from diffusion_policy.evaluation.result import FORMAT_VERSION, RESULT_FILE
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime.policy import Policy, about, require_instructed
from diffusion_policy.storage import make_folder, require_unused, write_bytes, write_json
from diffusion_policy.tasks.loading import load
from diffusion_policy.tasks.named_data import open_several


def evaluate_on_data(
    policy: Policy | str | os.PathLike[str],
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str] | None = None,
    windows: int = 256,
    skip_episodes: Episodes = None,
    instruction: str | None = None,
    instructions: Sequence[str] = (),
    sampler: SamplerName | None = None,
    sampling_steps: int | None = None,
    device: str = "auto",
    progress: bool = True,
) -> DataResult:
    """Measure a policy's action error on up to `windows` windows of `data`, which is one dataset or several.

    With `out`, write `eval.json`, `actions.png` and `report.html` there. An `instruction` replaces the datasets' own,
    and `instructions` gives one for each dataset.
    """
    names = [data] if isinstance(data, str | os.PathLike) else list(data)
    instructions = [instructions] if isinstance(instructions, str) else instructions
    if not names:
        raise SettingsError("--data names no dataset. Give at least one.")
    if instructions and instruction is not None:
        raise SettingsError("--instruction is for all datasets, and --instructions for each. Leave one out.")
    require_range("windows", windows, 2, 1_000_000)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        require_unused(folder)
    label = os.fspath(policy) if isinstance(policy, str | os.PathLike) else "Policy"
    with ExitStack() as stack:
        if isinstance(policy, str | os.PathLike):
            policy = stack.enter_context(load(policy, device=device))
        if sampler or sampling_steps is not None:
            if not isinstance(policy, TorchPolicy):
                raise SettingsError(
                    "Only a checkpoint can be sampled another way. Leave out --sampler and --sampling-steps."
                )
            policy = policy.with_sampler(sampler, sampling_steps)
        if policy.spec.agents:
            raise SettingsError("A team is judged in its environment, not on one agent's data. Leave out --data.")
        if instruction is not None or instructions:
            require_instructed(policy.spec)
        source = open_several(names, stack, instructions=instructions, skip_episodes=skip_episodes)
        replay = Replay(policy, source, instruction)
        result = _summarise(Evidence(replay, measure_errors(replay, windows, progress)), run_folder(policy))
        if folder:
            traces = replay.traces()
            make_folder(folder)
            protocol: dict[str, object] = {"policy": label, "data": source.path.name}
            protocol |= {key: about(policy).get(key) for key in ("backend", "sampler", "sampling_steps")}
            write_json(folder / RESULT_FILE, {"format_version": FORMAT_VERSION, **asdict(result), "protocol": protocol})
            _write_report(folder, result, protocol, policy, traces)
    return result


def _summarise(evidence: Evidence, run: Path | None) -> DataResult:
    replay, errors = evidence.replay, evidence.errors
    error, (verdict, findings) = float(errors.policy.mean(0).mean()), judge(evidence, run)
    by_episode = []
    for place in np.unique(errors.episodes).tolist():
        own = errors.episodes == place
        steps = {name: each[own].mean(0).tolist() for name, each in errors.by_step.items()}
        number = int(replay.source.episode_numbers[place])
        by_episode.append(EpisodeErrors(number, replay.hashes[place], int(own.sum()), steps))
    return DataResult(
        action_error=error if replay.held_out else None,
        seen_action_error=None if replay.held_out else error,
        repeat_last_action_error=float(errors.repeat.mean(0).mean()),
        shuffled_camera_errors={name: float(each.mean(0).mean()) for name, each in errors.shuffled.items()},
        errors_by_dimension=errors.policy.mean(0).tolist(),
        repeat_errors_by_dimension=errors.repeat.mean(0).tolist(),
        errors_by_task=_by_task(replay.instructions, errors.now, errors.policy),
        repeat_errors_by_task=_by_task(replay.instructions, errors.now, errors.repeat),
        by_dataset=_by_dataset(replay, errors),
        held_out=replay.held_out,
        windows=len(errors.now),
        names=replay.names,
        baseline_errors_by_dimension=errors.baseline.mean(0).tolist(),
        parts=evidence.parts,
        by_episode=by_episode,
        reaction=evidence.reaction.gain if evidence.reaction else None,
        verdict=verdict,
        findings=findings,
    )


def _by_dataset(replay: Replay, errors: Errors) -> list[DatasetErrors]:
    if len(parts := replay.source.parts) < 2:
        return []
    datasets, listed = replay.dataset_of(errors.now), []
    for number, part in enumerate(parts):
        own = datasets == number
        error, baseline = (float(each[own].mean()) if own.any() else None for each in (errors.policy, errors.baseline))
        listed.append(DatasetErrors(part.path.name, len(np.unique(errors.episodes[own])), error, baseline))
    return listed


def _by_task(instructions: Texts | None, now: np.ndarray, errors: np.ndarray) -> dict[str, float]:
    if not instructions:
        return {}
    tasks = instructions.numbers[now]
    return {instructions.distinct[task]: float(errors[tasks == task].mean()) for task in np.unique(tasks)}


MOST_DIMENSIONS = 16


def _write_report(
    folder: Path, result: DataResult, protocol: dict[str, Any], policy: Policy, traces: list[Trace]
) -> None:
    """Plot the predicted chunks over the recorded actions, and write the HTML page."""
    names = result.names
    shown = np.sort(np.argsort(result.errors_by_dimension)[-MOST_DIMENSIONS:])
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 1.5 * len(shown) + 1.2), layout="constrained")
        grid = figure.subplots(len(shown), len(traces), squeeze=False, sharex="col")
        for column, (title, steps, recorded, predicted) in zip(grid.T, traces, strict=True):
            for axes, dimension in zip(column, shown, strict=True):
                axes.plot(steps.ravel(), recorded[..., dimension].ravel(), color="black", linewidth=1)
                axes.plot(steps.T, predicted[..., dimension].T, ".-", color="#d95f02", linewidth=1, markersize=2)
                axes.set_ylabel(names[dimension][:24], fontsize=8)
            column[0].set_title(title)
            column[-1].set_xlabel("step")
        figure.legend(grid[0, 0].lines[:2], ["recorded", "predicted chunks"], loc="outside lower center", ncols=2)
        if len(shown) < len(names):
            figure.suptitle(f"The {len(shown)} of {len(names)} dimensions with the largest errors")
        picture = png(figure)
    write_bytes(folder / "actions.png", picture)
    write_page(folder, "data.html.jinja", policy, protocol, result=result, actions=picture)
