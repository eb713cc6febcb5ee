"""Importing from the Diffusion Policy authors' two notebooks, which save state dicts without statistics or settings."""

from pathlib import Path

import torch
from torch import Tensor

from diffusion_policy.actions.codecs import ScaleConfig
from diffusion_policy.configs import with_changes
from diffusion_policy.encoders.base import Demonstrations
from diffusion_policy.encoders.resnet import ResNetConfig
from diffusion_policy.encoders.vector import VectorConfig
from diffusion_policy.errors import CheckpointError
from diffusion_policy.models.checkpoint import load_weights, read_state_dict, save_checkpoint
from diffusion_policy.models.config import ConditionConfig, PolicyConfig
from diffusion_policy.models.ddpm import NoisePrediction
from diffusion_policy.models.denoisers.unet import UnetConfig
from diffusion_policy.models.network import build_network, proposer_of
from diffusion_policy.storage import require_unused
from diffusion_policy.tasks.catalogue import make_spec, make_task, task_class
from diffusion_policy.tasks.named_data import open_data

ENCODER, DENOISER = "vision_encoder.", "noise_pred_net."
IMAGE_FEATURES, STATE_FEATURES = 512 + 2, 5
_REMEDY = "Pass the state dict that the image or the state notebook saves."


def import_checkpoint(
    file: Path, data: str, out: Path, pred_horizon: int, action_horizon: int, diffusion_steps: int
) -> PolicyConfig:
    """Convert the state dict `file` to a checkpoint in `out`. As in the notebooks, all of `data` sets the scaling."""
    require_unused(out)
    tensors = read_state_dict(file, _REMEDY)
    images = any(key.startswith(ENCODER) for key in tensors)
    tensors = {_our_key(key): value for key, value in tensors.items()}
    denoiser, obs_horizon = _sizes(tensors, images, file)
    with open_data(data) as source:
        task = make_task("pusht", task_class("pusht").recorded_kwargs(source))
        layout = task.layout(source, images=images)
        spec = make_spec(layout, task, (obs_horizon, pred_horizon, action_horizon))
        vectors = {name: torch.from_numpy(layout.observations[name].read(source)) for name in spec.vectors}
        actions = torch.from_numpy(layout.action.read(source))[None]
        origin = {"name": Path(data).name, "episodes": len(source.episode_ends), "steps": source.steps}
    cameras = [ResNetConfig(features=(name,), keypoints=0, latest_frame_only=False) for name in spec.images]
    config = PolicyConfig(
        spec=spec,
        encoders=(*cameras, VectorConfig(features=tuple(vectors))),
        condition=ConditionConfig(layers=0, by_step=True),
        denoiser=denoiser,
        objective=with_changes(NoisePrediction(), {"noise_levels": diffusion_steps}).sampled(),
        codecs=(ScaleConfig(),),
        environment=task.environment,
        layout_task=layout.task,
        recipe={"preset": "notebook", "encoder": "resnet18" if images else "none"},
        training={"method": "imported", "file": file.name, "data": origin},
    )
    network = proposer_of(build_network(config))
    network.fit(Demonstrations(vectors, {}, actions, source.episode_ends[:0], lambda name, rows: vectors[name][rows]))
    scaling = {key: value for key, value in network.state_dict().items() if ".scaling." in key}
    load_weights(network, tensors | scaling, file, _REMEDY)
    save_checkpoint(out, network)
    return config


def _our_key(key: str) -> str:
    if key.startswith(ENCODER):
        return "encoders.0.backbone." + key.removeprefix(ENCODER)
    return "denoiser." + key.removeprefix(DENOISER)


def _sizes(tensors: dict[str, Tensor], images: bool, file: Path) -> tuple[UnetConfig, int]:
    """Infer the UNet's config and `obs_horizon` from the tensors' shapes, so that other sizes can be imported too."""
    try:
        levels = len({key.split(".")[2] for key in tensors if key.startswith("denoiser.down_modules.")})
        kernels = [tensors[f"denoiser.down_modules.{n}.0.blocks.0.block.0.weight"].shape for n in range(levels)]
        time_size = tensors["denoiser.diffusion_step_encoder.1.weight"].shape[1]
        condition = tensors["denoiser.mid_modules.0.cond_encoder.1.weight"].shape[1] - time_size
        kernel_size = kernels[0][2]
    except (KeyError, IndexError) as error:
        raise CheckpointError(f"{file} does not hold the notebooks' ConditionalUnet1D. {_REMEDY}") from error
    obs_horizon, spare = divmod(condition, IMAGE_FEATURES if images else STATE_FEATURES)
    if spare or obs_horizon < 1:
        raise CheckpointError(f"The UNet in {file} takes {condition} features, which Push-T does not give. {_REMEDY}")
    sizes = {"widths": [shape[0] for shape in kernels], "kernel_size": kernel_size, "time_size": time_size}
    return with_changes(UnetConfig(), sizes), obs_horizon
