"""From an instruction to its embedding: stored for those of the demonstrations, and by a sentence model for others."""

import functools
import logging
import os
import unicodedata
from collections.abc import Sequence

import numpy as np

from diffusion_policy.errors import CheckpointError
from diffusion_policy.runtime.senses.sentences import embed_sentences

log = logging.getLogger(__name__)

MODEL_VARIABLE = "DIFFUSION_POLICY_TEXT_MODEL"
MOST_CHARACTERS = 500
LEAST_LIKENESS = 0.55
"""The cosine below which a wording is far from a known one."""
MOST_LISTED = 50


def plain(text: str) -> str:
    """Instructions that differ only in case, spacing or a full stop are one."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(". ")


def fault_of(text: str) -> str | None:
    if len(text) > MOST_CHARACTERS:
        return f"has {len(text):,} characters, past the limit of {MOST_CHARACTERS}"
    return None if plain(text) else "is empty"


def listed(known: Sequence[str]) -> str:
    more = f", and {len(known) - MOST_LISTED:,} more" * (len(known) > MOST_LISTED)
    return ", ".join(map(repr, known[:MOST_LISTED])) + more


class Instructions:
    def __init__(self, known: Sequence[str], embeddings: np.ndarray, model: str) -> None:
        """`embeddings` is (known, size), and came from `model`."""
        if embeddings.ndim != 2 or len(embeddings) != len(known):
            raise ValueError("the instructions and their embeddings differ in number")
        self.known, self.embeddings, self.model = known, embeddings, model
        self._numbers = {plain(text): number for number, text in enumerate(known)}

    def embed(self, texts: np.ndarray) -> np.ndarray:
        """float32 (*texts.shape, size)."""
        rows = [self._embedding(text) for text in texts.ravel().tolist()]
        return np.array(rows, np.float32).reshape(*texts.shape, self.embeddings.shape[1])

    def embed_new(self, texts: Sequence[str]) -> np.ndarray:
        """By the sentence model, which must be the one that embedded those that are known."""
        model = os.environ.get(MODEL_VARIABLE) or self.model
        remedy = f"Set {MODEL_VARIABLE} to the folder of {self.model}, or use one of {listed(self.known)}."
        witness, *embeddings = embed_sentences([plain(text) for text in (self.known[0], *texts)], model, remedy)
        if witness.shape != self.embeddings[0].shape or witness @ self.embeddings[0] < 0.99:
            raise CheckpointError(f"{model} is not the sentence model that the policy was trained with. {remedy}")
        return np.array(embeddings)

    def warning(self, text: str) -> str | None:
        return None if plain(text) in self._numbers else _new_wording(self, text)[1]

    def _embedding(self, text: str) -> np.ndarray:
        number = self._numbers.get(plain(text))
        return _new_wording(self, text)[0] if number is None else self.embeddings[number]


@functools.lru_cache(1024)
def _new_wording(instructions: Instructions, text: str) -> tuple[np.ndarray, str | None]:
    """Its embedding, and any warning, which is logged only this once."""
    known, (embedding,) = instructions.known, instructions.embed_new([text])
    likeness = instructions.embeddings @ embedding
    if likeness.max() >= LEAST_LIKENESS:
        log.info("The instruction %r is new, and most like %r.", text, known[likeness.argmax()])
        return embedding, None
    warning = f"{text!r} is far from every task that the policy knows, so it may do any of them: {listed(known)}."
    log.warning("%s", warning)
    return embedding, warning
