"""How long, and where, each observation repeated exactly in the demonstrations, so that a controller expects it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from diffusion_policy.datasets.identity import episode_spans, stretches_within
from diffusion_policy.runtime.watch.freshness import FEWEST_STEPS, SHORTEST_PAUSE
from diffusion_policy.runtime.watch.motion import SeenMotion, responses_to_motion
from diffusion_policy.runtime.watch.usual import Pauses, Usual, UsualStates
from diffusion_policy.training.batches.data import TrainingData
from diffusion_policy.training.batches.split import rows_of

SENSOR_MARGIN, VECTOR_MARGIN = 2.0, 1.5
"""A pause may last this many times as long as the longest that was recorded."""


def with_pauses(
    usual: Usual, data: TrainingData, rows: np.ndarray, places_of: Callable[[np.ndarray], UsualStates | None]
) -> Usual:
    """From the demonstrated `rows`. `places_of` summarises the robot's states at some of them."""
    spec, spans = data.spec, episode_spans(data.episode_ends)
    vectors = {name: data.read_array(name, np.arange(data.steps)) for name in spec.vectors}
    counted = np.isin(np.arange(data.steps), rows)
    counted[spans[:, 0]] = False  # An episode's first step repeats nothing.
    responses, motion = responses_to_motion(spec), SeenMotion(spec)

    def unchanged(values: np.ndarray) -> np.ndarray:
        """bool (steps,): where `values` (steps, size) equal those of the step before."""
        return counted & np.append(False, (values[1:] == values[:-1]).all(1))

    def moves_during(start: int, stop: int) -> bool:
        then = {name: values[start - 1] for name, values in vectors.items()}
        return motion.between(then, {name: values[start:stop] for name, values in vectors.items()})

    repeats: dict[str, int | None] = {}
    paused: dict[str, tuple[np.ndarray, float]] = {}
    for name, repeated_rows in data.repeated_rows.items():
        repeated = counted & np.isin(np.arange(data.steps), repeated_rows)
        repeats[name] = _usual_repeats(repeated, counted, spans)
        runs = _at_least(FEWEST_STEPS, stretches_within(spans, repeated))
        # A picture that rests while the robot does excuses nothing.
        paused[name] = runs[[moves_during(*run) for run in runs.tolist()]] if responses else runs, SENSOR_MARGIN
    for name, values in vectors.items():
        paused[name] = _at_least(SHORTEST_PAUSE, runs := stretches_within(spans, unchanged(values))), VECTOR_MARGIN
        repeats[name] = None if len(_at_least(FEWEST_STEPS, runs)) else 0
    pauses = {
        name: Pauses(round(margin * np.diff(runs).max()), places_of(rows_of(runs)))
        for name, (runs, margin) in paused.items()
        if len(runs)
    }
    longest = [0] * spec.action_size
    for index, response in responses.items():
        if response.index is not None:
            values = vectors[response.feature]
            runs = stretches_within(spans, unchanged(values[:, [response.index]]))
            steps_in_motion = np.append(0, np.cumsum(~unchanged(values)))[runs]
            longest[index] = int(np.diff(steps_in_motion).max(initial=0))
    return replace(usual, repeats=repeats, pauses=pauses, response_repeats=tuple(longest))


def _at_least(steps: int, runs: np.ndarray) -> np.ndarray:
    return runs[np.diff(runs)[:, 0] >= steps]


def _usual_repeats(repeated: np.ndarray, counted: np.ndarray, spans: np.ndarray) -> int | None:
    """How often a frame usually repeats, as a slow camera's do. None if most episodes show only one, such as a goal."""
    steps, changes = (np.add.reduceat(each, spans[:, 0]) for each in (counted, counted & ~repeated))
    if not steps.any() or np.median(changes[steps > 0]) < 1:
        return None
    lengths = np.diff(stretches_within(spans, repeated))[:, 0]
    return int(np.median(np.pad(lengths, (0, max(changes.sum() - len(lengths), 0)))))
