"""Embedding instructions: those of the demonstrations are stored, and a frozen sentence model embeds others.

A *known* instruction is one of the demonstrations', and any other is a *new wording*. A new wording is refused if the
policy could only guess at its task. A sentence model barely distinguishes opposites, or a splice of known instructions
that asks for a different task, so English word lists check for both.
"""

import functools
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.errors import CheckpointError, ObservationError, UserError, require

log = logging.getLogger(__name__)

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 64
MODEL_VARIABLE = "DIFFUSION_POLICY_TEXT_MODEL"
MOST_CHARACTERS = 500
LEAST_SIMILARITY, SURE_SIMILARITY = 0.45, 0.55
"""Thresholds on a new instruction's best cosine similarity with a demonstrated one: for an error, and for a warning."""
RIVAL_MARGIN = 0.1
"""Two demonstrated instructions both match a new one if its cosine similarities with them differ by less than this."""
MIXTURE_MARGIN = 0.4
"""A new instruction may mix two demonstrated ones if it has words of each, and its two cosines are within this gap."""
SAME_COSINE = 0.9999
"""A network cannot tell two embeddings apart if their cosine is above this."""
MOST_LISTED = 50
NEGATIONS = "not no never dont cannot stop"
REVERSING_PREFIXES = ("un", "dis", "de")
ANTONYMS = (
    ("open", "close shut"),
    ("on onto", "off"),
    ("in into inside insert", "out outside remove extract"),
    ("up upward raise lift", "down downward lower"),
    ("push shove", "pull"),
    ("left", "right"),
    ("forward front", "backward back"),
    ("toward", "away"),
    ("top above over", "bottom below under beneath"),
    ("clockwise", "counterclockwise anticlockwise"),
    ("grasp grab", "release drop"),
    ("tighten", "loosen"),
    ("attach", "detach"),
    ("fill", "empty"),
    ("enable", "disable"),
    ("increase", "decrease"),
)
"""Each pair has the words for one direction, and those for the other."""
ARTICLES = frozenset(["a", "an", "the", "please", "and", "then"])
LINKS = ARTICLES | frozenset(
    ["at", "by", "for", "from", "in", "into", "is", "it", "its", "of", "on", "onto", "that", "to", "with"]
)


