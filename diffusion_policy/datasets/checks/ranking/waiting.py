"""Idle starts and ends, and pauses."""

from collections.abc import Iterator

import numpy as np

from diffusion_policy.datasets.checks.idle import FEWEST_TRIMMED, SHORTEST_STEPS
from diffusion_policy.datasets.checks.ranking.measure import Measure
from diffusion_policy.datasets.identity import stretches_within

SHORT_SHARE = 0.025
"""Of the usual episode: a wait that means nothing."""


def waiting(still: np.ndarray, spans: np.ndarray, active: np.ndarray) -> Iterator[Measure]:
    """`still` is bool (steps,). `spans` and `active`, (episodes, 2), are each episode's rows and those not trimmed."""
    short = max(1.5, SHORT_SHARE * float(np.median(np.diff(spans))))
    edges = np.abs(active - spans)
    # Shorter waits than can be found are not 0, which would widen the spread.
    starts, ends = np.hsplit(edges.clip(min=FEWEST_TRIMMED - 2), 2)
    yield Measure("idle", starts, short, lambda at, _: f"idle for its first {edges[at, 0]} steps")
    yield Measure("idle", ends, short, lambda at, _: f"idle for its last {edges[at, 1]} steps")
    longest, begins = np.zeros((2, len(spans), 1), int)
    for episode, stretch in enumerate(active):
        firsts, stops = stretches_within(stretch[None], still).T
        if len(firsts):
            longest[episode] = (stops - firsts).max()
            begins[episode] = firsts[(stops - firsts).argmax()] - spans[episode, 0]
    pauses = longest.clip(min=SHORTEST_STEPS)
    yield Measure("pause", pauses, short, lambda at, _: f"pauses for {longest[at, 0]} steps from step {begins[at, 0]}")
