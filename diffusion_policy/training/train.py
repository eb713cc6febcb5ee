"""Setting up a run: from a preset, changes and data to a loop."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from diffusion_policy.errors import CheckpointError, DataError, SettingsError
from diffusion_policy.policy.devices import pick_device
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.storage import numbered_folder, require_unused
from diffusion_policy.tasks.named_data import BUNDLED_DATA, HUMAN_DATA
from diffusion_policy.training.loop import Loop
from diffusion_policy.training.presets import preset_settings
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.settings import BUDGETS, Settings, with_changes
from diffusion_policy.training.setup import prepare

log = logging.getLogger(__name__)

FREE_ON_RESUME = ("data", "device", "threads", "save_every_s")
"""A run may move to another machine. The data is checked by its content, wherever it now lies."""


@dataclass(frozen=True)
class Run:
    policy: TorchPolicy = field(repr=False)
    out: Path
    steps: int
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""


def train(
    data: str | os.PathLike[str] | None = None,
    *,
    preset: str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Train a policy on `data` (by default `pusht-bundled`) with `preset` (by default `fast`).

    `changes` are the other flags of `diffusion-policy train`, such as `minutes=5`, `steps=2000` or `seed=1`. The run
    goes into `out`, which must be new or empty, or into a new folder under `runs`. With `resume`, the run in `out`
    goes on with its own settings.
    """
    started = time.monotonic()
    if data is not None:
        named = data in (BUNDLED_DATA, HUMAN_DATA)
        changes["data"] = data if named else str(Path(data).expanduser().absolute())
    if preset is not None:
        changes["preset"] = preset
    folder, settings, fingerprint = _plan(None if out is None else Path(out).expanduser(), resume, changes)

    device = pick_device(settings.device)
    with _torch_state(settings.threads, device):
        learner, task = prepare(settings, device, changes.keys() if fingerprint is None else None)
        if fingerprint not in (None, learner.data.fingerprint):
            raise DataError(
                f"{settings.data} is not the data that the run in {folder.path} began with. "
                "Point --data at the original, or start a new run."
            )
        with folder.locked():
            if fingerprint is None:
                require_unused(folder.path)  # Again: another run may have taken it while the data was loading.
            folder.write_settings(learner.settings, learner.data.fingerprint)
            loop = Loop(learner, task, folder, started)
            loop.run(progress=progress)
    return Run(
        TorchPolicy(learner.average.network, folder=folder.checkpoint), folder.path, loop.position.step, loop.records
    )


def _plan(out: Path | None, resume: bool, changes: dict[str, Any]) -> tuple[RunFolder, Settings, str | None]:
    """Where the run goes, its settings and, if it has already begun, the fingerprint of its data."""
    if resume:
        if out is None:
            raise SettingsError("--resume needs the run's folder. Give it with --out.")
        folder = RunFolder(out)
        if folder.settings_file.exists():
            stored, fingerprint = folder.read_settings()
            return folder, _resumed_settings(stored, changes), fingerprint
        # A run that was killed while loading left nothing. The same command with --resume starts it again.
        if not changes.keys() & {"data", "preset", *BUDGETS}:
            raise CheckpointError(f"{out} holds no run to resume. Check --out, or repeat the command that began it.")
        log.info("%s holds no run yet, so one starts now.", out)

    settings = preset_settings(changes.get("preset", "fast"))
    if changes.get("objective", settings.objective) != settings.objective:
        settings = with_changes(settings, {"sampling_steps": None})  # The preset's count suits its own objective.
    given = {name: value for name, value in changes.items() if name not in BUDGETS or value is not None}
    settings = with_changes(settings, dict.fromkeys(BUDGETS) | given if given.keys() & BUDGETS else given)
    out = out or numbered_folder(Path("runs"), settings.preset)
    require_unused(out, "Choose another with --out, or add --resume to go on with a run that is there.")
    return RunFolder(out), settings, None


def _resumed_settings(stored: Settings, changes: dict[str, Any]) -> Settings:
    settings = with_changes(stored, changes)
    for name in changes:
        if name not in FREE_ON_RESUME and getattr(settings, name) != getattr(stored, name):
            raise SettingsError(
                f"The run began with {name}={getattr(stored, name)!r}, and resuming cannot change that to "
                f"{getattr(settings, name)!r}. Leave it out, or start a new run."
            )
    return settings


@contextmanager
def _torch_state(threads: int | None, device: torch.device) -> Iterator[None]:
    """Set the thread count, and afterwards put it and the caller's random numbers back."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)