def plain(text: str) -> str:
    """The normal form of an instruction, which ignores case, spacing and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(". ")


def fault_of(text: str) -> str | None:
    if len(text) > MOST_CHARACTERS:
        return f"has {len(text):,} characters, past the limit of {MOST_CHARACTERS}"
    return None if plain(text) else "is empty"


def listed(known: Sequence[str]) -> str:
    more = f", and {len(known) - MOST_LISTED:,} more" * (len(known) > MOST_LISTED)
    return ", ".join(map(repr, known[:MOST_LISTED])) + more


class Instructions:
    """Embeds instructions. `known` are the demonstrated ones, with `embeddings` (count, size) from sentence `model`."""

    def __init__(self, known: Sequence[str], embeddings: np.ndarray, model: str) -> None:
        if embeddings.ndim != 2 or len(embeddings) != len(known):
            raise ValueError("the instructions and their embeddings differ in number")
        self.known, self.embeddings, self.model = known, embeddings, model
        self._numbers = {plain(text): number for number, text in enumerate(known)}

    def embed(self, texts: np.ndarray) -> np.ndarray:
        """The embeddings of an array of texts, as float32 (*texts.shape, size)."""
        embeddings = {text: self._embedding(text) for text in dict.fromkeys(texts.ravel().tolist())}
        rows = [embeddings[text] for text in texts.ravel().tolist()]
        return np.array(rows, np.float32).reshape(*texts.shape, self.embeddings.shape[1])

    def embed_new(self, texts: Sequence[str]) -> np.ndarray:
        """Embed `texts` with the sentence model, after checking that it is the one that embedded the known ones."""
        model = self._model_here
        remedy = f"Set {MODEL_VARIABLE} to the folder of {self.model}, or use one of {listed(self.known)}."
        reference, *embeddings = embed_sentences([plain(text) for text in (self.known[0], *texts)], model, remedy)
        if reference.shape != self.embeddings[0].shape or reference @ self.embeddings[0] < 0.99:
            raise CheckpointError(f"{model} is not the sentence model that the policy was trained with. {remedy}")
        return np.array(embeddings)

    def warning(self, text: str) -> str | None:
        return None if plain(text) in self._numbers else _new_wording(self, text)[1]

    def told_apart(self) -> list[str]:
        """The demonstrated instructions that the policy can distinguish, because their embeddings are unique."""
        return [text for number, text in enumerate(self.known) if not self._duplicates(self.embeddings, number)]

    @property
    def _model_here(self) -> str:
        return os.environ.get(MODEL_VARIABLE) or self.model

    @functools.cached_property
    def _model_embeddings(self) -> np.ndarray:
        """The sentence model's embeddings of the demonstrated instructions, before training separated similar ones."""
        return self.embed_new(self.known)

    def _embedding(self, text: str) -> np.ndarray:
        number = self._numbers.get(plain(text))
        if number is None:
            return _new_wording(self, text)[0]
        if duplicates := self._duplicates(self.embeddings, number):
            raise ObservationError(
                f"This policy cannot tell {listed(duplicates)} apart, because it was trained with one embedding for "
                "them, so there is no action. Fine-tune it on demonstrations of each, with train --init."
            )
        return self.embeddings[number]

    def _duplicates(self, embeddings: np.ndarray, number: int) -> list[str]:
        """The demonstrated instructions whose embeddings equal `embeddings[number]`. Empty if that one is unique."""
        same = np.flatnonzero(embeddings @ embeddings[number] > SAME_COSINE)
        return [self.known[each] for each in same.tolist()] if len(same) > 1 else []

    def _checked_wording(self, text: str) -> tuple[np.ndarray, str | None]:
        """Embed an instruction that was not demonstrated, with any warning. Raises if its task would be a guess."""
        (embedding,) = self.embed_new([text])
        similarity = self._model_embeddings @ embedding
        nearest, remedy = int(similarity.argmax()), f"so there is no action. Use one of {listed(self.known)}."
        if not can_read(plain(text), self._model_here):
            raise ObservationError(f"{text!r} is new, and has characters that the sentence model cannot read, {remedy}")
        if similarity[nearest] < LEAST_SIMILARITY:
            raise ObservationError(f"{text!r} is unlike every task that the policy knows, {remedy}")
        if duplicates := self._duplicates(self._model_embeddings, nearest):
            raise ObservationError(
                f"{text!r} is new, and the sentence model reads {listed(duplicates)} as one, {remedy}"
            )
        if pieces := [self.known[each] for each in spliced_from(plain(text), [plain(each) for each in self.known])]:
            raise ObservationError(
                f"{text!r} joins parts of {listed(pieces)}. A policy does not combine its tasks, {remedy}"
            )
        closest = self.known[nearest]
        if opposed(plain(text), plain(closest)):
            least = similarity[nearest] - RIVAL_MARGIN
            rivals = (self.known[each] for each in np.argsort(-similarity) if similarity[each] > least)
            meant = [
                each
                for each in rivals
                if opposed(plain(each), plain(closest)) and not opposed(plain(each), plain(text))
            ]
            if not meant:
                raise ObservationError(f"{text!r} is new, and may mean the opposite of {closest!r}, {remedy}")
            warning = f"{text!r} is most like {closest!r}, but seems to mean the opposite. If so, say {meant[0]!r}."
        elif similarity[nearest] < SURE_SIMILARITY:
            warning = (
                f"{text!r} is far from every task that the policy knows, and most like {closest!r}. It knows "
                f"{listed(self.known)}."
            )
        elif mixed := self._mixed_with(text, similarity):
            warning = (
                f"{text!r} is most like {closest!r}, but takes {listed(mixed[1])} from {mixed[0]!r}. A policy does not "
                "combine its tasks, so it may do either. Say the one that you mean."
            )
        else:
            log.info("The instruction %r is new, and most like %r.", text, closest)
            return embedding, None
        log.warning("%s", warning)
        return embedding, warning

    def _mixed_with(self, text: str, similarity: np.ndarray) -> tuple[str, list[str]] | None:
        """A second known instruction that is nearly as similar to `text`, and the words that `text` takes from it."""
        nearest, *others = np.argsort(-similarity).tolist()
        for other in (self.known[each] for each in others if similarity[each] > similarity[nearest] - MIXTURE_MARGIN):
            if words := _borrowed_words(plain(text), plain(self.known[nearest]), plain(other)):
                return other, words
        return None


_new_wording = functools.lru_cache(1024)(Instructions._checked_wording)
"""The cache makes sure that a wording is embedded, and logged, only once."""


