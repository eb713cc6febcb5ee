"""LeRobot's policy folders: finding and reading one that LeRobot saved, and writing one that LeRobot can run."""

import json
import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from diffusion_policy.configs import SamplerName
from diffusion_policy.deploy.lerobot_robot import (
    ACTION,
    POLICY_FOLDER,
    POLICY_TYPE,
    STATE,
    camera_keys,
    named_vectors,
    require_lerobot_support,
)
from diffusion_policy.errors import CheckpointError, OutputError
from diffusion_policy.models.checkpoint import CONFIG_FILE, WEIGHTS_FILE, save_checkpoint
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime.onnx_policy import DESCRIPTION_FILE, GRAPH_FILE, find_export
from diffusion_policy.spec import Spec
from diffusion_policy.storage import make_folder, refuse_lfs_pointer, require_unused, write_json
from diffusion_policy.tasks.loading import download, is_policy_id, load, load_torch, locate_policy

log = logging.getLogger(__name__)

PROCESSORS = ("policy_preprocessor", "policy_postprocessor")
SAVED_PLACES = (".", "pretrained_model", "checkpoints/last/pretrained_model")
"""The path of a LeRobot policy relative to its own folder, to a checkpoint's folder and to a run's folder."""
REMEDY = "Give the folder pretrained_model, whole and as LeRobot saved it."


@dataclass(frozen=True)
class SavedFeature:
    type: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class SavedConfig:
    """The fields of LeRobot's config that affect the actions. Defaults match LeRobot versions without the field."""

    input_features: dict[str, SavedFeature]
    output_features: dict[str, SavedFeature]
    normalization_mapping: dict[str, str]
    n_obs_steps: int
    horizon: int
    n_action_steps: int
    vision_backbone: str
    resize_shape: tuple[int, int] | None = None
    crop_ratio: float = 1.0
    crop_shape: tuple[int, int] | None
    crop_is_random: bool
    use_group_norm: bool
    spatial_softmax_num_keypoints: int
    use_separate_rgb_encoder_per_camera: bool = False
    down_dims: tuple[int, ...]
    kernel_size: int
    n_groups: int
    diffusion_step_embed_dim: int
    use_film_scale_modulation: bool
    noise_scheduler_type: Literal["DDPM", "DDIM"]
    num_train_timesteps: int
    beta_schedule: str
    beta_start: float
    beta_end: float
    prediction_type: str
    clip_sample: bool
    clip_sample_range: float
    num_inference_steps: int | None
    use_peft: bool = False

    def named(self, kind: str) -> list[str]:
        return [name for name, feature in self.input_features.items() if feature.type == kind]

    @property
    def observed(self) -> dict[str, SavedFeature]:
        """The input features that the policy uses, in conditioning order. LeRobot's config also lists unused ones."""
        return {name: self.input_features[name] for name in [STATE, *self.named("VISUAL"), *self.named("ENV")[:1]]}


def find_saved(name: str) -> Path | None:
    """Find the LeRobot policy folder for a path or a Hub id. None if `name` is an unrelated file or is missing."""
    if is_policy_id(name):

        def needed(folder: Path) -> list[str]:
            read_saved_config(folder, name)
            return [WEIGHTS_FILE, *(f"{each}{end}" for each in PROCESSORS for end in (".json", "_*.safetensors"))]

        return download(name, [CONFIG_FILE], needed)
    path = Path(name).expanduser()
    if path.name in (CONFIG_FILE, WEIGHTS_FILE) and path.with_name(CONFIG_FILE).is_file():
        return path.parent
    if not path.is_dir():
        return None
    return next((path / place for place in SAVED_PLACES if (path / place / CONFIG_FILE).is_file()), path)


def read_json(file: Path) -> Any:
    refuse_lfs_pointer(file, CheckpointError)
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file} is missing or damaged. {REMEDY}") from error


