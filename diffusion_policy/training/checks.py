"""Measuring the policy while it trains: on held-out windows, and in rollouts on selection seeds."""

import logging
from typing import Any

import numpy as np
import torch

from diffusion_policy.encoders.base import Auxiliary
from diffusion_policy.evaluation.result import summarise
from diffusion_policy.evaluation.rollout import Episode, roll_out
from diffusion_policy.evaluation.seeds import SELECTION_SEEDS
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.rotations import aligned
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.simulator import Simulator
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.batches.data import TrainingData
from diffusion_policy.transforms.base import ACTIONS

log = logging.getLogger(__name__)

QUICK_SAMPLING_STEPS = 10


def quick_to_sample(policy: TorchPolicy) -> TorchPolicy:
    """Checks with DDPM's hundred steps would take a good part of the budget."""
    if policy.sampling_steps <= QUICK_SAMPLING_STEPS:
        return policy
    return policy.with_sampler("ddim" if policy.sampler == "ddpm" else policy.sampler, QUICK_SAMPLING_STEPS)


def held_out_errors(policy: TorchPolicy, data: TrainingData, most_windows: int) -> dict[str, Any]:
    """The mean absolute error of the executed actions, in their own units.

    With cameras, also the error when each window gets another's images. If that is no higher, the policy ignores them.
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
    """One simulator serves all of a run's checks, since environments can be slow to make."""

    def __init__(self, task: Task, episodes: int) -> None:
        self._task, self._seeds = task, SELECTION_SEEDS[:episodes]
        self._simulator: Simulator | None = None

    def warm_up(self, spec: Spec) -> None:
        """A simulator may compile when it is first used, which would take the first check's whole allowance."""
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
