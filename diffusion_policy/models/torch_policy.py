"""A trained network as a policy that takes and returns NumPy arrays."""

import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from diffusion_policy.configs import SamplerName
from diffusion_policy.encoders.instruction import Instruction
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.devices import move
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.network import Network
from diffusion_policy.models.objectives import RecordingSampler, Sampler
from diffusion_policy.runtime.policy import LoadedPolicy, blocks, checked_chunks, memory_for
from diffusion_policy.runtime.predictor import Seed, draw_noise
from diffusion_policy.spec import COMMITTED

log = logging.getLogger(__name__)

MAX_TRACED_STEPS = 10
DATA_FIELDS = ("columns", "action_columns", "layout_task", "task_texts", "trained_on")
"""The config fields that let an export or a server be evaluated on the episodes that training did not see."""
Forward = Callable[[Tensors, Tensor], Tensor]
Act = Callable[[Tensors, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]


class TorchPolicy(LoadedPolicy):
    def __init__(
        self,
        network: Network,
        sampler: SamplerName | None = None,
        sampling_steps: int | None = None,
        folder: Path | None = None,
    ) -> None:
        self.folder = folder
        """The checkpoint that holds these weights, if there is one."""
        self.network = network.eval()
        self.config: PolicyConfig = network.config
        self.spec = self.config.outer_spec
        self.device = next(network.parameters()).device
        self.objective = self.config.objective.sampled(sampler, sampling_steps)
        self.sampler, self.sampling_steps = self.objective.sampler, self.objective.sampling_steps
        self.sample, self._frames = self.objective.make_sampler(), self.config.frames
        self._traces = self.config.traces and self.sampling_steps <= MAX_TRACED_STEPS and self.device.type == "cpu"
        self._traced: dict[bool, Forward] = {}
        """The TorchScript traces made so far, keyed by whether they take committed actions."""
        text_encoders = (module for module in network.modules() if isinstance(module, Instruction))
        self.instructions = next((each.instructions() for each in text_encoders), None)

    def untraced(self) -> Self:
        """Turn tracing off, for a network whose weights go on changing. A trace would keep the old ones."""
        self._traces = False
        return self

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_traced": {}}  # A trace cannot be sent to another process, but it can be made again.

    @property
    def about(self) -> dict[str, Any]:
        config = self.config
        codecs = () if self.spec.agents else config.codecs  # Teams train and run without a codec's feedback.
        return {
            "backend": "torch",
            "environment": msgspec.to_builtins(config.environment),
            "sampler": self.sampler,
            "sampling_steps": self.sampling_steps,
            "after_practice": config.chooser is not None or config.training.get("method") == "practice",
            "training": config.training,
            "usual": config.usual,
            "data": {name: getattr(config, name) for name in DATA_FIELDS},
            "frames_read": max((latest for latest, _ in self._frames.values()), default=0),
            **config.encoder_facts,
            **{name: msgspec.to_builtins(fact) for codec in codecs for name, fact in codec.facts().items()},
        }

    def with_sampler(self, sampler: SamplerName | None = None, sampling_steps: int | None = None) -> "TorchPolicy":
        if sampling_steps is None and sampler in (None, self.sampler):
            return self
        return TorchPolicy(self.network, sampler or self.sampler, sampling_steps, self.folder)

    def predict(
        self,
        history: Mapping[str, ArrayLike],
        seed: Seed = None,
        *,
        full: bool = False,
        memory: np.ndarray | None = None,
        committed: ArrayLike | None = None,
    ) -> np.ndarray:
        tensors, spec = self.tensors(history, committed), self.spec
        traced = self._traces and not spec.memory_size and len(next(iter(tensors.values()))) == 1
        if traced and full and spec.prefix_steps and True not in self._traced:
            # Trace the continuation during the first plan. During the second, the robot is already moving.
            empty = torch.full((1, spec.prefix_steps, spec.action_size), torch.nan)
            self._forward(tensors | {COMMITTED: empty}, self._noise(0, 1), None)
        return self.in_blocks(tensors, seed, self._forward, full=full, memory=memory)

    def tensors(self, history: Mapping[str, ArrayLike], committed: ArrayLike | None = None) -> Tensors:
        """Check `history`, and convert it to the CPU tensors that the network takes."""
        arrays = self.inputs(history, committed)
        arrays.update({name: arrays[name][:, -latest:] for name, (latest, _) in self._frames.items()})
        # The copy also serves views that torch cannot wrap: read-only ones, and reversed ones such as BGR[..., ::-1].
        return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}

    def predict_tensors(self, history: Tensors, seed: Seed, *, full: bool = False) -> np.ndarray:
        """Predict like `predict`, but from tensors and without input checks. Training passes already resized frames."""
        return self.in_blocks(history, seed, self._forward, full=full)

    def in_blocks(
        self, history: Tensors, seed: Seed, act: Act, *, full: bool = False, memory: np.ndarray | None = None
    ) -> np.ndarray:
        """Run `act(history, noise, memory)` on sub-batches of bounded size, and return the checked action chunks."""
        spec, batch = self.spec, len(next(iter(history.values())))
        noise, memory = self._noise(seed, batch), memory_for(spec, batch, memory)
        chunks = np.empty((batch, spec.full_horizon, spec.action_size), np.float32)
        for rows in blocks(spec, batch):
            tensors = {name: move(values[rows], self.device) for name, values in history.items()}
            block_memory = torch.tensor(memory[rows], device=self.device) if spec.memory_size else None
            actions, next_memory = act(tensors, noise[rows], block_memory)
            chunks[rows] = actions.cpu().numpy()[:, spec.executed.start :]
            if next_memory is not None:
                memory[rows] = next_memory.cpu().numpy()
        return checked_chunks(spec, chunks, full=full)

    def denoising_path(self, history: Mapping[str, ArrayLike], seed: Seed = None) -> np.ndarray:
        if self.config.chooser:
            raise SettingsError("This policy picks among several samples. Use the policy that it was improved from.")
        tensors = {name: move(values, self.device) for name, values in self.tensors(history).items()}
        with torch.inference_mode():
            noise = self._noise(seed, len(next(iter(tensors.values()))))
            return self.network(tensors, noise, RecordingSampler(self.sample))[0].cpu().numpy()

    def condition(self, history: Mapping[str, ArrayLike]) -> np.ndarray:
        with torch.inference_mode():
            tensors = {name: move(values, self.device) for name, values in self.tensors(history).items()}
            return self.network.condition(tensors).cpu().numpy()

    def _forward(self, history: Tensors, noise: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        single = self._traces and memory is None and len(noise) == 1
        if single and (COMMITTED in history) not in self._traced:
            self._traced[COMMITTED in history] = _trace(self.network, self.sample, history, noise)
        with torch.inference_mode():
            if single:
                return self._traced[COMMITTED in history](history, noise), None
            return self.network(history, noise, self.sample, memory)

    def _noise(self, seed: Seed, batch: int) -> Tensor:
        return move(torch.from_numpy(draw_noise(seed, batch, self.network.noise_shape(self.sample))), self.device)


class _Sampled(nn.Module):
    def __init__(self, network: Network, sampler: Sampler) -> None:
        super().__init__()
        self.network, self.sampler = network, sampler

    def forward(self, history: Tensors, noise: Tensor) -> Tensor:
        return self.network(history, noise, self.sampler)[0]


def _trace(network: Network, sampler: Sampler, history: Tensors, noise: Tensor) -> Forward:
    """Trace the network for inputs shaped like these, with its weights as they are now.

    At batch 1 most of the time goes on dispatch. A TorchScript trace removes that in a fraction of a second, where
    `torch.compile` needs a C++ compiler. torch has deprecated tracing, so where it fails the network stays eager.
    """
    eager = _Sampled(network, sampler).eval()
    try:
        with warnings.catch_warnings(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            warnings.simplefilter("ignore")  # torch warns of the deprecation, and that shapes become constants.
            frozen = torch.jit.freeze(torch.jit.trace(eager, (history, noise), check_trace=False))
    except (AttributeError, RuntimeError) as error:
        log.debug("The network cannot be traced, so it runs eagerly: %s", error)
        return eager

    def forward(history: Tensors, noise: Tensor) -> Tensor:
        # The optimising executor would stall the second and third calls, and change their last bits.
        with torch.jit.optimized_execution(False):
            return frozen(history, noise)

    return forward
