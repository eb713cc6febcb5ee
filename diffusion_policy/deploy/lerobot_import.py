"""Importing one of LeRobot's diffusion policies as a checkpoint that gives the same chunk for the same noise."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from diffusion_policy.actions.codecs import ScaleConfig
from diffusion_policy.configs import with_changes
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.deploy.lerobot_files import (
    PROCESSORS,
    REMEDY,
    SavedConfig,
    SavedFeature,
    mismatch_error,
    read_json,
    read_saved_config,
)
from diffusion_policy.deploy.lerobot_robot import ACTION, STATE
from diffusion_policy.encoders.base import EncoderConfig
from diffusion_policy.encoders.resnet import LeRobotConfig
from diffusion_policy.encoders.vector import VectorConfig
from diffusion_policy.errors import CheckpointError, SettingsError
from diffusion_policy.models.checkpoint import WEIGHTS_FILE, load_weights, read_tensors, save_checkpoint
from diffusion_policy.models.config import ConditionConfig, PolicyConfig
from diffusion_policy.models.ddpm import DiffusersPrediction
from diffusion_policy.models.denoisers.unet import UnetConfig
from diffusion_policy.models.network import PolicyNetwork
from diffusion_policy.spec import Feature, Spec
from diffusion_policy.tasks.catalogue import layout_for_policy, task_for_data
from diffusion_policy.tasks.named_data import open_data

log = logging.getLogger(__name__)


BUFFERS = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")
ENDS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
"""The two statistics that each of these normalisation modes maps to -1 and 1."""
_RENAME_STEP = "rename_observations_processor"
_PASS_THROUGH_STEPS = (_RENAME_STEP, "to_batch_processor", "device_processor")
_UNET = r"^diffusion\.unet\.(?:_orig_mod\.)?"
_RESNET = r"^(encoders\.1\.backbones\.\d+)\."
_KEY_RENAMES = [
    (_UNET + r"((?:down|up)_modules\.\d+\.2)\.", r"denoiser.\1.conv."),
    (_UNET, "denoiser."),
    (r"^(denoiser\..*)\.conv1\.", r"\1.blocks.0."),
    (r"^(denoiser\..*)\.conv2\.", r"\1.blocks.1."),
    (r"^diffusion\.rgb_encoder\.(?=\d)", "encoders.1.backbones."),
    (r"^diffusion\.rgb_encoder\.", "encoders.1.backbones.0."),
    (_RESNET + r"backbone\.0\.", r"\1.conv1."),
    (_RESNET + r"backbone\.1\.", r"\1.bn1."),
    *[(_RESNET + rf"backbone\.{3 + layer}\.", rf"\1.layer{layer}.") for layer in (1, 2, 3, 4)],
    (_RESNET + r"pool\.nets\.", r"\1.head.0.heat."),
    (_RESNET + r"out\.", r"\1.head.1."),
]


@dataclass(frozen=True)
class Scaling:
    """A feature is scaled to `(raw - centre) / half_range`. Each tensor is (entries,), or (3,) for a camera."""

    centre: Tensor
    half_range: Tensor
    constant: Tensor
    """bool: the entries that never varied. LeRobot divides those by 1e-8, and their `half_range` here is 1."""
    middle: Tensor
    """Equals `centre`, except that a constant entry has its one value."""
    recorded: tuple[Tensor, Tensor] | None
    """The minimum and the maximum in the training data, if they were saved."""


@dataclass(frozen=True)
class _Step:
    registry_name: str = "a class of its own"
    config: dict[str, Any] = field(default_factory=dict)
    state_file: str | None = None


@dataclass(frozen=True)
class _Pipeline:
    steps: list[_Step]


def import_lerobot(folder: Path, name: str, data: str | None, out: Path) -> PolicyConfig:
    """Convert `folder`, which the user called `name`, to a checkpoint in `out`. `data` is what it was trained on."""
    saved, tensors = read_saved_config(folder, name), read_tensors(folder / WEIGHTS_FILE)[0]
    scalings = _read_scalings(folder, saved, tensors)
    try:
        config = _config(saved, scalings)
    except SettingsError as error:
        raise mismatch_error(name, str(error).rstrip(".")) from error
    renamed = _read_columns(folder)
    config = replace(
        config,
        columns={feature: renamed.get(feature, feature) for feature in config.spec.observations},
        training={"method": "imported", "from": "LeRobot"},
    )
    if data is None:
        log.info("LeRobot saves neither the joints' names nor the frame rate. --data takes them from the dataset.")
    else:
        with open_data(data) as source:
            config = _with_data_profile(config, source)
    action, weights = scalings[ACTION], _converted_weights(tensors, film_scales=saved.use_film_scale_modulation)
    if action.constant.any():
        config, action = _pin_constant_actions(config, action, saved)
    owners = {"codecs.0.scaling": action}
    for index, encoder in enumerate(config.encoders):
        for place, feature in enumerate(encoder.features):
            part = f"levels.{place}" if isinstance(encoder, LeRobotConfig) else "scaling"
            owners[f"encoders.{index}.{part}"] = scalings[feature]
    weights |= {f"{key}.{end}": getattr(each, end) for key, each in owners.items() for end in ("centre", "half_range")}
    load_weights(network := PolicyNetwork(config), weights, folder / WEIGHTS_FILE, REMEDY)
    save_checkpoint(out, network)
    return config


def _read_scalings(folder: Path, config: SavedConfig, tensors: Mapping[str, Tensor]) -> dict[str, Scaling]:
    """The scaling of each observed feature and of the action.

    Older LeRobot versions keep it in buffers among the model's `tensors`, and newer ones in processors' files.
    """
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


def _read_columns(folder: Path) -> dict[str, str]:
    """Map each feature that training renamed to its column in the dataset."""
    steps = _steps(folder, PROCESSORS[0]) if (folder / f"{PROCESSORS[0]}.json").exists() else []
    maps = (step.config.get("rename_map", {}) for step in steps if step.registry_name == _RENAME_STEP)
    return {new: old for renamed in maps for old, new in renamed.items()}


def _steps(folder: Path, processor: str) -> list[_Step]:
    try:
        return msgspec.convert(read_json(file := folder / f"{processor}.json"), _Pipeline).steps
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{file} is not valid ({error}). {REMEDY}") from error


def _from_processor(folder: Path, processor: str, scaler: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The normalisation mode for each type of feature, and the statistics under keys `FEATURE.STATISTIC`."""
    steps = [each for each in _steps(folder, processor) if each.config.get("enabled", True)]
    if not (steps := [each for each in steps if each.registry_name not in _PASS_THROUGH_STEPS]):
        return {}, {}
    if others := steps[steps[0].registry_name == scaler :]:
        raise mismatch_error(folder, f"its {processor} has a further step, {others[0].registry_name}")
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
    centre = middle + constant * (mode in ENDS)  # In LeRobot a constant equals its minimum, so it maps to -1.
    return Scaling(centre.float(), torch.where(constant, 1, half_range).float(), constant, middle.float(), recorded)


