"""Finding the rotations in a vector from its values alone, and rewriting them without jumps.

A quaternion or a pair of axes (the 6D form) is recognised by its length. An angle, an axis-angle or Euler angles are
recognised by their jumps: the numbers leap, while the rotation that they stand for moves no more than in other steps.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from diffusion_policy.runtime.rotations import INTERLEAVED, distance, from_quaternion, quaternion
from diffusion_policy.spec import QUATERNIONS, Feature, Rotation, RotationKind

SAMPLES = 1000
LENGTH_TOLERANCE = 0.003
"""How far the norm of a unit quaternion or axis may be from 1. Quaternions are often stored to three decimals."""
AGREEING_FRACTION = 0.8
"""The fraction of the steps, or of the jumps, that must fit a rotation, so that one corrupt episode cannot hide it."""
USUAL_PERIODS = (math.tau, 360.0)


def find_rotations(feature: Feature, values: np.ndarray, spans: np.ndarray, plain: set[int]) -> tuple[Rotation, ...]:
    """Return the feature's known rotations, and those found in `values` (steps, size) outside the `plain` entries."""
    found = list(feature.rotations)
    taken = plain | {index for each in found for index in range(each.start, each.entries.stop)}
    sample = values[:: 1 + len(values) // SAMPLES].astype(float)
    for each in (*_axes(sample), *_quaternions(feature, sample, values), *_wraps(values, spans)):
        if taken.isdisjoint(entries := range(each.start, each.entries.stop)):
            found.append(each)
            taken.update(entries)
    return tuple(sorted(found, key=lambda each: each.start))


def with_interval(rotation: Rotation, values: np.ndarray) -> Rotation:
    """Set `rotation.lowest`, the start of its angles' range (such as -pi or 0), from the whole vector's `values`."""
    if rotation.kind not in ("angle", "euler"):
        return rotation
    low, high, period = float(values[:, rotation.entries].min()), values[:, rotation.entries].max(), rotation.period
    usual = (start for start in (-period / 2, 0.0) if start - 1e-3 * period <= low and high <= start + 1.001 * period)
    return replace(rotation, lowest=next(usual, float(low + high - period) / 2))


def continuous(feature: Feature, values: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Rewrite `values` (steps, size) as float64, with rotations that never jump in a segment and agree across them."""
    values, lengths = values.astype(float), np.diff(spans)[:, 0]
    for each in feature.rotations:
        if each.kind in ("angle", "euler"):
            for index in range(each.start, each.entries.stop):
                values[:, index] = _unwrapped(values[:, index], each.period, spans)
        elif each.kind in (*QUATERNIONS, "axis-angle"):
            recorded = quaternion(values[:, each.entries], each)
            flips = (recorded[1:] * recorded[:-1]).sum(1, keepdims=True) < 0
            turned = recorded * np.cumprod(np.vstack([[1], np.where(flips, -1, 1)]), axis=0)
            usual = np.linalg.eigh(turned.T @ turned)[1][:, -1]
            usual *= 1 if (recorded @ usual > 0).mean() >= 0.5 else -1
            signs = np.where(np.add.reduceat(turned @ usual, spans[:, 0]) < 0, -1, 1)
            values[:, each.entries] = from_quaternion(turned * np.repeat(signs, lengths)[:, None], each)
    return values


def _unwrapped(angles: np.ndarray, period: float, spans: np.ndarray) -> np.ndarray:
    """Unwrap `angles` (steps,), cutting the circle in the widest arc in which no segment begins."""
    unwrapped, firsts = np.unwrap(angles, period=period), np.sort(angles[spans[:, 0]])
    arcs = np.diff(firsts, prepend=firsts[-1] - period)
    cut = firsts[arcs.argmax()] - arcs.max() / 2
    return unwrapped - period * np.repeat(np.floor((unwrapped[spans[:, 0]] - cut) / period), np.diff(spans)[:, 0])


def _axes(sample: np.ndarray) -> Iterator[Rotation]:
    """Find 6D rotations, which are two perpendicular vectors of length one."""
    if sample.shape[1] < 6:
        return
    kinds: dict[RotationKind, list[int]] = {"6d": list(range(6)), "6d-interleaved": INTERLEAVED}
    varies = sliding_window_view(np.ptp(sample, axis=0), 6).max(1) > 0
    for kind, order in kinds.items():
        first, second = np.split(sliding_window_view(sample, 6, axis=1)[..., order], 2, -1)
        misses = np.abs([(first**2).sum(-1) - 1, (second**2).sum(-1) - 1, (first * second).sum(-1)]).max(0) / 2
        # Switches that are each 0 or 1 can have those lengths too.
        smooth = (start for start in _best_starts(misses) if len(np.unique(first[:, start], axis=0)) > 3)
        yield from (Rotation(start, kind) for start in smooth if varies[start])


def _quaternions(feature: Feature, sample: np.ndarray, values: np.ndarray) -> Iterator[Rotation]:
    if sample.shape[1] < 4:
        return
    fours = sliding_window_view(sample, 4, axis=1)
    misses = np.abs(np.linalg.norm(fours, axis=-1) - 1)
    for start in _best_starts(misses):
        if _is_quaternion(fours[misses[:, start] < LENGTH_TOLERANCE, start], values[:, start : start + 4]):
            w_first = feature.names and re.search(r"(?i)(^|[\W_q])w$", feature.names[start])
            yield Rotation(start, "wxyz" if w_first else "xyzw")


def _is_quaternion(four: np.ndarray, every_step: np.ndarray) -> bool:
    """Whether four entries of unit norm are a quaternion. `four` (samples, 4) samples `every_step` (steps, 4)."""
    squares = four**2
    largest = squares[:, squares.mean(0).argmax()]
    # A gripper at -1 or 1 beside three small steps has nearly unit norm too, but does not shrink as they grow.
    if len(np.unique(largest)) <= 3 or squares.sum(1).std() > 0.5 * (squares.sum(1) - largest).std():
        return False
    # A 3-D unit vector beside a small number has nearly unit norm too, but is closer to it without that number.
    misses = np.abs(squares.sum(1, keepdims=True) - 1 - np.pad(squares, [(0, 0), (1, 0)])).mean(0)
    if misses[1:].min() < 0.5 * misses[0]:
        return False
    extents = np.linalg.svd(four, compute_uv=False) / math.sqrt(len(four))
    dimensions = int((extents > 1e-4).sum())
    if dimensions == 4 or ((every_step[1:] * every_step[:-1]).sum(1) < -0.99).sum() > 2:
        return True
    # Three dimensions are a direction beside a zero. Two are a turn about one axis, or else a heading's cosine and
    # sine, which come to no harm as a quaternion if only one of the two signs is ever recorded.
    one_sign = (four.min(0) > LENGTH_TOLERANCE) | (four.max(0) < -LENGTH_TOLERANCE)
    return dimensions == 2 and bool(one_sign.any())


def _best_starts(misses: np.ndarray) -> list[int]:
    """List the start indices with small errors `misses` (steps, starts), best first. Ties go to 3, after xyz."""
    usual = np.quantile(misses, AGREEING_FRACTION, axis=0)
    starts = np.flatnonzero(usual < LENGTH_TOLERANCE).tolist()
    return sorted(starts, key=lambda start: (max(usual[start], 1e-6), start != 3))


def _wraps(values: np.ndarray, spans: np.ndarray) -> list[Rotation]:
    """Find the rotations that explain an entry's jumps, the best explanation first."""
    within = np.setdiff1d(np.arange(1, len(values)), spans[:, 0], assume_unique=True)
    steps = np.abs(values[within] - values[within - 1])
    ranges, explanations = np.ptp(values, axis=0), []
    for index in np.flatnonzero(ranges > 1).tolist():
        jumps = steps[:, index] > ranges[index] / 2
        after = within[jumps]
        # Even if no segment wraps around, different segments may start on opposite sides of the wrap-around point.
        pairs = (after, after - 1) if len(after) else _far_starts(values[:, index], spans, ranges[index])
        if not len(pairs[0]):
            continue
        for each in _candidates(values, index, after):
            own = Feature("vector", (each.entries.stop - each.start,), rotations=(replace(each, start=0),))
            left = distance(own, *(values[rows, each.entries].astype(float) for rows in pairs))[:, 0]
            left *= 1 / each.period if each.kind == "angle" else 1 / math.tau
            ordinary = np.linalg.norm(steps[~jumps, each.entries], axis=1).max(initial=0) / each.period
            allowed = min(2 * ordinary + 1e-3, 1 / 8) if len(after) else 1 / 32
            if (miss := np.quantile(left, AGREEING_FRACTION)) <= allowed:
                explanations.append((_cost(values, each, pairs, miss), with_interval(each, values)))
    return [each for _, each in sorted(explanations, key=lambda pair: pair[0])]


def _far_starts(column: np.ndarray, spans: np.ndarray, extent: float) -> tuple[np.ndarray, np.ndarray]:
    far = np.abs(np.diff(column[spans[:, 0]])) > extent / 2
    return spans[1:, 0][far], spans[:-1, 0][far]


def _candidates(values: np.ndarray, index: int, after: np.ndarray) -> Iterator[Rotation]:
    """List the rotations that an entry could be part of, judging by ranges. The entry jumps into the rows `after`."""
    extent = float(np.ptp(values[:, index]))
    periods = [period for period in USUAL_PERIODS if 0.8 * period < extent < 1.002 * period]
    yield from (Rotation(index, "angle", period) for period in periods or _other_period(values[:, index], after))
    for start in range(max(index - 2, 0), min(index + 1, values.shape[1] - 2)):
        three = values[:, start : start + 3]
        longest, pitch = np.linalg.norm(three, axis=1).max(), np.abs(three[:, 1]).max()
        widest = np.ptp(three, axis=0).max()
        for period in USUAL_PERIODS:
            if 0.45 * period < longest < 0.501 * period and extent > 0.5 * period:
                yield Rotation(start, "axis-angle", period)
            if 0.22 * period < pitch < 0.251 * period and 0.4 * period < extent and widest < 1.002 * period:
                yield Rotation(start, "euler", period)


def _other_period(column: np.ndarray, after: np.ndarray) -> list[float]:
    """Estimate the period of an entry in other units, such as encoder ticks, if it keeps its speed across jumps."""
    after = after[(after > 1) & (after < len(column) - 1)]
    before, jump, later = (column[after + shift].astype(float) - column[after + shift - 1] for shift in (-1, 0, 1))
    onward = (before * jump < 0) & (later * jump < 0)
    if len(after) < 5 or onward.mean() < AGREEING_FRACTION:
        return []
    period = float(np.median(np.abs(jump - (before + later) / 2)[onward]))
    round_numbers = 2.0 ** round(math.log2(period)), float(f"{period:.1g}"), float(f"{period:.2g}")
    return [next((each for each in round_numbers if abs(each / period - 1) < 0.004), period)]


def _cost(values: np.ndarray, rotation: Rotation, pairs: tuple[np.ndarray, np.ndarray], miss: float) -> float:
    """Score how well `rotation` explains the jumps; lower is better. A single angle always scores 1.

    A 3-D rotation scores below 1 only if it explains the jumps far better than separate angles do.
    """
    if rotation.kind == "angle":
        return 1.0
    after, before = (values[rows, rotation.entries] for rows in pairs)
    gaps = (after - before) / rotation.period
    alone = np.quantile(np.linalg.norm(gaps - np.round(gaps), axis=1), AGREEING_FRACTION)
    cost = float((2 * miss + 1e-4) / (alone + 1e-9))
    if cost >= 1 or rotation.kind != "axis-angle":
        return cost
    # Any small entry fits as an axis-angle's third component. The true one flips its sign with the other two.
    kept_sign = float((np.sign(after * before).mean(0).max() + 1) / 2)
    return 0.1 * cost + 0.9 * kept_sign
