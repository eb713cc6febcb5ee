import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import diffusion_policy


@pytest.fixture(scope="session")
def pointer():
    """An environment that pays for pushing the way that its observation points. Made here, so Ray has to be sent it."""

    class Pointer(gymnasium.Env):
        action_space = observation_space = spaces.Box(-1, 1, (1,), np.float32)

        def __init__(self, pay=100.0):
            self.pay = pay

        def reset(self, *, seed=None, options=None):
            self.sign = 1 - 2 * (seed % 2)
            return np.float32([self.sign]), {}

        def step(self, action):
            return np.float32([self.sign]), float(self.pay) * self.sign * action[0], False, False, {}

    gymnasium.register("Pointer-v0", Pointer, max_episode_steps=6)
    return "Pointer-v0"


@pytest.fixture(scope="session")
def aimless(train_tiny, write_demos, pointer):
    """A policy for it that acts at random, and so earns nothing on average."""
    random = np.random.default_rng(0)
    episodes = [{name: random.uniform(-1, 1, (20, 1)).astype("f4") for name in ("observation", "action")} for _ in "ab"]
    shape = {"obs_horizon": 1, "pred_horizon": 2, "action_horizon": 2, "relative_actions": False}
    return train_tiny(write_demos(episodes), preset="fast", env=pointer, **shape).out


@pytest.fixture(scope="session")
def practise_tiny(tmp_path_factory):
    def practise_tiny(policy, **changes):
        tiny = {
            "width": 16,
            "layers": 2,
            "batch_size": 32,
            "round_episodes": 8,
            "rollouts": 0,
            "checks": 1,
            "threads": 1,
        }
        budget = {} if "minutes" in changes else {"steps": 4}
        changes.setdefault("out", tmp_path_factory.mktemp("practice"))
        return diffusion_policy.practise(policy, progress=False, **tiny | budget | {"device": "cpu"} | changes)

    return practise_tiny


@pytest.fixture(autouse=True)
def no_curves(request, monkeypatch):
    """Drawing them takes longer than a tiny run does."""
    if "curves" not in request.node.name:
        monkeypatch.setattr("diffusion_policy.training.run.plot_curves", lambda *_: None)
