"""What every policy offers, wherever it runs."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.runtime.controller import Controller
from diffusion_policy.runtime.noise import Seed
from diffusion_policy.spec import Spec


@runtime_checkable
class Policy(Protocol):
    """Stateless: raw observations in, raw action chunks out."""

    spec: Spec

    def predict(self, history: Mapping[str, ArrayLike], seed: Seed = None) -> np.ndarray:
        """Turn name -> (batch, obs_horizon, ...), oldest step first, into (batch, action_horizon, action size).

        Images are uint8, or floats in [0, 1], with channels last or first. `seed` is one number or one a row.
        """
        ...

    def controller(self, seed: int | None = None) -> Controller:
        """A controller that feeds this policy one observation at a time."""
        return Controller(self, seed)
