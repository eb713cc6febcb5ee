"""From the user's settings to an untrained learner."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from diffusion_policy import kinds
from diffusion_policy.actions.codecs import TargetsConfig
from diffusion_policy.configs import with_changes
from diffusion_policy.datasets.decoding import Decoder
from diffusion_policy.datasets.identity import stretches_within
from diffusion_policy.datasets.layout import Layout, chosen_layout, describe_layout
from diffusion_policy.datasets.profile.fit import no_wider
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import JoinedSource
from diffusion_policy.encoders.base import Demonstrations
from diffusion_policy.encoders.hand.camera import HandCamera
from diffusion_policy.encoders.hand.recordings import register_for_fine_tuning, register_recordings
from diffusion_policy.encoders.poses import ObjectPosesConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.augmentation import ACTIONS
from diffusion_policy.models.augmentation.state import Displacement
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.devices import suited_device
from diffusion_policy.models.migration import with_todays_landmarks
from diffusion_policy.models.network import PolicyNetwork, proposer_of
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.catalogue import (
    layout_for_policy,
    make_task,
    same_environment,
    task_class,
    task_for_data,
    task_texts,
)
from diffusion_policy.tasks.loading import load_torch
from diffusion_policy.tasks.named_data import open_several
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.alarm import usual_observations
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.pretrained import embedded, grow, load_pretrained, read_pretrained, require_used
from diffusion_policy.training.recipes.arm import with_objects_in_mind
from diffusion_policy.training.recipes.geometry import with_trained_bounds
from diffusion_policy.training.recipes.presets import Choices
from diffusion_policy.training.recipes.recipe import resolve, with_magnitudes
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.split import log_holdout
from diffusion_policy.training.step import in_bfloat16

log = logging.getLogger(__name__)


def prepare(
    given: Mapping[str, Any], group: ProcessGroup, saved: Path | None = None, decoder: Decoder | None = None
) -> tuple[Learner, Task | None]:
    """Nothing is written but the frame cache.

    `saved` is a resumed run's own checkpoint. With it, `given` are that run's final settings.
    With a `decoder`, videos may still be decoding on return. The policy then has no alarm yet.
    """
    settings = with_changes(Settings(), given) if saved else Choices(given).settings()
    if settings.encoder != "none":
        kinds.find("encoders", settings.encoder, without=kinds.RECIPE_ENCODERS)
    earlier = load_torch(start, device="cpu").network if (start := saved or settings.init) is not None else None
    parent = replace(earlier.config, chooser=None) if earlier else None
    if parent and not saved:
        parent = with_todays_landmarks(parent)
    if earlier and earlier.config.chooser:
        log.warning("Fine-tuning changes the proposals, so the chooser is left out. Run improve again afterwards.")
    with opened(settings) as source:
        task = _task(source, settings, parent)
        layout = layout_for_policy(parent, source) if parent else _layout(source, settings, task)
        require_used(settings.instructions, layout)
        log.info(describe_layout(source, layout))
        settings, config = (
            (settings, parent) if saved and parent else resolve(given, source, layout, task, parent, group.device)
        )
        # Whatever else can be wrong should show before the frames are decoded.
        if task and settings.rollouts:
            with closing(task.simulator(config.spec, None)) as simulator:
                simulator.announce()
        network, embeddings = _first_network(config, settings, layout, proposer_of(earlier) if earlier else None)
        config, group.device = network.config, suited_device(group.device, settings.device, network)
        seen = config.trained_on if settings.init else {}
        if given.get("holdout") == 0 and not saved:  # The user asks to train on what an earlier run held out, too.
            config = replace(config, held_out=())
        data = TrainingData(
            source, layout, config, settings, group.device, embeddings, again=bool(saved), decoder=decoder
        )
        log_holdout(data.hashes, data.held_out_hashes, data.trained_on, None if saved else parent)
        origin = source.attributes.get("source")

    demonstrations = replace(data.demonstrations(), mixed=in_bfloat16(settings, torch.device("cpu")))
    for camera in (each for each in network.encoders if isinstance(each, HandCamera)):
        if settings.init:
            register_for_fine_tuning(camera, demonstrations)
        else:
            register_recordings(camera.config, demonstrations)
    if not earlier:
        if (
            encoders := tuple(filter(None, (each.surveyed(demonstrations) for each in config.encoders)))
        ) != config.encoders:
            network = PolicyNetwork(config := replace(config, encoders=encoders))
        network.fit(demonstrations)
    transforms = [each for encoder in network.encoders for each in encoder.transforms(demonstrations, vars(settings))]
    if task and task.adviser and layout.task:
        transforms += task.adviser.transforms(vars(settings))
    pictures = [picture for encoder in network.encoders if (picture := encoder.picture(demonstrations)) is not None]
    if not saved:
        settings = with_objects_in_mind(settings, config, given)
        # If it is not known what the first policy saw, nothing is known to be unseen by this one.
        marks = data.trained_on | seen if seen or not settings.init else {}
        network.config = replace(
            config,
            spec=with_magnitudes(_bounded_spec(config, parent, data, settings), demonstrations),
            environment=task.environment if task else None,
            columns={name: str(view.selection) for name, view in layout.observations.items()},
            task_texts=config.task_texts | task_texts(source, layout),
            action_columns=str(layout.action.selection),
            trained_on={mark: max(steps, data.trained_on.get(mark, 0)) for mark, steps in marks.items()},
            held_out=_held_out_so_far(parent, data),
            training=_provenance(settings, data, origin),
            usual=None,
        )
        network.take_ranges()
    # A run that was stopped while its videos were being decoded has no alarm yet either.
    if not (data.decoding or network.config.usual or (saved and source.quick_to_read)):
        network.config = replace(network.config, usual=usual_observations(data).to_plain())
    data.add_derived({name: rows for each in network.encoders for name, rows in each.columns(demonstrations).items()})
    if displacement := fitted_displacement(config, demonstrations, settings.displacement):
        vectors = {name: demonstrations.joined([name]) for name in config.spec.vectors}
        data.add_derived(displacement.columns(vectors, demonstrations.stretches))
    data.hold_on_device()
    learner = Learner(network.to(group.device), data, settings, transforms, group, displacement)
    learner.pictures = pictures
    log.info(
        f"{data.episodes:,} episodes, {data.steps:,} steps: {len(data.training):,} windows to train on and "
        f"{len(data.held_out):,} held out."
    )
    if extras := [name for name in data.columns if name in layout.extras]:
        log.info("Training also reads the recorded %s. The policy itself does not.", ", ".join(extras))
    log.info(
        f"Preset {settings.preset}: {sum(weights.numel() for weights in network.parameters()):,} parameters on "
        f"{group.device}{f' in {group.size} processes' * (group.size > 1)}, in "
        f"{'bfloat16' if learner.step.mixed else 'float32'}."
    )
    return learner, task


def _held_out_so_far(parent: PolicyConfig | None, data: TrainingData) -> tuple[str, ...]:
    """An earlier run's are remembered even if this data lacks them, since the next fine-tuning may not."""
    earlier = set(parent.held_out or ()) if parent else set()
    return tuple(sorted(earlier - data.trained_on.keys() | set(data.held_out_hashes)))


