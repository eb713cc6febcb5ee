import numpy as np
import pytest

from diffusion_policy import Feature, Policy, Spec, UserError


class Spy(Policy):
    """Plans 10 x, 10 x + 1, ... from the latest x, and keeps what it was given."""

    def __init__(self, obs_horizon=3, action_horizon=2):
        observations = {"x": Feature("vector", (1,)), "camera": Feature("image", (2, 4, 3))}
        action = Feature("vector", (1,))
        self.spec = Spec(
            observations=observations, action=action, obs_horizon=obs_horizon, action_horizon=action_horizon
        )
        self.histories, self.seeds = [], []

    def predict(self, history, seed=None):
        self.histories.append(history)
        self.seeds.append(seed and seed[0])
        return 10 * history["x"][:, -1:] + np.arange(self.spec.action_horizon)[:, None]

    def saw(self, name):
        return [history[name].reshape(self.spec.obs_horizon, -1)[:, 0].tolist() for history in self.histories]


def observation(x):
    return {"x": [x], "camera": np.full((2, 4, 3), x, np.uint8)}


def test_it_pads_the_first_history_and_plans_when_the_chunk_runs_out():
    policy = Spy()
    controller = policy.controller()
    actions = [controller.act(observation(x)).tolist() for x in (1, 2, 3, 4, 5)]
    assert actions == [[10], [11], [30], [31], [50]]
    assert policy.saw("x") == policy.saw("camera") == [[1, 1, 1], [1, 2, 3], [3, 4, 5]]


def test_reset_forgets_the_history_and_the_chunk():
    policy = Spy()
    controller = policy.controller()
    controller.act(observation(1))
    controller.reset()
    assert controller.act(observation(7)).tolist() == [70]
    assert policy.saw("x")[-1] == [7, 7, 7]


def test_each_plan_has_its_own_seed_and_reset_repeats_them():
    policy = Spy(action_horizon=1)
    controller = policy.controller(seed=0)
    for seed in (None, None, 1):
        controller.reset(seed)
        for x in range(3):
            controller.act(observation(x))
    assert policy.seeds[:3] == policy.seeds[3:6]
    assert len(set(policy.seeds[3:])) == 6


def test_buffers_that_the_caller_reuses_do_not_rewrite_the_history():
    policy = Spy()
    controller, buffers = policy.controller(), {"x": np.zeros(1, np.float32), "camera": np.zeros((2, 4, 3), np.uint8)}
    for x in (1, 2, 3):
        for buffer in buffers.values():
            buffer[:] = x
        controller.act(buffers)
    assert policy.saw("x")[-1] == policy.saw("camera")[-1] == [1, 2, 3]


def test_a_refused_observation_changes_nothing():
    policy = Spy()
    controller = policy.controller()
    controller.act(observation(1))
    with pytest.raises(UserError, match="NaN"):
        controller.act(observation(9) | {"x": [np.nan]})
    assert [controller.act(observation(x)).item() for x in (2, 3)] == [11, 30]
    assert policy.saw("x")[-1] == [1, 2, 3]