def embed_sentences(texts: Sequence[str], model: str, remedy: str) -> np.ndarray:
    """Embed `texts` as unit vectors, float32 (texts, size), by mean pooling over each text's tokens.

    `model` is a name on Hugging Face or a folder. Only safetensors are read, and none of the model's code runs.
    """
    try:
        transformers, means = require("transformers", "text"), []
    except UserError as error:
        raise UserError(f"Instructions need a sentence model. {error}. {remedy}") from error
    try:
        tokenizer, network = _loaded(transformers, model)
        for start in range(0, len(texts), BATCH_SIZE):
            tokens = tokenizer(
                list(texts[start : start + BATCH_SIZE]), padding=True, truncation=True, return_tensors="pt"
            )
            means.append((network(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1).numpy())
    except Exception as error:  # Its errors, and those of its HTTP library, share no base.
        raise CheckpointError(f"Cannot load the sentence model {model} ({type(error).__name__}). {remedy}") from error
    sums = np.concatenate(means).astype(np.float32)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def can_read(text: str, model: str) -> bool:
    """Whether `model`'s tokenizer covers `text` without unknown tokens. Call it after `embed_sentences`."""
    tokenizer, _ = _loaded(require("transformers", "text"), model)
    return tokenizer.unk_token_id not in tokenizer(text, add_special_tokens=False)["input_ids"]


@functools.lru_cache(1)
def _loaded(transformers: Any, model: str) -> tuple[Any, Any]:
    local = Path(model).is_absolute() or Path(model).is_dir()
    hub = require("huggingface_hub", "text")
    if not (local := local or isinstance(hub.try_to_load_from_cache(model, "model.safetensors"), str)):
        log.info("Downloading the sentence model %s from Hugging Face. This happens once.", model)
    options, bars = {"trust_remote_code": False, "local_files_only": local}, transformers.utils.logging
    shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, **options)
        network = transformers.AutoModel.from_pretrained(model, use_safetensors=True, **options)
    finally:
        if shown:
            bars.enable_progress_bar()
    return tokenizer, network.float().eval().requires_grad_(False)


def opposed(one: str, other: str) -> bool:
    """Whether two lower-case texts may be opposites: only one is negated, or they contain a pair of antonyms."""
    first, second = _stems(one), _stems(other)
    if first.isdisjoint(_stems(NEGATIONS)) != second.isdisjoint(_stems(NEGATIONS)):
        return True
    antonyms = ((_stems(forth), _stems(back)) for forth, back in ANTONYMS)
    if any(_direction(first, *pair) * _direction(second, *pair) < 0 for pair in antonyms):
        return True
    # A prefix does not reverse a noun: to pull the plug is to unplug.
    first, second = (_stems(re.sub(r"\bthe \w+\b(?<!ed)", "", text)) for text in (one, other))
    prefixed = (({stem}, {prefix + stem}) for stem in first | second for prefix in REVERSING_PREFIXES)
    return any(_direction(first, *pair) * _direction(second, *pair) < 0 for pair in prefixed)


def _direction(stems: set[str], forth: set[str], back: set[str]) -> int:
    """1 if `stems` has a word of `forth`, -1 if it has a word of `back`, and 0 if it has both or neither."""
    return bool(stems & forth) - bool(stems & back)


def _stems(text: str) -> set[str]:
    """The stems of the words in `text`, so that close and closing, plug and plugged, or unlock and un-lock match."""
    joined = re.sub(r"\b(un|dis|de|anti|counter)-|(?<=\bcounter) (?=clockwise)|['\u2019]", r"\1", text)
    words = (re.sub(r"(?<=...)(ing|ed|es|e|s)$", "", word) for word in re.findall(r"\w+", joined))
    return {re.sub(r"(?<=..)(.)\1$", r"\1", word) for word in words}


def spliced_from(text: str, known: Sequence[str]) -> list[int]:
    """The indices in `known` of the instructions whose pieces make up all of `text`. Empty if it is no such splice.

    A splice is the start of one, the end of one, and at most one segment of another between. Texts are in lower case.
    """
    words, others = _words(text, ARTICLES), [_words(each, ARTICLES) for each in known]
    if any(_in_order_within(words, each) for each in others):
        return []
    head, first = max((_shared_start(words, each), place) for place, each in enumerate(others))
    tail, last = max((_shared_start(words[::-1], each[::-1]), place) for place, each in enumerate(others))
    if not (head and tail):
        return []
    between = " ".join(words[head : len(words) - tail])
    if not between:
        return list(dict.fromkeys([first, last])) if first != last else []
    middle = next((place for place, each in enumerate(others) if f" {between} " in f" {' '.join(each)} "), None)
    # With a word added to a whole instruction, as in "open up the drawer", nothing of it has been replaced.
    only_added = any(_in_order_within(each, words) for each in (others[first], others[last]))
    pieces = [] if middle is None or only_added else list(dict.fromkeys([first, middle, last]))
    return pieces if len(pieces) > 1 else []


def _borrowed_words(text: str, nearest: str, other: str) -> list[str]:
    """The words that `text` shares with `other` but not `nearest`. Empty unless it also has one unique to `nearest`."""
    words, own, theirs = (_words(each, LINKS) for each in (text, nearest, other))
    if not set(words) & set(own) - set(theirs):
        return []
    return [word for word in dict.fromkeys(words) if word in theirs and word not in own]


def _words(text: str, ignored: frozenset[str]) -> list[str]:
    return [word for word in re.findall(r"\w+", text) if word not in ignored]


def _shared_start(one: list[str], other: list[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (mine, theirs) in pairs if mine != theirs), min(len(one), len(other)))


def _in_order_within(part: list[str], whole: list[str]) -> bool:
    rest = iter(whole)
    return all(word in rest for word in part)