def fitted_displacement(config: PolicyConfig, data: Demonstrations, strength: float) -> Displacement | None:
    if not (strength and config.spec.vectors):
        return None
    feedback = next((each.feedback for each in config.codecs if isinstance(each, TargetsConfig)), None)
    poses = next(
        ((each.hands, each.objects) for each in config.encoders if isinstance(each, ObjectPosesConfig)), ((), ())
    )
    return Displacement.fitted(
        config.spec, data.joined(config.spec.vectors), data.stretches, strength, feedback, *poses
    )


def _bounded_spec(config: PolicyConfig, parent: PolicyConfig | None, data: TrainingData, settings: Settings) -> Spec:
    """A trial's actions may reach the guards, which would double with each round of training if those counted."""
    rows = torch.arange(data.steps)
    vectors = {name: data.read(name, rows).numpy() for name in config.spec.vectors}
    demonstrated = stretches_within(data.split.training, data.tame & ~data.in_trials)
    stretches = demonstrated if len(demonstrated) else stretches_within(data.split.training, data.tame)
    spec = with_trained_bounds(config, parent, vectors, data.read(ACTIONS, rows).numpy(), stretches, settings.profile)
    return spec if len(demonstrated) or not parent else no_wider(spec, parent.spec)


def _first_network(
    config: PolicyConfig, settings: Settings, layout: Layout, earlier: PolicyNetwork | None
) -> tuple[PolicyNetwork, np.ndarray | None]:
    """With the weights that training starts from, and the embeddings of any instructions."""
    embeddings = None
    if config.spec.instructions:
        config, embeddings = embedded(config, layout, earlier)
    torch.manual_seed(settings.seed)
    network = PolicyNetwork(config)
    if earlier:
        if embeddings is not None:
            grow(earlier, embeddings, network)
        network.load_state_dict(earlier.state_dict(), strict=False)  # Either may lack a continuation.
    elif settings.encoder == "pretrained":
        load_pretrained(network, *read_pretrained(settings.encoder_weights))
    return network, embeddings


