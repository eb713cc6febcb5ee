"""From the user's settings, a preset and the data, to the final settings and the policy's parts."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from diffusion_policy import kinds
from diffusion_policy.actions.codecs import GripperFrameConfig, OffsetsConfig, RotationsConfig, ScaleConfig
from diffusion_policy.datasets.layout import Layout
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.encoders.base import Demonstrations, EncoderConfig, SurveyedConfig
from diffusion_policy.encoders.hand.depth import DepthConfig
from diffusion_policy.encoders.instruction import InstructionConfig
from diffusion_policy.encoders.keypoints import KeypointsConfig, RelativePointsConfig
from diffusion_policy.encoders.points import PointsConfig
from diffusion_policy.encoders.poses import RelativePosesConfig
from diffusion_policy.encoders.resnet import ResNetConfig
from diffusion_policy.encoders.vector import MotionConfig, ProprioceptionConfig, VectorConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.config import ConditionConfig, PolicyConfig
from diffusion_policy.models.continuation import ContinuationConfig
from diffusion_policy.models.denoisers.unet import CompactUnetConfig
from diffusion_policy.runtime.clouds import magnitudes
from diffusion_policy.spec import SENSORS, Spec
from diffusion_policy.tasks.catalogue import make_spec
from diffusion_policy.tasks.task import Adviser, Task
from diffusion_policy.training.recipes.arm import Resources, choose_for_arm, require_one_frame_size, with_arm_parts
from diffusion_policy.training.recipes.geometry import gripper_frame, named_offsets, tracked_offsets, with_profile
from diffusion_policy.training.recipes.presets import END_TO_END, END_TO_END_CAMERAS, PRESETS, Choices
from diffusion_policy.training.recipes.settings import HORIZONS, Settings

log = logging.getLogger(__name__)

RECIPE = ("preset", "encoder", "motion", "blur_state", "relative_points", "relative_actions", "denoiser", "objective")
"""The settings that choose a policy's parts. Its config records them, and fine-tuning cannot change them."""
FINE_TUNING_RATE = 0.3


def resolve(
    given: Mapping[str, Any],
    source: EpisodeSource,
    layout: Layout,
    task: Task | None,
    parent: PolicyConfig | None,
    device: torch.device | None = None,
) -> tuple[Settings, PolicyConfig]:
    """Decide all that is not `given`, and log each choice with its reason. `parent` is a policy to fine-tune."""
    cameras = any(view.feature.kind in SENSORS for view in layout.observations.values())
    lengths, gpu = np.diff(source.episode_ends, prepend=0), device is not None and device.type == "cuda"
    resources = Resources(
        lengths, _task_count(layout), source.fps, cameras, task is not None, torch.get_num_threads(), gpu
    )
    if parent:
        spec = with_profile(parent.spec, source, layout, task, Choices(given).settings().profile, trained=True)
        return _inherit(given, replace(parent, spec=spec), task, resources)
    adviser = task.adviser if task else None
    own_weights = given.get("encoder_weights") not in (None, Settings.encoder_weights)
    resnet = own_weights or issubclass(kinds.lookup("encoders", str(given.get("encoder"))) or object, ResNetConfig)
    choices = Choices(given, adviser.preset if adviser else "camera" if resnet else "arm")
    purpose = task.name if task and adviser else "a ResNet" if resnet else "any robot"
    choices.choose(f"Using the preset for {purpose}", {"preset": choices.values["preset"]})
    if not cameras and choices.values.get("encoder") != "none":
        choices.choose("Training on vectors alone, because there is no camera", {"encoder": "none"})
    if choices.preset.scales_with_data:
        choose_for_arm(choices, resources)

    settings = choices.settings()
    obstacle = _body_frame_obstacle(adviser, layout, settings)
    if obstacle and choices.values.get("body_frame"):
        _end_to_end(choices, obstacle, cameras)
    elif obstacle and settings.body_frame and "preset" in choices.given:
        raise SettingsError(f"The body's frame cannot be used: {obstacle}. Leave out --body-frame.")
    settings = choices.settings()
    if own_weights and settings.encoder != "pretrained":
        raise SettingsError("--encoder-weights needs the pretrained encoder. Add --preset camera, or leave it out.")

    horizons = (settings.obs_horizon, settings.pred_horizon, settings.action_horizon)
    spec = make_spec(layout, task, horizons, source.fps)
    spec = with_profile(spec, source, layout, task, settings.rotations + settings.profile)
    offsets, frame = named_offsets(settings.relative_to, spec), None
    advised = adviser and layout.task and not (offsets or settings.rotations)
    if settings.relative_actions and not (offsets or advised):
        spec, frame = gripper_frame(spec)
        offsets = None if frame else tracked_offsets(spec, gaps=choices.preset.arm_parts)
    config = _general_parts(choices, spec, offsets, frame)
    if choices.preset.arm_parts:
        vectors = {name: layout.observations[name].read(source) for name in spec.vectors}
        config = with_arm_parts(config, settings, vectors)
    if adviser and advised:
        config = adviser.parts(
            config,
            body_frame=not obstacle,
            relative_actions=settings.relative_actions,
            relative_points=settings.relative_points,
        )
    if "clip" in vars(config.objective) and not any(getattr(codec, "by", None) == "range" for codec in config.codecs):
        choices.choose("Leaving samples unclipped, because offsets reach beyond [-1, 1]", {"objective.clip": False})
    _fit_denoiser(choices, config)
    _spare_slow_rollouts(choices, task)
    recipe = {name: getattr(settings, name) for name in RECIPE} | {"body_frame": not obstacle}
    config = _filled(choices, replace(config, recipe=recipe, layout_task=layout.task))
    require_one_frame_size(config)
    return choices.settings(), _with_continuation(replace(config, objective=config.objective.sampled()), settings)


