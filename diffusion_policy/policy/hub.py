"""Policies on the Hugging Face Hub, named as `owner/name` or `owner/name@revision`. Nothing here imports torch."""

import json
import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from diffusion_policy.datasets.lerobot.hub import cause_of, is_hub_id
from diffusion_policy.errors import CheckpointError, UserError
from diffusion_policy.extras import require

log = logging.getLogger(__name__)

WEIGHTS = {
    "config.json": "model.safetensors",
    "checkpoint/config.json": "checkpoint/model.safetensors",
    "policy.json": "policy.onnx",
}
"""The description of a checkpoint, of a run and of an export, each with its weights."""
_RUN_FOLDERS = ("runs/", "outputs/")
"""Where we and LeRobot put runs. Such a path, typed in the wrong folder, should not reach the network."""


def is_policy_id(text: str) -> bool:
    name = text.partition("@")[0]
    file = name.lower().endswith((".safetensors", ".onnx", ".pt", ".pth", ".ckpt", ".bin"))
    return is_hub_id(name) and not file and not name.startswith(_RUN_FOLDERS)


def download(policy_id: str, descriptions: Sequence[str], choose: Callable[[Path], list[str]]) -> Path:
    """A folder in the Hub's cache with those of `descriptions` that exist, and the files that `choose` then names.

    So gigabytes are not fetched from a model of some other kind. Without a connection, the last download serves.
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
    """`within` is a folder of the repository, with its slash."""
    known = {within + name: within + file for name, file in WEIGHTS.items()}

    def weights(folder: Path) -> list[str]:
        refuse_lerobots(folder / within, policy_id)
        if files := [file for name, file in known.items() if "format_version" in _described(folder / name)]:
            return files
        raise CheckpointError(
            f"{policy_id} on the Hugging Face Hub holds no run, checkpoint or export of this package. Check the name."
        )

    return download(policy_id, list(known), weights) / within


def refuse_lerobots(folder: Path, name: str) -> None:
    """Its `config.json` has the same name as ours."""
    kind = _described(folder / "config.json").get("type")
    if kind == "diffusion":
        command = shlex.join(["diffusion-policy", "import-checkpoint", name])
        raise CheckpointError(f"{name} was trained by LeRobot. Convert it first: {command}")
    if kind == "dp":
        raise CheckpointError(f"{name} was exported for LeRobot's commands. Give the folder `policy` inside it.")


def _described(file: Path) -> dict:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}
