"""Practice with a teacher, which learns from the demonstrations, practises, and is then distilled into the policy.

The learner and its actors go through the stages that `experience.Stage` describes.
"""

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
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.models.augmentation import ACTIONS, path_key
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.network import ChoosingNetwork, Network, PolicyNetwork, build_network
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.rl.chooser_learners import ChooserLearner
from diffusion_policy.rl.chooser_setup import first_round, make_learner, with_chooser
from diffusion_policy.rl.experience import (
    Actor,
    Columns,
    Experience,
    GuardedSimulator,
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
    successes_only,
    window_stride,
)
from diffusion_policy.rl.imitation_learner import ImitationLearner
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.rl.teacher import chooser_settings, make_teacher
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.simulator import SCENE, SceneLayout
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.frames import SHRINKERS

log = logging.getLogger(__name__)

WATCHED_SUCCESSES, MIN_SUCCESSES = 16, 4
"""The policy's successes needed to start a teacher without demonstrations: normally, and after a long wait."""
MANY_TRIES, LONG_WATCH = 100, 0.15
"""The wait for the policy's successes counts as long after this many episodes, or this fraction of the budget."""
TEACHER_FRACTION = 0.3
"""The teacher practises for at most this fraction of the budget that is left when it begins."""
READY_EPISODES, READY_SUCCESSES = 24, 22
"""Unless it is to train a chooser, the teacher stops sooner once 22 of its latest 24 episodes succeed."""
IMITATING_FRACTION = 0.4
"""Before Ape-X or IMPALA, a teacher imitates for this fraction of its time, to have good chunks to propose."""
REPORTED_EPISODES = 100


