"""The encoder that represents a language instruction as a mixture of the demonstrated instructions."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.configs import Width
from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.models.layers import Tensors, full_precision, uniform
from diffusion_policy.runtime.instructions import DEFAULT_MODEL, SAME_COSINE, Instructions
from diffusion_policy.spec import Spec

RIDGE = 0.3
"""Whitening adds this to the training instructions' sum of squares along each axis, which limits its gain."""
INVERSE_TEMPERATURE = 8.0
PERTURBED_FRACTION, PERTURBATION_RANGE = 0.4, (-0.1, 0.75)
"""In training, this fraction of the embeddings are interpolated towards a similar instruction's, to imitate rewordings.
The interpolation weight lies in `PERTURBATION_RANGE`."""
NEIGHBOUR_TEMPERATURE = 0.1
"""The similar instruction is drawn with a probability proportional to exp(cosine / NEIGHBOUR_TEMPERATURE)."""


@dataclass(frozen=True, kw_only=True)
class InstructionConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "instruction"
    features: tuple[str, ...]
    model: str = DEFAULT_MODEL
    """The sentence model: a Hugging Face name, or a folder."""
    embedding_size: Annotated[int, Meta(ge=1, le=16384)] = 384
    """The length of the sentence model's embeddings."""
    width: Width = 64

    def build(self, spec: Spec) -> Encoder:
        return Instruction(self, spec.instructions)


class Instruction(Encoder):
    """Learns a vector for each training instruction. A new wording gets a weighted mean of the nearest ones' vectors.

    A network on the raw sentence embedding would train on only a few dozen points, and be unpredictable between them.
    Training perturbs the embeddings, so that the policy learns to tell similar tasks apart by the scene.
    """

    known: Tensor
    """(instructions, embedding size): the sentence embeddings of the training instructions, without duplicates."""
    whitening: Tensor
    """(embedding size, axes): projects onto axes that magnify small differences, such as "open" from "close"."""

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
        self.set_embeddings(data.embeddings)

    def set_embeddings(self, embeddings: Tensor) -> None:
        self.known.copy_(embeddings)
        _, spreads, axes = torch.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False)
        # Drop the axes along which the training instructions do not vary, since those cannot tell tasks apart.
        self.whitening.copy_(axes.T * (spreads > 1e-4) * (spreads.square() + RIDGE).rsqrt())

    def mixture(self, embeddings: Tensor) -> Tensor:
        """Return the weights (batch, instructions) of the training instructions for each of `embeddings`.

        They are a softmax of the negative squared whitened distances. An exact match takes all of the weight.
        """
        with full_precision(embeddings):
            given, known = embeddings @ self.whitening, self.known @ self.whitening
            weights = (INVERSE_TEMPERATURE * (2 * given @ known.T - known.square().sum(1))).softmax(1)
            same = (embeddings @ self.known.T > SAME_COSINE).float()
            return torch.where(same.sum(1, keepdim=True) > 0, functional.normalize(same, p=1), weights)

    def forward(self, seen: Tensors) -> Tensor:
        embeddings = seen[self.config.features[0]][:, -1]
        return self.mixture(self._perturbed(embeddings) if self.training else embeddings) @ self.vectors

    def _perturbed(self, embeddings: Tensor) -> Tensor:
        with full_precision(embeddings):
            cosines = embeddings @ self.known.T
        gumbel = -(-uniform(*cosines.shape, like=cosines).log()).log()
        similar = self.known[(cosines / NEIGHBOUR_TEMPERATURE + gumbel - 100 * (cosines > SAME_COSINE)).argmax(1)]
        chosen, first, second = uniform(3, len(embeddings), 1, like=embeddings)
        amount = PERTURBATION_RANGE[0] + (PERTURBATION_RANGE[1] - PERTURBATION_RANGE[0]) * (first + second) / 2
        return functional.normalize(torch.lerp(embeddings, similar, amount * (chosen < PERTURBED_FRACTION)))

    def outer_layers(self) -> list[nn.Module]:
        return [self]
