"""Setting up a run: from a preset, changes and data to a loop."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from diffusion_policy.errors import CheckpointError, DataError, SettingsError
from diffusion_policy.extras import require
from diffusion_policy.policy.checkpoint import find_checkpoint
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.storage import numbered_folder, require_unused
from diffusion_policy.tasks.gym_registry import import_typed
from diffusion_policy.tasks.loading import is_bundled_policy
from diffusion_policy.tasks.named_data import is_data_name
from diffusion_policy.training.changes import resumed_settings
from diffusion_policy.training.loop import Loop
from diffusion_policy.training.presets import from_preset
from diffusion_policy.training.pretrained import is_hub_model
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.settings import BUDGETS, Settings
from diffusion_policy.training.settings_file import read_settings_file
from diffusion_policy.training.setup import prepare
from diffusion_policy.training.team import Team

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
FREE_ON_RESUME = ("data", "device", "threads", "save_every_s", "frames_in_memory_gb", "tensorboard")
"""A run may move to another machine. The data is checked by its content, wherever it now lies."""


@dataclass(frozen=True)
class Run:
    policy: TorchPolicy = field(repr=False)
    out: Path
    steps: int
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""


def train(
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    preset: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    config: PathLike | None = None,
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Train a policy on one or more datasets (by default `pusht-bundled`) with `preset` (by default `fast`, or `camera`
    for cameras in an unknown scene).

    `changes` are the other flags of `diffusion-policy train`, such as `minutes=5`, `steps=2000` or `seed=1`. They win
    over those in the TOML file `config`. The run goes into `out`, which must be new or empty, or into a new folder
    under `runs`. With `resume`, the run in `out` goes on with its own settings.
    """
    started = time.monotonic()
    import_typed(changes.get("env"))
    changes |= {name: value for name, value in [("data", data), ("preset", preset)] if value is not None}
    if config is not None:
        written = read_settings_file(Path(config).expanduser())
        written_out, written_resume = written.pop("out", None), written.pop("resume", False)
        out, resume, budgeted = out or written_out, resume or written_resume, changes.keys() & BUDGETS
        changes = {name: value for name, value in written.items() if not (budgeted and name in BUDGETS)} | changes
    changes = _with_absolute_paths(changes)
    folder = None if out is None else RunFolder(Path(out).expanduser())
    settings, fingerprint = _plan(folder, resume, changes)
    if settings.tensorboard:
        require("tensorboard", "tensorboard")

    team = Team.join(settings.device)
    with torch_state(settings.threads, team.device), _silent_if_following(team):
        saved = find_checkpoint(folder.path) if folder and fingerprint else None
        learner, task = prepare(settings, team, None if fingerprint else changes, saved)
        folder = folder or RunFolder(numbered_folder(Path("runs"), learner.settings.preset))
        if fingerprint not in (None, learner.data.fingerprint):
            raise DataError(
                f"{', '.join(settings.data)} is not the data that the run in {folder.path} began with. "
                "Point --data at the original, or start a new run."
            )
        team.require_same(int(learner.data.fingerprint[:12], 16), "their data", "Give every machine the same dataset.")
        with folder.locked() if team.leads else nullcontext():
            if team.leads:
                if fingerprint is None:
                    require_unused(folder.path)  # Again: another run may have taken it while the data was loading.
                folder.write_settings(learner.settings, "train", learner.data.fingerprint)
            loop = Loop(learner, task, folder, started)
            loop.run(progress=progress)
    policy = TorchPolicy(learner.average.network, folder=folder.checkpoint)
    return Run(policy, folder.path, loop.position.step, loop.journal.records)


def _with_absolute_paths(changes: dict[str, Any]) -> dict[str, Any]:
    """So that the run resumes from any folder. Names of bundled or hosted things stay names."""

    def absolute(path: object, is_name: Callable[[str], bool]) -> object:
        if not isinstance(path, str | os.PathLike) or (isinstance(path, str) and is_name(path)):
            return path
        return str(Path(path).expanduser().absolute())

    rules = {"init": is_bundled_policy, "encoder_weights": is_hub_model}
    changes = changes | {name: absolute(changes[name], rule) for name, rule in rules.items() if name in changes}
    if "data" in changes:
        paths = changes["data"] if isinstance(changes["data"], list | tuple) else [changes["data"]]
        changes["data"] = [absolute(path, is_data_name) for path in paths]
    return changes


def _plan(folder: RunFolder | None, resume: bool, changes: dict[str, Any]) -> tuple[Settings, str | None]:
    """The run's settings and, if it has already begun, the fingerprint of its data."""
    if resume:
        if folder is None:
            raise SettingsError("--resume needs the run's folder. Give it with --out.")
        if folder.settings_file.exists():
            stored, fingerprint = folder.read_settings(Settings, "train")
            return resumed_settings(stored, changes, FREE_ON_RESUME), str(fingerprint)
        # A run that was killed while loading left nothing. The same command with --resume starts it again.
        if not changes.keys() & {"data", "preset", *BUDGETS}:
            raise CheckpointError(
                f"{folder.path} holds no run to resume. Check --out, or repeat the command that began it."
            )
        log.info("%s holds no run yet, so one starts now.", folder.path)
    settings = from_preset(changes)
    if folder:
        require_unused(folder.path, "Choose another with --out, or add --resume to go on with a run that is there.")
    return settings, None


@contextmanager
def torch_state(threads: int | None, device: torch.device) -> Iterator[None]:
    """Set the thread count. Afterwards, put that and the caller's random numbers back."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _silent_if_following(team: Team) -> Iterator[None]:
    logger = logging.getLogger("diffusion_policy")
    level = logger.level
    logger.setLevel(level if team.leads else logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
