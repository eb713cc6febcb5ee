"""All that a controller needs of a policy."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.runtime.noise import Seed
from diffusion_policy.spec import Spec


class Predictor(Protocol):
    spec: Spec

    def predict(
        self,
        history: Mapping[str, ArrayLike],
        seed: Seed = None,
        *,
        full: bool = False,
        memory: np.ndarray | None = None,
        committed: ArrayLike | None = None,
    ) -> np.ndarray:
        """Turn name -> (batch, obs_horizon, ...), oldest step first, into (batch, action_horizon, action size).

        Images are uint8, or floats in [0, 1], with channels last or first. `seed` is one number or one a row. With
        `full`, the chunk goes on to the end of the prediction: `spec.full_horizon` steps. A recurrent policy updates
        `memory`, float32 (batch, spec.memory_size), in place; zeros or None start an episode.

        `committed` (batch, steps, action size) are the actions that the robot carries out from the latest observation
        on, at most `spec.prefix_steps`. The chunk begins with them, and continues their motion.
        """
        ...
