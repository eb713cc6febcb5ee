"""Opening a policy of any kind. Only a checkpoint makes this import torch."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from diffusion_policy import kinds
from diffusion_policy.errors import CheckpointError, SettingsError
from diffusion_policy.extras import require
from diffusion_policy.policy.hub import download_policy, is_policy_id, refuse_lerobots
from diffusion_policy.runtime.onnx_policy import OnnxPolicy, find_export
from diffusion_policy.runtime.policy import LoadedPolicy, Policy

if TYPE_CHECKING:
    from diffusion_policy.policy.torch_policy import TorchPolicy

log = logging.getLogger(__name__)

Source = str | os.PathLike[str]


def _bundled() -> dict[str, Path]:
    return kinds.find("bundles", "policies")


def is_named_policy(name: str) -> bool:
    """Whether it is bundled or on the Hub, and so no path."""
    return name in _bundled() or is_policy_id(name)


def _is_url(policy: object) -> bool:
    return isinstance(policy, str) and policy.startswith(("ws://", "wss://"))


def locate_policy(policy: Source) -> Path:
    """Where a policy's files are. Those on the Hub are downloaded."""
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
    """For work that needs the network itself."""
    path = locate_policy(policy) if isinstance(policy, str | os.PathLike) and not _is_url(policy) else None
    if isinstance(policy, str) and policy in _bundled() and _holds_policy(own := Path("runs", policy)):
        log.warning("This is the bundled %s. For your run of that name, write %s.", policy, own)
    names = ", ".join(_bundled())
    if path and not path.exists():
        raise CheckpointError(f"{path} does not exist. Give a run folder, a checkpoint folder, or one of {names}.")
    require("torch", "all")
    from diffusion_policy.policy.checkpoint import find_checkpoint, load_checkpoint
    from diffusion_policy.policy.devices import pick_device, suited_device
    from diffusion_policy.policy.torch_policy import TorchPolicy

    if isinstance(policy, TorchPolicy):
        return policy
    if path and (folder := find_checkpoint(path)):
        refuse_lerobots(folder, str(policy))
        network = load_checkpoint(folder)
        return TorchPolicy(network.to(suited_device(pick_device(device), device, network)), folder=folder)
    if path is None or find_export(path):
        raise CheckpointError("This needs a checkpoint, not an export or a server. Give the run that it came from.")
    raise CheckpointError(
        f"{path} holds no checkpoint (no config.json). Give a run folder, a checkpoint folder, or one of {names}."
    )