def _converted_weights(tensors: Mapping[str, Tensor], *, film_scales: bool) -> dict[str, Tensor]:
    """Rename LeRobot's weights to this package's keys, and drop its statistics. Encoder 1 is the cameras'."""
    converted = {}
    for key, value in tensors.items():
        if key.startswith(BUFFERS) or key.endswith(".pool.pos_grid"):
            continue
        for pattern, replacement in _KEY_RENAMES:
            key = re.sub(pattern, replacement, key)
        if ".cond_encoder." in key and not film_scales:  # Our FiLM always has a scale, so set that to 1.
            value = torch.cat([torch.full_like(value, key.endswith(".bias")), value])
        converted[key] = value
    return converted


def _config(saved: SavedConfig, scalings: Mapping[str, Scaling]) -> PolicyConfig:
    spec = Spec(
        observations={name: _feature(each, scalings[name]) for name, each in saved.observed.items()},
        action=_feature(saved.output_features[ACTION], scalings[ACTION]),
        obs_horizon=saved.n_obs_steps,
        pred_horizon=saved.horizon,
        action_horizon=saved.n_action_steps,
    )
    encoders: list[EncoderConfig] = [VectorConfig(features=(STATE,))]
    encoders += [_cameras(saved, spec)] if spec.images else []
    encoders += [VectorConfig(features=(name,)) for name in spec.vectors[1:]]
    unet = {"widths": saved.down_dims, "kernel_size": saved.kernel_size, "groups": saved.n_groups}
    diffusion = {name: getattr(saved, name) for name in ("prediction_type", "beta_schedule", "beta_start", "beta_end")}
    diffusion |= {
        "noise_levels": saved.num_train_timesteps,
        "clip": saved.clip_sample,
        "sampler": saved.noise_scheduler_type.lower(),
        "sampling_steps": saved.num_inference_steps or saved.num_train_timesteps,
    }
    return PolicyConfig(
        spec=spec,
        encoders=tuple(encoders),
        condition=ConditionConfig(layers=0, by_step=True),
        denoiser=with_changes(UnetConfig(), unet | {"time_size": saved.diffusion_step_embed_dim}),
        objective=with_changes(DiffusersPrediction(), diffusion),
        codecs=(ScaleConfig(),),
        recipe={"preset": "notebook", "encoder": "resnet18" if spec.images else "none"},
    )