def _body_frame_obstacle(adviser: Adviser | None, layout: Layout, settings: Settings) -> str | None:
    """The reason why the policy cannot plan in the frame of the task's body, or None if it can."""
    if not (settings.body_frame and adviser):
        return "no simulator declares a body" if settings.body_frame else "it is turned off"
    return adviser.obstacle(
        layout,
        encoder=settings.encoder,
        augmented=settings.crop_ratio < 1 or settings.colour_jitter > 0,
        own_features=not (settings.relative_to or settings.rotations),
        relative_actions=settings.relative_actions,
    )


def _with_continuation(config: PolicyConfig, settings: Settings) -> PolicyConfig:
    """Add the network that continues a chunk from already committed actions, if `settings.prefix` is on.

    A chunk has to last until the next arrives, so at most half of one is committed.
    """
    steps = config.spec.full_horizon // 2 if settings.prefix else 0
    return replace(config, continuation=(config.continuation or ContinuationConfig(steps=steps)) if steps else None)


def with_magnitudes(spec: Spec, data: Demonstrations) -> Spec:
    """Record the magnitudes of depth and points, to tell millimetres from metres. A fine-tuned policy keeps its own."""
    described = {
        name: replace(
            each, magnitudes=tuple(magnitudes(each.kind, data.take(name, data.spread_rows()).numpy()).tolist())
        )
        for name, each in spec.observations.items()
        if each.kind in ("depth", "points") and not each.magnitudes
    }
    return replace(spec, observations=spec.observations | described)


def _task_count(layout: Layout) -> int:
    texts = (view.feature for view in layout.observations.values() if view.feature.kind == "text")
    return next((len(each.names or ()) for each in texts), 1)


def _spare_slow_rollouts(choices: Choices, task: Task | None) -> None:
    if task and not task.quick_to_simulate:
        choices.choose(
            f"Skipping rollouts, because episodes of {task.name} would take much of the budget", {"rollouts": 0}
        )


def _end_to_end(choices: Choices, obstacle: str, cameras: bool) -> None:
    longer = {"minutes": max(choices.values["minutes"], 10)}
    reason = f"Training end to end, not in the body's frame, because {obstacle}"
    choices.choose(reason, END_TO_END | END_TO_END_CAMERAS | longer if cameras else END_TO_END)


def _general_parts(
    choices: Choices, spec: Spec, offsets: OffsetsConfig | None, frame: GripperFrameConfig | None
) -> PolicyConfig:
    """The parts that serve any task: an encoder for each observation, the codecs, the denoiser and the objective."""
    settings = choices.settings()
    kind = KeypointsConfig if settings.encoder == "none" else kinds.find("encoders", settings.encoder)
    chosen = [kind(kind=settings.encoder, features=group) for group in kind.groups(spec)]
    encoded = [each.features[:1] if isinstance(each, SurveyedConfig) else each.features for each in chosen]
    left = [name for name in spec.observations if not any(name in each for each in encoded)]
    chosen += [KeypointsConfig(features=(name,)) for name in left if name in spec.images]
    chosen += [DepthConfig(features=(name, *spec.vectors)) for name in left if name in spec.of_kind("depth")]
    chosen += [PointsConfig(features=(name, *spec.vectors)) for name in left if name in spec.of_kind("points")]
    chosen += [InstructionConfig(features=(name,)) for name in left if name in spec.of_kind("text")]
    encoders: list[EncoderConfig] = [choices.fill(each, "encoder") for each in chosen]
    points = {each.features[0]: each.points(spec) for each in encoders if isinstance(each, KeypointsConfig)}
    if frame:
        encoders.append(RelativePosesConfig(features=frame.features))
        left = [name for name in left if name not in frame.features]
    vectors = tuple(name for name in left if name in spec.vectors)
    if vectors and (settings.blur_state or choices.preset.arm_parts):
        blur = float(bool(settings.blur_state))
        encoders.append(ProprioceptionConfig(features=vectors, blur=blur, reads_rotations=True))
    else:
        encoders += [VectorConfig(features=(name,)) for name in vectors]
    if settings.motion and vectors and spec.obs_horizon > 1:
        encoders.append(MotionConfig(features=vectors))
    if settings.relative_points and offsets and points:
        place = {"start": offsets.start, "stop": offsets.stop}
        encoders.append(RelativePointsConfig(features=(offsets.feature,), cameras=points, **place))  # type: ignore[arg-type]
    codecs = [
        offsets,
        RotationsConfig() if spec.action.rotations else None,
        frame,
        ScaleConfig(by="spread" if offsets or frame or settings.objective == "coarse" else "range"),
    ]
    return PolicyConfig(
        spec=spec,
        encoders=tuple(encoders),
        condition=ConditionConfig(),
        denoiser=kinds.find("denoisers", settings.denoiser)(),
        objective=kinds.find("objectives", settings.objective)(),
        codecs=tuple(filter(None, codecs)),
    )


