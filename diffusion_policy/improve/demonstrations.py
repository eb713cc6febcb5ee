"""The demonstrations that a policy came from, and the recipe that it was trained by."""

import logging
from dataclasses import dataclass, replace

import msgspec
import torch

from diffusion_policy.errors import CheckpointError, DataError
from diffusion_policy.policy.checkpoint import RUN_CHECKPOINT
from diffusion_policy.policy.choosing import proposer_of
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.catalogue import layout_for_policy
from diffusion_policy.training.batches.data import TrainingData
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.setup import opened
from diffusion_policy.transforms.base import Batch, Transform

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Taught:
    data: TrainingData
    transforms: list[Transform]

    def batch(self, size: int) -> Batch:
        windows = self.data.training[torch.randint(len(self.data.training), (size,))]
        batch = self.data.batch(windows, self.data.spec.observations)
        self.data.complete(batch)
        for transform in self.transforms:
            transform(batch)
        return batch


def recipe_of(config: PolicyConfig) -> Settings:
    """The settings of its latest imitation, as far as it tells them."""
    training = config.training
    while "started_from" in training:
        training = training["started_from"]
    try:
        return msgspec.convert(training.get("settings", {}), Settings)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The policy's training settings are not valid ({error}). Undo the edit.") from error


def data_of(policy: TorchPolicy) -> tuple[str, ...]:
    """What its run folder names, if it has one."""
    if policy.folder is None or policy.folder.name != RUN_CHECKPOINT:
        return ()
    return RunFolder(policy.folder.parent).data_names()


def load_taught(policy: TorchPolicy, names: tuple[str, ...], device: torch.device) -> Taught:
    """The rows that imitation trained on, so that what it held out stays unseen."""
    network = proposer_of(policy.network)
    config, recipe = replace(network.config, chooser=None), replace(recipe_of(policy.config), data=names)
    embeddings = policy.instructions.embeddings if policy.instructions else None
    try:
        with opened(recipe) as source:
            layout = layout_for_policy(config, source)
            data = TrainingData(source, layout, config, recipe, device, embeddings, again=True)
    except DataError as error:
        raise DataError(f"{error} Practice reads the policy's demonstrations: name them with --data.") from error
    log.info("Practising beside %s demonstrated steps.", f"{len(data.training_rows):,}")
    demonstrations = data.demonstrations()
    return Taught(data, [each for part in network.encoders for each in part.transforms(demonstrations, vars(recipe))])
