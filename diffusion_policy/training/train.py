"""`train`, and the loop of an imitation run."""

import logging
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from diffusion_policy.datasets.subset import as_text
from diffusion_policy.errors import DataError, require
from diffusion_policy.models.checkpoint import find_checkpoint, save_checkpoint
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime.alarm.statistics import TrainingStatistics
from diffusion_policy.storage import numbered_folder, require_unused
from diffusion_policy.tasks.gym_task import import_env_module
from diffusion_policy.tasks.loading import is_named_policy
from diffusion_policy.tasks.named_data import absolute_data
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.alarm import observation_statistics, plan_statistics
from diffusion_policy.training.frames import new_decoder
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.metrics import IMITATION_PANELS, OnMetrics, held_out_errors, quick_to_sample
from diffusion_policy.training.optimizers import learning_rate
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.pretrained import is_hub_model
from diffusion_policy.training.recipes.presets import Choices
from diffusion_policy.training.recipes.settings import BUDGETS, EPISODE_LISTS, Settings, read_settings_file
from diffusion_policy.training.run import Run, RunLoop, deferred_interrupts, torch_state
from diffusion_policy.training.run_folder import RunFolder, has_begun, resumed_settings
from diffusion_policy.training.setup import prepare

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
_FREE_ON_RESUME = ("data", "frames_in_memory_gb")
"""Settings that a resumed run may change. The data is checked by its content, wherever it now lies."""


class ImitationLoop(RunLoop):
    label, log_every, shown = "Training", 50, ("loss", "score")

    def __init__(self, learner: Learner, task: Task | None, folder: RunFolder, started: float) -> None:
        self.learner, settings = learner, learner.settings
        steps = math.ceil(len(learner.data.training) / settings.batch_size) * (settings.epochs or math.inf)
        super().__init__(learner, settings, task, folder, started, steps)
        losses = {"loss": "denoising"} | {f"{each.name}_loss": each.name for each in learner.auxiliaries}
        self.panels = {"Training loss": losses, **IMITATION_PANELS}
        self._rate, self._began, self._waits = 0.0, time.monotonic(), False

    def run(self, *, progress: bool) -> Run:
        position, group = self.position, self.learner.group
        group.require_same(position.step, "how far the run has come", "Give every machine the same run folder.")
        if not group.leads:  # Other ranks update whenever rank 0 does, at its fraction of the budget.
            with deferred_interrupts():
                while (order := group.broadcast(False, 0))[0]:
                    self._update_at(order[1])
                    position.step += 1
            return Run(self.policy(), self.folder.path, position.step, self.metrics.records)
        try:
            if not position.finished:
                if self.rollouts:
                    self.rollouts.warm_up(self.learner.data.spec)
                if not self.budget.allows_loading():
                    with self.budget.paused():
                        self._finish_decoding()
                self.spend(progress=progress)
        except KeyboardInterrupt:
            group.broadcast(False, 0)
            raise
        group.broadcast(False, 0)
        return self.finish()

    def update(self, spent: float) -> dict[str, Tensor]:
        data = self.learner.data
        if data.decoding and data.decoder:
            data.decoder.raise_any_error()
            if not data.decoder.rows_left:
                self._finish_decoding()
            elif not self.budget.allows_loading():  # The rest of the budget is for training alone.
                if not self._waits:
                    log.warning("Training waits for the rest of the videos. That does not count against --minutes.")
                self._waits = True
                with self.budget.paused():
                    if not data.decoder.decode_segment():  # One at a time, so that Ctrl-C is noticed.
                        self._finish_decoding()
                return {}
        self.learner.group.broadcast(True, spent)
        return self._update_at(spent)

    def _finish_decoding(self) -> None:
        data, network = self.learner.data, self.learner.ema.network
        if data.decoding:
            data.finish_decoding()
            if not network.config.usual:
                network.config = replace(network.config, usual=observation_statistics(data).to_plain())

    def _update_at(self, spent: float) -> dict[str, Tensor]:
        self._rate = learning_rate(self.learner.settings, self.position.step, spent)
        return self.learner.update(self.position.step, self._rate, spent)

    def policy(self) -> TorchPolicy:
        return TorchPolicy(self.learner.ema.network, folder=self.folder.checkpoint)

    def figures(self) -> dict[str, Any]:
        data = self.learner.data
        waiting = {"data_wait_share": data.waited_s / (time.monotonic() - self._began)} if data.streams else {}
        return {"learning_rate": self._rate, **waiting}

    def validate(self) -> tuple[TorchPolicy, dict[str, Any]]:
        self._finish_decoding()
        policy, network = quick_to_sample(self.policy()), self.learner.ema.network
        if stored := network.config.usual:
            statistics = replace(
                TrainingStatistics.from_plain(stored), plans=plan_statistics(policy, self.learner.data)
            )
            network.config = replace(network.config, usual=statistics.to_plain())
        if self.learner.settings.keep_checkpoints:
            done = {"updates": self.position.step, "minutes": round(self.budget.elapsed_s() / 60, 2)}
            network.config = replace(network.config, training=network.config.training | done)
            save_checkpoint(self.folder.kept_checkpoints / str(self.position.step), network)
        return policy, held_out_errors(policy, self.learner.data, self.learner.settings.holdout_windows)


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
    import_env_module(changes.get("env"))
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
    given: list[str] | None = sorted(changes)
    if has_begun(folder, resume, bool(changes.keys() & {"data", "preset", *BUDGETS})) and folder:
        stored, fingerprint = folder.read_settings(Settings, "train")
        changes = vars(resumed_settings(stored, changes, _FREE_ON_RESUME))
        # Before the first save the parts are chosen again, and the recipe must not take its own choices for the user's.
        if (given := folder.given_names()) and not find_checkpoint(folder.path):
            changes = {name: value for name, value in changes.items() if name in (*given, *_FREE_ON_RESUME)}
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
        checksum = zlib.crc32(learner.data.fingerprint.encode())
        group.require_same(checksum, "their data", "Give every machine the same dataset.")
        with folder.locked() if group.leads else nullcontext():
            if group.leads:
                if fingerprint is None:
                    require_unused(folder.path)  # Again: another run may have taken it while the data was loading.
                folder.write_settings(learner.settings, "train", learner.data.fingerprint, given)
                folder.write_pictures(learner.pictures)
            with closing(ImitationLoop(learner, task, folder, started)) as loop:
                loop.metrics.on_metrics = on_metrics
                return loop.run(progress=progress)


def _with_absolute_paths(changes: dict[str, Any]) -> dict[str, Any]:
    """Make paths absolute, so that the run resumes from any folder. Names of bundled or hosted things stay names."""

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
