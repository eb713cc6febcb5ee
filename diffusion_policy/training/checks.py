"""Measuring the policy while it trains: on held-out windows, and in rollouts on selection seeds."""

import logging
from typing import Any

import numpy as np
import torch

from diffusion_policy.evaluation.result import summarise
from diffusion_policy.evaluation.rollout import roll_out
from diffusion_policy.evaluation.seeds import SELECTION_SEEDS
from diffusion_policy.policy.observers import Tensors
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.data import TrainingData

log = logging.getLogger(__name__)

QUICK_SAMPLING_STEPS = 10


def quick_to_sample(policy: TorchPolicy) -> TorchPolicy:
    """Checks with DDPM's hundred steps would take a good part of the budget."""
    if policy.sampling_steps <= QUICK_SAMPLING_STEPS:
        return policy
    return policy.with_sampler("euler" if policy.sampler == "euler" else "ddim", QUICK_SAMPLING_STEPS)


def held_out_errors(policy: TorchPolicy, data: TrainingData, most_windows: int) -> dict[str, float]:
    """The mean absolute error of the executed actions, in their own units.

    With cameras, also the error when each window gets another's images. If that is no higher, the policy ignores them.
    """
    if not len(data.held_out):
        return {}
    windows = data.held_out[torch.from_numpy(np.random.default_rng(0).permutation(len(data.held_out))[:most_windows])]
    spec, network = policy.spec, policy.network
    history, actions = data.gather(windows)
    recorded = actions[:, spec.executed].cpu().numpy()

    def error(shown: Tensors) -> float:
        predicted = network.action_scaler.aligned(policy.predict_tensors(shown, seed=0), recorded)
        return float(np.abs(predicted - recorded).mean())

    errors = {"action_error": error(history)}
    if (locator := network.locator) and data.poses is not None:
        poses = data.take(data.poses, windows[:, spec.obs_horizon - 1])
        errors["locator_error"] = locator.error(history[spec.images[0]][:, -1], poses)
    if spec.images:
        errors["action_error_shuffled_images"] = error(
            history | {name: history[name].roll(1, 0) for name in spec.images}
        )
    return errors


def warm_up(task: Task, spec: Spec) -> None:
    """A simulator may compile when it is first used, which would take the first check's whole allowance."""
    simulator, row = task.simulator(spec, None), np.zeros(1, np.int64)
    simulator.reset(SELECTION_SEEDS[:1])
    simulator.observe(row)
    simulator.step(row, np.zeros((1, spec.action_size), np.float32))
    simulator.close()


def selection_rollouts(policy: TorchPolicy, task: Task, episodes: int, deadline: float) -> dict[str, Any]:
    simulator = task.simulator(policy.spec, None)
    try:
        rollouts = roll_out(
            policy, simulator, SELECTION_SEEDS[:episodes], task.max_steps, min(128, task.most_side_by_side), deadline
        )
        result = summarise([rollout.episode for rollout in rollouts], {})
    except TimeoutError:
        log.info("The rollouts did not fit in the time budget. Use fewer --rollouts or more --minutes.")
        return {}
    finally:
        simulator.close()
    names = ("score", "score_interval", "success_rate", "success_interval", "mean_length", "mean_total_reward")
    return {"episodes": episodes, **{name: getattr(result, name) for name in names}}


def describe(record: dict) -> str:
    """A check's figures as a phrase for the log."""
    parts = []
    if "action_error" in record:
        parts.append(f"held-out action error {record['action_error']:.3g}")
    if "action_error_shuffled_images" in record:
        parts[0] += f" ({record['action_error_shuffled_images']:.3g} with shuffled images)"
    if "locator_error" in record:
        parts.append(f"locator error {record['locator_error']:.3g}")
    if "score" in record:
        parts.append(
            "score {:.3f} ({:.2f} to {:.2f}) and success {:.0%} ({:.0%} to {:.0%}) on {} selection seeds".format(
                record["score"],
                *record["score_interval"],
                record["success_rate"],
                *record["success_interval"],
                record["episodes"],
            )
        )
    return ", ".join(parts)
