"""From an instruction to its embedding: stored for those of the demonstrations, and by a sentence model for others."""

import functools
import logging
import os
import unicodedata
from collections.abc import Sequence

import numpy as np

from diffusion_policy.errors import CheckpointError, ObservationError
from diffusion_policy.runtime.senses.opposites import opposed
from diffusion_policy.runtime.senses.recombining import borrowed_words, spliced_from
from diffusion_policy.runtime.senses.sentences import can_read, embed_sentences

log = logging.getLogger(__name__)

MODEL_VARIABLE = "DIFFUSION_POLICY_TEXT_MODEL"
MOST_CHARACTERS = 500
LEAST_LIKENESS, SURE_LIKENESS = 0.45, 0.55
"""A new wording is refused if its cosine with every known one is under the first, and warned of under the second."""
NEARLY_AS_LIKE = 0.1
"""Two known instructions compete for a new wording if its cosines with them differ by less than this."""
MIXED_WITHIN = 0.4
"""A new wording may mix two known ones if it has words of each, and its cosines with them differ by less than this."""
SAME = 0.9999
"""The cosine from which a network takes two embeddings for one."""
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
        embeddings = {text: self._embedding(text) for text in dict.fromkeys(texts.ravel().tolist())}
        rows = [embeddings[text] for text in texts.ravel().tolist()]
        return np.array(rows, np.float32).reshape(*texts.shape, self.embeddings.shape[1])

    def embed_new(self, texts: Sequence[str]) -> np.ndarray:
        """By the sentence model, which must be the one that embedded those that are known."""
        model = self._model_here
        remedy = f"Set {MODEL_VARIABLE} to the folder of {self.model}, or use one of {listed(self.known)}."
        witness, *embeddings = embed_sentences([plain(text) for text in (self.known[0], *texts)], model, remedy)
        if witness.shape != self.embeddings[0].shape or witness @ self.embeddings[0] < 0.99:
            raise CheckpointError(f"{model} is not the sentence model that the policy was trained with. {remedy}")
        return np.array(embeddings)

    def warning(self, text: str) -> str | None:
        return None if plain(text) in self._numbers else _new_wording(self, text)[1]

    def told_apart(self) -> list[str]:
        """The known instructions that have an embedding of their own."""
        return [text for number, text in enumerate(self.known) if not self._twins(self.embeddings, number)]

    @property
    def _model_here(self) -> str:
        return os.environ.get(MODEL_VARIABLE) or self.model

    @functools.cached_property
    def _as_read(self) -> np.ndarray:
        """The known instructions as the sentence model embeds them, before training moved any apart."""
        return self.embed_new(self.known)

    def _embedding(self, text: str) -> np.ndarray:
        number = self._numbers.get(plain(text))
        if number is None:
            return _new_wording(self, text)[0]
        if twins := self._twins(self.embeddings, number):
            raise ObservationError(
                f"This policy cannot tell {listed(twins)} apart, because it was trained with one embedding for them, "
                "so there is no action. Fine-tune it on demonstrations of each, with train --init."
            )
        return self.embeddings[number]

    def _twins(self, embeddings: np.ndarray, number: int) -> list[str]:
        """The known instructions that share the embedding at `number`. Empty if it is that of only one."""
        same = np.flatnonzero(embeddings @ embeddings[number] > SAME)
        return [self.known[each] for each in same.tolist()] if len(same) > 1 else []

    def _judged(self, text: str) -> tuple[np.ndarray, str | None]:
        """A new wording's embedding, and any warning. It is refused if the policy could only guess at its task."""
        (embedding,) = self.embed_new([text])
        likeness = self._as_read @ embedding
        nearest, remedy = int(likeness.argmax()), f"so there is no action. Use one of {listed(self.known)}."
        if not can_read(plain(text), self._model_here):
            raise ObservationError(f"{text!r} is new, and has characters that the sentence model cannot read, {remedy}")
        if likeness[nearest] < LEAST_LIKENESS:
            raise ObservationError(f"{text!r} is unlike every task that the policy knows, {remedy}")
        if twins := self._twins(self._as_read, nearest):
            raise ObservationError(f"{text!r} is new, and the sentence model reads {listed(twins)} as one, {remedy}")
        if pieces := [self.known[each] for each in spliced_from(plain(text), [plain(each) for each in self.known])]:
            raise ObservationError(
                f"{text!r} joins parts of {listed(pieces)}. A policy does not combine its tasks, {remedy}"
            )
        closest = self.known[nearest]
        if opposed(plain(text), plain(closest)):
            least = likeness[nearest] - NEARLY_AS_LIKE
            rivals = (self.known[each] for each in np.argsort(-likeness) if likeness[each] > least)
            meant = [
                each
                for each in rivals
                if opposed(plain(each), plain(closest)) and not opposed(plain(each), plain(text))
            ]
            if not meant:
                raise ObservationError(f"{text!r} is new, and may mean the opposite of {closest!r}, {remedy}")
            warning = f"{text!r} is most like {closest!r}, but seems to mean the opposite. If so, say {meant[0]!r}."
        elif likeness[nearest] < SURE_LIKENESS:
            warning = (
                f"{text!r} is far from every task that the policy knows, and most like {closest!r}. It knows "
                f"{listed(self.known)}."
            )
        elif mixed := self._mixed_with(text, likeness):
            warning = (
                f"{text!r} is most like {closest!r}, but takes {listed(mixed[1])} from {mixed[0]!r}. A policy does not "
                "combine its tasks, so it may do either. Say the one that you mean."
            )
        else:
            log.info("The instruction %r is new, and most like %r.", text, closest)
            return embedding, None
        log.warning("%s", warning)
        return embedding, warning

    def _mixed_with(self, text: str, likeness: np.ndarray) -> tuple[str, list[str]] | None:
        """Another known instruction that a new wording is nearly as like as the nearest, and its words in that."""
        nearest, *others = np.argsort(-likeness).tolist()
        for other in (self.known[each] for each in others if likeness[each] > likeness[nearest] - MIXED_WITHIN):
            if words := borrowed_words(plain(text), plain(self.known[nearest]), plain(other)):
                return other, words
        return None


_new_wording = functools.lru_cache(1024)(Instructions._judged)
"""So a wording is embedded, and logged, only once."""