@contextmanager
def opened(settings: Settings) -> Iterator[EpisodeSource]:
    with ExitStack() as stack:
        chosen = {"episodes": settings.episodes, "skip_episodes": settings.skip_episodes}
        source = open_several(settings.data, stack, instructions=settings.instructions, **chosen)
        if isinstance(source, JoinedSource) and source.unshared:
            log.warning("Not every dataset has %s, so these are left out.", ", ".join(source.unshared))
        if settings.data_weights and len(settings.data_weights) != len(source.parts):
            raise SettingsError(
                f"There are {len(settings.data_weights)} --data-weights for {len(source.parts)} datasets with episodes "
                "to use. Give one for each."
            )
        yield source


def _task(source: EpisodeSource, settings: Settings, parent: PolicyConfig | None) -> Task | None:
    known = parent.environment if parent else None
    task: Task | None
    if known and same_environment(known.id, env := settings.env or known.id):
        kwargs = known.kwargs | task_class(env).recorded_kwargs(source) | settings.env_kwargs
        task = make_task(env, kwargs, known.keys | settings.env_keys)
    else:
        name = settings.env or ("none" if parent else None)
        task = task_for_data(source, name, settings.env_kwargs, settings.env_keys)
    if task and task.agents:
        raise SettingsError(
            f"{task.name} has several agents, and imitation trains one. Give --env that of one agent, or none, and "
            "afterwards make a team with: diffusion-policy improve --algo qmix"
        )
    return task


def _layout(source: EpisodeSource, settings: Settings, task: Task | None) -> Layout:
    images = settings.encoder != "none"
    if task and not (settings.observe or settings.action):
        return task.layout(source, images=images)
    return chosen_layout(source, settings.observe, settings.action, images=images)


def _provenance(settings: Settings, data: TrainingData, origin: object) -> dict[str, Any]:
    """Checkpoints get shared, so this names files but not the folders that they lay in."""
    elsewhere = ("data", "env", "env_kwargs", "env_keys")
    stated = {name: value for name, value in msgspec.to_builtins(settings).items() if name not in elsewhere}
    return {
        "method": "imitation",
        "data": {
            "name": " + ".join(Path(name).name for name in settings.data),
            "source": origin if isinstance(origin, str) else None,
            "episodes": data.episodes,
            "steps": data.steps,
            "fingerprint": data.fingerprint,
        },
        "settings": stated | {name: stated[name] and Path(stated[name]).name for name in ("init", "encoder_weights")},
        "versions": {name: version(name) for name in ("diffusion-policy", "torch")},
    }
