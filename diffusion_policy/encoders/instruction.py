"""An instruction, as a mixture of those that were demonstrated."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.configs import Width
from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.models.layers import Tensors, full_precision, uniform
from diffusion_policy.runtime.instructions import DEFAULT_MODEL, SAME, Instructions
from diffusion_policy.spec import Spec

RIDGE = 0.3
"""Axes along which the known instructions vary by less than this sum of squares are not magnified further."""
SHARPNESS = 8.0
VAGUE_SHARE, VAGUENESS = 0.4, (-0.1, 0.75)
"""In training, this share of the instructions move towards a similar one, by about as much as rewordings do."""
NEIGHBOURHOOD = 0.1
"""A known instruction is drawn e times less often as the similar one when its cosine is this much lower."""


@dataclass(frozen=True, kw_only=True)
class InstructionConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "instruction"
    features: tuple[str, ...]
    model: str = DEFAULT_MODEL
    """The sentence model: a Hugging Face name, or a folder."""
    embedding_size: Annotated[int, Meta(ge=1, le=16384)] = 384
    """The model decides it."""
    width: Width = 64

    def build(self, spec: Spec) -> Encoder:
        return Instruction(self, spec.instructions)


class Instruction(Encoder):
    """Each known instruction has a learnt vector, and a wording gets those of the ones that it is most like.

    A network that read the embedding itself would have seen a few dozen points of its space, and could do anything
    between them. Vague instructions in training teach the policy to let the scene decide between similar tasks.
    """

    known: Tensor
    """(instructions, embedding size), as the sentence model gave them, but with no two the same."""
    whitening: Tensor
    """(embedding size, instructions), onto axes that magnify small differences, such as open from close."""

    def __init__(self, config: InstructionConfig, texts: tuple[str, ...]) -> None:
        super().__init__()
        self.config, self.texts, self.size = config, texts, config.width
        self.register_buffer("known", torch.zeros(len(texts), config.embedding_size))
        self.register_buffer("whitening", torch.zeros(config.embedding_size, min(self.known.shape)))
        self.vectors = nn.Parameter(torch.randn(len(texts), config.width))

    def instructions(self) -> Instructions:
        return Instructions(self.texts, self.known.cpu().numpy(), self.config.model)

    def fit(self, data: Demonstrations) -> None:
        assert data.embeddings is not None
        self.know(data.embeddings)

    def know(self, embeddings: Tensor) -> None:
        self.known.copy_(embeddings)
        _, spreads, axes = torch.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False)
        # Along the other axes a wording says nothing of which task is meant.
        self.whitening.copy_(axes.T * (spreads > 1e-4) * (spreads.square() + RIDGE).rsqrt())

    def mixture(self, embeddings: Tensor) -> Tensor:
        """(batch, embedding size) to a share for each known instruction."""
        with full_precision(embeddings):
            told, known = embeddings @ self.whitening, self.known @ self.whitening
            shares = (SHARPNESS * (2 * told @ known.T - known.square().sum(1))).softmax(1)
            same = (embeddings @ self.known.T > SAME).float()
            return torch.where(same.sum(1, keepdim=True) > 0, functional.normalize(same, p=1), shares)

    def forward(self, seen: Tensors) -> Tensor:
        embeddings = seen[self.config.features[0]][:, -1]
        return self.mixture(self._vague(embeddings) if self.training else embeddings) @ self.vectors

    def _vague(self, embeddings: Tensor) -> Tensor:
        with full_precision(embeddings):
            likeness = embeddings @ self.known.T
        gumbel = -(-uniform(*likeness.shape, like=likeness).log()).log()
        similar = self.known[(likeness / NEIGHBOURHOOD + gumbel - 100 * (likeness > SAME)).argmax(1)]
        chosen, first, second = uniform(3, len(embeddings), 1, like=embeddings)
        share = VAGUENESS[0] + (VAGUENESS[1] - VAGUENESS[0]) * (first + second) / 2
        return functional.normalize(torch.lerp(embeddings, similar, share * (chosen < VAGUE_SHARE)))

    def outer_layers(self) -> list[nn.Module]:
        return [self]
