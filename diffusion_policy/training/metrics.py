"""A run's metrics: their log, their plot, and the checks on held-out windows and in rollouts that measure them."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.encoders.base import Auxiliary
from diffusion_policy.evaluation.result import summarise
from diffusion_policy.evaluation.rollout import Episode, roll_out
from diffusion_policy.evaluation.seeds import SELECTION_SEEDS
from diffusion_policy.models.augmentation import ACTIONS
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime.rotations import aligned
from diffusion_policy.spec import Spec
from diffusion_policy.storage import atomic_file
from diffusion_policy.tasks.simulator import Simulator
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.data import TrainingData

log = logging.getLogger(__name__)


OnMetrics = Callable[[dict[str, Any]], object]
"""A callback that gets `step`, `elapsed_s` and the new metrics. It is called again for a step that has a check."""
Panels = dict[str, dict[str, str]]
"""For each panel's title, the metrics that it shows, each with its label."""
IMITATION_PANELS = {
    "Held-out action error": {"action_error": "as recorded", "action_error_shuffled_images": "images shuffled"},
    "Rollouts on selection seeds, with 95% intervals": {"score": "score", "success_rate": "success"},
}
_PLOT_COLUMNS = 3
_INTERVALS = {"score": "score_interval", "success_rate": "success_interval"}
QUICK_SAMPLING_STEPS = 10


class MetricsLog:
    """Keeps one record of metrics per logged update, and optionally passes them to TensorBoard and a callback."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self.records = records
        self.latest = {key: value for record in records for key, value in record.items()}
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self._tensorboard: Any = None
        self.on_metrics: OnMetrics | None = None

    def open_tensorboard(self, run_folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purge events that a killed run logged after its last save, since those updates are repeated.
        self._tensorboard = SummaryWriter(run_folder / "tensorboard", purge_step=steps_done + 1)

    def record(self, step: int, elapsed_s: float, figures: Mapping[str, Any]) -> None:
        if not self.records or self.records[-1]["step"] != step:
            self.records.append({"step": step})
        self.records[-1] |= (news := {"step": step, "elapsed_s": round(elapsed_s, 2), **figures})
        self.latest |= figures
        for name, value in figures.items():
            if self._tensorboard and isinstance(value, float):
                self._tensorboard.add_scalar(name, value, step)
                self._tensorboard.flush()
        if self.on_metrics:
            self.on_metrics(deepcopy(news))

    def add_losses(self, losses: Mapping[str, Tensor]) -> None:
        """Collect one update's losses. They stay on their device until they are taken."""
        for name, loss in losses.items():
            self._losses[name].append(loss)

    def take_losses(self) -> dict[str, Tensor]:
        """The mean of each loss since the previous call."""
        return {name: torch.stack(self._losses.pop(name)).mean() for name in list(self._losses)}

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()


def practice_panels(*, by_success: bool, critic: bool) -> Panels:
    """Return a practice run's plot panels. With success as the reward, the environment's may fall and is left out."""
    rewards = {"practice_total_reward": "in practice", "mean_total_reward": "on selection seeds"}
    return {
        "Success": {"practice_success": "in practice, exploring", "success_rate": "on selection seeds, 95% interval"},
        "Episode length, in steps": {"practice_length": "in practice", "mean_length": "on selection seeds"},
        "The environment's total reward": {} if by_success else rewards,
        "Value loss" if critic else "Training loss": {"loss": "squared error" if critic else "denoising"},
        "Predicted value": {"value": "mean over a batch"},
        "Policy lag, in updates": {"policy_lag": "from sending weights to getting episodes"},
    }


def plot_curves(records: list[dict[str, Any]], path: Path, wanted: Panels) -> None:
    present = {key for record in records for key, value in record.items() if value}
    panels = {title: series for title, series in wanted.items() if present & series.keys()}
    if not panels:
        return
    from matplotlib.figure import Figure  # Only now: its import would hold up the first update.

    rows, columns = math.ceil(len(panels) / _PLOT_COLUMNS), min(len(panels), _PLOT_COLUMNS)
    figure = Figure(figsize=(4.6 * columns, 3.6 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, squeeze=False)
    for spare in grid.flat[len(panels) :]:
        spare.remove()
    for axes, (title, series) in zip(grid.flat, panels.items(), strict=False):
        for key, label in series.items():
            if points := [record for record in records if key in record]:
                steps = [point["step"] for point in points]
                axes.plot(steps, [point[key] for point in points], "o-" if len(points) < 20 else "-", label=label)
                if key in _INTERVALS:
                    low, high = zip(*(point[_INTERVALS[key]] for point in points), strict=True)
                    axes.vlines(steps, low, high, color=axes.lines[-1].get_color(), alpha=0.5)
        if "loss" in series:
            axes.set_yscale("log")
        else:
            values = [record[key] for record in records for key in series if key in record]
            axes.set_ylim(min(0, 1.1 * min(values)), 1.05 * max(*values, "success_rate" in series, 1e-9))
        axes.set(title=title, xlabel="updates")
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.3)
        axes.legend()
    with atomic_file(path) as partial:
        figure.savefig(partial, format="png", dpi=110)


