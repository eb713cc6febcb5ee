"""The state around a policy: its history, the chunk being executed and the noise seed."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.runtime.noise import plan_seed
from diffusion_policy.runtime.observations import Arrays, conform

if TYPE_CHECKING:
    from diffusion_policy.runtime.policy import Policy


class Controller:
    """One observation in, one action out. With an episode's seed it draws the noise that evaluation draws for it."""

    def __init__(self, policy: "Policy", seed: int | None = None) -> None:
        self.policy = policy
        self._seed = seed
        self._history: deque[Arrays] = deque(maxlen=policy.spec.obs_horizon)
        self._chunk: deque[np.ndarray] = deque()
        self._plans = 0

    def reset(self, seed: int | None = None) -> None:
        """Start an episode: forget the history and the chunk, and restart the noise, from `seed` if one is given."""
        if seed is not None:
            self._seed = seed
        self._history.clear()
        self._chunk.clear()
        self._plans = 0

    def act(self, observation: Mapping[str, ArrayLike]) -> np.ndarray:
        """The next action, (action size,). Call it at every control step: it plans when the chunk has run out."""
        spec = self.policy.spec
        # Copied, because camera drivers write each frame into the same buffer.
        step = {name: array.copy() for name, array in conform(spec, observation, history=False).items()}
        self._history.extend([step] * (1 if self._history else spec.obs_horizon))
        if not self._chunk:
            history = {name: np.stack([past[name] for past in self._history])[None] for name in step}
            seed = None if self._seed is None else plan_seed(self._seed, self._plans)
            self._chunk.extend(self.policy.predict(history, seed=seed)[0])
            self._plans += 1
        return self._chunk.popleft()
