"""A policy that is always given one instruction, so that its environment need give none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.observations import blank_history
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.spec import Spec


def require_instructed(spec: Spec) -> None:
    if not spec.instructions:
        raise SettingsError("This policy learnt one task, and takes no instruction. Leave out --instruction.")


class Told(Policy):
    def __init__(self, policy: Policy, instruction: str) -> None:
        self._policy, self._told = policy, dict.fromkeys(policy.spec.of_kind("text"), instruction)
        require_instructed(policy.spec)
        rest = {name: feature for name, feature in policy.spec.observations.items() if name not in self._told}
        self.spec, self.about = replace(policy.spec, observations=rest), about(policy)
        self.predict(blank_history(self.spec), seed=0)  # Whatever is wrong with the words shows before any episode.

    def predict(self, history: Mapping[str, ArrayLike], *arguments: Any, **options: Any) -> np.ndarray:
        return self._policy.predict({**history, **self._told}, *arguments, **options)
