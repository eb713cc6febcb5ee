"""The small networks that practice (reinforcement learning) trains to choose among a frozen policy's chunks."""

import torch
from torch import Tensor, nn

from diffusion_policy.configs import PartConfig


class DescriberConfig(PartConfig):
    """Configures a module that gives a `Scorer` extra features for each step of a chunk, beside the step's action."""

    table = "describers"

    def build(self) -> tuple[nn.Module, int]:
        """Return a module that maps (features, chunks) to (..., candidates, steps * size), and that `size`."""
        raise NotImplementedError


def head(width: int, layers: int, outputs: int) -> nn.Sequential:
    """An MLP with `layers` hidden layers of `width`, without its first linear layer. Its output starts near zero."""
    sizes = [width] * (layers - 1) + [outputs]
    parts = [part for size in sizes for part in (nn.LayerNorm(width), nn.ReLU(inplace=True), nn.Linear(width, size))]
    with torch.no_grad():
        for parameter in parts[-1].parameters():
            parameter.mul_(0.1)
    return nn.Sequential(*parts)


class Scorer(nn.Module):
    """An MLP from features (..., size) and `count` chunks (..., count, steps, action size) to (..., count, outputs)."""

    def __init__(
        self,
        feature_size: int,
        chunk_shape: tuple[int, int],
        width: int,
        layers: int,
        outputs: int = 1,
        describer: DescriberConfig | None = None,
    ) -> None:
        super().__init__()
        steps, size = chunk_shape
        self.chunk_size = steps * size
        self.describer: nn.Module | None
        self.describer, described = describer.build() if describer else (None, 0)
        # One first layer in two parts, so that the features go through it once for all chunks.
        self.features = nn.Linear(feature_size, width)
        self.chunks = nn.Linear(steps * (size + described), width, bias=False)
        self.head = head(width, layers, outputs)

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        described = chunks.flatten(-2)
        if self.describer:
            described = torch.cat([described, self.describer(features, chunks)], -1)
        return self.head(self.chunks(described) + self.features(features).unsqueeze(-2))


class Chooser(nn.Module):
    """Scores candidate chunks. An optional residual policy, `nudger`, first moves each value by up to `offset`.

    With `recurrent_width`, a GRU reads the features and the chunk last taken, and its state joins the features.
    """

    def __init__(
        self, scorer: Scorer, nudger: Scorer | None = None, offset: float = 0.0, recurrent_width: int = 0
    ) -> None:
        super().__init__()
        self.scorer, self.nudger, self.offset, self.recurrent_width = scorer, nudger, offset, recurrent_width
        inputs = scorer.features.in_features - recurrent_width + scorer.chunk_size
        self.cell = nn.GRUCell(inputs, recurrent_width) if recurrent_width else None
        self.memory_size = recurrent_width and recurrent_width + scorer.chunk_size

    def recall(self, features: Tensor, memory: Tensor | None) -> Tensor:
        """Prepend the GRU's next state, if any, to `features` (batch, size). `memory` is None at an episode's start."""
        if self.cell is None:
            return features
        if memory is None:
            memory = features.new_zeros((features.shape[0], self.memory_size))
        state, last_chunk = memory[:, : self.recurrent_width], memory[:, self.recurrent_width :]
        return torch.cat([self.cell(torch.cat([features, last_chunk], -1), state), features], -1)

    def remember(self, recalled: Tensor, chunk: Tensor) -> Tensor:
        """Return the next decision's memory: the GRU state in `recalled`, from `recall`, and the chosen `chunk`."""
        return torch.cat([recalled[:, : self.recurrent_width], chunk.flatten(1)], -1)

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        """Each chunk's score, (..., count): a value or a logit, depending on the learner. The highest is executed."""
        return self.scorer(features, chunks).squeeze(-1)

    def offsets(self, features: Tensor, chunks: Tensor) -> Tensor:
        """The residual to add to `chunks`, in their shape. It is zero without a `nudger`."""
        if self.nudger is None:
            return torch.zeros_like(chunks)
        return self.offset * self.nudger(features, chunks).tanh().reshape(chunks.shape)


def pick(values: Tensor, choices: Tensor) -> Tensor:
    """Select from `values` (*rows, count, ...) the entry that `choices` (*rows,) names in each row."""
    axis = choices.ndim
    index = choices.reshape(*choices.shape, *[1] * (values.ndim - axis))
    return values.gather(axis, index.expand(*choices.shape, 1, *values.shape[axis + 1 :])).squeeze(axis)


def best(scores: Tensor, available: Tensor | None = None) -> Tensor:
    """The index of the highest of `scores` (..., count), among the choices that are `available`."""
    return (scores if available is None else scores.masked_fill(~available, -torch.inf)).argmax(-1)
