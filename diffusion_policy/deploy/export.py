"""A whole policy as one ONNX graph: raw observations and noise in, raw actions out."""

import copy
import logging
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.configs import SamplerName
from diffusion_policy.deploy.export_check import ROWS, largest_error, sample_history
from diffusion_policy.errors import SettingsError
from diffusion_policy.extras import require
from diffusion_policy.policy.torch_policy import TorchPolicy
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
from diffusion_policy.spec import COMMITTED
from diffusion_policy.storage import make_folder, require_unused, require_writable, write_bytes, write_json
from diffusion_policy.tasks.loading import load_torch

log = logging.getLogger(__name__)

OPSET = 18
MOST_WEIGHT_BYTES = 2 * 10**9
"""One ONNX file holds no more."""
MOST_SAMPLING_STEPS = 100


@dataclass(frozen=True)
class Export:
    policy: OnnxPolicy = field(repr=False)
    out: Path
    error: float
    """The largest difference from torch in the check, as a share of the action range."""


class _Whole(nn.Module):
    def __init__(self, policy: TorchPolicy) -> None:
        super().__init__()
        self.network, self.sampler, self.spec = policy.network, policy.sample, policy.spec
        self.names = [*self.spec.observations, *[COMMITTED] * bool(self.spec.prefix_steps)]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        """From the observations, any committed actions, the noise and any memory, to the actions and any memory."""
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
    if sum(value.nbytes for value in source.network.state_dict().values()) > MOST_WEIGHT_BYTES:
        raise SettingsError("The weights take over 2 GB, which one ONNX file cannot hold. Use `serve` instead.")
    if source.sampling_steps > MOST_SAMPLING_STEPS:
        raise SettingsError(
            f"The graph holds every sampling step. Use --sampling-steps {MOST_SAMPLING_STEPS} or fewer."
        )
    if source.sampling_steps > 20:
        log.info("The graph holds all %d sampling steps, so this takes minutes.", source.sampling_steps)

    history = sample_history(source)
    noise_shape = source.network.noise_shape(source.sample)
    # Two rows: with one, torch would take the batch for a constant.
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
    batch, recurrent = torch.export.Dim("batch"), bool(policy.spec.memory_size)
    inputs = inputs + [torch.zeros(2, policy.spec.memory_size)] * recurrent
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            whole := _Whole(policy).eval(),
            (inputs,),
            input_names=[*map(input_name, whole.names), NOISE] + [MEMORY] * recurrent,
            output_names=[ACTIONS] + [NEXT_MEMORY] * recurrent,
            dynamic_shapes=([{0: batch}] * len(inputs),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    if steps := policy.spec.prefix_steps:
        _make_prefix_optional(graph, steps, policy.spec.action_size)
    return model.SerializeToString()


def _make_prefix_optional(graph: Any, steps: int, size: int) -> None:
    """An input with an initializer may be left out. This one is a single row of NaN, which is spread over the batch."""
    from onnx import helper, numpy_helper

    for node in graph.node:
        node.input[:] = [f"{PREFIX}/rows" if name == PREFIX else name for name in node.input]
    next(each for each in graph.input if each.name == PREFIX).type.tensor_type.shape.dim[0].dim_param = "rows"
    defaults = {PREFIX: np.full((1, steps, size), np.nan, np.float32), f"{PREFIX}/sides": np.array([steps, size])}
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in defaults.items())
    spreading = [
        helper.make_node("Shape", [NOISE], [f"{PREFIX}/batch"], end=1),
        helper.make_node("Concat", [f"{PREFIX}/batch", f"{PREFIX}/sides"], [f"{PREFIX}/shape"], axis=0),
        helper.make_node("Expand", [PREFIX, f"{PREFIX}/shape"], [f"{PREFIX}/rows"]),
    ]
    for place, node in enumerate(spreading):
        graph.node.insert(place, node)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on torchvision, and on its own deprecations."""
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
