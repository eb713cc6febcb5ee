"""A run with a teacher: the teacher learns from the demonstrations, practises, and then teaches the policy."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.actions.codecs import Targets
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.evaluation.rollout import Episode
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.models.augmentation import ACTIONS, path_of
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.network import ChoosingNetwork, Network, PolicyNetwork, build_network
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.rl.chooser_learners import ChooserLearner
from diffusion_policy.rl.chooser_setup import first_round, make_learner, with_chooser
from diffusion_policy.rl.experience import (
    Columns,
    Experience,
    GuardedSimulator,
    Player,
    Stage,
    TeacherWeights,
    Weights,
    arrays_of,
    load_arrays,
    scene_layout,
)
from diffusion_policy.rl.imitation_data import (
    ImitatingActor,
    TrainingDemonstrations,
    cut_windows,
    joined,
    window_stride,
)
from diffusion_policy.rl.imitation_learner import WindowLearner
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.rl.teacher import chooser_settings, new_teacher
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.simulator import SCENE, SceneLayout
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.frames import SHRINKERS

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


class TeacherLearner:
    hoards = True

    def __init__(
        self,
        student: WindowLearner,
        task: Task,
        layout: SceneLayout,
        taught: TrainingDemonstrations | None,
        shown: list[Columns],
    ) -> None:
        """`shown` are the teacher's windows of any demonstrations. With too few, it watches the policy play instead."""
        self.settings, self._student, self._task = student.settings, student, task
        self._layout, self._displacement = layout, taught.displacement if taught else None
        self._shown = shown if len(shown) >= FEWEST_SUCCESSES else []
        self._stage: Stage = "watching"
        self._learner: WindowLearner | ChooserLearner = student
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
        self, stage: Stage, learner: WindowLearner | ChooserLearner, teacher: Network, progress: float, share: float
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
        if isinstance(self._learner, ChooserLearner) and isinstance(self._teacher, ChoosingNetwork):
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


# MERGED The simulator's points along the demonstrations, which a dataset does not hold.
# MERGED A policy's own successes are a poor start for a teacher. They are the episodes in which the objects happened to lie
# MERGED where the policy guessed, so they do not show how the action depends on where the objects are.


FIRST_ROW = np.zeros(1, np.int64)
SEEDS_AN_EPISODE, SPARE_SEEDS = 2, 10
"""The starts of so many seeds from 0 are compared with the demonstrations'. A recording leaves out its failures."""
FAILURES_AT_FIRST = 6
"""If so many fail before any succeeds, the demonstrations are not from this simulator's seeds."""


def demonstrated_windows(
    taught: TrainingDemonstrations, task: Task, config: PolicyConfig, layout: SceneLayout
) -> list[Columns]:
    """The teacher's windows of each demonstration whose points can be worked out. There may be none."""
    data, spec = taught.data, config.spec
    paths = [name for codec in config.codecs for name in codec.paths()]
    stride = window_stride(spec, float(np.median(np.diff(taught.stretches))), frames=False)
    with closing(GuardedSimulator(task, layout.observed_by(spec), ends_at_success=True)) as simulator:
        episodes = _posed(taught, simulator) or _replayed(taught, simulator)
        return [
            cut_windows(spec, steps, data.read_array(ACTIONS, start + np.arange(len(steps))), stride, 0, paths)
            for start, steps in episodes
        ]


def _posed(taught: TrainingDemonstrations, simulator: GuardedSimulator) -> list[tuple[int, list[Arrays]]]:
    """Each episode's first row and its steps, if the dataset has the simulator's states, as robomimic's do."""
    simulator.reset(RECORDING_SEEDS[:1])
    episodes = []
    for start, stop in taught.stretches.tolist() if taught.states is not None else ():
        assert taught.states is not None
        if (scenes := simulator.scenes_of_states(taught.states[start:stop])) is None:
            return []
        columns = {name: taught.data.read_array(name, np.arange(start, stop)) for name in taught.data.spec.vectors}
        steps = zip(*columns.values(), scenes, strict=True)
        episodes.append((start, [dict(zip([*columns, SCENE], each, strict=True)) for each in steps]))
    return episodes


def _replayed(taught: TrainingDemonstrations, simulator: GuardedSimulator) -> Iterator[tuple[int, list[Arrays]]]:
    """The same, of episodes that succeed when their actions are played from the seed whose start looks most alike."""
    data, successes = taught.data, 0
    spans = episode_spans(data.episode_ends)[np.searchsorted(data.episode_ends, taught.stretches[:, 0], side="right")]
    seeds = _nearest_seeds(data, spans[:, 0], simulator)
    for tries, (seed, (first, last), start) in enumerate(zip(seeds, spans, taught.stretches[:, 0], strict=True)):
        if tries >= FAILURES_AT_FIRST and not successes:
            return
        simulator.reset([seed])
        steps: list[Arrays] = []
        for action in data.read_array(ACTIONS, np.arange(first, last)):
            seen = (simulator.observe_without_drawing if steps else simulator.observe)(FIRST_ROW)
            steps.append({name: seen[name][0] for name in (*data.spec.vectors, SCENE)})
            if (step := simulator.step(FIRST_ROW, action[None])).ended[0]:
                break
        if step.succeeded[0] and len(steps) > start - first:
            successes += 1
            yield start, steps[start - first :]


def _nearest_seeds(data: TrainingData, rows: np.ndarray, simulator: GuardedSimulator) -> list[int]:
    sensor = data.spec.sensors[0]
    recorded, distances = data.read_array(sensor, rows).astype(np.float32), []
    seeds = RECORDING_SEEDS[: SEEDS_AN_EPISODE * data.episodes + SPARE_SEEDS]
    for seed in seeds:
        simulator.reset([seed])
        frame = SHRINKERS[data.spec.observations[sensor].kind](
            simulator.observe(FIRST_ROW)[sensor], recorded.shape[1:3]
        )
        distances.append(np.abs(recorded - frame).reshape(len(rows), -1).sum(1))
    return [seeds[nearest] for nearest in np.argmin(distances, axis=0)]


# MERGED An actor of a run with a teacher. What it plays depends on the stage that the learner has reached.


TEACHER_SHIFT = 0.3
"""How far the teacher explores, in the denoiser's units."""


class TeachingActor:
    def __init__(
        self,
        network: PolicyNetwork,
        task: Task,
        settings: PracticeSettings,
        index: int,
        life: tuple[int, ...],
        choosing_actors: Callable[[Network, PracticeSettings], list[Player]],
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