def _feature(saved: SavedFeature, scaling: Scaling) -> Feature:
    if saved.type == "VISUAL":
        return Feature("image", (*saved.shape[1:], 3))
    low, high = (tuple(end.tolist()) for end in scaling.recorded) if scaling.recorded else (None, None)
    return Feature("vector", saved.shape, low=low, high=high)


def _cameras(saved: SavedConfig, spec: Spec) -> LeRobotConfig:
    height, width = saved.resize_shape or spec.observations[spec.images[0]].shape[:2]
    # After a resize, LeRobot uses crop_ratio and ignores crop_shape.
    crop = (int(height * saved.crop_ratio), int(width * saved.crop_ratio)) if saved.resize_shape else saved.crop_shape
    config = LeRobotConfig(
        features=tuple(spec.images),
        size=(height, width),
        crop=crop or (height, width),
        random_crop=saved.crop_is_random,
        keypoints=saved.spatial_softmax_num_keypoints,
        batch_norm=not saved.use_group_norm,
        shared=not saved.use_separate_rgb_encoder_per_camera,
    )
    return with_changes(config, {})


def _pin_constant_actions(config: PolicyConfig, action: Scaling, saved: SavedConfig) -> tuple[PolicyConfig, Scaling]:
    """Fix each action entry that was constant in the data at its one value, whatever the network predicts.

    With `clip_sample`, the action limits fix it, so that fine-tuning on data in which it varies can lift them.
    """
    if not saved.clip_sample:
        half_range = torch.where(action.constant, 1e-8, action.half_range)
        return config, replace(action, centre=action.middle, half_range=half_range)
    ends = (action.middle + sign * action.half_range * ~action.constant for sign in (-1, 1))
    low, high = (tuple(end.tolist()) for end in ends)
    return replace(config, spec=replace(config.spec, action_low=low, action_high=high)), action


def _with_data_profile(config: PolicyConfig, source: EpisodeSource) -> PolicyConfig:
    """Add to `config` the dataset's joint names, frame rate and robot profile, and its task if that is known."""
    layout, spec = layout_for_policy(config, source), config.spec
    views = layout.observations
    spec = replace(
        spec,
        observations={name: replace(each, names=views[name].feature.names) for name, each in spec.observations.items()},
        action=replace(spec.action, names=layout.action.feature.names),
        control_hz=source.fps,
    )
    vectors = {name: views[name].read(source) for name in spec.vectors}
    spans = episode_spans(source.episode_ends)
    config = replace(config, spec=fit_profile(spec, vectors, layout.action.read(source), spans, trained=True))
    if task := task_for_data(source, None, {}):
        own = task.layout(source, images=any(column.kind == "image" for column in source.columns.values()))
        offered = {str(view.selection): key for key, view in own.observations.items()}
        keys = {name: offered[column] for name, column in config.columns.items() if column in offered}
        config = replace(config, environment=replace(task.environment, keys=task.environment.keys | keys))
    return config
