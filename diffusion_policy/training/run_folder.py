"""A run's folder: its settings, metrics, resume state and model card. The folder alone is enough to resume it."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cv2
import msgspec
import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from diffusion_policy.configs import with_changes
from diffusion_policy.errors import CheckpointError, OutputError, SettingsError
from diffusion_policy.models.checkpoint import (
    CONFIG_FILE,
    CURVES_FILE,
    RUN_CHECKPOINT,
    WEIGHTS_FILE,
    read_tensors,
    write_tensors,
)
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.migration import settings_from_1
from diffusion_policy.spec import Feature
from diffusion_policy.storage import (
    LOCK_FILE,
    make_folder,
    read_versioned_json,
    require_unused,
    write_bytes,
    write_json,
)

log = logging.getLogger(__name__)


FORMAT_VERSION = 2
FREE_ON_RESUME = ("device", "threads", "save_every_s", "tensorboard")
"""Settings that a resumed run may change, since it may have moved to another machine."""
T = TypeVar("T")


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    elapsed_s: float = 0.0
    checks_done: int = 0
    check_s: float = 0.0
    """The duration of the latest check. A budget in minutes reserves that much for the final check."""
    finished: bool = False


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / "settings.json"
        self.metrics_file = path / "metrics.jsonl"
        self.curves_file = path / CURVES_FILE
        self.hands_file = path / "hands.png"
        self.card_file = path / "README.md"
        self.checkpoint = path / RUN_CHECKPOINT
        self.kept_checkpoints = path / "checkpoints"
        self.resume_file = self.checkpoint / "resume.safetensors"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against a second training process. The lock is released however this process ends."""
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

    def write_settings(
        self, settings: object, command: str, data_fingerprint: str | None = None, given: list[str] | None = None
    ) -> None:
        """`given` names the settings that the user gave. The recipe chose the others."""
        content = {"format_version": FORMAT_VERSION, "command": command, "data_fingerprint": data_fingerprint}
        write_json(self.settings_file, content | ({"given": given} if given else {}) | msgspec.to_builtins(settings))

    def write_pictures(self, pictures: list[np.ndarray]) -> None:
        """Stack RGB pictures of one width into one file."""
        if pictures:
            write_bytes(self.hands_file, cv2.imencode(".png", np.vstack(pictures)[..., ::-1])[1].tobytes())
            log.info("See what was found in %s.", self.hands_file)

    def write_card(self, text: str) -> None:
        """Write the model card only once, because its owner may have added to it since."""
        if not self.card_file.exists():
            write_bytes(self.card_file, text.encode())

    def read_settings(self, kind: type[T], command: str) -> tuple[T, str | None]:
        """The settings and the data's fingerprint, if `command` is what made this run."""
        content = read_versioned_json(self.settings_file, FORMAT_VERSION)
        if (maker := content.get("command", "train")) != command:
            raise CheckpointError(f"{self.path} is not a run of {command}. Resume it with: diffusion-policy {maker}")
        try:
            if (content["format_version"], command) == (1, "train"):
                content = settings_from_1(content)
            return msgspec.convert(content, kind), content.get("data_fingerprint")
        except (KeyError, msgspec.ValidationError) as error:
            raise CheckpointError(f"{self.settings_file} is not valid ({error}). Undo the edit to resume.") from error

    def given_names(self) -> list[str] | None:
        """The names of the settings that the user gave, or None if the run did not store them."""
        return read_versioned_json(self.settings_file, FORMAT_VERSION).get("given")

    def data_names(self) -> tuple[str, ...]:
        """The datasets that the run read, if this is a run."""
        content = read_versioned_json(self.settings_file, FORMAT_VERSION) if self.settings_file.is_file() else {}
        try:
            return msgspec.convert(content.get("data", ()), tuple[str, ...])
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.settings_file} is not valid ({error}). Undo the edit.") from error

    def write_state(self, tensors: dict[str, Tensor], position: Position) -> None:
        """Write the resume state, with `position` in the same file so that the two can never disagree."""
        make_folder(self.checkpoint)
        write_tensors(self.resume_file, tensors, {"position": msgspec.json.encode(position).decode()})

    def resume(self, restore: Callable[[dict[str, Tensor], Path], None]) -> tuple[Position, list[dict[str, Any]]]:
        """Return the run's position and its metrics so far, after passing any saved state to `restore`."""
        if not self.resume_file.exists():
            if (self.checkpoint / WEIGHTS_FILE).exists():
                raise CheckpointError(
                    f"{self.resume_file} was deleted, so the run cannot go on. Its policy still loads; "
                    "to train again, choose another --out."
                )
            return Position(), []
        tensors, metadata = read_tensors(self.resume_file)
        try:
            position = msgspec.json.decode(metadata.get("position", ""), type=Position)
        except msgspec.DecodeError as error:
            raise CheckpointError(f"{self.resume_file} does not say where the run was. Start a new run.") from error
        if position.step:  # Practice saves before its first update.
            restore(tensors, self.resume_file)
        if position.finished:
            log.info("The run has already spent its budget, in %d updates.", position.step)
        else:
            log.info("Resuming from update %d, %.1f minutes in.", position.step, position.elapsed_s / 60)
        return position, [record for record in self.read_metrics() if record["step"] <= position.step]

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        try:
            return [json.loads(line) for line in self.metrics_file.read_bytes().splitlines() if line.strip()]
        except ValueError as error:
            raise CheckpointError(f"{self.metrics_file} is damaged ({error}). Repair or delete it.") from error

    def write_metrics(self, records: list[dict[str, Any]]) -> None:
        write_bytes(self.metrics_file, "".join(json.dumps(record) + "\n" for record in records).encode())


