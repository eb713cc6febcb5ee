"""Whether a camera's frames were recorded later than the state.

A picture changes most when the arm moves fastest. So the one series is slid along the other until they agree best.
Errors on held-out episodes cannot show this fault, since those episodes have it too.
"""

import numpy as np

from diffusion_policy.evaluation.on_data.paths import answers, arm_entries
from diffusion_policy.evaluation.on_data.replay import Replay
from diffusion_policy.spec import USUAL_HZ

EPISODES, MOST_STEPS, BLOCK_STEPS, SIDE_PIXELS = 4, 200, 32, 64
HARMLESS_S, HARMLESS_STEPS, LONGEST_S = 0.15, 3, 1.0
"""An ordinary camera is late by less than the first two. A delay over the third is not looked for."""
LEAST_CORRELATION, LEAST_GAIN = 0.45, 0.25
"""A delay is reported if the correlation there is this high, and this much higher than at any harmless delay."""


def camera_delays(replay: Replay) -> dict[str, int]:
    """For each camera whose frames are clearly late, by how many steps."""
    hz, (starts, stops) = replay.spec.control_hz or USUAL_HZ, replay.active.T
    lengths = np.minimum(stops - starts, MOST_STEPS)
    episodes = np.flatnonzero(lengths >= np.median(lengths))[:EPISODES]
    harmless = max(round(HARMLESS_S * hz), HARMLESS_STEPS)
    longest = min(round(LONGEST_S * hz), int(lengths[episodes].min()) // 3)
    if longest <= harmless or not (arm := answers(replay, arm_entries(replay))):
        return {}
    spans = [slice(int(starts[each]), int(starts[each] + lengths[each])) for each in episodes]
    states, delays = np.hstack(arm), {}
    speeds = [np.linalg.norm(_changes(states[span]), axis=1) for span in spans]
    for name in replay.spec.images:
        changes = [np.abs(_changes(_small_frames(replay, name, span))).mean((1, 2)) for span in spans]
        agreement = np.array([_correlation(speeds, changes, delay) for delay in range(longest + 1)])
        if agreement.max() > max(LEAST_CORRELATION, agreement[: harmless + 1].max() + LEAST_GAIN):
            delays[name] = int(agreement.argmax())
    return delays


def _small_frames(replay: Replay, name: str, span: slice) -> np.ndarray:
    """float32 (steps, height, width), in grey."""
    key = replay.layout.observations[name].selection.parts[0].key
    stride = max(1, max(replay.spec.observations[name].shape[:2]) // SIDE_PIXELS)
    firsts = range(span.start, span.stop, BLOCK_STEPS)
    blocks = (replay.source.read(key, first, min(first + BLOCK_STEPS, span.stop)) for first in firsts)
    return np.concatenate([each[:, ::stride, ::stride].mean(-1, dtype=np.float32) for each in blocks])


def _changes(values: np.ndarray) -> np.ndarray:
    """The change over two steps, since a slow camera shows each frame twice."""
    return values[2:] - values[:-2]


def _correlation(speeds: list[np.ndarray], changes: list[np.ndarray], delay: int) -> float:
    """Between each episode's speed and the change of its picture `delay` steps later."""
    earlier, later = [each[: len(each) - delay] for each in speeds], [each[delay:] for each in changes]
    x, y = (np.concatenate([each - each.mean() for each in series]) for series in (earlier, later))
    return float(x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1))
