"""What a run leaves on disk. The folder alone is enough to resume it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock, Timeout
from torch import Tensor

from diffusion_policy.errors import CheckpointError, OutputError
from diffusion_policy.policy.checkpoint import CURVES_FILE, RUN_CHECKPOINT, read_tensors, write_tensors
from diffusion_policy.storage import LOCK_FILE, make_folder, read_versioned_json, write_bytes, write_json

FORMAT_VERSION = 1
T = TypeVar("T")


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    elapsed_s: float = 0.0
    checks_done: int = 0
    check_s: float = 0.0
    """How long the last check took. A budget in minutes keeps that much back for the final one."""
    finished: bool = False


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / "settings.json"
        self.metrics_file = path / "metrics.jsonl"
        self.curves_file = path / CURVES_FILE
        self.checkpoint = path / RUN_CHECKPOINT
        self.resume_file = self.checkpoint / "resume.safetensors"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second training out. The system drops the lock when this process ends, however it ends."""
        make_folder(self.path)
        lock = FileLock(self.path / LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise OutputError(f"Another process is training in {self.path}. Wait, or choose another --out.") from error
        except OSError as error:
            raise OutputError(f"Cannot write in {self.path}: {error.strerror}. Choose another --out.") from error
        try:
            yield
        finally:
            lock.release()

    def write_settings(self, settings: object, command: str, data_fingerprint: str | None = None) -> None:
        content = {"format_version": FORMAT_VERSION, "command": command, "data_fingerprint": data_fingerprint}
        write_json(self.settings_file, content | msgspec.to_builtins(settings))

    def read_settings(self, kind: type[T], command: str) -> tuple[T, str | None]:
        """The settings and the data's fingerprint, if `command` is what made this run."""
        content = read_versioned_json(self.settings_file, FORMAT_VERSION)
        if (maker := content.get("command", "train")) != command:
            raise CheckpointError(f"{self.path} is not a run of {command}. Resume it with: diffusion-policy {maker}")
        if isinstance(content.get("data"), str):
            content["data"] = [content["data"]]
        try:
            return msgspec.convert(content, kind), content.get("data_fingerprint")
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.settings_file} is not valid ({error}). Undo the edit to resume.") from error

    def write_state(self, tensors: dict[str, Tensor], position: Position) -> None:
        """The position is stored inside the tensors' file, so that the two can never disagree."""
        make_folder(self.checkpoint)
        write_tensors(self.resume_file, tensors, {"position": msgspec.json.encode(position).decode()})

    def read_state(self) -> tuple[dict[str, Tensor], Position]:
        tensors, metadata = read_tensors(self.resume_file)
        try:
            return tensors, msgspec.json.decode(metadata.get("position", ""), type=Position)
        except msgspec.DecodeError as error:
            raise CheckpointError(f"{self.resume_file} does not say where the run was. Start a new run.") from error

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        try:
            return [json.loads(line) for line in self.metrics_file.read_bytes().splitlines() if line.strip()]
        except ValueError as error:
            raise CheckpointError(f"{self.metrics_file} is damaged ({error}). Repair or delete it.") from error

    def write_metrics(self, records: list[dict[str, Any]]) -> None:
        write_bytes(self.metrics_file, "".join(json.dumps(record) + "\n" for record in records).encode())
