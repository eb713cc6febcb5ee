"""Sensors that stop, on made-up robots. Training gives the statistics, and a script stands in for the network."""

import numpy as np
import pytest

from diffusion_policy import Feature, Policy, Spec, UserError

STEPS, RATE = 80, 20


@pytest.fixture(scope="module")
def scripted(write_demos, train_tiny):
    """A controller for a policy that was trained on `episodes`, and whose action is `script.action`."""

    def scripted(episodes, *, as_format_2=False, **settings):
        trained = train_tiny(write_demos(episodes, fps=RATE), steps=1, **{"preset": "fast"} | settings).policy
        usual = trained.about["usual"]
        if as_format_2:
            usual = {key: usual[key] for key in ("views", "states", "plans", "most_steps")}
            usual["repeats"] = dict.fromkeys(trained.spec.sensors, 0)

        class Script(Policy):
            spec, about, action = trained.spec, {"usual": usual}, None

            def predict(self, history, seed=None, **_):
                return np.tile(self.action, (1, self.spec.action_horizon, 1))

        return Script().controller(on_alarm=None)

    return scripted


def noisy_frames(count, seed=None):
    return np.random.default_rng(seed).normal(120, 2, (count, 16, 16, 3)).astype(np.uint8)


def driven(seed, size=2):
    """A robot that takes velocities."""
    generator = np.random.default_rng(seed)
    phases = np.arange(STEPS)[:, None] / generator.uniform(5, 12, size) + generator.uniform(0, 7, size)
    velocities = 0.1 + 0.3 * np.sin(phases)
    return {"state": np.float32((velocities.cumsum(0) - velocities) / RATE), "action": np.float32(velocities)}


def held_steps(controller, action, observations):
    controller.reset()
    controller.policy.action, held = action, []
    for step, seen in enumerate(observations):
        controller.act(seen)
        held += [step] * controller.holding
    return held


def test_a_robot_that_was_braked_is_tried_again_and_goes_on(scripted):
    controller, state, held = scripted([driven(n) for n in range(8)], preset="state"), np.zeros(2), []
    controller.policy.action = [0.1, 0.1]
    for step in range(200):
        state = state + controller.act({"state": state}) / RATE * (step >= 30)
        held += [step] * controller.holding
    assert held == list(range(24, 72)) and state.min() > 0.6


@pytest.mark.parametrize("as_format_2", [False, True])
def test_frozen_joints_beside_a_live_camera_hold_the_robot_and_then_raise(scripted, as_format_2):
    controller = scripted([driven(n) | {"img": noisy_frames(STEPS)} for n in range(8)], as_format_2=as_format_2)
    controller.policy.action, moved = [0.2, -0.1], []
    with pytest.raises(UserError, match=r"'state' is stale.* no action"):
        for frame in noisy_frames(400):
            moved.append(controller.act({"state": [0.1, 0.1], "img": frame}).any())
    assert np.flatnonzero(moved).tolist() == [*range(24), *range(72, 78), *range(174, 180)]
    assert controller.act({"state": [0.11, 0.09], "img": frame}).any()


def test_one_arm_that_stops_is_noticed_beside_another_and_a_flag_may_rest(scripted):
    def two_arms(seed):
        return driven(seed, 4) | {"door": np.float32(np.arange(STEPS) > 40)[:, None]}

    controller, path = scripted([two_arms(n) for n in range(8)], preset="state"), np.arange(60)[:, None] / 100
    assert not held_steps(controller, [0.2] * 4, ({"state": each, "door": [0]} for each in path * [1, 1, 1, 1]))
    one_frozen = [{"state": each, "door": [0]} for each in path * [1, 1, 0, 0]]
    assert held_steps(controller, [0.2] * 4, one_frozen) == list(range(24, 60))
    assert not held_steps(controller, [0.2, 0.2, 0, 0], one_frozen)


def test_a_robot_that_has_waited_is_given_time_to_set_off(scripted):
    controller = scripted([driven(n) for n in range(8)], preset="state")
    assert not held_steps(controller, [0, 0], [{"state": [0, 0]}] * 100)
    controller.policy.action = [0.3, 0.3]
    for _ in range(12):
        controller.act({"state": [0, 0]})
        assert not controller.holding


def leaving_the_view(seed, reach):
    """A rendered hand, which leaves the picture at x = 1."""
    path = np.linspace(0, 1, STEPS + 1)[:, None] * [reach, 0.3] + np.random.default_rng(seed).uniform(0, 0.02, 2)
    frames = np.full((STEPS, 16, 16, 3), 60, np.uint8)
    for frame, x in zip(frames, path[:, 0], strict=False):
        frame[6:9, int(13 * x) : int(13 * x) + 3] = 120 + int(4000 * x) % 130 if x < 1 else 60
    return {"state": np.float32(path[:-1]), "action": np.float32(path[1:]), "img": frames}


@pytest.mark.parametrize("leaving", [4, 12])
def test_a_picture_may_rest_only_where_the_hand_leaves_it(scripted, leaving):
    controller = scripted([leaving_the_view(n, 2.5 if n < leaving else 0.9) for n in range(12)])
    new = leaving_the_view(99, 2.5)
    steps = [{"state": state, "img": frame} for state, frame in zip(new["state"], new["img"], strict=True)]
    assert not held_steps(controller, new["action"][-1], steps + steps[-1:] * 300)
    frozen = [seen | {"img": new["img"][min(step, 3)]} for step, seen in enumerate(steps)]
    assert held_steps(controller, new["action"][-1], frozen[:20])[0] <= 12
    with pytest.raises(UserError, match=r"'img' is frozen.* no action"):
        held_steps(controller, new["action"][-1], frozen[:20] + frozen[19:20] * 200)


def test_without_a_state_each_camera_has_to_answer_the_actions(scripted):
    episodes = [{"action": driven(n)["action"], "a": noisy_frames(STEPS), "b": noisy_frames(STEPS)} for n in range(4)]
    controller = scripted(episodes).policy.controller(on_alarm=None, hold_action=0)
    controller.policy.action, frames = [0, 0], noisy_frames(60)
    for step, frame in enumerate(frames):
        controller.policy.action = [0.2 * np.sin(step / 4), 0]
        controller.act({"a": frame, "b": frames[0]})
    assert controller.holding


def test_a_robot_that_nobody_knows_how_to_hold_gets_an_error():
    class Unknown(Policy):
        feature, calls = Feature("vector", (1,), low=(0,), high=(1,)), 0
        spec = Spec(observations={"x": feature}, action=feature, action_horizon=1)

        def predict(self, history, seed=None):
            self.calls += 1
            return np.full((1, 1, 1), self.calls / 50)

    controller = Unknown().controller()
    with pytest.raises(UserError, match=r"'x' is stale.* no action"):
        for _ in range(50):
            controller.act({"x": [0.5]})
