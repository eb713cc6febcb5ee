"""Networks and optimisers as one flat table of tensors, which is what a run resumes from."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from diffusion_policy.errors import CheckpointError
from diffusion_policy.policy.checkpoint import load_weights


def gather_state(networks: Mapping[str, nn.Module], optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, network in networks.items():
        tensors |= network.state_dict(prefix=f"{name}/")
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer{number}/{index}/{key}": value for key, value in state.items()}
    return tensors


def part_of(tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}/"): value for key, value in tensors.items() if key.startswith(f"{name}/")}


def restore_state(
    networks: Mapping[str, nn.Module], optimizers: Sequence[Optimizer], tensors: Mapping[str, Tensor], source: Path
) -> None:
    for name, network in networks.items():
        load_weights(network, part_of(tensors, name), source)
    for number, optimizer in enumerate(optimizers):
        state: dict[int, dict[str, Tensor]] = {}
        for name, value in part_of(tensors, f"optimizer{number}").items():
            index, key = name.split("/")
            state.setdefault(int(index), {})[key] = value
        if not state:
            raise CheckpointError(f"{source} lacks the optimiser's state, so it cannot resume. Start a new run.")
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
