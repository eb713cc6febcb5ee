"""From settings to an untrained learner: reading the data, and fitting the recipe to it."""

import logging
from collections.abc import Collection
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import torch

from diffusion_policy.policy.config import Architecture, PolicyConfig
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.catalogue import task_for_data
from diffusion_policy.tasks.layouts import generic_layout
from diffusion_policy.tasks.named_data import open_data
from diffusion_policy.tasks.task import Layout, Task
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.recipe import fit_recipe
from diffusion_policy.training.settings import Settings

log = logging.getLogger(__name__)


def prepare(
    settings: Settings, device: torch.device, chosen: Collection[str] | None = None
) -> tuple[Learner, Task | None]:
    """Nothing is written. `chosen` names what the user set for a new run; without it, `settings` are final."""
    with open_data(settings.data) as source:
        task = task_for_data(source, settings.env, settings.env_kwargs)
        images = settings.encoder != "none"
        layout = task.layout(source, images=images) if task else generic_layout(source, images=images)
        if chosen is not None:
            settings = fit_recipe(settings, chosen, layout, task)
        spec = make_spec(layout, task, settings)
        data = TrainingData(source, layout, spec, settings, device)
        origin = source.attributes.get("source")

    uses_scene = settings.relative_points or settings.relative_actions
    config = PolicyConfig(
        spec=spec,
        model=settings.architecture(),
        scene=task.scene if task and uses_scene else None,
        environment=task.environment if task else None,
        training=_provenance(settings, data, origin),
    )
    torch.manual_seed(settings.seed)
    network = PolicyNetwork(config)
    network.fit_scaling(*data.training_vectors())
    data.hold_on_device()
    learner = Learner(network.to(device), data, settings, task.symmetry if task else None)

    observed = ", ".join(f"{name} {feature.shape}" for name, feature in spec.observations.items())
    log.info(
        f"{data.episodes:,} episodes, {data.steps:,} steps: {len(data.training):,} windows to train on and "
        f"{len(data.held_out):,} held out. Observing {observed}; the action has size {spec.action_size}."
    )
    log.info(
        f"Preset {settings.preset}: {sum(weights.numel() for weights in network.parameters()):,} parameters on "
        f"{device}, in {'bfloat16' if learner.mixed else 'float32'}."
    )
    return learner, task


def make_spec(layout: Layout, task: Task | None, settings: Settings) -> Spec:
    spec = Spec(
        observations={name: view.feature for name, view in layout.observations.items()},
        action=layout.action.feature,
        obs_horizon=settings.obs_horizon,
        pred_horizon=settings.pred_horizon,
        action_horizon=settings.action_horizon,
    )
    if task is None:
        return spec
    return replace(spec, control_hz=task.control_hz, action_low=task.action_low, action_high=task.action_high)


def _provenance(settings: Settings, data: TrainingData, origin: object) -> dict[str, Any]:
    """Checkpoints get shared, so this names the dataset but not the folder that it lay in."""
    elsewhere = {"data", "env", "env_kwargs", *(entry.name for entry in fields(Architecture))}
    return {
        "method": "imitation",
        "data": {
            "name": Path(settings.data).name,
            "source": origin if isinstance(origin, str) else None,
            "episodes": data.episodes,
            "steps": data.steps,
            "fingerprint": data.fingerprint,
        },
        "settings": {name: value for name, value in msgspec.to_builtins(settings).items() if name not in elsewhere},
        "versions": {name: version(name) for name in ("diffusion-policy", "torch")},
    }
