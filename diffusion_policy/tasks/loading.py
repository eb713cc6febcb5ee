"""Opening a policy from a folder, a bundled name, the Hugging Face Hub or a server. Only checkpoints import torch."""

import json
import logging
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from diffusion_policy import kinds
from diffusion_policy.datasets.formats.lerobot.hub import cause_of, is_hub_id
from diffusion_policy.errors import CheckpointError, SettingsError, UserError, require
from diffusion_policy.runtime.onnx_policy import OnnxPolicy, find_export
from diffusion_policy.runtime.policy import LoadedPolicy, Policy

if TYPE_CHECKING:
    from diffusion_policy.models.torch_policy import TorchPolicy

log = logging.getLogger(__name__)

Source = str | os.PathLike[str]


_WEIGHTS_FILES = {
    "config.json": "model.safetensors",
    "checkpoint/config.json": "checkpoint/model.safetensors",
    "policy.json": "policy.onnx",
}
"""The JSON file that describes a checkpoint, a run or an export, each mapped to its file of weights."""
_RUN_FOLDERS = ("runs/", "outputs/")
"""The folders in which this package and LeRobot put runs. A mistyped path to a run should not reach the network."""


def load(
    policy: Source,
    *,
    device: str = "auto",
    threads: int | None = None,
    api_key: str | None = None,
    timeout_s: float = 30.0,
) -> LoadedPolicy:
    """Open a `Policy`: a bundled name, a run or checkpoint folder, an ONNX export, a Hub id, or a server at `ws://...`.

    `device` is for a checkpoint, `threads` for an export, and `api_key` (by default DIFFUSION_POLICY_API_KEY) and
    `timeout_s` for a server.
    """
    if _is_url(policy):
        from diffusion_policy.runtime.remote_policy import RemotePolicy

        return RemotePolicy(str(policy), api_key, timeout_s)
    if folder := find_export(path := locate_policy(policy)):
        if device not in ("auto", "cpu"):
            raise SettingsError(f"An exported policy runs on the CPU, not on {device}. Leave out --device.")
        return OnnxPolicy.open(folder, threads)
    return load_torch(policy if str(policy) in _bundled() else path, device=device)


def load_torch(policy: Policy | Source, *, device: str = "auto") -> "TorchPolicy":
    """Open a checkpoint, for work that needs the torch network itself. An export or a server is refused."""
    path = locate_policy(policy) if isinstance(policy, str | os.PathLike) and not _is_url(policy) else None
    if isinstance(policy, str) and policy in _bundled() and _holds_policy(own := Path("runs", policy)):
        log.warning("This is the bundled %s. For your run of that name, write %s.", policy, own)
    names = ", ".join(_bundled())
    if path and not path.exists():
        raise CheckpointError(f"{path} does not exist. Give a run folder, a checkpoint folder, or one of {names}.")
    require("torch", "all")
    from diffusion_policy.models.checkpoint import find_checkpoint, load_checkpoint
    from diffusion_policy.models.devices import pick_device, suited_device
    from diffusion_policy.models.torch_policy import TorchPolicy

    if isinstance(policy, TorchPolicy):
        return policy
    if path and (folder := find_checkpoint(path)):
        _refuse_lerobot_folder(folder, str(policy))
        network = load_checkpoint(folder)
        return TorchPolicy(network.to(suited_device(pick_device(device), device, network)), folder=folder)
    if path is None or find_export(path):
        raise CheckpointError("This needs a checkpoint, not an export or a server. Give the run that it came from.")
    raise CheckpointError(
        f"{path} holds no checkpoint (no config.json). Give a run folder, a checkpoint folder, or one of {names}."
    )


def _bundled() -> dict[str, Path]:
    return kinds.find("bundles", "policies")


def is_named_policy(name: str) -> bool:
    """Whether `name` is a bundled policy or a Hub id, as opposed to a path."""
    return name in _bundled() or is_policy_id(name)


def _is_url(policy: object) -> bool:
    return isinstance(policy, str) and policy.startswith(("ws://", "wss://"))


def locate_policy(policy: Source) -> Path:
    """Return the folder of a policy's files, after downloading them if they are on the Hub."""
    if isinstance(policy, str) and is_policy_id(policy):
        return download_policy(policy)
    if isinstance(policy, str) and not policy.strip():
        raise CheckpointError("The policy's name is empty. Give a run folder, a checkpoint folder or a bundled name.")
    bundled, path = _bundled().get(policy) if isinstance(policy, str) else None, Path(policy).expanduser()
    if bundled and _holds_policy(path):
        raise CheckpointError(
            f"{policy} is both a bundled policy and your folder. Write ./{policy} for yours, or {bundled} for ours."
        )
    return bundled or path


def _holds_policy(folder: Path) -> bool:
    return bool(find_export(folder)) or any(
        (each / "config.json").is_file() for each in (folder, folder / "checkpoint")
    )


def is_policy_id(text: str) -> bool:
    """Whether `text` names a policy on the Hugging Face Hub, as `owner/name` or `owner/name@revision`."""
    name = text.partition("@")[0]
    file = name.lower().endswith((".safetensors", ".onnx", ".pt", ".pth", ".ckpt", ".bin"))
    return is_hub_id(name) and not file and not name.startswith(_RUN_FOLDERS)


def download(policy_id: str, descriptions: Sequence[str], choose: Callable[[Path], list[str]]) -> Path:
    """Download a Hub repository's metadata files `descriptions`, then the files that `choose(folder)` names.

    Returns the cached folder. The two steps avoid fetching gigabytes from a model of some other kind. Offline, the last
    download is used.
    """
    name, _, revision = policy_id.partition("@")
    fetch = partial(require("huggingface_hub", "all").snapshot_download, name)
    log.info("Downloading %s from the Hugging Face Hub. Files already in its cache are reused.", policy_id)
    try:
        folder = Path(fetch(revision=revision or None, allow_patterns=list(descriptions)))
        files = choose(folder)
        if all((folder / file).is_file() for file in files):
            return folder
        # The folder is named after its commit, which keeps the two steps from straddling an upload.
        return Path(fetch(revision=folder.name, allow_patterns=files))
    except UserError:
        raise
    except Exception as error:  # The classes depend on the release, and on the HTTP library beneath it.
        raise CheckpointError(
            f"{policy_id} is not a path here, and cannot be fetched from the Hugging Face Hub: {cause_of(error)}."
        ) from error


def download_policy(policy_id: str, within: str = "") -> Path:
    """Download a run, a checkpoint or an export. `within` is a folder of the repository, with its trailing slash."""
    known = {within + name: within + file for name, file in _WEIGHTS_FILES.items()}

    def weights(folder: Path) -> list[str]:
        _refuse_lerobot_folder(folder / within, policy_id)
        if files := [file for name, file in known.items() if "format_version" in _read_json_object(folder / name)]:
            return files
        raise CheckpointError(
            f"{policy_id} on the Hugging Face Hub holds no run, checkpoint or export of this package. Check the name."
        )

    return download(policy_id, list(known), weights) / within


def _refuse_lerobot_folder(folder: Path, name: str) -> None:
    """Raise if `folder` is in LeRobot's format, which also has a `config.json`."""
    kind = _read_json_object(folder / "config.json").get("type")
    if kind == "diffusion":
        command = shlex.join(["diffusion-policy", "import-checkpoint", name])
        raise CheckpointError(f"{name} was trained by LeRobot. Convert it first: {command}")
    if kind == "dp":
        raise CheckpointError(f"{name} was exported for LeRobot's commands. Give the folder `policy` inside it.")


def _read_json_object(file: Path) -> dict:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}
