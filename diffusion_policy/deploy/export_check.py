"""Whether an exported graph does what torch does."""

from contextlib import closing, suppress

import cv2
import numpy as np

from diffusion_policy.encoders.vector import Vector
from diffusion_policy.errors import OutputError, UserError
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.seeds import SELECTION_SEEDS
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.observations import Arrays, conform
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.task import Task

ROWS = 16
TOLERANCE = 1e-3
"""As a share of the action range."""


def sample_history(policy: TorchPolicy) -> Arrays:
    """Starts of the policy's environment or, where there is none, made-up observations of a plausible size."""
    spec, env = policy.spec, None if policy.config.environment else policy.config.layout_task
    with suppress(UserError):
        seen = _starts(task_for_policy(policy, env, None), spec)
        history = {name: values[:, None].repeat(spec.obs_horizon, 1) for name, values in seen.items()}
        return _in_motion(conform(spec, history, history=True))
    random, history, leading = np.random.default_rng(0), {}, (ROWS, spec.obs_horizon)
    scalings = {tuple(each.six_d): each.scaling for each in policy.network.modules() if isinstance(each, Vector)}
    for name in spec.images:
        height, width, _ = spec.observations[name].shape
        blotches = random.integers(0, 256, (ROWS * spec.obs_horizon, 12, 12, 3), np.uint8)
        frames = np.stack([cv2.resize(each, (width, height)) for each in blotches])
        history[name] = frames.reshape(ROWS, spec.obs_horizon, height, width, 3)
    for name in spec.of_kind("depth", "points"):
        feature = spec.observations[name]
        history[name] = (feature.magnitudes or (1,))[0] * random.uniform(0.5, 1.5, (*leading, *feature.shape))
    told_apart = policy.instructions.told_apart() if policy.instructions else []
    for name in spec.of_kind("text"):
        history[name] = random.choice(told_apart or spec.instructions, leading)
    for name in spec.vectors:
        values = random.uniform(-1, 1, (ROWS, 1, *spec.observations[name].shape)).repeat(spec.obs_horizon, 1)
        if (scaling := scalings.get((name,))) and not spec.observations[name].rotations:
            values = scaling.centre.numpy() + scaling.half_range.numpy() * values
        history[name] = values
    return _in_motion(conform(spec, history, history=True))


def _starts(task: Task, spec: Spec) -> Arrays:
    """Name -> (rows, ...). Of a team, what its first agent sees."""
    batches = []
    with closing(task.simulator(spec, "reference")) as simulator:
        for first in range(0, ROWS, task.most_side_by_side):
            simulator.reset(seeds := SELECTION_SEEDS[first : min(first + task.most_side_by_side, ROWS)])
            batches.append(simulator.observe(np.arange(len(seeds))))
    seen = {name: np.concatenate([batch[name] for batch in batches]) for name in spec.observations}
    return {name: values[:, 0] for name, values in seen.items()} if simulator.agents > 1 else seen


def _in_motion(history: Arrays) -> Arrays:
    """Older steps are made to differ from the latest, or a graph that mixed them up would pass."""
    for values in (each for each in history.values() if each.dtype.kind != "U"):
        other = np.roll(values[:, :-1], 1, 0)
        values[:, :-1] = other if values.dtype == np.uint8 else 0.98 * values[:, :-1] + 0.02 * other
    return history


def _second_plan(policy: Policy, history: Arrays) -> np.ndarray:
    """For a recurrent policy, that also checks what it remembered of the first. Half of the rows continue another."""
    memory = np.zeros((ROWS, policy.spec.memory_size), np.float32)
    if memory.size:
        policy.predict(history, seed=0, memory=memory)
    chunks = policy.predict(history, seed=range(ROWS), full=True, memory=memory.copy())
    if steps := policy.spec.prefix_steps:
        committed = policy.predict(history, seed=1, full=True)[:, : (steps + 1) // 2]
        chunks[::2] = policy.predict(history, seed=range(ROWS), full=True, memory=memory, committed=committed)[::2]
    return chunks


def largest_error(source: TorchPolicy, exported: Policy, history: Arrays) -> float:
    """As a share of the action limits or, without those, of how far the sampled actions range."""
    spec = source.spec
    expected, found = (_second_plan(policy, history) for policy in (source, exported))
    span = np.ptp(expected, (0, 1))
    if spec.action_low and spec.action_high:
        span = np.subtract(spec.action_high, spec.action_low)
    errors = np.sort((np.abs(found - expected) / np.maximum(span, 1e-3 * np.abs(expected).max() + 1e-12)).max((1, 2)))
    # Rounding may tip a chooser between two proposals that it values alike. That is allowed in one row.
    error = float(errors[-2 if source.config.chooser and errors[-1] > TOLERANCE else -1])
    if not error <= TOLERANCE:
        raise OutputError(
            f"The graph differs from torch by {error:.2g} of the action range, so nothing was written. Install the "
            "versions of torch, onnxscript and onnxruntime in constraints.txt, or use `serve` instead."
        )
    return error
