"""Refusing an observation that is far outside all that the policy was trained on, such as one in other units."""

import numpy as np

from diffusion_policy.errors import ObservationError
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.senses.clouds import measures
from diffusion_policy.runtime.watch.usual import Extent, Usual
from diffusion_policy.spec import Feature, Spec

FAR_RANGES = 5.0
"""An entry may leave its recorded range by this many times that range."""
FAR_FACTOR = 3.0
"""A frame's median depth or a cloud's radius may be so many times beyond the recorded extremes."""
FAR_FACTORS_FROM_OVERALL = {"depth": 8.0, "points": 30.0}
"""The same for a policy of format 2, which stored only one value for all its frames together."""
FAR_COLOUR_FACTOR = 30.0
LEAST_FULLNESS = {"depth": 0.25, "points": 0.1}
"""As a fraction of the emptiest recorded frames'. A cloud may have been sampled to fewer points."""
EMPTIEST = 0.1
"""The fraction of a frame or a cloud that is taken to have been filled, where a policy does not say."""


class Familiar:
    def __init__(self, spec: Spec, usual: Usual | None = None) -> None:
        self._features, self._extents = spec.observations, usual.extents if usual else {}
        self._bounds = {name: _bounds(feature) for name, feature in spec.observations.items() if feature.low}

    def check(self, arrays: Arrays, way_round: str) -> None:
        """`arrays` are name -> (..., size). `way_round` tells the caller how to go on regardless."""
        for name, (low, high) in self._bounds.items():
            values, feature = arrays[name], self._features[name]
            if (far := (values < low) | (values > high)).any():
                assert feature.low and feature.high
                *row, index = np.argwhere(far)[0].tolist()
                raise ObservationError(
                    f"Entry {feature.label(index)} of {name!r} is {values[*row, index]:.4g}, far outside the "
                    f"{feature.low[index]:.4g} to {feature.high[index]:.4g} that was recorded, so there is no action. "
                    f"Check its units, its sensor and the order of the entries. If it is right, {way_round}."
                )
        for name, feature in self._features.items():
            for frame in arrays[name].reshape(-1, *feature.shape) if feature.magnitudes else ():
                if fault := _ranging_fault(name, feature, measures(feature.kind, frame), self._extents.get(name)):
                    raise ObservationError(f"{fault} There is no action. If it is right, {way_round}.")


def _ranging_fault(name: str, feature: Feature, found: np.ndarray, extent: Extent | None) -> str | None:
    """What is wrong with a depth frame or a cloud that has these `measures`."""
    depth, factor = feature.kind == "depth", FAR_FACTOR if extent else FAR_FACTORS_FROM_OVERALL[feature.kind]
    stored = np.array([EMPTIEST * (1 if depth else feature.shape[0]), *(feature.magnitudes or ())])
    low, high = (extent.low, extent.high) if extent else (stored, stored)
    if found[0] < LEAST_FULLNESS[feature.kind] * low[0]:
        seen = f"{found[0]:.1%} of its pixels have a depth" if depth else f"it has {found[0]:.0f} different points"
        return f"{name!r} is nearly empty: {seen}. Check the camera{'' if depth else ' and the crop'}."
    sizes = {"median depth" if depth else "radius": factor, "strongest colour": FAR_COLOUR_FACTOR}
    for index, (what, most) in zip(range(1, len(stored)), sizes.items(), strict=False):
        if high[index] and not low[index] / most <= found[index] <= high[index] * most:
            recorded = " to ".join(dict.fromkeys(f"{each[index]:.4g}" for each in (low, high)))
            return f"The {what} of {name!r} is {found[index]:.4g}, and {recorded} was recorded. Check its units."
    if extent and not depth:
        centre, lowest, highest = found[-3:], low[-3:], high[-3:]
        away = np.linalg.norm(centre - centre.clip(lowest, highest))
        if away > 2 * high[1] + np.linalg.norm(highest - lowest):
            return f"{name!r} lies {away:.4g} away from every recorded cloud. Check its frame and the camera's pose."
    return None


def _bounds(feature: Feature) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array([feature.low, feature.high])
    # The range of an entry that hardly moved is no measure. It may still change sign, as an angle that wraps does,
    # move a little by the measure of its neighbours, or be a flag that is raised for the first time.
    least = np.maximum(2.5 * np.maximum(-low, high), max((high - low).max() / 10, 1))
    margin = np.maximum(FAR_RANGES * (high - low), least)
    for each in feature.rotations:
        margin[each.entries] = margin[each.entries].clip(min=2 * np.pi)
    return low - margin, high + margin
