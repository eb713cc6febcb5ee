"""What the `arm` preset derives from the data: how much it may trust the state, how long a chunk is, and its sizes."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diffusion_policy.encoders.base import Demonstrations
from diffusion_policy.encoders.hand.camera import HandConfig
from diffusion_policy.encoders.stage import StageConfig
from diffusion_policy.encoders.vector import MotionConfig, VectorConfig
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.training.recipes.choices import Choices
from diffusion_policy.training.recipes.presets import ARM_DOZENS, ARM_HUNDREDS, ARM_TASKS, ARM_VECTORS
from diffusion_policy.training.recipes.settings import FEW_EPISODES, Settings

log = logging.getLogger(__name__)

DOZENS, HUNDREDS = 20, 100
"""The counts of episodes from which the recipe grows."""
MANY_TASKS = 10
CHUNKS_AN_EPISODE = 8


def choose_for_arm(choices: Choices, episode_ends: np.ndarray, tasks: int, *, cameras: bool, simulated: bool) -> None:
    episodes = min(len(episode_ends), choices.settings().max_episodes or len(episode_ends))
    each, counted = episodes // tasks, f"{episodes // tasks} episodes{' a task' * (tasks > 1)}"
    few, length = episodes < DOZENS, int(np.median(np.diff(episode_ends, prepend=0)))
    if not cameras:
        choices.choose("Without a camera, updates are cheap", ARM_VECTORS)
    elif each < HUNDREDS:
        choices.choose(f"{counted} could be replayed from the state, without looking", {"blur_state": True})
    if cameras and not few:
        choices.choose(
            f"{episodes} episodes can teach a larger network", ARM_DOZENS if episodes < HUNDREDS else ARM_HUNDREDS
        )
    if cameras and tasks >= MANY_TASKS and episodes >= HUNDREDS:
        choices.choose(f"{tasks} tasks need more room and time", ARM_TASKS)
    if few and (simulated or episodes >= FEW_EPISODES):
        choices.choose("No episode can be spared", {"holdout": 0})
    if not choices.given.keys() & {"pred_horizon", "action_horizon"} and choices.settings().obs_horizon <= 2:
        # A share of the task, not a time: simulators and people do the same motion at very different speeds.
        predicted = int(np.clip(length // CHUNKS_AN_EPISODE // 4 * 4, 12 if few else 16, 48))
        horizons = {"pred_horizon": predicted, "action_horizon": predicted // (3 if few else 2)}
        choices.choose(f"An episode takes about {length} steps", horizons)


def for_riding_cameras(
    given: Mapping[str, Any], settings: Settings, config: PolicyConfig, data: Demonstrations
) -> tuple[Settings, PolicyConfig]:
    """If every camera moves with the robot, none shows where the robot is or where it is heading. The state has to."""
    cameras = [each for each in config.encoders if isinstance(each, HandConfig)]
    stage = next((each for each in config.encoders if isinstance(each, StageConfig)), None)
    undecided = given.get("blur_state") is None and given.get("motion") is None and config.spec.obs_horizon > 1
    alone = len(cameras) == len(config.spec.sensors) and len(data.stretches) >= DOZENS
    if not (stage and undecided and alone and all(each.rides(data) for each in cameras)):
        return settings, config
    log.info("Every camera moves with the robot, so only the state tells where it is: blur_state False, motion True.")
    plain = [*(VectorConfig(features=(name,)) for name in stage.features), MotionConfig(features=stage.features)]
    encoders, changes = (
        (*(each for each in config.encoders if each is not stage), *plain),
        {"blur_state": False, "motion": True},
    )
    return replace(settings, blur_state=False, motion=True), replace(
        config, encoders=encoders, recipe=config.recipe | changes
    )
