"""The `arm` recipe: its sizes, chunk and noise, and the parts that it adds to a policy.

What depends on the data, the budget or the device is a smooth function of three numbers: the episodes in all, the
episodes of each task, and the work that the budget allows. With ten episodes and two minutes of one core, everything
has its smallest size.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diffusion_policy.actions.codecs import TargetsConfig
from diffusion_policy.datasets.windows import default_chunk, episodes_per_task
from diffusion_policy.encoders.hand.camera import HandConfig
from diffusion_policy.encoders.objects.encoder import DetectionConfig, ObjectsConfig
from diffusion_policy.encoders.objects.silhouette import SilhouetteConfig
from diffusion_policy.encoders.poses import find_poses
from diffusion_policy.encoders.vector import ProprioceptionConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.runtime.chunks import Feedback
from diffusion_policy.training.recipes.presets import Choices
from diffusion_policy.training.recipes.settings import Settings

log = logging.getLogger(__name__)


BASE_EPISODES, BASE_MINUTES = 10, 2.0
SECONDS_PER_UPDATE = 0.02
"""The nominal duration of an update for budgets in updates or epochs, so that sizes do not depend on the machine."""
GPU_CORES = 8
"""The number of CPU cores that a GPU is taken to equal. Networks this small leave most of a GPU idle."""
SPARE_FROM_EPISODES, ENOUGH_EPISODES, PLENTY_OF_EPISODES = 20, 50, 200
MOST_STORED_DECAY = 40


@dataclass(frozen=True)
class Resources:
    """The data and the hardware that a run has to work with."""

    lengths: np.ndarray
    """The length of each episode, in steps."""
    tasks: int
    control_hz: float | None
    cameras: bool
    simulated: bool
    cores: int
    gpu: bool


def choose_for_arm(choices: Choices, resources: Resources) -> None:
    episodes = min(len(resources.lengths), choices.given.get("max_episodes") or len(resources.lengths))
    each = episodes_per_task(episodes, resources.tasks)
    data_scale = max(episodes / BASE_EPISODES, 1)
    _choose_chunk(choices, float(np.median(resources.lengths)), resources.control_hz, each)
    minutes = round(BASE_MINUTES * data_scale ** (0.6 if resources.cameras else 0.3), 1)
    choices.choose(f"Setting the time budget for {episodes} episodes", {"minutes": minutes})
    if episodes < SPARE_FROM_EPISODES and resources.simulated:
        choices.choose(f"Holding nothing out, because none of the {episodes} episodes can be spared", {"holdout": 0})

    work = _core_minutes(choices.settings(), resources, episodes)
    size = (data_scale * max(work / BASE_MINUTES, 1)) ** 0.25
    _choose_sizes(choices, f"{episodes} episodes and {work:.3g} minutes of one core's work", size, resources)

    _choose_noise(choices, each, work / minutes, resources)
    if choices.settings().prioritized:
        choices.choose("Skipping the second stage, because priorities are kept for one batch size", {"stored_share": 0})
    if (steps := choices.given.get("obs_horizon")) is not None:
        choices.choose("Letting the encoders read every observed step", {"encoder.steps": steps})


def _core_minutes(settings: Settings, resources: Resources, episodes: int) -> float:
    """Return the compute that the tightest budget allows, in minutes of one core. Extra cores count sublinearly."""
    passes = (settings.epochs or math.inf) * episodes * float(resources.lengths.mean()) / settings.batch_size
    by_updates = min(settings.steps or math.inf, passes) * SECONDS_PER_UPDATE / 60
    return min(
        by_updates, (settings.minutes or math.inf) * (GPU_CORES if resources.gpu else min(resources.cores, 4) ** 0.6)
    )


def _choose_sizes(choices: Choices, reason: str, size: float, resources: Resources) -> None:
    """Scale the networks by `size`: 1 for the smallest run, about 2 for 50 episodes in 5 minutes, 10 overnight."""

    def grown(smallest: int, power: float, multiple: int, most: int) -> int:
        return min(multiple * round(smallest * size**power / multiple), most)

    width = grown(192, 0.35, 32, 768)
    sizes = {"condition.width": width, "mlp.width": width, "mlp.blocks": grown(2, 0.25, 1, 6)}
    if resources.cameras:
        views = {"view_size": grown(32, 0.15, 4, 64), "overview_size": grown(32, 0.25, 4, 96)}
        views |= {
            "whole_size": grown(56, 0.2, 4, 128),
            "channels": grown(32, 0.15, 16, 64),
            "keypoints": grown(16, 0.15, 4, 32),
        }
        sizes |= {f"encoder.{name}": value for name, value in views.items()}
        sizes |= {"image_size": grown(160, 0.15, 32, 320), "objects.updates": grown(800, 0.5, 50, 4000)}
        # Cores split a batch into shards of 32 windows. A GPU takes as long for a small batch as for a large one.
        sharded = resources.cores > 1 and choices.settings().steps is None
        sizes |= {
            "batch_size": grown(128, 0.55, 64, 1024) if resources.gpu else grown(32, 0.6, 32 if sharded else 16, 256)
        }
    else:
        sizes |= {"batch_size": 512, "noise_draws": 1}
    choices.choose(f"Sizing the networks for {reason}", sizes)


def _choose_noise(choices: Choices, episodes: float, work: float, resources: Resources) -> None:
    """Choose the regularisation against overfitting. It weakens as `episodes`, the number per task, grows.

    `work` is the budget's compute as a multiple of the default budget's on one core.
    """
    scarce = 1 - np.clip(math.log(episodes / BASE_EPISODES, PLENTY_OF_EPISODES / BASE_EPISODES), 0, 1)
    strength = min(1, ENOUGH_EPISODES / episodes)
    noise: dict[str, float] = {"mlp.dropout": 0.1 * strength}
    if resources.cameras:
        choices.choose(
            "Adding noise to the robot's state, so that the policy has to use its cameras", {"blur_state": True}
        )
        noise |= {"feature_noise": 0.15 * strength, "stage.blur": choices.given.get("blur_state", scarce)}
        # As the feature noise fades, shorten the second stage, which would otherwise memorise the stored features.
        noise |= {"stored_blur": scarce**4, "stored_share": 0.55 * strength}
        if work > 1 and "weight_decay" not in choices.given:
            # A long second stage memorises the demonstrated reaches, and then misses objects that lie elsewhere.
            noise |= {"stored_decay": min(work**3, MOST_STORED_DECAY) ** strength}
        noise |= {"encoder.overview_follows": scarce, "objects.place_gain": 1 - scarce**2}
        # Random object positions teach the policy to ignore an occluded object, but cost precision on large datasets.
        noise |= {"objects.mistaken": ObjectsConfig.mistaken * scarce**4}
        # With many episodes, the encoder locates objects precisely against the background, which swapping it prevents.
        noise |= {"hand.other_rooms": HandConfig.other_rooms * min(1, 2.5 * scarce)}
    choices.choose(
        f"Setting the training noise for {episodes:.0f} episodes a task",
        {name: round(float(value), 2) for name, value in noise.items()},
    )


def _choose_chunk(choices: Choices, length: float, control_hz: float | None, episodes: float) -> None:
    """Choose the horizons: the default ones for `episodes` per task of a median `length`, around any that are given."""
    given = choices.given
    past = given.get("obs_horizon", Settings.obs_horizon) - 1
    predicted, executed = default_chunk(length, control_hz, episodes)
    predicted = max(predicted, given.get("action_horizon", 0))
    if "pred_horizon" in given:
        executed = min(executed, (given["pred_horizon"] - past) // 2)
    predicted, executed = given.get("pred_horizon", past + predicted), given.get("action_horizon", max(1, executed))
    chunk = {"pred_horizon": predicted, "action_horizon": executed}
    if given.get("objective", "coarse") == "coarse":
        chunk["mlp.stride"] = max(1, round(predicted / 24))
    else:
        chunk["mlp.passes_noise"] = True
    choices.choose(f"Fitting the action chunk to episodes of about {length:.0f} steps", chunk)


def with_arm_parts(config: PolicyConfig, settings: Settings, vectors: Mapping[str, np.ndarray]) -> PolicyConfig:
    """Add the encoders and the codec that the robot's profile and its sensors allow. `vectors` are (steps, size)."""
    spec, encoders, codecs = config.spec, list(config.encoders), config.codecs
    cameras = [each for each in encoders if isinstance(each, HandConfig) and each.features[0] in spec.images]
    for part in (ObjectsConfig, SilhouetteConfig):  # Each is dropped later if it detects nothing in the data.
        encoders += [part(features=each.features) for each in cameras if each.features[1:]]
    states = [
        each for each in encoders if isinstance(each, ProprioceptionConfig) and each.features == tuple(spec.vectors)
    ]
    if states and (poses := find_poses(spec, vectors)):
        log.info(
            "The state holds the pose of %d object(s), so the policy also sees it from the hand.", len(poses.objects)
        )
        skipped = tuple(index for pose in poses.repeats for index in pose.entries)
        encoders = [replace(each, skipped=skipped) if each is states[0] else each for each in encoders] + [poses]
    if settings.relative_actions and not settings.relative_to and (feedback := Feedback.fitting(spec)):
        log.info(
            "Learning the action's steps as targets, executed in closed loop (--no-relative-actions turns it off)."
        )
        codecs = (TargetsConfig(feedback=feedback), *codecs)
    return replace(config, encoders=tuple(encoders), codecs=codecs)


def with_second_stage_noise(settings: Settings, config: PolicyConfig, given: Mapping[str, Any]) -> Settings:
    """Turn off the state noise of the second stage if objects were found, unless the user has set it.

    State noise forces the policy to use its images. With detected objects, the second stage no longer needs it. It
    would only teach the policy to infer the robot's pose from the arm's appearance, which fails if the camera moves.
    """
    found = any(isinstance(each, ObjectsConfig) for each in config.encoders)
    if not (found and settings.stored_share and settings.stored_blur) or given.get("stored_blur") is not None:
        return settings
    log.info(
        "Leaving the state free of noise in the second stage, since the objects guide the policy (--stored-blur 0)."
    )
    return replace(settings, stored_blur=0.0)


def require_one_frame_size(config: PolicyConfig) -> None:
    """Check that a camera's encoders read frames of one size, since hands and objects are found in the same pixels."""
    for each in config.encoders:
        if isinstance(each, HandConfig | DetectionConfig):
            camera = each.features[0]
            if each.frames(config.spec)[camera].size != config.frames[camera].size:
                raise SettingsError(
                    f"The encoders of {camera} ask for frames of two sizes. Set both with --image-size."
                )
