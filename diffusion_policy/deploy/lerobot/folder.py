"""The folder that LeRobot's `--policy.path` takes: a config in its form, beside a copy of the policy."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from diffusion_policy.configs import SamplerName
from diffusion_policy.deploy.lerobot.wiring import ACTION, camera_keys, named_vectors, require_hosted
from diffusion_policy.errors import OutputError
from diffusion_policy.policy.checkpoint import CONFIG_FILE, save_checkpoint
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.onnx_policy import DESCRIPTION_FILE, GRAPH_FILE, find_export
from diffusion_policy.spec import Spec
from diffusion_policy.storage import make_folder, require_unused, write_json
from diffusion_policy.tasks.loading import load, load_torch, locate_policy

log = logging.getLogger(__name__)

POLICY_TYPE, POLICY_FOLDER = "dp", "policy"


def write_folder(name: str, out: Path, sampler: SamplerName | None, sampling_steps: int | None) -> Spec:
    """`name` is that of a checkpoint or an ONNX export, and `out` is new or empty."""
    require_unused(out)
    exported = find_export(path := locate_policy(name))
    policy = load(exported) if exported else load_torch(path if path.exists() else name, device="cpu")
    if sampler or sampling_steps:
        policy = policy.with_sampler(sampler, sampling_steps)
    require_hosted(spec := policy.spec)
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
