"""Exporting a policy as one ONNX graph, from raw observations and noise to raw actions."""

import copy
import logging
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.configs import SamplerName
from diffusion_policy.encoders.vector import Vector
from diffusion_policy.errors import OutputError, SettingsError, UserError, require
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.seeds import SELECTION_SEEDS
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime.observations import Arrays, conform
from diffusion_policy.runtime.onnx_policy import (
    ACTIONS,
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    GRAPH_FILE,
    MEMORY,
    NEXT_MEMORY,
    NOISE,
    PREFIX,
    OnnxPolicy,
    input_name,
)
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import COMMITTED, Spec
from diffusion_policy.storage import make_folder, require_unused, require_writable, write_bytes, write_json
from diffusion_policy.tasks.loading import load_torch
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)

OPSET = 18
MAX_WEIGHT_BYTES = 2 * 10**9
"""The maximum size of the weights in one ONNX file."""
MAX_SAMPLING_STEPS = 100
ROWS, TOLERANCE = 16, 1e-3
"""The graph is checked on this many histories, and may differ from torch by this fraction of the action range."""


@dataclass(frozen=True)
class Export:
    policy: OnnxPolicy = field(repr=False)
    out: Path
    error: float
    """The largest difference from torch in the check, as a fraction of the action range."""


class _FlatPolicy(nn.Module):
    def __init__(self, policy: TorchPolicy) -> None:
        super().__init__()
        self.network, self.sampler, self.spec = policy.network, policy.sample, policy.spec
        self.names = [*self.spec.observations, *[COMMITTED] * bool(self.spec.prefix_steps)]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        """Map the observations, any committed actions, the noise and any memory to the actions and any memory."""
        count = len(self.names)
        history = dict(zip(self.names, inputs[:count], strict=True))
        actions, memory = self.network(history, inputs[count], self.sampler, *inputs[count + 1 :])
        return [actions[:, self.spec.executed.start :], *([] if memory is None else [memory])]


def export(
    policy: TorchPolicy | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    sampler: SamplerName | None = None,
    sampling_steps: int | None = None,
) -> Export:
    """Write `policy.onnx` and `policy.json` into `out`, a new or empty folder, if the graph agrees with torch."""
    folder = Path(out).expanduser()
    require_unused(folder)
    require_writable(folder)
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "onnx")
    source = load_torch(policy, device="cpu").with_sampler(sampler, sampling_steps)
    source = TorchPolicy(copy.deepcopy(source.network).cpu(), source.sampler, source.sampling_steps)
    if sum(value.nbytes for value in source.network.state_dict().values()) > MAX_WEIGHT_BYTES:
        raise SettingsError("The weights take over 2 GB, which one ONNX file cannot hold. Use `serve` instead.")
    if source.sampling_steps > MAX_SAMPLING_STEPS:
        raise SettingsError(f"The graph holds every sampling step. Use --sampling-steps {MAX_SAMPLING_STEPS} or fewer.")
    if source.sampling_steps > 20:
        log.info("The graph holds all %d sampling steps, so this takes minutes.", source.sampling_steps)

    history = sample_history(source)
    noise_shape = source.network.noise_shape(source.sample)
    # Trace with a batch of two: torch would treat a batch size of one as a constant.
    committed = np.ones((ROWS, 1, source.spec.action_size)) if source.spec.prefix_steps else None
    inputs = [torch.tensor(values[:2]) for values in source.inputs(history, committed).values()]
    graph = _graph(source, [*inputs, torch.zeros(2, *noise_shape)])
    description = {
        "format_version": FORMAT_VERSION,
        "spec": source.spec.to_plain(),
        "noise_shape": noise_shape,
        "graph_crc32": zlib.crc32(graph),
        "about": source.about | {"backend": "onnxruntime"},
    }
    if instructions := source.instructions:
        description |= {"embeddings": instructions.embeddings.tolist(), "text_model": instructions.model}
    exported = OnnxPolicy(graph, description)
    error = largest_error(source, exported, history)
    make_folder(folder)
    write_bytes(folder / GRAPH_FILE, graph)
    write_json(folder / DESCRIPTION_FILE, description | {"error_against_torch": error})
    return Export(exported, folder, error)


def _graph(policy: TorchPolicy, inputs: list[Tensor]) -> bytes:
    from onnxscript.optimizer import optimize_ir

    batch, recurrent = torch.export.Dim("batch"), bool(policy.spec.memory_size)
    inputs = inputs + [torch.zeros(2, policy.spec.memory_size)] * recurrent
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            flat := _FlatPolicy(policy).eval(),
            (inputs,),
            input_names=[*map(input_name, flat.names), NOISE] + [MEMORY] * recurrent,
            output_names=[ACTIONS] + [NEXT_MEMORY] * recurrent,
            dynamic_shapes=([{0: batch}] * len(inputs),),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        optimize_ir(program.model, num_iterations=1)  # The default second pass takes seconds, and changes little.
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    if steps := policy.spec.prefix_steps:
        _make_prefix_optional(graph, steps, policy.spec.action_size)
    return model.SerializeToString()


