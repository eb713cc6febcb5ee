"""Refusing a state in a larger unit than was recorded. Its numbers are too small to be far outside any range."""

import math

import numpy as np

from diffusion_policy.errors import ObservationError
from diffusion_policy.runtime.limits import RANGE_MARGIN
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec

MIX_UPS = {
    "radians, and was recorded in degrees": math.degrees(1),
    "metres, and was recorded in centimetres": 100.0,
    "metres, and was recorded in millimetres": 1000.0,
}


def check_units(spec: Spec, arrays: Arrays, way_round: str) -> None:
    """Raise if several entries lie outside their range, and one change of unit brings them all back into it.

    `arrays` are name -> (..., size). `way_round` tells the caller how to go on regardless.
    """
    for name in spec.vectors:
        feature, values = spec.observations[name], arrays[name].reshape(-1, arrays[name].shape[-1])
        if not (feature.low and feature.high):
            continue
        margin = RANGE_MARGIN * np.subtract(feature.high, feature.low)
        low, high = feature.low - margin, feature.high + margin
        outside = ((values < low) | (values > high)) & (margin > 0)
        suspect = outside.sum(1) >= max(2, (margin > 0).sum() / 4)
        for mix_up, factor in MIX_UPS.items() if suspect.any() else ():
            if (suspect & (~outside | ((low <= factor * values) & (factor * values <= high))).all(1)).any():
                raise ObservationError(
                    f"{name!r} seems to be in {mix_up}, so there is no action. Convert it, and the actions too. If it "
                    f"is right, {way_round}."
                )
