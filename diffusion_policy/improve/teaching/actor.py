"""An actor of a run with a teacher. What it plays depends on the stage that the learner has reached."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch

from diffusion_policy.actions.targets import Targets
from diffusion_policy.evaluation.rollout import Episode
from diffusion_policy.improve.experience import Columns, Experience, TeacherWeights, Weights, load_arrays
from diffusion_policy.improve.guard import scene_layout
from diffusion_policy.improve.imitating.actor import ImitatingActor
from diffusion_policy.improve.pool import Player
from diffusion_policy.improve.settings import Practice
from diffusion_policy.improve.teaching.teacher import chooser_settings
from diffusion_policy.policy.choosing import Network, build_network
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.scene import SCENE
from diffusion_policy.tasks.task import Task
from diffusion_policy.transforms.base import ACTIONS, path_of

TEACHER_SHIFT = 0.3
"""How far the teacher explores, in the denoiser's units."""


class TeachingActor:
    def __init__(
        self,
        network: PolicyNetwork,
        task: Task,
        settings: Practice,
        index: int,
        life: tuple[int, ...],
        choosing_actors: Callable[[Network, Practice], list[Player]],
    ) -> None:
        layout = scene_layout(task, network.config.spec)
        assert layout is not None
        observed = layout.observed_by(network.config.outer_spec)
        self._actor, self._settings = ImitatingActor(network, task, settings, index, life, observed), settings
        self._network, self._choosing_actors, self._stack = network, choosing_actors, ExitStack()
        self._teacher: TorchPolicy | None = None
        self._choosers: Iterator[Player] | None = None

    def play(self, weights: Weights) -> Experience:
        actor, count = self._actor, self._settings.round_episodes
        teacher = self._loaded(weights.teacher) if weights.teacher else actor.policy
        if weights.stage == "choosing":
            return replace(self._next_chooser(teacher).play(weights), stage=weights.stage)
        load_arrays(teacher.network if weights.stage == "imitating" else self._network, weights.arrays)
        if weights.stage != "teaching":
            shift = TEACHER_SHIFT if weights.stage == "imitating" else 0
            played = actor.episodes(teacher, count, frames=False, largest_shift=shift)
            return replace(actor.experience(_successes(played), weights), stage=weights.stage)
        shown = _successes(actor.episodes(teacher, (count + 1) // 2, frames=True))
        labelled = [
            (episode, self._labelled(windows, teacher))
            for episode, windows in actor.episodes(actor.policy, count // 2, frames=True)
        ]
        experience = actor.experience([*shown, *labelled], weights)
        experience.columns.pop(SCENE, None)  # The policy is never given it.
        experience.terminated[len(shown) :] = False  # Labels are not what was played.
        return replace(experience, stage=weights.stage)

    def _loaded(self, weights: TeacherWeights) -> TorchPolicy:
        if not self._teacher or self._teacher.config != weights.config:
            self._teacher = TorchPolicy(build_network(weights.config).requires_grad_(False)).untraced()
        load_arrays(self._teacher.network, weights.arrays)
        return self._teacher

    def _next_chooser(self, teacher: TorchPolicy) -> Player:
        if self._choosers is None:
            actors = self._choosing_actors(teacher.network, chooser_settings(self._settings))
            self._choosers = cycle([self._stack.enter_context(closing(each)) for each in actors])
        return next(self._choosers)

    def _labelled(self, windows: Columns, teacher: TorchPolicy) -> Columns:
        """The windows with the teacher's chunks in place of the policy's actions (DAgger; Ross et al., 2011)."""
        history, start = {name: windows[name] for name in teacher.spec.observations}, teacher.spec.executed.start
        chunks = teacher.predict(history, seed=int(self._actor.random.integers(2**31)), full=True)
        actions = torch.from_numpy(np.concatenate([windows[ACTIONS][:, :start], chunks], 1))
        for codec in (each for each in self._network.codecs if isinstance(each, Targets)):
            actions = codec.from_standing(actions.to(codec.rest.device)).cpu()  # No robot has moved along these.
        standing = {
            path_of(name): windows[name][:, -1:].repeat(actions.shape[1], 1)
            for name in history
            if path_of(name) in windows
        }
        return windows | standing | {ACTIONS: actions.numpy()}

    def close(self) -> None:
        self._stack.close()
        self._actor.close()


def _successes(played: Iterator[tuple[Episode, Columns]]) -> list[tuple[Episode, Columns | None]]:
    return [(episode, windows if episode.success else None) for episode, windows in played]