def _make_prefix_optional(graph: Any, steps: int, size: int) -> None:
    """Let callers leave out the committed actions, by giving that input a default: one row of NaN, broadcast."""
    from onnx import helper, numpy_helper

    for node in graph.node:
        node.input[:] = [f"{PREFIX}/rows" if name == PREFIX else name for name in node.input]
    next(each for each in graph.input if each.name == PREFIX).type.tensor_type.shape.dim[0].dim_param = "rows"
    defaults = {PREFIX: np.full((1, steps, size), np.nan, np.float32), f"{PREFIX}/sides": np.array([steps, size])}
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in defaults.items())
    broadcast = [
        helper.make_node("Shape", [NOISE], [f"{PREFIX}/batch"], end=1),
        helper.make_node("Concat", [f"{PREFIX}/batch", f"{PREFIX}/sides"], [f"{PREFIX}/shape"], axis=0),
        helper.make_node("Expand", [PREFIX, f"{PREFIX}/shape"], [f"{PREFIX}/rows"]),
    ]
    for place, node in enumerate(broadcast):
        graph.node.insert(place, node)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the ONNX exporter, which reports on torchvision and on its own deprecations."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def sample_history(policy: TorchPolicy) -> Arrays:
    """Make `ROWS` observation histories for testing: initial states of the policy's environment, or random values."""
    spec, env = policy.spec, None if policy.config.environment else policy.config.layout_task
    with suppress(UserError):
        seen = _first_observations(task_for_policy(policy, env, None), spec)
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


def _first_observations(task: Task, spec: Spec) -> Arrays:
    """Each feature at the start of `ROWS` episodes, (rows, ...). For a multi-agent team, it is the first agent's."""
    batches = []
    with closing(task.simulator(spec, "reference")) as simulator:
        for first in range(0, ROWS, task.most_side_by_side):
            simulator.reset(seeds := SELECTION_SEEDS[first : min(first + task.most_side_by_side, ROWS)])
            batches.append(simulator.observe(np.arange(len(seeds))))
    seen = {name: np.concatenate([batch[name] for batch in batches]) for name in spec.observations}
    return {name: values[:, 0] for name, values in seen.items()} if simulator.agents > 1 else seen


def _in_motion(history: Arrays) -> Arrays:
    """Perturb the older timesteps of `history` in place, so that a graph that mixes up timesteps fails the check."""
    for values in (each for each in history.values() if each.dtype.kind != "U"):
        other = np.roll(values[:, :-1], 1, 0)
        values[:, :-1] = other if values.dtype == np.uint8 else 0.98 * values[:, :-1] + 0.02 * other
    return history


def _second_plan(policy: Policy, history: Arrays) -> np.ndarray:
    """Predict the chunks to compare, using any recurrent memory and, in every other row, any committed actions."""
    memory = np.zeros((ROWS, policy.spec.memory_size), np.float32)
    if memory.size:
        policy.predict(history, seed=0, memory=memory)
    chunks = policy.predict(history, seed=range(ROWS), full=True, memory=memory.copy())
    if steps := policy.spec.prefix_steps:
        committed = policy.predict(history, seed=1, full=True)[:, : (steps + 1) // 2]
        chunks[::2] = policy.predict(history, seed=range(ROWS), full=True, memory=memory, committed=committed)[::2]
    return chunks


def largest_error(source: TorchPolicy, exported: Policy, history: Arrays) -> float:
    """The largest difference between the two policies' chunks. Raises OutputError if it exceeds `TOLERANCE`.

    The difference is a fraction of the range of the action limits or, without limits, of the sampled actions.
    """
    spec = source.spec
    expected, found = (_second_plan(policy, history) for policy in (source, exported))
    span = np.ptp(expected, (0, 1))
    if spec.action_low and spec.action_high:
        span = np.subtract(spec.action_high, spec.action_low)
    errors = np.sort((np.abs(found - expected) / np.maximum(span, 1e-3 * np.abs(expected).max() + 1e-12)).max((1, 2)))
    # Rounding may make a chooser pick another of two equally valued candidate chunks. One such row is allowed.
    error = float(errors[-2 if source.config.chooser and errors[-1] > TOLERANCE else -1])
    if not error <= TOLERANCE:
        raise OutputError(
            f"The graph differs from torch by {error:.2g} of the action range, so nothing was written. Install the "
            "versions of torch, onnxscript and onnxruntime in constraints.txt, or use `serve` instead."
        )
    return error
