"""An actor that explores among a policy's proposals."""

from dataclasses import replace

import numpy as np

from diffusion_policy.improve.choosing.apex import first_errors
from diffusion_policy.improve.choosing.exploration import (
    EpsilonGreedy,
    NoisyOffsets,
    exploration_rate,
    softmax_draw,
    team_exploration_rate,
)
from diffusion_policy.improve.choosing.runner import Runner
from diffusion_policy.improve.experience import Experience, Weights, load_arrays
from diffusion_policy.improve.settings import Practice


class Actor:
    def __init__(self, runner: Runner, settings: Practice, index: int, count: int, life: tuple[int, ...]) -> None:
        self._runner, self._settings, self._index = runner, settings, index
        self._epsilon = exploration_rate(index, count)
        self._random = np.random.default_rng([settings.seed, index, *life])

    def play(self, weights: Weights) -> Experience:
        chooser, algo = self._runner.network.chooser, self._settings.algo
        load_arrays(chooser, weights.arrays)
        if algo == "impala":
            experience = self._runner.play(softmax_draw, self._random)
        elif self._settings.for_teams:
            epsilon = team_exploration_rate(self._settings.first_epsilon or 0, weights.progress)
            experience = self._runner.play(EpsilonGreedy(epsilon), self._random)
        else:
            explore = (NoisyOffsets if algo == "apex-ddpg" else EpsilonGreedy)(self._epsilon)
            experience = self._runner.play(explore, self._random)
            experience.first_errors = first_errors(experience, self._settings)
        return replace(experience, version=weights.version, actor=self._index)

    def close(self) -> None:
        self._runner.close()