def has_begun(folder: RunFolder | None, resume: bool, can_start: bool) -> bool:
    """Whether `folder` holds a run to resume. If not, raise unless a new run can start there."""
    if resume:
        if folder is None:
            raise SettingsError("--resume needs the run's folder. Give it with --out.")
        if folder.settings_file.exists():
            return True
        # A run that was killed while loading left nothing. The same command with --resume starts it again.
        if not can_start:
            raise CheckpointError(
                f"{folder.path} holds no run to resume. Check --out, or repeat the command that began it."
            )
        log.info("%s holds no run yet, so one starts now.", folder.path)
    if folder:
        require_unused(folder.path, "Choose another with --out, or add --resume to go on with a run that is there.")
    return False


def resumed_settings(stored: T, changes: Mapping[str, Any], also_free: tuple[str, ...]) -> T:
    settings = with_changes(stored, changes)
    for name in changes:
        if name not in FREE_ON_RESUME + also_free and getattr(settings, name) != getattr(stored, name):
            raise SettingsError(
                f"The run began with {name}={getattr(stored, name)!r}, and resuming cannot change that to "
                f"{getattr(settings, name)!r}. Leave it out, or start a new run."
            )
    return settings


_SHARED_FILES = ("README.md", CURVES_FILE, f"{RUN_CHECKPOINT}/{CONFIG_FILE}", f"{RUN_CHECKPOINT}/{WEIGHTS_FILE}")
"""The files to upload. The others are for resuming, and `settings.json` holds this machine's paths."""

_STAGES = {"imitation": "Imitation", "practice": "Practice", "imported": "Imported"}
_CHECKS = {
    "action_error": "At the last check, the held-out action error was {action_error:.3g}.",
    "score": "The last rollouts, on {episodes} selection seeds, scored {score:.3f}.",
    "success_rate": "{success_rate:.0%} of them succeeded.",
}
_CARD = """\
---
library_name: diffusion-policy
pipeline_tag: robotics
tags:
- robotics
- diffusion-policy
---

# A diffusion policy

```python
import diffusion_policy

controller = diffusion_policy.load("OWNER/NAME").controller()
action = controller.act(observation)  # a dict with the observations below, once a control step
```

## Observations and action

| Name | Kind | Shape | Entries |
|---|---|---|---|
{features}

It observes {spec.obs_horizon} steps, predicts {spec.pred_horizon} and executes {spec.action_horizon}{rate}.

## Training

{training}

![Training curves]({curves})

## Sharing

In the run folder. The other files are for resuming, and `settings.json` names local folders.

```sh
hf upload OWNER/NAME . {included}
```
"""


def model_card(config: PolicyConfig, metrics: Mapping[str, Any]) -> str:
    """A model card for the Hugging Face Hub, from the latest `metrics` and the config, which names no folders."""
    spec = config.outer_spec
    lines = _history(config.training)
    if config.environment:
        lines.append(f"Its environment is {_literal(config.environment.id)}.")
    selection = config.training.get("selection") or {}
    if selection.get("kept") == selection.get("last"):  # Otherwise the last check was of a policy that was not kept.
        lines += [line.format_map(metrics) for name, line in _CHECKS.items() if metrics.get(name) is not None]
    return _CARD.format(
        features="\n".join(_row(*each) for each in [*spec.observations.items(), ("action", spec.action)]),
        spec=spec,
        rate=f", at {spec.control_hz:g} Hz" if spec.control_hz else "",
        training="\n".join(f"- {line}" for line in lines),
        curves=CURVES_FILE,
        included=" ".join(f"--include {name}" for name in _SHARED_FILES),
    )


def _history(training: Mapping[str, Any]) -> list[str]:
    """Return a line for each training stage, oldest first. Old or foreign checkpoints may lack any field."""
    facts = {name: training.get(name) for name in ("algo", "from", "practice_episodes", "updates", "minutes")}
    data, settings = training.get("data", {}), training.get("settings", {})
    facts = {"data": data.get("name"), "episodes": data.get("episodes"), "steps": data.get("steps")} | facts
    facts |= {name: settings.get(name) for name in ("preset", "init", "seed")}
    stated = [f"{name.replace('_', ' ')} {_literal(str(value))}" for name, value in facts.items() if value is not None]
    stage = _STAGES.get(training.get("method", ""), "Training")
    return [*_history(training.get("started_from", {})), f"{stage}: {', '.join(stated)}."] if training else []


def _row(name: str, feature: Feature) -> str:
    return f"| {_literal(name)} | {feature.kind} | {feature.shape} | {', '.join(map(_literal, feature.names or ()))} |"


def _literal(text: str) -> str:
    """`text` as Markdown code, with escapes for whatever could end the code or a table's cell."""
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].replace("`", r"\u0060").replace("|", r"\u007c")
    return f"`{escaped or ' '}`"
