"""A frozen sentence model, from Hugging Face or a folder. Only safetensors are read, and none of its code runs."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.errors import CheckpointError, UserError
from diffusion_policy.extras import require

log = logging.getLogger(__name__)

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BLOCK = 64


def embed_sentences(texts: Sequence[str], model: str, remedy: str) -> np.ndarray:
    """float32 (texts, size), of length 1: the mean over each one's tokens."""
    try:
        transformers, means = require("transformers", "text"), []
    except UserError as error:
        raise UserError(f"Instructions need a sentence model. {error}. {remedy}") from error
    try:
        tokenizer, network = _loaded(transformers, model)
        for start in range(0, len(texts), BLOCK):
            tokens = tokenizer(list(texts[start : start + BLOCK]), padding=True, truncation=True, return_tensors="pt")
            means.append((network(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1).numpy())
    except Exception as error:  # Its errors, and those of its HTTP library, share no base.
        raise CheckpointError(f"Cannot load the sentence model {model} ({type(error).__name__}). {remedy}") from error
    sums = np.concatenate(means).astype(np.float32)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def can_read(text: str, model: str) -> bool:
    """Whether the vocabulary of `model`, which has embedded a sentence before, covers all of `text`."""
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
