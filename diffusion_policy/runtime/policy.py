"""The policy interface, and the checks on `predict` that a checkpoint, an export and a server's client share."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import NonFiniteError, ObservationError, SettingsError
from diffusion_policy.runtime.controller import Controller
from diffusion_policy.runtime.instructions import Instructions
from diffusion_policy.runtime.observations import Arrays, as_numbers, blank_history, conform
from diffusion_policy.runtime.predictor import Predictor, Seed
from diffusion_policy.runtime.rotations import as_recorded
from diffusion_policy.spec import COMMITTED, QUATERNIONS, Feature, Spec

IMAGE_BLOCK_ROWS, VECTOR_BLOCK_ROWS = 64, 1024
NEARLY_ZERO = 0.07


@runtime_checkable
class Policy(Predictor, Protocol):
    """A stateless map from raw observations to raw action chunks."""

    def controller(self, seed: int | None = None, **options: Any) -> Controller:
        """A controller that feeds this policy one observation at a time. `options` are those of `Controller`."""
        return Controller(self, seed, **options)

    def controllers(self, seed: int | None = None, **options: Any) -> dict[str, Controller]:
        """A controller for each agent of a team. They share nothing, so each may run on its own robot."""
        if not self.spec.agents:
            raise SettingsError("This policy is not a team. Use controller(), or train one with improve --algo qmix.")
        if options.get("record") is not None:
            raise SettingsError("A folder holds the trials of one robot. Use controller(agent=N, record=...) for each.")
        return {name: Controller(self, seed, agent=index, **options) for index, name in enumerate(self.spec.agents)}


class LoadedPolicy(Policy):
    """The base class of what `load` returns: a checkpoint, an ONNX export or a server's policy."""

    instructions: Instructions | None = None
    """The embedder of the policy's instructions. A server's client has none, as the server embeds them."""

    def with_sampler(self, sampler: Any = None, sampling_steps: int | None = None) -> "LoadedPolicy":
        """Return a policy with the same weights and another sampler or number of sampling steps."""
        raise SettingsError("An export's or a server's sampler is fixed. Load the checkpoint to sample another way.")

    def denoising_path(self, history: Mapping[str, ArrayLike], seed: Seed = None) -> np.ndarray:
        """The samples of `predict` from noise to actions: (sampling_steps + 1, batch, pred_horizon, action size)."""
        raise SettingsError("An export or a server gives only the final actions. Load the checkpoint for their path.")

    def condition(self, history: Mapping[str, ArrayLike]) -> np.ndarray:
        """The encoded observation (batch, size) that the denoiser is conditioned on, for a critic or an alarm."""
        raise SettingsError("An export or a server gives only actions. Load the checkpoint for its condition.")

    def inputs(self, history: Mapping[str, ArrayLike], committed: ArrayLike | None = None) -> Arrays:
        """Check `history` and convert it to the network's inputs, with each instruction replaced by its embedding."""
        arrays = conform(self.spec, history, history=True)
        if self.instructions:
            arrays |= {name: self.instructions.embed(arrays[name]) for name in self.spec.of_kind("text")}
        if committed is not None:
            actions = checked_prefix(self.spec, len(next(iter(arrays.values()))), committed)
            spare = self.spec.prefix_steps - actions.shape[1]
            arrays[COMMITTED] = np.pad(actions, [(0, 0), (0, spare), (0, 0)], constant_values=np.nan)
        return arrays

    def close(self) -> None:
        """End any connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def about(policy: Policy) -> dict[str, Any]:
    """A policy's JSON metadata, such as its `environment`, `sampler` and `training`. Empty if it has none."""
    return getattr(policy, "about", {})


def blocks(spec: Spec, batch: int) -> Iterator[slice]:
    """Split a batch into slices, so that memory stays bounded and, on a CPU, the activations stay in cache."""
    size = IMAGE_BLOCK_ROWS if spec.sensors else VECTOR_BLOCK_ROWS
    return (slice(start, start + size) for start in range(0, batch, size))


def memory_for(spec: Spec, batch: int, memory: np.ndarray | None) -> np.ndarray:
    """Check a recurrent policy's `memory` (batch, memory_size), which is updated in place. None gives zeros."""
    shape = (batch, spec.memory_size)
    if memory is None:
        return np.zeros(shape, np.float32)
    fits = isinstance(memory, np.ndarray) and (memory.shape, memory.dtype) == (shape, np.float32)
    if not (fits and memory.flags.writeable and np.isfinite(memory).all()):
        raise ObservationError(
            f"The memory must be a writable, finite float32 array of shape {shape}. Start with zeros."
        )
    return memory


def checked_prefix(spec: Spec, batch: int, committed: ArrayLike) -> np.ndarray:
    """Check the committed actions, and return them as float32 (batch, steps, action size)."""
    if not spec.prefix_steps:
        raise SettingsError(
            "This policy was not trained to continue from committed actions. Leave them out, or fine-tune it with "
            "train --init."
        )
    actions = as_numbers("committed", committed).astype(np.float32)
    fits = actions.ndim == 3 and actions.shape[::2] == (batch, spec.action_size)
    if not (fits and actions.shape[1] <= spec.prefix_steps and np.isfinite(actions).all()):
        raise ObservationError(
            f"The committed actions have shape {actions.shape}. Give finite ones, as ({batch}, steps, "
            f"{spec.action_size}) with at most {spec.prefix_steps} steps."
        )
    return actions


def _with_sign_keeping_quaternions(action: Feature) -> Feature:
    """Copy `action`, keeping only the quaternions that must have their recorded sign and not the usual w >= 0.

    A quaternion is kept if an entry stays near zero, as is always so for four numbers that only look like one.
    """
    if not (action.rotations and action.low and action.high):
        return action
    sizes = np.abs([action.low, action.high]).max(0)
    doubtful = (
        each for each in action.rotations if each.kind in QUATERNIONS and sizes[each.entries].min() < NEARLY_ZERO
    )
    return replace(action, rotations=tuple(doubtful))


def checked_chunks(spec: Spec, chunks: np.ndarray, *, full: bool) -> np.ndarray:
    """Turn chunks (batch, full_horizon, action size) into the result of `predict`. NaN is refused."""
    if not np.isfinite(chunks).all():
        raise NonFiniteError(
            "The policy produced NaN or infinity, so no action is returned. Check that the observations are in "
            "the units of the training data, and that training did not diverge."
        )
    chunks = as_recorded(_with_sign_keeping_quaternions(spec.action), chunks)
    return chunks if full else np.ascontiguousarray(chunks[:, : spec.action_horizon])


def require_instructed(spec: Spec) -> None:
    if not spec.instructions:
        raise SettingsError("This policy learnt one task, and takes no instruction. Leave out --instruction.")


class FixedInstruction(Policy):
    """Wraps a policy so that it always gets one instruction, and its environment need not give any."""

    def __init__(self, policy: Policy, instruction: str) -> None:
        self._policy, self._texts = policy, dict.fromkeys(policy.spec.of_kind("text"), instruction)
        require_instructed(policy.spec)
        rest = {name: feature for name, feature in policy.spec.observations.items() if name not in self._texts}
        self.spec, self.about = replace(policy.spec, observations=rest), about(policy)
        self.predict(blank_history(self.spec), seed=0)  # A bad instruction raises now, before any episode.

    def predict(self, history: Mapping[str, ArrayLike], *arguments: Any, **options: Any) -> np.ndarray:
        return self._policy.predict({**history, **self._texts}, *arguments, **options)