def quick_to_sample(policy: TorchPolicy) -> TorchPolicy:
    """Return the policy with at most 10 sampling steps, since checks with DDPM's 100 would use much of the budget."""
    if policy.sampling_steps <= QUICK_SAMPLING_STEPS:
        return policy
    return policy.with_sampler("ddim" if policy.sampler == "ddpm" else policy.sampler, QUICK_SAMPLING_STEPS)


def held_out_errors(policy: TorchPolicy, data: TrainingData, most_windows: int) -> dict[str, Any]:
    """The mean absolute error of the executed actions, in their own units.

    With cameras, also the error with images shuffled between windows. If that is no higher, the policy ignores images.
    """
    if not len(data.held_out):
        return {}
    windows = data.held_out[torch.from_numpy(np.random.default_rng(0).permutation(len(data.held_out))[:most_windows])]
    spec, batch = policy.spec, data.batch(windows, data.columns.keys() - {ACTIONS})
    history, recorded = (
        {name: batch.history[name] for name in spec.observations},
        batch.actions[:, spec.executed].cpu().numpy(),
    )

    def gaps(shown: Tensors) -> np.ndarray:
        return np.abs(aligned(spec.action, policy.predict_tensors(shown, seed=0), recorded) - recorded)

    errors: dict[str, Any] = {"action_error": float((found := gaps(history)).mean())}
    if spec.sensors:
        shuffled = {name: history[name].roll(1, 0) for name in spec.sensors}
        errors["action_error_shuffled_images"] = float(gaps(history | shuffled).mean())
    if (tasks := data.tasks_of(windows)) is not None:
        errors["action_error_by_task"] = {
            spec.instructions[n]: float(found[tasks == n].mean()) for n in np.unique(tasks)
        }
    auxiliaries = (module for module in policy.network.modules() if isinstance(module, Auxiliary))
    return errors | {f"{each.name}_error": each.error(batch.history) for each in auxiliaries}


class SelectionRollouts:
    """Plays a run's checks on the selection seeds, all in one simulator, since environments can be slow to make."""

    def __init__(self, task: Task, episodes: int) -> None:
        self._task, self._seeds = task, SELECTION_SEEDS[:episodes]
        self._simulator: Simulator | None = None

    def warm_up(self, spec: Spec) -> None:
        """Step the simulator once. It may compile at its first use, which would take the first check's allowance."""
        self._simulator, row = self._task.simulator(spec, None), np.zeros(1, np.int64)
        self._simulator.reset(self._seeds[:1])
        self._simulator.observe(row)
        self._simulator.step(row, np.zeros((1, spec.action_size), np.float32))

    def play(self, policy: TorchPolicy, deadline: float) -> dict[str, Any]:
        self._simulator = self._simulator or self._task.simulator(policy.spec, None)
        limits = (self._task.max_steps, min(128, self._task.most_side_by_side), deadline)
        try:
            episodes = [each.episode for each in roll_out(policy, self._simulator, self._seeds, *limits)]
        except TimeoutError:
            log.info("The rollouts did not fit in the time budget. Use fewer --rollouts or more --minutes.")
            return {}
        return rollout_figures(episodes, self._task)

    def close(self) -> None:
        if self._simulator:
            self._simulator.close()


def rollout_figures(episodes: list[Episode], task: Task) -> dict[str, Any]:
    result = vars(summarise(episodes, {"success": task.success()}))
    names = ("score", "score_interval", "success_rate", "success_interval", "mean_length", "mean_total_reward")
    return {"episodes": len(episodes), **{name: result[name] for name in names if result[name] is not None}}


def describe(record: dict) -> str:
    """A check's figures as a phrase for the log."""
    parts = [f"held-out {key.replace('_', ' ')} {record[key]:.3g}" for key in record if key.endswith("_error")]
    if "action_error_shuffled_images" in record:
        parts[0] += f" ({record['action_error_shuffled_images']:.3g} with shuffled images)"
    if by_task := record.get("action_error_by_task"):
        worst = max(by_task, key=by_task.get)
        parts.append(f"highest for {worst!r}, {by_task[worst]:.3g}")
    if "score" in record:
        phrase = "score {score:.3f} ({score_interval[0]:.2f} to {score_interval[1]:.2f}) "
        if "success_rate" in record:
            phrase += "and success {success_rate:.0%} ({success_interval[0]:.0%} to {success_interval[1]:.0%}) "
        phrase += "on {episodes} selection seeds, mean length {mean_length:.0f}, total reward {mean_total_reward:.4g}"
        parts.append(phrase.format(**record))
    return ", ".join(parts)
