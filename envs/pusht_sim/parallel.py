"""Two-pusher Push-T as a PettingZoo environment."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike, NDArray

from pusht_sim import checks, geometry
from pusht_sim.env import JointPushTEnv
from pusht_sim.geometry import AGENTS, STATE_HIGH, STATE_LOW, WORLD_SIZE

try:
    from pettingzoo import ParallelEnv
except ImportError as error:
    raise ImportError('PushTPairEnv needs pettingzoo. In the checkout, run: pip install ".[pettingzoo]"') from error

Observations = dict[str, dict[str, NDArray[np.float64]]]


class PushTPairEnv(ParallelEnv):
    """Two pushers share the block and the reward, and pass through each other.

    Each observes `state`, as if it were alone, and `partner_pos`. `state()` is both pushers and then the block, (7,).
    Other arguments are those of `PushTEnv`.
    """

    metadata = {**JointPushTEnv.metadata, "name": "pusht_pair_v0"}  # noqa: RUF012

    def __init__(
        self, legacy: bool = True, *, max_episode_steps: int | None = geometry.MAX_STEPS, **options: Any
    ) -> None:
        self._env = JointPushTEnv(legacy, **options)
        self.max_cycles, self.render_mode = max_episode_steps, self._env.render_mode
        self.possible_agents = list(AGENTS)
        self.agents: list[str] = []
        self.state_space = self._env.observation_space
        self.action_spaces = {agent: spaces.Box(0.0, WORLD_SIZE, (2,), np.float64) for agent in AGENTS}
        self.observation_spaces = {
            agent: spaces.Dict(
                state=spaces.Box(np.array(STATE_LOW), np.array(STATE_HIGH), dtype=np.float64),
                partner_pos=spaces.Box(0.0, WORLD_SIZE, (2,), np.float64),
            )
            for agent in AGENTS
        }
        self._steps = 0

    def observation_space(self, agent: str) -> spaces.Dict:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Box:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, dict]:
        state, info = self._env.reset(seed=seed, options=options)
        self.agents, self._steps = list(AGENTS), 0
        return _observations(state), {agent: _own(info) for agent in AGENTS}

    def step(self, actions: dict[str, ArrayLike]) -> tuple[Observations, dict, dict, dict, dict]:
        if not self.agents:
            raise ResetNeeded("No episode is running: call reset() first")
        if missing := [agent for agent in AGENTS if agent not in actions]:
            raise ValueError(f"actions needs an entry for each of {AGENTS}; {missing[0]} has none")
        targets = np.ravel([checks.as_point(actions[agent], f"{agent}'s action") for agent in AGENTS])
        state, reward, terminated, _, info = self._env.step(targets)
        self._steps += 1
        truncated = self.max_cycles is not None and self._steps >= self.max_cycles
        if terminated or truncated:
            self.agents = []
        rewards, terminations, truncations = (dict.fromkeys(AGENTS, each) for each in (reward, terminated, truncated))
        return _observations(state), rewards, terminations, truncations, {agent: _own(info) for agent in AGENTS}

    def state(self) -> NDArray[np.float64]:
        return self._env.state

    def render(self) -> Any:
        return self._env.render()


def _observations(state: NDArray[np.float64]) -> Observations:
    views = geometry.own_views(state)
    return {agent: {name: view[index] for name, view in views.items()} for index, agent in enumerate(AGENTS)}


def _own(info: dict[str, Any]) -> dict[str, Any]:
    return {key: info[key] for key in ("coverage", "is_success", "n_contacts")}
