"""Refusing an observation that is far outside all that the policy was trained on, such as one in other units."""

import numpy as np

from diffusion_policy.errors import ObservationError
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.senses.clouds import magnitudes
from diffusion_policy.spec import Feature, Spec

FAR_RANGES = 5.0
"""An entry may leave its recorded range by this many times that range."""
FAR_FACTOR = 30.0
"""A depth or a cloud may be this many times larger or smaller than those recorded."""


class Familiar:
    def __init__(self, spec: Spec) -> None:
        self._features = spec.observations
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
            if feature.magnitudes:
                _check_units(name, feature, arrays[name], way_round)


def _check_units(name: str, feature: Feature, values: np.ndarray, way_round: str) -> None:
    measures = ("usual value",) if feature.kind == "depth" else ("radius", "strongest colour")
    sample = values[..., ::4, ::4] if feature.kind == "depth" else values
    for what, found, usual in zip(measures, magnitudes(feature.kind, sample), feature.magnitudes or (), strict=False):
        if found and usual and not 1 / FAR_FACTOR < found / usual < FAR_FACTOR:
            raise ObservationError(
                f"The {what} of {name!r} is {found:.4g}, and was {usual:.4g} in the demonstrations, so there is no "
                f"action. Check its units. If they are right, {way_round}."
            )


def _bounds(feature: Feature) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array([feature.low, feature.high])
    # The range of an entry that hardly moved is no measure. It may still change sign, as an angle that wraps does,
    # move a little by the measure of its neighbours, or be a flag that is raised for the first time.
    least = np.maximum(2.5 * np.maximum(-low, high), max((high - low).max() / 10, 1))
    margin = np.maximum(FAR_RANGES * (high - low), least)
    for each in feature.rotations:
        margin[each.entries] = margin[each.entries].clip(min=2 * np.pi)
    return low - margin, high + margin
