"""One of LeRobot's diffusion policies, from our parts: the same chunk for the same noise."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from diffusion_policy.actions.scale import ScaleConfig
from diffusion_policy.configs import with_changes
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.denoisers.unet import UnetConfig
from diffusion_policy.diffusion.diffusers import DiffusersPrediction
from diffusion_policy.encoders.base import EncoderConfig
from diffusion_policy.encoders.lerobot import LeRobotConfig
from diffusion_policy.encoders.vector import VectorConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.importing.lerobot_files import (
    ACTION,
    REMEDY,
    STATE,
    SavedConfig,
    SavedFeature,
    read_saved_config,
    unmatched,
)
from diffusion_policy.importing.lerobot_statistics import Scaling, read_columns, read_scalings
from diffusion_policy.importing.lerobot_weights import our_weights
from diffusion_policy.policy.checkpoint import WEIGHTS_FILE, load_weights, read_tensors, save_checkpoint
from diffusion_policy.policy.config import ConditionConfig, PolicyConfig
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.spec import Feature, Spec
from diffusion_policy.tasks.catalogue import layout_for_policy, task_for_data
from diffusion_policy.tasks.named_data import open_data

log = logging.getLogger(__name__)


def import_lerobot(folder: Path, name: str, data: str | None, out: Path) -> PolicyConfig:
    """Write our checkpoint into `out`. `name` is the user's for `folder`, and `data` is what it was trained on."""
    saved, tensors = read_saved_config(folder, name), read_tensors(folder / WEIGHTS_FILE)[0]
    scalings = read_scalings(folder, saved, tensors)
    try:
        config = _config(saved, scalings)
    except SettingsError as error:
        raise unmatched(name, str(error).rstrip(".")) from error
    renamed = read_columns(folder)
    config = replace(
        config,
        columns={feature: renamed.get(feature, feature) for feature in config.spec.observations},
        training={"method": "imported", "from": "LeRobot"},
    )
    if data is None:
        log.info("LeRobot saves neither the joints' names nor the frame rate. --data takes them from the dataset.")
    else:
        with open_data(data) as source:
            config = _described(config, source)
    action, weights = scalings[ACTION], our_weights(tensors, film_scales=saved.use_film_scale_modulation)
    if action.constant.any():
        config, action = _pinned(config, action, saved)
    owners = {"codecs.0.scaling": action}
    for index, encoder in enumerate(config.encoders):
        for place, feature in enumerate(encoder.features):
            part = f"levels.{place}" if isinstance(encoder, LeRobotConfig) else "scaling"
            owners[f"encoders.{index}.{part}"] = scalings[feature]
    weights |= {f"{key}.{end}": getattr(each, end) for key, each in owners.items() for end in ("centre", "half_range")}
    load_weights(network := PolicyNetwork(config), weights, folder / WEIGHTS_FILE, REMEDY)
    save_checkpoint(out, network)
    return config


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
    # After a resize, LeRobot goes by the ratio whatever the shape says.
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


def _pinned(config: PolicyConfig, action: Scaling, saved: SavedConfig) -> tuple[PolicyConfig, Scaling]:
    """An entry of the action that never varied comes out as its one value, whatever the network says.

    Where the others have bounds, a box does that: fine-tuning on data that moves the entry lifts the box.
    """
    if not saved.clip_sample:
        half_range = torch.where(action.constant, 1e-8, action.half_range)
        return config, replace(action, centre=action.middle, half_range=half_range)
    ends = (action.middle + sign * action.half_range * ~action.constant for sign in (-1, 1))
    low, high = (tuple(end.tolist()) for end in ends)
    return replace(config, spec=replace(config.spec, action_low=low, action_high=high)), action


def _described(config: PolicyConfig, source: EpisodeSource) -> PolicyConfig:
    """With what only the data tells: names, the frame rate, what the guards need, and any task."""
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
