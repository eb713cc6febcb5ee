"""A checkpoint is a folder with `config.json` and `model.safetensors`. Nothing in it is pickled."""

import pickle
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from diffusion_policy.configs import read_config
from diffusion_policy.errors import CheckpointError
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.migration import config_from_1, config_from_2, current_weights, described_from_1
from diffusion_policy.models.network import Network, build_network
from diffusion_policy.runtime.old_formats import made_safe
from diffusion_policy.storage import atomic_file, make_folder, read_versioned_json, refuse_lfs_pointer, write_json

FORMAT_VERSION = 3
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
RUN_CHECKPOINT = "checkpoint"
"""The subfolder in which a run keeps its checkpoint."""
CURVES_FILE = "curves.png"
_REMEDY = "Copy it again from where it was trained."


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    with atomic_file(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    refuse_lfs_pointer(path, CheckpointError)
    try:
        with safetensors.safe_open(path, "pt") as file:
            # Cloned, so that nothing keeps the file mapped: Windows could not replace it.
            return {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing. {_REMEDY}") from error
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). {_REMEDY}") from error


def read_state_dict(file: Path, remedy: str) -> dict[str, Tensor]:
    """Read third-party weights that torch or safetensors saved. Only tensors are loaded, so no code can run."""
    if not file.is_file():
        raise CheckpointError(f"There is no file {file}. {remedy}")
    refuse_lfs_pointer(file, CheckpointError)
    if file.suffix == ".safetensors":
        return read_tensors(file)[0]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about pickle protocols, and the errors below say more.
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{file} is not a file of tensors alone. Anything else could run code, so it is not loaded. {remedy}"
        ) from error
    except Exception as error:  # A damaged archive fails with one of many classes.
        raise CheckpointError(f"{file} is truncated, damaged or not saved by torch. {remedy}") from error

    def is_weight(key: object, value: object) -> bool:
        dense = (
            isinstance(value, Tensor)
            and value.layout == torch.strided
            and not (value.is_complex() or value.is_quantized or value.is_meta)
        )
        return dense and isinstance(key, str)

    if not isinstance(content, Mapping) or not all(is_weight(*item) for item in content.items()):
        raise CheckpointError(f"{file} holds something other than named tensors. {remedy}")
    return dict(content)


def save_checkpoint(folder: Path, network: Network, *, half: bool = False) -> None:
    """Write `network` into `folder`. `half` stores weight matrices in float16, but never statistics or biases."""
    make_folder(folder)
    tensors = {key: value.half() if half and value.ndim > 1 else value for key, value in network.state_dict().items()}
    write_tensors(folder / WEIGHTS_FILE, tensors)
    # Written last: a folder with a config is complete.
    write_json(folder / CONFIG_FILE, {"format_version": FORMAT_VERSION, **msgspec.to_builtins(network.config)})


def find_checkpoint(path: Path) -> Path | None:
    """Return the checkpoint folder for `path`, which may be that folder, one of its files, or a run. Otherwise None."""
    if path.name in (CONFIG_FILE, WEIGHTS_FILE) and path.is_file():
        path = path.parent
    return next((folder for folder in (path, path / RUN_CHECKPOINT) if (folder / CONFIG_FILE).is_file()), None)


def load_checkpoint(folder: Path) -> Network:
    """Rebuild the network that `folder` holds, in the current format or any older one."""
    content = read_versioned_json(folder / CONFIG_FILE, FORMAT_VERSION)
    try:
        migrate = {1: config_from_1, 2: config_from_2}.get(content["format_version"], dict)
        config = read_config(PolicyConfig, migrate(content))
    except (LookupError, AttributeError, TypeError, msgspec.ValidationError) as error:
        raise CheckpointError(f"{folder / CONFIG_FILE} is not valid ({error}). {_REMEDY}") from error
    network, tensors = build_network(config), read_tensors(folder / WEIGHTS_FILE)[0]
    load_weights(network, current_weights(tensors, config), folder / WEIGHTS_FILE)
    if content["format_version"] == 1:
        network.config = described_from_1(config, content, tensors)
    elif content["format_version"] == 2:
        network.config = replace(config, spec=made_safe(config.spec))
    return network


def load_weights(network: torch.nn.Module, tensors: Mapping[str, Tensor], source: Path, remedy: str = _REMEDY) -> None:
    """Load strictly: every tensor of the network must be there, finite and in its shape, and no other."""
    expected = network.state_dict()
    for key in sorted(expected.keys() | tensors.keys()):
        if key not in tensors:
            problem = f"lacks {key}"
        elif key not in expected:
            problem = f"holds {key}, which the model does not have"
        elif tensors[key].shape != expected[key].shape:
            problem = f"holds {key} with shape {tuple(tensors[key].shape)} instead of {tuple(expected[key].shape)}"
        elif not tensors[key].isfinite().all():
            problem = f"holds NaN or infinity in {key}"
        else:
            continue
        raise CheckpointError(f"{source} {problem}. {remedy}")
    network.load_state_dict(tensors)
