"""Shaking, sudden jumps, and a gripper that flutters."""

from collections.abc import Iterator

import numpy as np

from diffusion_policy.datasets.checks.ranking.measure import Measure, times_usual
from diffusion_policy.datasets.checks.ranking.signals import Signals

SLIGHT_SHAKE, SLIGHT_JUMP = 0.001, 0.02
"""Of an entry's size."""


def jerks(signals: Signals, trimmed: np.ndarray) -> Iterator[Measure]:
    """`trimmed` is how many steps each episode lost at its start."""
    for kinds in (("position", "velocity"), ("state",)):
        if len(entries := signals.of_kind(*kinds)):
            yield from _rough(signals, entries, trimmed)
    if len(grippers := signals.of_kind("gripper")):
        travel = signals.means(np.abs(signals.steps(signals.values[:, grippers]))) * signals.lengths[:, None]
        usual = np.median(travel, axis=0)

        def describe(at: int, column: int) -> str:
            name = signals.names[grippers[column]]
            return f"{name} opens or closes {travel[at, column]:.0f} times, and usually {usual[column]:.0f}"

        yield Measure("jerks", np.log1p(travel.clip(min=usual)), 0.2, describe)
        yield Measure("unusual", -np.log1p(travel.clip(max=usual)), 0.13, describe)


def _rough(signals: Signals, entries: np.ndarray, trimmed: np.ndarray) -> Iterator[Measure]:
    after = signals.steps(signals.values[:, entries])
    before = np.roll(after, 1, axis=0)
    # An episode's ends have no bend, and a first reading is often left over from before.
    ends = np.concatenate([signals.spans[:, 0], signals.spans[:, 0] + 1, signals.spans[:, 1] - 1]) % len(after)
    before[ends] = after[ends] = 0
    bends = np.abs(after - before)
    # The square root keeps a few sharp turns from counting as shaking.
    shake = np.log(signals.means(np.sqrt(bends)) ** 2 + SLIGHT_SHAKE)

    def shakes(at: int, column: int) -> str:
        return f"{signals.names[entries[column]]} shakes {times_usual(shake, at, column)} as much as usual"

    yield Measure("jerks", shake, 0.25, shakes)
    yield Measure.of_all("jerks", shake, 0.1, shakes)
    yield from _largest(signals, entries, trimmed, bends, "jumps")
    there_and_back = np.minimum(np.abs(before), np.abs(after)) * (before * after < 0)
    yield from _largest(signals, entries, trimmed, there_and_back, "twitches")


def _largest(
    signals: Signals, entries: np.ndarray, trimmed: np.ndarray, sizes: np.ndarray, verb: str
) -> Iterator[Measure]:
    largest = np.log(np.maximum.reduceat(sizes, signals.spans[:, 0]) + SLIGHT_JUMP)

    def describe(at: int, column: int) -> str:
        name, step = signals.names[entries[column]], trimmed[at] + sizes[slice(*signals.spans[at]), column].argmax()
        return f"{name} {verb} at step {step}, {times_usual(largest, at, column)} as hard as usual"

    yield Measure("jerks", largest, 0.35, describe)
    yield Measure.of_all("jerks", largest, 0.1, describe)
