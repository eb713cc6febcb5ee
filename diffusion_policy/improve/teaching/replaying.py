"""The simulator's points along the demonstrations, which a dataset does not hold.

A policy's own successes are a poor start for a teacher. They are the episodes in which the objects happened to lie
where the policy guessed, so they do not show how the action depends on where the objects are.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.improve.experience import Columns
from diffusion_policy.improve.guard import Guarded
from diffusion_policy.improve.imitating.demonstrations import Taught
from diffusion_policy.improve.imitating.windows import cut_windows, window_stride
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.scene import SCENE, SceneLayout
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.batches.data import TrainingData
from diffusion_policy.training.batches.frames import SHRINKERS
from diffusion_policy.transforms.base import ACTIONS

FIRST_ROW = np.zeros(1, np.int64)
SEEDS_AN_EPISODE, SPARE_SEEDS = 2, 10
"""The starts of so many seeds from 0 are compared with the demonstrations'. A recording leaves out its failures."""
FAILURES_AT_FIRST = 6
"""If so many fail before any succeeds, the demonstrations are not from this simulator's seeds."""


def demonstrated_windows(taught: Taught, task: Task, config: PolicyConfig, layout: SceneLayout) -> list[Columns]:
    """The teacher's windows of each demonstration whose points can be worked out. There may be none."""
    data, spec = taught.data, config.spec
    paths = [name for codec in config.codecs for name in codec.paths()]
    stride = window_stride(spec, float(np.median(np.diff(taught.stretches))), frames=False)
    with closing(Guarded(task, layout.observed_by(spec), ends_at_success=True)) as simulator:
        episodes = _posed(taught, simulator) or _replayed(taught, simulator)
        return [
            cut_windows(spec, steps, data.read_array(ACTIONS, start + np.arange(len(steps))), stride, 0, paths)
            for start, steps in episodes
        ]


def _posed(taught: Taught, simulator: Guarded) -> list[tuple[int, list[Arrays]]]:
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


def _replayed(taught: Taught, simulator: Guarded) -> Iterator[tuple[int, list[Arrays]]]:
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


def _nearest_seeds(data: TrainingData, rows: np.ndarray, simulator: Guarded) -> list[int]:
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
