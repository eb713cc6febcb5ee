"""Loading from pretrained models: ImageNet weights for a network's ResNets, and embeddings for its instructions."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.datasets.layout import Layout
from diffusion_policy.encoders.instruction import Instruction, InstructionConfig
from diffusion_policy.encoders.resnet import ResNet18
from diffusion_policy.errors import CheckpointError, SettingsError
from diffusion_policy.models.checkpoint import load_weights, read_state_dict
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.network import PolicyNetwork
from diffusion_policy.runtime.instructions import SAME_COSINE, embed_sentences, plain

log = logging.getLogger(__name__)


HUB_FILE = "model.safetensors"
_REMEDY = "Give a ResNet-18 state dict with --encoder-weights FILE, or train from scratch with --encoder resnet18."
SENTENCE_MODEL_REMEDY = (
    "--set instruction.model=FOLDER takes a model from disk. To train without instructions, list what to observe with "
    "--observe."
)
SEPARATION = 0.75
"""The length of the random shift that separates equal embeddings. Their cosine becomes about 0.8, which "open" and
"close" may also have."""


def is_hub_model(name: str) -> bool:
    file = Path(name).expanduser()
    return (
        bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))
        and not file.parent.exists()
        and file.suffix not in (".safetensors", ".pth", ".pt", ".bin")
    )


def read_pretrained(name: str) -> tuple[dict[str, Tensor], Path]:
    file = _from_hub(name) if is_hub_model(name) else Path(name).expanduser()
    return read_state_dict(file / HUB_FILE if file.is_dir() else file, _REMEDY), file


def load_pretrained(network: PolicyNetwork, stored: dict[str, Tensor], file: Path) -> None:
    for encoder in network.modules():
        if isinstance(encoder, ResNet18):
            # Keep our own head, which replaces the classifier, and the counters that frozen BatchNorm does not use.
            own = {key: value for key, value in encoder.state_dict().items() if re.match(r"head\.|.*tracked$", key)}
            load_weights(
                encoder, {key: value for key, value in stored.items() if key[:3] != "fc."} | own, file, _REMEDY
            )


def _from_hub(name: str) -> Path:
    import huggingface_hub  # diffusers brings it

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, HUB_FILE), str):
        return Path(cached)
    log.info("Downloading the pretrained encoder %s from Hugging Face. This happens once.", name)
    try:
        return Path(huggingface_hub.hf_hub_download(name, HUB_FILE))
    except Exception as error:  # Its errors, and those of its HTTP library, share no base.
        raise CheckpointError(f"Cannot download {name} ({type(error).__name__}). {_REMEDY}") from error


def require_instructions_used(given: Sequence[str], layout: Layout) -> None:
    if given and not any(view.feature.kind == "text" for view in layout.observations.values()):
        raise SettingsError(
            "--instructions would go unused. Give at least two different ones, add task to any --observe, and rename "
            "any numbers that are called task. A policy in --init must already take instructions."
        )


def _encoder(network: nn.Module) -> Instruction:
    return next(module for module in network.modules() if isinstance(module, Instruction))


def with_instructions(
    config: PolicyConfig, layout: Layout, earlier: nn.Module | None
) -> tuple[PolicyConfig, np.ndarray]:
    """Append the data's new instructions to those of the `earlier` network. Returns the config and all embeddings."""
    encoder = next(each for each in config.encoders if isinstance(each, InstructionConfig))
    name, known = encoder.features[0], _encoder(earlier).texts if earlier else ()
    old = set(map(plain, known))
    demonstrated = layout.observations[name].feature.names or ()
    new = tuple(text for text in demonstrated if plain(text) not in old)
    if earlier:
        before, model = _encoder(earlier).instructions(), encoder.model
        embeddings = np.concatenate([before.embeddings, before.embed_new(new)]) if new else before.embeddings
    else:
        folder = Path(encoder.model).expanduser()
        model = str(folder.absolute()) if folder.is_dir() else encoder.model
        embeddings = embed_sentences([plain(text) for text in new], model, SENTENCE_MODEL_REMEDY)
    embeddings = _moved_apart(embeddings, [*known, *new], len(known), demonstrated)
    feature = replace(config.spec.observations[name], names=(*known, *new))
    encoders = (
        replace(encoder, model=model, embedding_size=embeddings.shape[1]) if each is encoder else each
        for each in config.encoders
    )
    spec = replace(config.spec, observations=config.spec.observations | {name: feature})
    return replace(config, spec=spec, encoders=tuple(encoders)), embeddings


def _moved_apart(
    embeddings: np.ndarray, texts: Sequence[str], known_before: int, demonstrated: Sequence[str]
) -> np.ndarray:
    """Moves each embedding that equals an earlier one in a random direction, so that no two tasks share one.

    A sentence model gives one embedding to texts that differ only in what it cannot read, such as accents or another
    script. Equal embeddings among the first `known_before` share what a policy has already learnt, so they are
    separated only if all their texts are in `demonstrated`.
    """
    moved, wanted = embeddings.copy(), set(map(plain, demonstrated))
    same, shown = embeddings @ embeddings.T > SAME_COSINE, np.array([plain(text) in wanted for text in texts])
    for number in np.flatnonzero(np.tril(same, -1).any(1)):
        if number >= known_before or shown[same[number]].all():
            direction = np.random.default_rng(number).normal(size=embeddings.shape[1])
            moved[number] += SEPARATION * direction / np.linalg.norm(direction)
            moved[number] /= np.linalg.norm(moved[number])
    return moved


def grow_instructions(network: nn.Module, embeddings: np.ndarray, larger: nn.Module) -> None:
    """Grow `network`'s instruction table to the size of `larger`'s, in place.

    Each instruction's vector starts as the mixture of known vectors that `network` would have used for it.
    """
    earlier, into = _encoder(network), _encoder(larger)
    if np.array_equal(embeddings, earlier.known.numpy()):
        return
    new = torch.from_numpy(embeddings[len(earlier.known) :])
    log.info("%d instructions are new to the policy.", len(new))
    with torch.no_grad():
        earlier.vectors = nn.Parameter(earlier.mixture(torch.cat([earlier.known, new])) @ earlier.vectors)
    into.set_embeddings(torch.from_numpy(embeddings))
    earlier.known, earlier.whitening = into.known, into.whitening
