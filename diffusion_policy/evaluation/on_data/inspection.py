"""What a dataset holds, and what in it would spoil training. Frames are read a block at a time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from diffusion_policy.datasets.checks.findings import Findings
from diffusion_policy.datasets.checks.ranking.cameras import Camera
from diffusion_policy.datasets.decoding import Decoder
from diffusion_policy.datasets.frame_cache import Survey, cached_frames, kept_size, survey
from diffusion_policy.datasets.instructed import has_several, read_instructions
from diffusion_policy.datasets.layout import default_action
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.windows import fewest_steps
from diffusion_policy.errors import DataError, OutputError
from diffusion_policy.evaluation.on_data.inspection_ranks import ranks
from diffusion_policy.runtime.senses.instructions import MOST_CHARACTERS
from diffusion_policy.spec import SENSORS, Spec


def inspect(source: EpisodeSource, profile: Sequence[str] = ()) -> dict[str, Any]:
    """A summary that suits JSON. `profile` states parts of the robot's profile, as it does in training."""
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
                    cameras[name] = Camera(frame, found.repeats)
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
        findings.check_copies(
            [vectors[name] for name in sorted(vectors, key=lambda key: key not in source.action_keys)]
        )
    findings.check_lengths(Spec.pred_horizon, fewest_steps(Spec.pred_horizon, Spec.obs_horizon, Spec.action_horizon))
    for name in sorted(repeats):
        findings.check_empty(name, empty[name])
        findings.check_camera(name, repeats[name])
    tasks = _tasks(source, warnings)
    told = source.instructions() if len(tasks) > 1 else None
    numbers = told.merged().numbers[source.episode_ends - 1] if told else None
    ranked, doubts = ranks(source, action, vectors, ~findings.wild_rows, cameras, numbers, profile)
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
        "warnings": [*source.warnings, *warnings, *findings.warnings, *doubts],
    }


def _tasks(source: EpisodeSource, warnings: list[str]) -> dict[str, int]:
    """How many episodes hold each instruction."""
    try:
        if (told := source.instructions()) is None:
            return {}
        if has_several(source):
            read_instructions(source)
    except DataError as error:
        warnings.append(str(error))
        return {}
    told, episodes = told.merged(), np.searchsorted(source.episode_ends, np.arange(source.steps), side="right")
    counts = np.bincount(np.unique(np.stack([told.numbers, episodes]), axis=1)[0])
    return {text[:MOST_CHARACTERS]: int(count) for text, count in zip(told.distinct, counts, strict=True) if text}


def _action(source: EpisodeSource) -> tuple[str | None, list[str]]:
    try:
        return default_action(source), []
    except DataError as error:
        return None, [str(error)]


def _survey(source: EpisodeSource, name: str) -> tuple[Survey, Callable[[int], np.ndarray]]:
    """With a reader of single frames. Those that are slow to decode or large stay in the cache, for training."""
    column = source.columns[name]
    if column.kind == "image" and ((size := kept_size(column.shape)) != column.shape[:2] or not source.quick_to_read):
        from diffusion_policy.layers.images import resize_array

        with suppress(OutputError), Decoder(resize_array, cv2.getNumberOfCPUs()) as decoder:  # A look needs no disk.
            videos = decoder.add(source, name, size) if source.has_clips(name) else None
            cached = videos or cached_frames(source, name, size, resize_array)
            decoder.finish()

            def frame(row: int) -> np.ndarray:
                cached.read(np.array([row]), out := np.empty((1, *cached.shape[1:]), cached.dtype))
                return out[0]

            return cached.survey, frame
    return survey(source, name), lambda row: source.read(name, row, row + 1)[0]
