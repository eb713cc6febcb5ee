"""Checkpoints of the authors' two notebooks: bare state dicts, without statistics or settings."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffusion_policy.errors import CheckpointError
from diffusion_policy.policy.checkpoint import load_weights, read_state_dict, save_checkpoint
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.storage import require_unused
from diffusion_policy.tasks.catalogue import task_for_data
from diffusion_policy.tasks.named_data import open_data
from diffusion_policy.training.changes import with_changes
from diffusion_policy.training.presets import PRESETS
from diffusion_policy.training.setup import make_spec

ENCODER, DENOISER = "vision_encoder.", "noise_pred_net."
IMAGE_FEATURES, STATE_FEATURES = 512 + 2, 5
_REMEDY = "Pass the state dict that the image or the state notebook saves."


def import_checkpoint(file: Path, data: str, out: Path, **unstored: int) -> PolicyConfig:
    """Write our checkpoint into `out`. As in the notebooks, the scaling comes from the whole of `data`.

    `unstored` are the settings that the shapes do not give away: horizons and the number of diffusion steps.
    """
    require_unused(out)
    tensors = read_state_dict(file, _REMEDY)
    images = any(key.startswith(ENCODER) for key in tensors)
    tensors = {_our_key(key, images): value for key, value in tensors.items()}
    settings = with_changes(PRESETS["notebook"], _sizes(tensors, images, file) | unstored)
    with open_data(data) as source:
        task = task_for_data(source, "pusht", {}, {})
        assert task is not None
        layout = task.layout(source, images=images)
        spec = make_spec(layout, task, settings)
        vectors = {name: layout.observations[name].read(source) for name in spec.vectors}
        actions = layout.action.read(source)
        origin = {"name": Path(data).name, "episodes": len(source.episode_ends), "steps": source.steps}
    training = {"method": "imported", "file": file.name, "data": origin}
    config = PolicyConfig(spec=spec, model=settings.architecture(), environment=task.environment, training=training)
    with torch.random.fork_rng(devices=[]):
        network = PolicyNetwork(config)
    network.fit_scaling(vectors, {}, torch.from_numpy(actions)[None])
    scaling = {key: value for key, value in network.state_dict().items() if "scaler" in key}
    load_weights(network, tensors | scaling, file, _REMEDY)
    save_checkpoint(out, network, config)
    return config


def _our_key(key: str, images: bool) -> str:
    if images and key.startswith(ENCODER):
        return "observer.cameras.0.encoder." + key.removeprefix(ENCODER)
    return "denoiser." + key.removeprefix(DENOISER)


def _sizes(tensors: dict[str, Tensor], images: bool, file: Path) -> dict[str, Any]:
    """The settings that the shapes imply, so that a notebook with other widths or a longer history imports too."""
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
    return {**sizes, "obs_horizon": obs_horizon, "encoder": "resnet18" if images else "none"}
