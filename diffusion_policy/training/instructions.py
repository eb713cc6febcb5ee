"""Giving a network the embeddings of its instructions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from diffusion_policy.datasets.layout import Layout
from diffusion_policy.encoders.instruction import Instruction, InstructionConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.runtime.senses.instructions import SAME, plain
from diffusion_policy.runtime.senses.sentences import embed_sentences

log = logging.getLogger(__name__)

REMEDY = (
    "--set instruction.model=FOLDER takes a model from disk. To train without instructions, list what to observe with "
    "--observe."
)
SEPARATION = 0.75
"""An embedding that is moved apart has a cosine of about 0.8 with its twin, as "open" and "close" may have."""


def require_used(given: Sequence[str], layout: Layout) -> None:
    if given and not any(view.feature.kind == "text" for view in layout.observations.values()):
        raise SettingsError(
            "--instructions would go unused. Give at least two different ones, add task to any --observe, and rename "
            "any numbers that are called task. A policy in --init must already take instructions."
        )


def _encoder(network: nn.Module) -> Instruction:
    return next(module for module in network.modules() if isinstance(module, Instruction))


def embedded(config: PolicyConfig, layout: Layout, earlier: nn.Module | None) -> tuple[PolicyConfig, np.ndarray]:
    """The config with the data's instructions, after those that an `earlier` network knows, and their embeddings."""
    told = next(each for each in config.encoders if isinstance(each, InstructionConfig))
    name, known = told.features[0], _encoder(earlier).texts if earlier else ()
    old = set(map(plain, known))
    demonstrated = layout.observations[name].feature.names or ()
    new = tuple(text for text in demonstrated if plain(text) not in old)
    if earlier:
        before, model = _encoder(earlier).instructions(), told.model
        embeddings = np.concatenate([before.embeddings, before.embed_new(new)]) if new else before.embeddings
    else:
        folder = Path(told.model).expanduser()
        model = str(folder.absolute()) if folder.is_dir() else told.model
        embeddings = embed_sentences([plain(text) for text in new], model, REMEDY)
    embeddings = _moved_apart(embeddings, [*known, *new], len(known), demonstrated)
    feature = replace(config.spec.observations[name], names=(*known, *new))
    encoders = (
        replace(told, model=model, embedding_size=embeddings.shape[1]) if each is told else each
        for each in config.encoders
    )
    spec = replace(config.spec, observations=config.spec.observations | {name: feature})
    return replace(config, spec=spec, encoders=tuple(encoders)), embeddings


def _moved_apart(
    embeddings: np.ndarray, texts: Sequence[str], known_before: int, demonstrated: Sequence[str]
) -> np.ndarray:
    """Moves each embedding that equals an earlier one in a random direction, so that no two tasks share one.

    A sentence model gives one embedding to texts that differ only in what it cannot read, such as accents or another
    script. Twins among the first `known_before` share what a policy has learnt, so they part only if all are
    `demonstrated` again.
    """
    moved, taught = embeddings.copy(), set(map(plain, demonstrated))
    same, shown = embeddings @ embeddings.T > SAME, np.array([plain(text) in taught for text in texts])
    for number in np.flatnonzero(np.tril(same, -1).any(1)):
        if number >= known_before or shown[same[number]].all():
            direction = np.random.default_rng(number).normal(size=embeddings.shape[1])
            moved[number] += SEPARATION * direction / np.linalg.norm(direction)
            moved[number] /= np.linalg.norm(moved[number])
    return moved


def grow(network: nn.Module, embeddings: np.ndarray, larger: nn.Module) -> None:
    """Give `network` the shapes of `larger`. Each instruction starts as the mixture that it was taken for."""
    earlier, into = _encoder(network), _encoder(larger)
    if np.array_equal(embeddings, earlier.known.numpy()):
        return
    new = torch.from_numpy(embeddings[len(earlier.known) :])
    log.info("%d instructions are new to the policy.", len(new))
    with torch.no_grad():
        earlier.vectors = nn.Parameter(earlier.mixture(torch.cat([earlier.known, new])) @ earlier.vectors)
    into.know(torch.from_numpy(embeddings))
    earlier.known, earlier.whitening = into.known, into.whitening
