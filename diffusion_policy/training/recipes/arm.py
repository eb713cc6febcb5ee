"""What the `arm` preset derives from the data: how much it may trust the state, how long a chunk is, and its sizes."""

import numpy as np

from diffusion_policy.training.recipes.choices import Choices
from diffusion_policy.training.recipes.presets import ARM_DOZENS, ARM_HUNDREDS, ARM_TASKS, ARM_VECTORS
from diffusion_policy.training.recipes.settings import FEW_EPISODES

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
    if many := cameras and tasks >= MANY_TASKS and episodes >= HUNDREDS:
        choices.choose(f"{tasks} tasks need more room and time", ARM_TASKS)
    elif cameras and not few:
        larger = ARM_DOZENS if each < HUNDREDS else ARM_HUNDREDS
        choices.choose(f"{episodes} episodes can teach a larger network", larger)
    if few and (simulated or episodes >= FEW_EPISODES):
        choices.choose("No episode can be spared", {"holdout": 0})
    if not choices.given.keys() & {"pred_horizon", "action_horizon"} and choices.settings().obs_horizon <= 2:
        # A share of the task, not a time: simulators and people do the same motion at very different speeds.
        predicted = int(np.clip(length // CHUNKS_AN_EPISODE // 4 * 4, 12 if few or many else 16, 48))
        horizons = {"pred_horizon": predicted, "action_horizon": predicted // (3 if few or many else 2)}
        choices.choose(f"An episode takes about {length} steps", horizons)
