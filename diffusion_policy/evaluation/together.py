"""A team as the rollout loop sees it: one policy whose action is that of every agent, side by side."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diffusion_policy.runtime.noise import Seed, agent_seed
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import Feature


class Together(Policy):
    """Each agent is a row of its own for `policy`, so that it acts on its own observation and memory alone."""

    def __init__(self, policy: Policy, agents: int) -> None:
        self._policy, self._agents, own = policy, agents, policy.spec
        size, turns = own.action_size, own.action.rotations
        rotations = [replace(each, start=each.start + agent * size) for agent in range(agents) for each in turns]

        def tiled(source: object, *names: str) -> dict[str, Any]:
            return {name: getattr(source, name) * agents for name in names if getattr(source, name)}

        described = tiled(own.action, "low", "high", "change", "roles", "rest", "levels")
        action = Feature("vector", (agents * size,), rotations=tuple(rotations), **described)
        self.spec = replace(own, action=action, **tiled(own, "action_low", "action_high", "memory_size"))

    def predict(self, history: Mapping[str, Any], seed: Seed = None, **options: Any) -> np.ndarray:
        """`history` is name -> (batch, obs_horizon, agents, ...)."""
        assert isinstance(seed, list)
        rows = len(seed) * self._agents
        own = {name: values.swapaxes(1, 2).reshape(rows, -1, *values.shape[3:]) for name, values in history.items()}
        if "memory" in options:
            options["memory"] = options["memory"].reshape(rows, -1)
        seeds = [agent_seed(each, agent) for each in seed for agent in range(self._agents)]
        chunks = self._policy.predict(own, seed=seeds, **options)
        steps = chunks.shape[1]
        return chunks.reshape(len(seed), self._agents, steps, -1).swapaxes(1, 2).reshape(len(seed), steps, -1)
