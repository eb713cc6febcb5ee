"""From the user's settings to an untrained learner."""

import logging
from collections.abc import Iterator, Mapping, Sequence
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
from diffusion_policy.datasets.identity import segments_within
from diffusion_policy.datasets.layout import Layout, chosen_layout, describe_layout
from diffusion_policy.datasets.profile.fit import no_wider
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import JoinedSource
from diffusion_policy.encoders.base import Augmented, Demonstrations, Illustrated, Survey, SurveyedConfig
from diffusion_policy.encoders.hand.camera import HandCamera
from diffusion_policy.encoders.hand.recordings import register_for_fine_tuning, register_recordings
from diffusion_policy.encoders.poses import ObjectPosesConfig
from diffusion_policy.encoders.resnet import PretrainedConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.augmentation import ACTIONS, Transform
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
from diffusion_policy.training.alarm import observation_statistics
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.pretrained import (
    grow_instructions,
    load_pretrained,
    read_pretrained,
    require_instructions_used,
    with_instructions,
)
from diffusion_policy.training.recipes.arm import with_second_stage_noise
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
    """Open the data, resolve the recipe, and fit a network to the demonstrations. Only the frame cache is written.

    `saved` is the checkpoint of a run that resumes, and `given` are then that run's final settings. With a `decoder`,
    videos may still be decoding on return, and the policy then has no alarm yet.
    """
    settings = with_changes(Settings(), given) if saved else Choices(given).settings()
    if settings.encoder != "none":
        kinds.find("encoders", settings.encoder, where=lambda config: config.selectable)
    earlier = load_torch(start, device="cpu").network if (start := saved or settings.init) is not None else None
    parent = replace(earlier.config, chooser=None) if earlier else None
    if parent and not saved:
        parent = with_todays_landmarks(parent)
    if earlier and earlier.config.chooser:
        log.warning("Fine-tuning changes the proposals, so the chooser is left out. Run improve again afterwards.")
    with open_datasets(settings) as source:
        task = _task(source, settings, parent)
        layout = layout_for_policy(parent, source) if parent else _layout(source, settings, task)
        require_instructions_used(settings.instructions, layout)
        log.info(describe_layout(source, layout))
        settings, config = (
            (settings, parent) if saved and parent else resolve(given, source, layout, task, parent, group.device)
        )
        # Whatever else can be wrong should show before the frames are decoded.
        if task and settings.rollouts:
            with closing(task.simulator(config.spec, None)) as simulator:
                simulator.announce()
        network, embeddings = _first_network(config, settings, layout, proposer_of(earlier) if earlier else None)
        group.device = suited_device(group.device, settings.device, network)
        if given.get("holdout") == 0 and not saved:  # The user asks to train on what an earlier run held out, too.
            network.config = replace(network.config, held_out=())
        data = TrainingData(
            source, layout, network.config, settings, group.device, embeddings, again=bool(saved), decoder=decoder
        )
        log_holdout(data.hashes, data.held_out_hashes, data.trained_on, None if saved else parent)

    demonstrations = replace(data.demonstrations(), mixed=in_bfloat16(settings, torch.device("cpu")))
    for camera in (each for each in network.encoders if isinstance(each, HandCamera)):
        if settings.init:
            register_for_fine_tuning(camera, demonstrations)
        else:
            register_recordings(camera.config, demonstrations)
    if not earlier:
        network = _fitted(network, demonstrations, settings.encoder_weights)
    transforms = _transforms(network, demonstrations, task if layout.task else None, settings)
    pictures = [each.picture(demonstrations) for each in network.encoders if isinstance(each, Illustrated)]
    if not saved:
        settings = with_second_stage_noise(settings, network.config, given)
        spec = with_magnitudes(_bounded_spec(network.config, parent, data, settings.profile), demonstrations)
        config = replace(network.config, spec=spec, environment=task.environment if task else None, usual=None)
        network.config = _with_provenance(config, parent, source, layout, data, settings)
        network.take_ranges()
    # A run that was stopped while its videos were being decoded has no alarm yet either.
    if not (data.decoding or network.config.usual or (saved and source.quick_to_read)):
        network.config = replace(network.config, usual=observation_statistics(data).to_plain())

    data.add_derived(network.precompute(demonstrations))
    if displacement := fitted_displacement(network.config, demonstrations, settings.displacement):
        vectors = {name: demonstrations.joined([name]) for name in config.spec.vectors}
        data.add_derived(displacement.columns(vectors, demonstrations.segments))
    data.hold_on_device()
    learner = Learner(network.to(group.device), data, settings, transforms, group, displacement)
    learner.pictures = [each for each in pictures if each is not None]
    _log_summary(learner, layout)
    return learner, task


def _fitted(network: PolicyNetwork, data: Demonstrations, encoder_weights: str) -> PolicyNetwork:
    """Let the encoders survey (analyse) the demonstrations, and fit a new policy's normalisation to them.

    If a survey changes an encoder's shape, the network is built again. The second build continues the first one's
    random stream, so removing either build would change the policy that a seed gives.
    """
    surveys: list[Survey] = []
    for part in network.config.encoders:
        if survey := part.survey(data, surveys) if isinstance(part, SurveyedConfig) else Survey(part):
            surveys.append(survey)
    if (encoders := tuple(each.config for each in surveys)) != network.config.encoders:
        network = _new_network(replace(network.config, encoders=encoders), encoder_weights)
    for encoder, survey in zip(network.encoders, surveys, strict=True):
        if survey.weights:
            encoder.load_state_dict(encoder.state_dict() | survey.weights)
    network.fit(data)
    return network


