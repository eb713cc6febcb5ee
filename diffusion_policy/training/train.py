"""Setting up a run: from a preset, changes and data to a loop."""

import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from diffusion_policy.datasets.subset import as_text
from diffusion_policy.errors import DataError
from diffusion_policy.extras import require
from diffusion_policy.policy.checkpoint import find_checkpoint
from diffusion_policy.storage import numbered_folder, require_unused
from diffusion_policy.tasks.gym_registry import import_typed
from diffusion_policy.tasks.loading import is_named_policy
from diffusion_policy.tasks.named_data import absolute_data
from diffusion_policy.training.batches.frames import new_decoder
from diffusion_policy.training.loop import ImitationLoop
from diffusion_policy.training.metrics import OnMetrics
from diffusion_policy.training.optim.distributed import ProcessGroup
from diffusion_policy.training.pretrained import is_hub_model
from diffusion_policy.training.recipes.choices import Choices
from diffusion_policy.training.recipes.settings import BUDGETS, EPISODE_LISTS, Settings
from diffusion_policy.training.recipes.settings_file import read_settings_file
from diffusion_policy.training.run import Run, torch_state
from diffusion_policy.training.run_folder import RunFolder, has_begun, resumed_settings
from diffusion_policy.training.setup import prepare

PathLike = str | os.PathLike[str]
FREE_ON_RESUME = ("data", "frames_in_memory_gb")
"""The data is checked by its content, wherever it now lies."""


def train(
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    preset: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    config: PathLike | None = None,
    progress: bool = True,
    on_metrics: OnMetrics | None = None,
    **changes: Any,
) -> Run:
    """Train a policy on one or more datasets, with `preset` or else the one that suits them.

    `changes` are the other flags of `diffusion-policy train`, such as `minutes=5`, `steps=2000` or `seed=1`. They win
    over those in the TOML file `config`. The run goes into `out`, which must be new or empty, or into a new folder
    under `runs`. With `resume`, the run in `out` goes on with its own settings. `on_metrics` is called with a dict
    whenever something is added to `metrics.jsonl`.
    """
    started = time.monotonic()
    import_typed(changes.get("env"))
    changes = {name: value for name, value in (changes | {"data": data, "preset": preset}).items() if value is not None}
    if config is not None:
        written = read_settings_file(Path(config).expanduser())
        written_out, written_resume = written.pop("out", None), written.pop("resume", False)
        out, resume, budgeted = out or written_out, resume or written_resume, changes.keys() & BUDGETS
        if isinstance(written.get("set"), dict) and isinstance(changes.get("set"), dict):
            changes["set"] = written["set"] | changes["set"]
        changes = {name: value for name, value in written.items() if not (budgeted and name in BUDGETS)} | changes
    changes = _with_absolute_paths(changes)
    changes |= {name: as_text(changes[name], name) for name in EPISODE_LISTS if name in changes}
    folder = None if out is None else RunFolder(Path(out).expanduser())
    fingerprint = None
    if has_begun(folder, resume, bool(changes.keys() & {"data", "preset", *BUDGETS})) and folder:
        stored, fingerprint = folder.read_settings(Settings, "train")
        changes = vars(resumed_settings(stored, changes, FREE_ON_RESUME))
    settings = Choices(changes).settings()
    if settings.tensorboard:
        require("tensorboard", "tensorboard")

    group = ProcessGroup.join(settings.device)
    with torch_state(settings.threads, group.device), _silent_if_following(group), new_decoder() as decoder:
        saved = find_checkpoint(folder.path) if folder and fingerprint else None
        learner, task = prepare(changes, group, saved, decoder if group.size == 1 else None)
        folder = folder or RunFolder(numbered_folder(Path("runs"), learner.settings.preset))
        # An older run stored only the first part.
        if fingerprint not in (None, learner.data.fingerprint, learner.data.fingerprint.partition("-")[0]):
            raise DataError(
                f"{', '.join(settings.data)} is not the data that the run in {folder.path} began with. "
                "Point --data at the original, or start a new run."
            )
        mark = zlib.crc32(learner.data.fingerprint.encode())
        group.require_same(mark, "their data", "Give every machine the same dataset.")
        with folder.locked() if group.leads else nullcontext():
            if group.leads:
                if fingerprint is None:
                    require_unused(folder.path)  # Again: another run may have taken it while the data was loading.
                folder.write_settings(learner.settings, "train", learner.data.fingerprint)
                folder.write_pictures(learner.pictures)
            with closing(ImitationLoop(learner, task, folder, started)) as loop:
                loop.metrics.on_metrics = on_metrics
                return loop.run(progress=progress)


def _with_absolute_paths(changes: dict[str, Any]) -> dict[str, Any]:
    """So that the run resumes from any folder. Names of bundled or hosted things stay names."""

    def absolute(path: object, is_name: Callable[[str], bool]) -> object:
        if not isinstance(path, str | os.PathLike) or (isinstance(path, str) and (not path.strip() or is_name(path))):
            return path
        return str(Path(path).expanduser().absolute())

    rules = {"init": is_named_policy, "encoder_weights": is_hub_model}
    changes = changes | {name: absolute(changes[name], rule) for name, rule in rules.items() if name in changes}
    if "data" in changes:
        paths = changes["data"] if isinstance(changes["data"], list | tuple) else [changes["data"]]
        changes["data"] = [absolute_data(path) if isinstance(path, str | os.PathLike) else path for path in paths]
    return changes


@contextmanager
def _silent_if_following(group: ProcessGroup) -> Iterator[None]:
    logger = logging.getLogger("diffusion_policy")
    level = logger.level
    logger.setLevel(level if group.leads else logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
