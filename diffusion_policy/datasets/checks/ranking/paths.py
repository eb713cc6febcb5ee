"""Episodes unlike the rest: in their length, their pace, their route, or where they begin or end."""

from collections.abc import Iterator

import numpy as np

from diffusion_policy.datasets.checks.ranking.measure import Measure, times_usual
from diffusion_policy.datasets.checks.ranking.signals import Signals

POINTS = 24
MOST_OTHERS = 100
NEAR_SHARE = 0.2
"""An episode is as unusual as its distance to this share of the others, so a few that fail alike still stand out."""


def paths(signals: Signals, groups: list[np.ndarray]) -> Iterator[Measure]:
    """Episodes are compared within their `groups`."""
    lengths, usual = signals.lengths, np.ones(len(signals.lengths))
    for peers in groups:
        usual[peers] = np.median(lengths[peers])

    def lasts(at: int, _: int) -> str:
        return f"takes {lengths[at]} steps, and the usual episode {usual[at]:.0f}"

    yield Measure("unusual", np.log(lengths / usual)[:, None] * [1, -1], 0.08, lasts)
    if not len(places := signals.of_kind("state", "position")):
        return
    moved = np.linalg.norm(signals.steps(signals.values[:, places]), axis=1) + 1e-6
    moved[signals.spans[:, 0]] = 1e-6  # A first reading is often left over from before.
    pace = np.log(signals.means(moved[:, None]))
    travel = pace + np.log(lengths)[:, None]
    for values, text in ((travel, "travels {} as far as usual"), (pace, "moves {} as fast as usual")):

        def compared(at: int, _: int, values: np.ndarray = values, text: str = text) -> str:
            return text.format(times_usual(values, at, 0))

        yield Measure("unusual", values * [1, -1], 0.06, compared)
    yield from _apart(signals, places, _even_rows(moved, signals.spans), groups)


def _apart(signals: Signals, places: np.ndarray, rows: np.ndarray, groups: list[np.ndarray]) -> Iterator[Measure]:
    routes = signals.values[rows[..., None], places]
    apart = np.zeros((3, len(rows), len(places)))
    for peers in groups:
        others = routes[peers[np.linspace(0, len(peers) - 1, min(len(peers), MOST_OTHERS)).round().astype(int)]]
        near = min(max(2, round(NEAR_SHARE * len(others))), len(others) - 1)
        for episode in peers:
            gaps = np.abs(others - routes[episode])
            apart[:, episode] = np.partition([gaps.mean(1), gaps[:, 0], gaps[:, -1]], near, axis=1)[:, near]
    for distances, text in zip(
        apart, ("takes an unusual route", "begins in an unusual place", "ends in an unusual place"), strict=True
    ):
        values = np.log(distances + 0.05)

        def describe(_: int, column: int, text: str = text) -> str:
            return f"{text}, most of all in {signals.names[places[column]]}"

        # Varied starts are mostly welcome.
        lenience = 2 if text.startswith("begins") else 1
        yield Measure("unusual", values, 0.35 * lenience, describe)
        yield Measure.of_all("unusual", values, 0.1 * lenience, describe)


def _even_rows(moved: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """(episodes, POINTS): rows at even distances along each path, so that pace and pauses do not matter."""
    along = np.cumsum(moved, dtype=float) - moved
    firsts, lasts = np.minimum(spans[:, 0] + 1, spans[:, 1] - 1), spans[:, 1] - 1
    rows = np.searchsorted(along, np.linspace(along[firsts], along[lasts], POINTS, axis=1))
    return rows.clip(firsts[:, None], lasts[:, None])
