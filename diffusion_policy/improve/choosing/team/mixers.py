"""From each agent's utility (..., agents) to the values that the team's reward trains. Only training uses them."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Independent(nn.Module):
    """IQL: each utility is trained on the team's reward by itself."""

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        return utilities


class Sum(nn.Module):
    """VDN (Sunehag et al., 2018)."""

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        return utilities.sum(-1, keepdim=True)


class Monotonic(nn.Module):
    """QMIX (Rashid et al., 2018): a hypernetwork on the global state gives a small network non-negative weights.

    So the team's value never falls as a utility rises, and each agent's best choice is the team's best.
    """

    def __init__(self, agents: int, state_size: int, width: int = 32, hidden: int = 64) -> None:
        super().__init__()
        self.agents, self.width = agents, width
        self.sizes = [agents * width, width, width, 1]
        last = nn.Linear(hidden, sum(self.sizes))
        self.hyper = nn.Sequential(nn.Linear(state_size, hidden), nn.ReLU(), last)
        with torch.no_grad():  # It starts near the utilities' mean, so that those of a lone agent keep their meaning.
            last.weight.mul_(0.3)
            for bias, start in zip(last.bias.split(self.sizes), (1, 0, 1, 0), strict=True):
                bias.fill_(start)

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        first, first_bias, second, second_bias = self.hyper(state).split(self.sizes, -1)
        first = first.abs().unflatten(-1, (self.agents, self.width))
        hidden = functional.elu((utilities[..., None] * first).mean(-2) + first_bias)
        return (hidden * second.abs()).mean(-1, keepdim=True) + second_bias