def _fit_denoiser(choices: Choices, config: PolicyConfig) -> None:
    if not isinstance(denoiser := choices.fill(config.denoiser, "denoiser"), CompactUnetConfig):
        return
    needed = 1.5 * config.sample_size
    widths_given = any(name.endswith(".widths") for name in choices.given)
    if needed * denoiser.token_steps > denoiser.widths[0] and not widths_given:
        widths = tuple(max(width, 8 * math.ceil(needed / 8)) for width in denoiser.widths)
        reason = "Making the denoiser's tokens wider than their actions, so that the noise passes through whole"
        choices.choose(reason, {"denoiser.token_steps": 1, "denoiser.widths": widths})
    denoiser = choices.fill(denoiser, "denoiser")
    if denoiser.kernel_size == 1 and config.spec.pred_horizon > denoiser.deepest_token_steps():
        choices.choose(
            "Convolving over tokens, because the predicted steps do not fit into one", {"denoiser.kernel_size": 3}
        )


def _filled(choices: Choices, config: PolicyConfig, *, given_only: bool = False) -> PolicyConfig:
    single = {role: getattr(config, role) for role in ("condition", "denoiser", "objective")}
    lists = {"encoder": config.encoders, "codec": config.codecs}
    choices.require_used([*single.items(), *((role, part) for role, parts in lists.items() for part in parts)])
    parts = {role: choices.fill(part, role, given_only=given_only) for role, part in single.items()}
    for role, each in lists.items():
        parts[f"{role}s"] = tuple(choices.fill(part, role, given_only=given_only) for part in each)
    return replace(config, **parts)


def _inherit(
    given: Mapping[str, Any], parent: PolicyConfig, task: Task | None, resources: Resources
) -> tuple[Settings, PolicyConfig]:
    """Resolve a fine-tuning run: it keeps the parent's parts, horizons and preset, at a lower learning rate."""
    fixed = parent.recipe | {name: getattr(parent.spec, name) for name in HORIZONS}
    preset = fixed.pop("preset", None)
    choices = Choices(given, preset if preset in list(PRESETS) else "fast")
    for name, value in choices.given.items():
        # True only permits an option, so it never conflicts with the parent.
        differs = name in fixed and value is not True and value != fixed[name]
        if differs or (name in ("relative_to", "rotations", "observe", "action") and value):
            raise SettingsError(f"The policy in --init decides {name}. Leave it out, or train without --init.")
    if _filled(choices, parent, given_only=True) != parent:
        raise SettingsError("The policy in --init decides its parts' fields. Leave them out, or train without --init.")
    if choices.values.get("body_frame") and not fixed.get("body_frame"):
        _end_to_end(choices, "the policy in --init did", bool(parent.spec.sensors))
    choices.given |= {name: fixed[name] for name in HORIZONS}
    choices.keeps_parts = True
    if choices.preset.scales_with_data:
        choose_for_arm(choices, resources)
    _spare_slow_rollouts(choices, task)
    choices.values |= fixed
    choices.choose(
        "Lowering the learning rate for fine-tuning",
        {"learning_rate": FINE_TUNING_RATE * choices.settings().learning_rate},
    )
    parent = replace(parent, codecs=tuple(each.fine_tuned(parent.spec) for each in parent.codecs))
    if task and task.adviser:
        parent = replace(parent, encoders=tuple(map(task.adviser.fine_tuned, parent.encoders)))
    return choices.settings(), _with_continuation(parent, choices.settings())
