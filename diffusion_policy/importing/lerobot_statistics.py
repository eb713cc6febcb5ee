"""How LeRobot scaled a policy's features: by buffers in the model or, later, by processors in files beside it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from diffusion_policy.errors import CheckpointError
from diffusion_policy.importing.lerobot_files import ACTION, PROCESSORS, REMEDY, SavedConfig, read_json, unmatched
from diffusion_policy.policy.checkpoint import read_tensors

log = logging.getLogger(__name__)

BUFFERS = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")
ENDS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
"""The statistics that each of these modes maps to -1 and 1."""
_RENAME = "rename_observations_processor"
_PLUMBING = (_RENAME, "to_batch_processor", "device_processor")


@dataclass(frozen=True)
class Scaling:
    """A feature is scaled to `(raw - centre) / half_range`. Each tensor is (entries,), or (3,) for a camera."""

    centre: Tensor
    half_range: Tensor
    constant: Tensor
    """The entries that never varied. LeRobot divides those by 1e-8, and here that is 1."""
    middle: Tensor
    """The centre, but for a constant entry its value."""
    recorded: tuple[Tensor, Tensor] | None
    """The least and the most in the training data, if they were saved."""


@dataclass(frozen=True)
class _Step:
    registry_name: str = "a class of its own"
    config: dict[str, Any] = field(default_factory=dict)
    state_file: str | None = None


@dataclass(frozen=True)
class _Pipeline:
    steps: list[_Step]


def read_scalings(folder: Path, config: SavedConfig, tensors: Mapping[str, Tensor]) -> dict[str, Scaling]:
    """Of each observed feature and of the action. `tensors` are the model's."""
    scalings = {}
    if (folder / f"{PROCESSORS[0]}.json").exists():
        inputs = _from_processor(folder, PROCESSORS[0], "normalizer_processor")
        outputs = _from_processor(folder, PROCESSORS[1], "unnormalizer_processor")
    elif any(key.startswith(BUFFERS) for key in tensors) or set(config.normalization_mapping.values()) <= {"IDENTITY"}:
        inputs, outputs = (_from_buffers(config, tensors, BUFFERS[at]) for at in (0, -1))
    else:
        raise CheckpointError(f"{folder} has no statistics, in the model or in {PROCESSORS[0]}.json. {REMEDY}")
    for name, feature in (config.observed | {ACTION: config.output_features[ACTION]}).items():
        modes, statistics = outputs if name == ACTION else inputs
        own = {key.rpartition(".")[2]: value for key, value in statistics.items() if key.rpartition(".")[0] == name}
        if (mode := modes.get(feature.type, "IDENTITY")) != "IDENTITY" and not own:
            log.warning("There are no statistics of %s, so it is not scaled, as in LeRobot.", name)
            mode = "IDENTITY"
        try:
            scalings[name] = _scaling(mode, own, feature.shape[0])
        except (KeyError, RuntimeError) as error:
            raise CheckpointError(f"{folder} lacks the statistics to scale {name} by {mode}. {REMEDY}") from error
    return scalings


def read_columns(folder: Path) -> dict[str, str]:
    """Each feature that training renamed -> its column in the dataset."""
    steps = _steps(folder, PROCESSORS[0]) if (folder / f"{PROCESSORS[0]}.json").exists() else []
    maps = (step.config.get("rename_map", {}) for step in steps if step.registry_name == _RENAME)
    return {new: old for renamed in maps for old, new in renamed.items()}


def _steps(folder: Path, processor: str) -> list[_Step]:
    try:
        return msgspec.convert(read_json(file := folder / f"{processor}.json"), _Pipeline).steps
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{file} is not valid ({error}). {REMEDY}") from error


def _from_processor(folder: Path, processor: str, scaler: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Each type of feature's mode, and the statistics as `FEATURE.STATISTIC`."""
    steps = [each for each in _steps(folder, processor) if each.config.get("enabled", True)]
    if not (steps := [each for each in steps if each.registry_name not in _PLUMBING]):
        return {}, {}
    if others := steps[steps[0].registry_name == scaler :]:
        raise unmatched(folder, f"its {processor} has a further step, {others[0].registry_name}")
    [step] = steps
    statistics = read_tensors(folder / Path(step.state_file).name)[0] if step.state_file else {}
    if (only := step.config.get("normalize_observation_keys")) is not None:
        statistics = {key: value for key, value in statistics.items() if key.rpartition(".")[0] in (*only, ACTION)}
    return step.config.get("norm_map", {}), statistics


def _from_buffers(
    config: SavedConfig, tensors: Mapping[str, Tensor], module: str
) -> tuple[dict[str, str], dict[str, Tensor]]:
    prefixes = {name: f"{module}buffer_{name.replace('.', '_')}." for name in [*config.observed, ACTION]}
    return config.normalization_mapping, {
        f"{name}.{key.removeprefix(prefix)}": value
        for name, prefix in prefixes.items()
        for key, value in tensors.items()
        if key.startswith(prefix)
    }


def _scaling(mode: str, statistics: Mapping[str, Tensor], size: int) -> Scaling:
    def read(name: str) -> Tensor:
        if not (values := statistics[name].double().flatten().expand(size)).isfinite().all():
            raise KeyError(name)  # Infinity stands for a statistic that was never set.
        return values

    if mode == "IDENTITY":
        middle, half_range = torch.zeros(size), torch.ones(size)
    elif mode == "MEAN_STD":
        middle, half_range = read("mean"), read("std")
    else:
        low, high = map(read, ENDS[mode])
        middle, half_range = (low + high) / 2, (high - low) / 2
    recorded = (read("min"), read("max")) if {"min", "max"} <= statistics.keys() else None
    constant = half_range == 0
    centre = middle + constant * (mode in ENDS)  # As its own lower end, a constant goes to -1.
    return Scaling(centre.float(), torch.where(constant, 1, half_range).float(), constant, middle.float(), recorded)