def read_saved_config(folder: Path, name: str) -> SavedConfig:
    """Read the config, and refuse one whose actions cannot be reproduced here. `name` is what the user called it."""
    if not (folder / CONFIG_FILE).is_file():
        raise CheckpointError(f"{name} holds no {CONFIG_FILE}. {REMEDY}")
    content = read_json(folder / CONFIG_FILE)
    content = content if isinstance(content, dict) else {}
    if "format_version" in content:
        raise CheckpointError(f"{name} is a checkpoint of this package already. Use it as it is.")
    if "input_shapes" in content:
        raise CheckpointError(
            f"{name} is from a LeRobot so early that its config has input_shapes and no input_features. Rewrite "
            "the config in today's form, which LeRobot itself needs too."
        )
    # An older LeRobot omits the type when it is installed with a newer version of its config parser.
    if (kind := content.get("type", "diffusion")) != "diffusion":
        raise CheckpointError(f"{name} is of type {kind!r}. Only LeRobot's type 'diffusion' is read.")
    try:
        config = msgspec.convert(content, SavedConfig)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The {CONFIG_FILE} of {name} is not valid ({error}). {REMEDY}") from error
    if STATE not in config.input_features or ACTION not in config.output_features:
        raise CheckpointError(f"The {CONFIG_FILE} of {name} lists no {STATE} or no {ACTION}. {REMEDY}")
    shapes = {config.input_features[camera].shape for camera in config.named("VISUAL")}
    obstacles = {
        f"its vision_backbone is {config.vision_backbone!r}, not 'resnet18'": shapes
        and config.vision_backbone != "resnet18",
        "its cameras are not all RGB, channels first and of one size": len(shapes) > 1
        or any(len(shape) != 3 or shape[0] != 3 for shape in shapes),
        f"its clip_sample_range is {config.clip_sample_range:g}, not 1": config.clip_sample
        and config.clip_sample_range != 1,
        "it has PEFT adapters": config.use_peft,
    }
    if obstacle := next((reason for reason, holds in obstacles.items() if holds), None):
        raise mismatch_error(name, obstacle)
    return config


def mismatch_error(name: object, reason: str) -> CheckpointError:
    return CheckpointError(f"{name} would act differently here: {reason}. Run it in LeRobot, or train on its data.")


def write_folder(name: str, out: Path, sampler: SamplerName | None, sampling_steps: int | None) -> Spec:
    """Write the folder that LeRobot's `--policy.path` takes: a config in LeRobot's form, and a copy of the policy.

    `name` is that of a checkpoint or an ONNX export, and `out` is new or empty.
    """
    require_unused(out)
    exported = find_export(path := locate_policy(name))
    policy = load(exported) if exported else load_torch(path if path.exists() else name, device="cpu")
    if sampler or sampling_steps:
        policy = policy.with_sampler(sampler, sampling_steps)
    require_lerobot_support(spec := policy.spec)
    columns = {}
    if isinstance(policy, TorchPolicy):
        columns, policy.network.config = policy.config.columns, replace(policy.config, objective=policy.objective)
        save_checkpoint(out / POLICY_FOLDER, policy.network)
    elif exported:
        make_folder(out / POLICY_FOLDER)
        try:
            for file in (GRAPH_FILE, DESCRIPTION_FILE):
                shutil.copyfile(exported / file, out / POLICY_FOLDER / file)
        except OSError as error:
            raise OutputError(f"Cannot write {out}: {error.strerror}. Check space and permissions.") from error
    cameras = camera_keys(spec, columns)
    shapes = {key: (*spec.observations[name].shape, 1)[:3] for name, key in cameras.items()}
    config = {
        "type": POLICY_TYPE,
        "device": "cpu",
        "cameras": cameras,
        # The state is left out, or LeRobot would insist on its size. The robot may have joints that are not observed.
        "input_features": {key: {"type": "VISUAL", "shape": [shape[2], *shape[:2]]} for key, shape in shapes.items()},
        "output_features": {ACTION: {"type": "ACTION", "shape": spec.action.shape}},
    }
    write_json(out / CONFIG_FILE, config)  # Last: a folder with a config is complete.
    if unnamed := [vector for vector, names in named_vectors(spec).items() if not names]:
        log.warning("The entries of %s have no names. LeRobot's commands will need --policy.names.", ", ".join(unnamed))
    return spec