def _transforms(network: PolicyNetwork, data: Demonstrations, task: Task | None, settings: Settings) -> list[Transform]:
    """The encoders' and the task's batch transforms. One may name, in `enabled_by`, a setting that turns it off."""
    encoders = (each for each in network.encoders if isinstance(each, Augmented))
    wanted = [each for encoder in encoders for each in encoder.transforms(data)]
    wanted += task.adviser.transforms() if task and task.adviser else []
    return [each for each in wanted if not hasattr(each, "enabled_by") or getattr(settings, each.enabled_by)]


def _log_summary(learner: Learner, layout: Layout) -> None:
    data, group = learner.data, learner.group
    log.info(
        f"{data.episodes:,} episodes, {data.steps:,} steps: {len(data.training):,} windows to train on and "
        f"{len(data.held_out):,} held out."
    )
    if extras := [name for name in data.columns if name in layout.extras]:
        log.info("Training also reads the recorded %s. The policy itself does not.", ", ".join(extras))
    log.info(
        f"Preset {learner.settings.preset}: {sum(each.numel() for each in learner.network.parameters()):,} parameters "
        f"on {group.device}{f' in {group.size} processes' * (group.size > 1)}, in "
        f"{'bfloat16' if learner.step.mixed else 'float32'}."
    )


def _with_provenance(
    config: PolicyConfig,
    parent: PolicyConfig | None,
    source: EpisodeSource,
    layout: Layout,
    data: TrainingData,
    settings: Settings,
) -> PolicyConfig:
    """Record in `config` which columns and episodes the policy is trained on, and with which settings."""
    seen = config.trained_on if settings.init else {}
    # If the --init policy's training episodes are unknown, record none: an empty record means unknown.
    trained_on = data.trained_on | seen if seen or not settings.init else {}
    # An earlier run's held-out episodes are remembered even if this data lacks them, since the next run's may not.
    held_out = set(parent.held_out or () if parent else ()) - data.trained_on.keys() | set(data.held_out_hashes)
    return replace(
        config,
        columns={name: str(view.selection) for name, view in layout.observations.items()},
        task_texts=config.task_texts | task_texts(source, layout),
        action_columns=str(layout.action.selection),
        trained_on={key: max(steps, data.trained_on.get(key, 0)) for key, steps in trained_on.items()},
        held_out=tuple(sorted(held_out)),
        training=_training_record(settings, data, source.attributes.get("source")),
    )


def fitted_displacement(config: PolicyConfig, data: Demonstrations, strength: float) -> Displacement | None:
    """The transform that displaces the robot's state in training, or None if nothing is to be displaced."""
    if not (strength and config.spec.vectors):
        return None
    feedback = next((each.feedback for each in config.codecs if isinstance(each, TargetsConfig)), None)
    poses = [(each.hands, each.objects) for each in config.encoders if isinstance(each, ObjectPosesConfig)]
    (hands, objects), states = poses[0] if poses else ((), ()), data.joined(config.spec.vectors)
    return Displacement.fitted(config.spec, states, data.segments, strength, feedback, hands, objects)


def _bounded_spec(
    config: PolicyConfig, parent: PolicyConfig | None, data: TrainingData, statements: Sequence[str]
) -> Spec:
    """Fit the guards' bounds without trials: their actions may reach the bounds, so each refit would double them."""
    rows = torch.arange(data.steps)
    vectors = {name: data.read(name, rows).numpy() for name in config.spec.vectors}
    demonstrated = segments_within(data.split.training, data.inliers & ~data.in_trials)
    segments = demonstrated if len(demonstrated) else segments_within(data.split.training, data.inliers)
    spec = with_trained_bounds(config, parent, vectors, data.read(ACTIONS, rows).numpy(), segments, statements)
    return spec if len(demonstrated) or not parent else no_wider(spec, parent.spec)


def _first_network(
    config: PolicyConfig, settings: Settings, layout: Layout, earlier: PolicyNetwork | None
) -> tuple[PolicyNetwork, np.ndarray | None]:
    """Build the network with the weights that training starts from. Also returns any instructions' embeddings."""
    embeddings = None
    if config.spec.instructions:
        config, embeddings = with_instructions(config, layout, earlier)
    torch.manual_seed(settings.seed)
    if not earlier:
        return _new_network(config, settings.encoder_weights), embeddings
    network = PolicyNetwork(config)
    if embeddings is not None:
        grow_instructions(earlier, embeddings, network)
    network.load_state_dict(earlier.state_dict(), strict=False)  # Either may lack a continuation.
    return network, embeddings


def _new_network(config: PolicyConfig, encoder_weights: str) -> PolicyNetwork:
    network = PolicyNetwork(config)
    if any(isinstance(each, PretrainedConfig) for each in config.encoders):
        load_pretrained(network, *read_pretrained(encoder_weights))
    return network


@contextmanager
def open_datasets(settings: Settings) -> Iterator[EpisodeSource]:
    """Open the datasets and episodes that the settings name, as one source."""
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


def _training_record(settings: Settings, data: TrainingData, origin: object) -> dict[str, Any]:
    """Return the checkpoint's record of this training. Checkpoints get shared, so it names files but not folders."""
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
