"""The `inspect` command's summary of a dataset: what it holds, and what in it would spoil training."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from diffusion_policy.datasets.checks.findings import MOST_LISTED, Findings
from diffusion_policy.datasets.checks.ranking import CameraSummary, rank_episodes
from diffusion_policy.datasets.decoding import Decoder
from diffusion_policy.datasets.frame_cache import Survey, cached_frames, kept_size, survey
from diffusion_policy.datasets.identity import episode_spans, segments_within
from diffusion_policy.datasets.layout import default_action, has_several_instructions, read_instructions, view_of
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.datasets.profile.statements import profile_remarks, role_statements
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.windows import default_chunk, episodes_per_task, fewest_steps
from diffusion_policy.errors import DataError, OutputError, some
from diffusion_policy.runtime.instructions import MOST_CHARACTERS
from diffusion_policy.spec import SENSORS, Feature, Role, Spec

log = logging.getLogger(__name__)


MUCH_IDLE_FRACTION = 0.15


def inspect(source: EpisodeSource, profile: Sequence[str] = ()) -> dict[str, Any]:
    """Summarise a dataset as plain JSON values. `profile` overrides the fitted robot profile, as --profile does."""
    lengths = np.diff(source.episode_ends, prepend=0)
    action, warnings = _action(source)
    features: dict[str, dict[str, Any]] = {}
    vectors, repeats, empty, cameras = {}, {}, {}, {}
    for name, column in source.columns.items():
        feature = features[name] = {"kind": column.kind, "shape": list(column.shape), "min": None, "max": None}
        try:
            if column.kind in SENSORS:
                found, frame = _survey(source, name)
                feature["min"], feature["max"], repeats[name] = found.low, found.high, found.repeats
                empty[name] = found.empty
                if column.kind == "image":
                    cameras[name] = CameraSummary(frame, found.repeats)
            elif column.kind == "vector":
                values = source.read_all(name)
                feature["min"], feature["max"] = values.min(0).tolist(), values.max(0).tolist()
                feature["names"] = column.names and list(column.names)
                if name not in source.bookkeeping:
                    vectors[name] = values
        except DataError as error:
            warnings.append(str(error))
    findings = Findings(source, vectors)
    if action and vectors.keys() >= set(source.action_keys):
        action_first = sorted(vectors, key=lambda key: key not in source.action_keys)
        findings.check_copies([vectors[name] for name in action_first])
    tasks = _tasks(source, warnings)
    episodes = episodes_per_task(len(lengths), max(len(tasks), 1))
    predicted, executed = default_chunk(float(np.median(lengths)), source.fps, episodes)
    window = Spec.obs_horizon - 1 + predicted
    findings.check_lengths(window, fewest_steps(window, Spec.obs_horizon, executed))
    for name in sorted(repeats):
        findings.check_empty(name, empty[name])
        findings.check_camera(name, repeats[name])
    texts = source.instructions() if len(tasks) > 1 else None
    numbers = texts.merged().numbers[source.episode_ends - 1] if texts else None
    ranked, remarks = _profile_and_ranking(source, action, vectors, ~findings.outlier_rows, cameras, numbers, profile)
    suspects = [each["episode"] for each in ranked["ranking"] if each["episode"] in ranked["skip_episodes"]]
    origin = source.attributes.get("source")
    return {
        "episodes": len(lengths),
        "steps": source.steps,
        "lengths": {"min": int(lengths.min()), "median": float(np.median(lengths)), "max": int(lengths.max())},
        "source": origin if isinstance(origin, str) else None,
        "fps": source.fps,
        "action": action,
        "bookkeeping": sorted(source.bookkeeping),
        "features": features,
        "tasks": tasks,
        **ranked,
        "flagged": [*suspects, *sorted(findings.episodes.difference(suspects))],
        "warnings": [*source.warnings, *warnings, *findings.warnings, *remarks],
    }


def _profile_and_ranking(
    source: EpisodeSource,
    action: str | None,
    vectors: Mapping[str, np.ndarray],
    inliers: np.ndarray,
    cameras: Mapping[str, CameraSummary],
    tasks: np.ndarray | None,
    statements: Sequence[str],
) -> tuple[dict[str, Any], list[str]]:
    """Fit the robot profile and rank the episodes. Return their part of the summary, and warnings.

    `vectors` are the readable columns, `inliers` marks the rows without outliers, and `tasks` is each episode's task.
    """
    if action is None or not vectors.keys() >= set(source.action_keys):
        unknown = dict.fromkeys(["profile", "idle_share", "trimmed_share", "lag_steps"])
        return unknown | {"ranking": [], "skip_episodes": []}, []
    view, numbers = view_of(source, action), source.episode_numbers.tolist()
    actions, spans = view.selection.take(vectors.__getitem__), episode_spans(source.episode_ends)
    states = {name: values for name, values in vectors.items() if name not in source.action_keys}
    observed = {name: Feature("vector", each.shape[1:], source.columns[name].names) for name, each in states.items()}
    spec = Spec(observations=observed, action=view.feature, control_hz=source.fps)
    words = [*role_statements(_known_roles(source), spec.action_size), *statements]
    spec = fit_profile(spec, states, actions, segments_within(spans, inliers) if inliers.any() else spans, words)
    ranking = rank_episodes(actions, states, source.episode_ends, spec, cameras=cameras, tasks=tasks, progress=True)
    warnings = profile_remarks(spec)
    if ranking.idle_share >= MUCH_IDLE_FRACTION:
        warnings.append(
            f"The robot is idle in {ranking.idle_share:.0%} of the steps, which teaches a policy to wait. "
            f"Training trims the {ranking.trimmed_share:.0%} in idle starts and ends, and keeps the pauses. If the "
            "policy stalls, skip the episodes with long pauses, and record without stopping."
        )
    if odd := sorted(numbers[each.place] for each in ranking.episodes if each.suspect and "camera" in each.faults):
        warnings.append(
            f"A camera has moved, or its view has changed, in episodes {some(odd, MOST_LISTED)}. The default "
            "recipe registers them to the other episodes, and says if it cannot. For any other, skip them."
        )
    summary = {
        "profile": {key: spec.to_plain()[key] for key in ("action", "observations")},
        "idle_share": ranking.idle_share,
        "trimmed_share": ranking.trimmed_share,
        "lag_steps": ranking.lag_steps,
        "ranking": [
            {"episode": numbers[each.place], "score": round(each.score, 2), "faults": each.faults}
            for each in ranking.episodes
        ],
        "skip_episodes": sorted(numbers[each.place] for each in ranking.episodes if each.suspect),
    }
    return summary, warnings


def _known_roles(source: EpisodeSource) -> tuple[Role, ...]:
    """Return each action entry's role (position, gripper, ...) in the environment that the dataset names, or ()."""
    if not isinstance(env := source.attributes.get("env"), str):
        return ()
    from diffusion_policy.tasks.catalogue import task_class  # It imports torch, which other datasets can do without.

    return task_class(env).action_roles


