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

import torch
from torch import Tensor, nn

from diffusion_policy.configs import SamplerName
from diffusion_policy.deploy.export_check import largest_error, sample_history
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
    OnnxPolicy,
    input_name,
)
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

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        """From the observations, the noise and any memory, to the actions and any memory."""
        count = len(self.spec.observations)
        history = dict(zip(self.spec.observations, inputs[:count], strict=True))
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
    inputs = [torch.tensor(values[:2]) for values in source.inputs(history).values()]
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
            _Whole(policy).eval(),
            (inputs,),
            input_names=[*map(input_name, policy.spec.observations), NOISE] + [MEMORY] * recurrent,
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
    return model.SerializeToString()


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
