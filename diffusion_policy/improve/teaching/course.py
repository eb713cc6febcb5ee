"""A run with a teacher: the teacher learns from the demonstrations, practises, and then teaches the policy."""

import logging
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from diffusion_policy.improve.choosing.learner import Learner
from diffusion_policy.improve.choosing.setup import first_round, make_learner, with_chooser
from diffusion_policy.improve.experience import Columns, Experience, Stage, TeacherWeights, Weights, arrays_of
from diffusion_policy.improve.imitating.demonstrations import Taught
from diffusion_policy.improve.imitating.learner import WindowLearner
from diffusion_policy.improve.imitating.windows import joined
from diffusion_policy.improve.teaching.teacher import chooser_settings, new_teacher
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.choosing import ChoosingNetwork, Network
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.tasks.scene import SceneLayout
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)

WATCHED_SUCCESSES, FEWEST_SUCCESSES = 16, 4
"""The teacher begins with the first, or with the second once the policy has had many tries."""
MANY_TRIES, LONG_WATCH = 100, 0.15
"""In episodes, and as a share of the budget."""
TEACHER_SHARE = 0.3
"""The teacher practises for at most this share of the budget that is left when it begins."""
READY_EPISODES, READY_SUCCESSES = 24, 22
"""It stops sooner once so many of its latest episodes succeed, unless it is to train a chooser."""
IMITATING_SHARE = 0.4
"""A teacher that practises by Ape-X or IMPALA first imitates for this share of its time, to have chunks to propose."""
JUDGED_EPISODES = 100


class Course:
    hoards = True

    def __init__(
        self, student: WindowLearner, task: Task, layout: SceneLayout, taught: Taught | None, shown: list[Columns]
    ) -> None:
        """`shown` are the teacher's windows of any demonstrations. With too few, it watches the policy play instead."""
        self.settings, self._student, self._task = student.settings, student, task
        self._layout, self._displacement = layout, taught.displacement if taught else None
        self._shown = shown if len(shown) >= FEWEST_SUCCESSES else []
        self._stage: Stage = "watching"
        self._learner: WindowLearner | Learner = student
        """The one whose turn it is."""
        self._span, self._teaching_from = (0.0, 1.0), 1.0
        """The shares of the budget at which the stage began and ends, and at which the teacher's practice ends."""
        self._watched: list[Experience] = []
        self._teacher: Network | None = None
        self._reads: list[str] = []
        self._practice_successes: deque[bool] = deque(maxlen=READY_EPISODES)
        self._teachers_successes: deque[bool] = deque(maxlen=JUDGED_EPISODES)

    def weights(self, version: int, progress: float) -> Weights:
        teacher = TeacherWeights(self._teacher.config, arrays_of(self._teacher)) if self._teacher else None
        return replace(self._learner.weights(version, self._within(progress)), stage=self._stage, teacher=teacher)

    def _within(self, progress: float) -> float:
        """The share of the stage that is over."""
        began, ends = self._span
        return min(max((progress - began) / (ends - began), 0), 0.999999)

    @property
    def hungry(self) -> bool:
        return not self._shown if self._stage == "watching" else self._learner.hungry

    def absorb(self, experience: Experience, progress: float) -> None:
        """A round that an actor began in an earlier stage is dropped."""
        if experience.stage == self._stage == "watching":
            self._watch(experience, progress)
        elif experience.stage == self._stage:
            self._learner.absorb(experience, self._within(progress))
            if self._stage == "imitating":
                self._practice_successes += experience.terminated.tolist()
            elif self._stage == "teaching":  # The teacher plays the first half of a round.
                self._teachers_successes += experience.terminated[: (len(experience.lengths) + 1) // 2].tolist()
        self._move_on(progress)

    def _watch(self, experience: Experience, progress: float) -> None:
        if not self._watched:
            self._span = progress, 1.0
        self._watched.append(experience)
        lengths = np.concatenate([each.lengths for each in self._watched])
        long = len(lengths) >= MANY_TRIES or progress - self._span[0] > LONG_WATCH
        if np.count_nonzero(lengths) < (FEWEST_SUCCESSES if long else WATCHED_SUCCESSES):
            return
        rounds, lengths = [each.columns for each in self._watched if each.columns], lengths[lengths > 0]
        windows = {name: np.concatenate([each[name] for each in rounds]) for name in rounds[0]}
        self._make_teacher(windows, lengths, "of the policy's successes", progress)

    def _make_teacher(self, windows: Columns, lengths: np.ndarray, source: str, progress: float) -> None:
        learner, points = new_teacher(
            self._student.averaged, self._layout, windows, lengths, self.settings, self._displacement
        )
        things, hands = ([self._layout.names[point] for point in each] for each in (points.things, points.hands))
        self._reads, self._watched = things + hands, []
        log.info(
            f"From {len(lengths)} {source}, the teacher finds what matters: "
            f"{', '.join(things) or 'nothing'}, as seen from {', '.join(hands) or 'no robot'}."
        )
        self._teaching_from = progress + TEACHER_SHARE * (1 - progress)
        share = 1 if self.settings.teacher_algo == "self" else IMITATING_SHARE
        self._begin("imitating", learner, learner.averaged, progress, share * (self._teaching_from - progress))

    def _begin(
        self, stage: Stage, learner: WindowLearner | Learner, teacher: Network, progress: float, share: float
    ) -> None:
        self._stage, self._learner, self._teacher = stage, learner, teacher
        self._span = progress, progress + max(share, 1e-9)

    def _move_on(self, progress: float) -> None:
        if self._stage == "watching" and self._shown:
            self._make_teacher(*joined(self._shown), "demonstrations", progress)
        ready = self.settings.teacher_algo == "self" and sum(self._practice_successes) >= READY_SUCCESSES
        if self._stage in ("watching", "teaching") or (progress < self._span[1] and not ready):
            return
        assert self._teacher is not None
        if isinstance(self._learner, Learner) and isinstance(self._teacher, ChoosingNetwork):
            self._learner.trained(self._teacher)
        if self._stage == "choosing" or self.settings.teacher_algo == "self":
            log.info("The teacher has practised, and now labels what the policy sees.")
            self._begin("teaching", self._student, self._teacher, progress, 1 - progress)
        else:
            settings, device = chooser_settings(self.settings), next(self._teacher.parameters()).device
            teacher = with_chooser(self._teacher, self._task, settings)[0].to(device)
            learner = make_learner(teacher, self._task, settings, first_round(teacher, self._task, settings))
            self._begin("choosing", learner, teacher, progress, self._teaching_from - progress)

    def update(self, progress: float) -> dict[str, Tensor]:
        self._move_on(progress)
        if self.hungry:
            return {}
        loss = self._learner.update(self._within(progress))["loss"]
        return {"loss" if self._stage == "teaching" else "teacher_loss": loss}

    def learning_rate(self, progress: float) -> float:
        return self._learner.learning_rate(self._within(progress))

    def trained(self, network: PolicyNetwork) -> PolicyNetwork:
        return self._student.trained(network)

    def refit(self, network: PolicyNetwork) -> None:
        self._student.refit(network)

    def facts(self) -> dict[str, Any]:
        played = self._teachers_successes
        return {"teacher": {"reads": self._reads, "episodes": len(played), "successes": sum(played)}} if played else {}

    def state(self) -> Tensors:
        """The teacher is left out, like the replay. A resumed run trains a new one in the time that is left."""
        return self._student.state()

    def restore(self, tensors: Tensors, source: Path) -> None:
        self._student.restore(tensors, source)