class TeacherLearner:
    """Moves a run through its stages, and hands experience and updates to the teacher's or the student's learner."""

    has_replay = True

    def __init__(
        self,
        student: ImitationLearner,
        task: Task,
        layout: SceneLayout,
        demos: TrainingDemonstrations | None,
        demo_windows: list[Columns],
    ) -> None:
        """`demo_windows` holds each demonstration's windows. Below `MIN_SUCCESSES`, the policy's successes are used."""
        self.settings, self._student, self._task = student.settings, student, task
        self._layout, self._displacement = layout, demos.displacement if demos else None
        self._demo_windows = demo_windows if len(demo_windows) >= MIN_SUCCESSES else []
        self._stage: Stage = "watching"
        self._learner: ImitationLearner | ChooserLearner = student
        """The learner of the current stage."""
        self._span, self._teaching_from = (0.0, 1.0), 1.0
        """The current stage's start and end, and the end of the teacher's practice, as fractions of the budget."""
        self._watched: list[Experience] = []
        self._teacher: Network | None = None
        self._reads: list[str] = []
        self._practice_successes: deque[bool] = deque(maxlen=READY_EPISODES)
        self._teachers_successes: deque[bool] = deque(maxlen=REPORTED_EPISODES)

    def weights(self, version: int, progress: float) -> Weights:
        teacher = TeacherWeights(self._teacher.config, arrays_of(self._teacher)) if self._teacher else None
        return replace(self._learner.weights(version, self._in_stage(progress)), stage=self._stage, teacher=teacher)

    def _in_stage(self, progress: float) -> float:
        """The fraction of the stage that is over."""
        began, ends = self._span
        return min(max((progress - began) / (ends - began), 0), 0.999999)

    @property
    def needs_experience(self) -> bool:
        return not self._demo_windows if self._stage == "watching" else self._learner.needs_experience

    def absorb(self, experience: Experience, progress: float) -> None:
        """Pass a round to the current stage's learner, or drop it if the actor began it in an earlier stage."""
        if experience.stage == self._stage == "watching":
            self._watch(experience, progress)
        elif experience.stage == self._stage:
            self._learner.absorb(experience, self._in_stage(progress))
            if self._stage == "imitating":
                self._practice_successes += experience.terminated.tolist()
            elif self._stage == "teaching":  # The teacher plays the first half of a round.
                self._teachers_successes += experience.terminated[: (len(experience.lengths) + 1) // 2].tolist()
        self._advance_stage(progress)

    def _watch(self, experience: Experience, progress: float) -> None:
        if not self._watched:
            self._span = progress, 1.0
        self._watched.append(experience)
        lengths = np.concatenate([each.lengths for each in self._watched])
        long = len(lengths) >= MANY_TRIES or progress - self._span[0] > LONG_WATCH
        if np.count_nonzero(lengths) < (MIN_SUCCESSES if long else WATCHED_SUCCESSES):
            return
        windows, _ = joined([each.columns for each in self._watched if each.columns])
        self._start_teacher(windows, lengths[lengths > 0], "of the policy's successes", progress)

    def _start_teacher(self, windows: Columns, lengths: np.ndarray, source: str, progress: float) -> None:
        learner, points = make_teacher(
            self._student.averaged, self._layout, windows, lengths, self.settings, self._displacement
        )
        objects, hands = ([self._layout.names[point] for point in each] for each in (points.objects, points.hands))
        self._reads, self._watched = objects + hands, []
        log.info(
            f"From {len(lengths)} {source}, the teacher finds what matters: "
            f"{', '.join(objects) or 'nothing'}, as seen from {', '.join(hands) or 'no robot'}."
        )
        self._teaching_from = progress + TEACHER_FRACTION * (1 - progress)
        duration = 1 if self.settings.teacher_algo == "self" else IMITATING_FRACTION
        self._begin("imitating", learner, learner.averaged, progress, duration * (self._teaching_from - progress))

    def _begin(
        self,
        stage: Stage,
        learner: ImitationLearner | ChooserLearner,
        teacher: Network,
        progress: float,
        duration: float,
    ) -> None:
        self._stage, self._learner, self._teacher = stage, learner, teacher
        self._span = progress, progress + max(duration, 1e-9)

    def _advance_stage(self, progress: float) -> None:
        if self._stage == "watching" and self._demo_windows:
            self._start_teacher(*joined(self._demo_windows), "demonstrations", progress)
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
        self._advance_stage(progress)
        if self.needs_experience:
            return {}
        loss = self._learner.update(self._in_stage(progress))["loss"]
        return {"loss" if self._stage == "teaching" else "teacher_loss": loss}

    def learning_rate(self, progress: float) -> float:
        return self._learner.learning_rate(self._in_stage(progress))

    def trained(self, network: PolicyNetwork) -> PolicyNetwork:
        return self._student.trained(network)

    def refit(self, network: PolicyNetwork) -> None:
        self._student.refit(network)

    def provenance(self) -> dict[str, Any]:
        played = self._teachers_successes
        return {"teacher": {"reads": self._reads, "episodes": len(played), "successes": sum(played)}} if played else {}

    def state(self) -> Tensors:
        """The student's state. The teacher is left out, so a resumed run trains a new one in the time that is left."""
        return self._student.state()

    def restore(self, tensors: Tensors, source: Path) -> None:
        self._student.restore(tensors, source)


TEACHER_SHIFT = 0.3
"""The largest standard deviation of the teacher's exploration noise, in the denoiser's units."""


class TeachingActor:
    """An actor that plays the teacher, the policy or both, according to the learner's stage."""

    def __init__(
        self,
        network: PolicyNetwork,
        task: Task,
        settings: PracticeSettings,
        index: int,
        seed_key: tuple[int, ...],
        choosing_actors: Callable[[Network, Task, PracticeSettings], list[Actor]],
    ) -> None:
        layout = scene_layout(task, network.config.spec)
        assert layout is not None
        observed = layout.observed_by(network.config.outer_spec)
        self._actor, self._settings = ImitatingActor(network, task, settings, index, seed_key, observed), settings
        self._network, self._choosing_actors, self._stack = network, choosing_actors, ExitStack()
        self._teacher: TorchPolicy | None = None
        self._choosers: Iterator[Actor] | None = None

    def play(self, weights: Weights) -> Experience:
        actor, count = self._actor, self._settings.round_episodes
        teacher = self._loaded(weights.teacher) if weights.teacher else actor.policy
        if weights.stage == "choosing":
            return replace(self._next_chooser(teacher).play(weights), stage=weights.stage)
        load_arrays(teacher.network if weights.stage == "imitating" else self._network, weights.arrays)
        if weights.stage != "teaching":
            shift = TEACHER_SHIFT if weights.stage == "imitating" else 0
            played = actor.episodes(teacher, count, frames=False, largest_shift=shift)
            return replace(actor.experience(successes_only(played), weights), stage=weights.stage)
        by_teacher = successes_only(actor.episodes(teacher, (count + 1) // 2, frames=True))
        labelled = [
            (episode, self._labelled(windows, teacher))
            for episode, windows in actor.episodes(actor.policy, count // 2, frames=True)
        ]
        experience = actor.experience([*by_teacher, *labelled], weights)
        experience.columns.pop(SCENE, None)  # Only the teacher reads the simulator's points.
        experience.terminated[len(by_teacher) :] = False  # The teacher's labels were not executed, so no success.
        return replace(experience, stage=weights.stage)

    def _loaded(self, weights: TeacherWeights) -> TorchPolicy:
        if not self._teacher or self._teacher.config != weights.config:
            self._teacher = TorchPolicy(build_network(weights.config).requires_grad_(False)).untraced()
        load_arrays(self._teacher.network, weights.arrays)
        return self._teacher

    def _next_chooser(self, teacher: TorchPolicy) -> Actor:
        if self._choosers is None:
            actors = self._choosing_actors(teacher.network, self._actor.task, chooser_settings(self._settings))
            self._choosers = cycle([self._stack.enter_context(closing(each)) for each in actors])
        return next(self._choosers)

    def _labelled(self, windows: Columns, teacher: TorchPolicy) -> Columns:
        """The windows with the teacher's chunks in place of the policy's actions (DAgger; Ross et al., 2011)."""
        history, start = {name: windows[name] for name in teacher.spec.observations}, teacher.spec.executed.start
        chunks = teacher.predict(history, seed=int(self._actor.random.integers(2**31)), full=True)
        actions = torch.from_numpy(np.concatenate([windows[ACTIONS][:, :start], chunks], 1))
        for codec in (each for each in self._network.codecs if isinstance(each, Targets)):
            actions = codec.for_stationary_robot(actions.to(codec.rest.device)).cpu()  # The chunks were never run.
        standing = {
            path_key(name): windows[name][:, -1:].repeat(actions.shape[1], 1)
            for name in history
            if path_key(name) in windows
        }
        return windows | standing | {ACTIONS: actions.numpy()}

    def close(self) -> None:
        self._stack.close()
        self._actor.close()


FIRST_ROW = np.zeros(1, np.int64)
SEEDS_PER_EPISODE, SPARE_SEEDS = 2, 10
"""Each demonstration is matched to one of the first 2 * episodes + 10 seeds, since recording skips failed seeds."""
FAILURES_AT_FIRST = 6
"""If this many replays fail before any succeeds, the demonstrations are not from this simulator's seeds."""


def demonstrated_windows(
    demos: TrainingDemonstrations, task: Task, config: PolicyConfig, layout: SceneLayout
) -> list[Columns]:
    """Recover the simulator's points along each demonstration where possible, and cut the teacher's windows.

    The points are 3D positions of robot parts and objects, which a dataset lacks. The policy's own successes have them,
    but are a poor start for a teacher: in those episodes the objects happened to lie where the policy guessed, so they
    do not show how the action depends on where the objects are.
    """
    data, spec = demos.data, config.spec
    paths = [name for codec in config.codecs for name in codec.paths()]
    stride = window_stride(spec, float(np.median(np.diff(demos.segments))), frames=False)
    with closing(GuardedSimulator(task, layout.observed_by(spec), ends_at_success=True)) as simulator:
        episodes = _from_states(demos, simulator) or _from_replay(demos, simulator)
        return [
            cut_windows(spec, steps, data.read_array(ACTIONS, start + np.arange(len(steps))), stride, 0, paths)
            for start, steps in episodes
        ]


def _from_states(demos: TrainingDemonstrations, simulator: GuardedSimulator) -> list[tuple[int, list[Arrays]]]:
    """Each episode's first row and observations, if the dataset has the simulator's states, as robomimic's do."""
    simulator.reset(RECORDING_SEEDS[:1])
    episodes = []
    for start, stop in demos.segments.tolist():
        if demos.states is None or (scenes := simulator.scenes_of_states(demos.states[start:stop])) is None:
            return []
        columns = {name: demos.data.read_array(name, np.arange(start, stop)) for name in demos.data.spec.vectors}
        steps = zip(*columns.values(), scenes, strict=True)
        episodes.append((start, [dict(zip([*columns, SCENE], each, strict=True)) for each in steps]))
    return episodes


def _from_replay(demos: TrainingDemonstrations, simulator: GuardedSimulator) -> Iterator[tuple[int, list[Arrays]]]:
    """Yield each episode's first row and observations by replaying it from its likeliest seed. Skip failed replays."""
    data, successes = demos.data, 0
    spans = episode_spans(data.episode_ends)[np.searchsorted(data.episode_ends, demos.segments[:, 0], side="right")]
    seeds = _nearest_seeds(data, spans[:, 0], simulator)
    for tries, (seed, (first, last), start) in enumerate(zip(seeds, spans, demos.segments[:, 0], strict=True)):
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
    """For each of `rows`, the seed whose first frame is nearest to the recorded one, by L1 distance."""
    sensor = data.spec.sensors[0]
    shrink = SHRINKERS[data.spec.observations[sensor].kind]
    recorded, distances = data.read_array(sensor, rows).astype(np.float32), []
    seeds = RECORDING_SEEDS[: SEEDS_PER_EPISODE * data.episodes + SPARE_SEEDS]
    for seed in seeds:
        simulator.reset([seed])
        frame = shrink(simulator.observe(FIRST_ROW)[sensor], recorded.shape[1:3])
        distances.append(np.abs(recorded - frame).reshape(len(rows), -1).sum(1))
    return [seeds[nearest] for nearest in np.argmin(distances, axis=0)]