def _tasks(source: EpisodeSource, warnings: list[str]) -> dict[str, int]:
    """Count the episodes that hold each instruction."""
    try:
        if (texts := source.instructions()) is None:
            return {}
        if has_several_instructions(source):
            read_instructions(source)
    except DataError as error:
        warnings.append(str(error))
        return {}
    texts, episodes = texts.merged(), np.searchsorted(source.episode_ends, np.arange(source.steps), side="right")
    counts = np.bincount(np.unique(np.stack([texts.numbers, episodes]), axis=1)[0])
    return {text[:MOST_CHARACTERS]: int(count) for text, count in zip(texts.distinct, counts, strict=True) if text}


def _action(source: EpisodeSource) -> tuple[str | None, list[str]]:
    try:
        return default_action(source), []
    except DataError as error:
        return None, [str(error)]


def _survey(source: EpisodeSource, name: str) -> tuple[Survey, Callable[[int], np.ndarray]]:
    """Scan the sensor column `name`. Return its statistics and a function that reads the frame at a given row.

    Images that are large or slow to read go through the frame cache, and stay there.
    """
    column = source.columns[name]
    if column.kind == "image" and ((size := kept_size(column.shape)) != column.shape[:2] or not source.quick_to_read):
        from diffusion_policy.models.layers.images import resize_array

        with suppress(OutputError), Decoder(resize_array, cv2.getNumberOfCPUs()) as decoder:  # The cache is optional.
            videos = decoder.add(source, name, size) if source.has_clips(name) else None
            cached = videos or cached_frames(source, name, size, resize_array)
            decoder.finish()

            def frame(row: int) -> np.ndarray:
                cached.read(np.array([row]), out := np.empty((1, *cached.shape[1:]), cached.dtype))
                return out[0]

            return cached.survey, frame
    return survey(source, name), lambda row: source.read(name, row, row + 1)[0]
