"""The demonstrations that a policy came from, and the recipe that it was trained by."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch

from diffusion_policy.encoders.hand.camera import HandCamera
from diffusion_policy.errors import CheckpointError, DataError
from diffusion_policy.improve.experience import Columns
from diffusion_policy.improve.imitating.windows import WINDOWS_WITHOUT
from diffusion_policy.policy.checkpoint import RUN_CHECKPOINT
from diffusion_policy.policy.choosing import proposer_of
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.catalogue import layout_for_policy
from diffusion_policy.training.batches.data import TrainingData
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.setup import fitted_displacement, opened
from diffusion_policy.transforms.base import ACTIONS, Transform
from diffusion_policy.transforms.displacement import Displacement

log = logging.getLogger(__name__)

MOST_EPISODES, BLOCK_EPISODES = 200, 10
STATE_COLUMNS = ("states", "full_state")


@dataclass(frozen=True)
class Taught:
    data: TrainingData
    rooms: list[Transform]
    """What puts a batch's frames into other rooms, as in training."""
    displacement: Displacement | None
    states: np.ndarray | None
    """(steps, size): the simulator's, if the dataset has them."""

    @property
    def stretches(self) -> np.ndarray:
        """(episodes, 2): those that practice reads."""
        stretches = self.data.split.training
        return stretches[np.sort(np.random.default_rng(0).permutation(len(stretches))[:MOST_EPISODES])]

    def windows(self) -> Iterator[tuple[Columns, np.ndarray]]:
        """Some windows of each episode, as practice cuts its own, with the number that each episode has."""
        data, spec = self.data, self.data.spec
        latest = data.training[:, spec.executed.start].numpy()
        episodes = [np.flatnonzero((start <= latest) & (latest < stop)) for start, stop in self.stretches]
        episodes = [each[:: max(1, len(each) // WINDOWS_WITHOUT)] for each in episodes if len(each)]
        for start in range(0, len(episodes), BLOCK_EPISODES):
            block = episodes[start : start + BLOCK_EPISODES]
            batch = data.batch(data.training[np.concatenate(block)], spec.observations)
            data.complete(batch)
            columns = {
                name: values.cpu().numpy() for name, values in (batch.history | {ACTIONS: batch.actions}).items()
            }
            yield columns, np.array([len(each) for each in block])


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
            states = next((source.read_all(key) for key in STATE_COLUMNS if key in source.columns), None)
    except DataError as error:
        raise DataError(f"{error} Practice reads the policy's demonstrations: name them with --data.") from error
    log.info("Practising beside %s demonstrated steps.", f"{len(data.training_rows):,}")
    demonstrations = data.demonstrations()
    cameras = (each for each in network.encoders if isinstance(each, HandCamera))
    rooms = [each for camera in cameras for each in camera.transforms(demonstrations, vars(recipe))]
    return Taught(data, rooms, fitted_displacement(config, demonstrations, recipe.displacement), states)
