import threading
from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import Feature, Policy, Spec, UserError
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.rollout import Timing, roll_out
from diffusion_policy.runtime.chunks import Splicing, nearest
from pusht_sim import PushTEnv


class Clock(Policy):
    """Sees the time t and plans t, t + 1, ..., all raised by 100 t. So an action tells its plan and its moment."""

    spec = Spec(
        observations={"t": Feature("vector", (1,))},
        action=Feature("vector", (1,), roles=("position",)),
        pred_horizon=9,
        action_horizon=4,
    )
    broken = False

    def predict(self, history, seed=None, full=False):
        if self.broken:
            raise OSError("cable pulled")
        return 101 * history["t"][:, -1:] + np.arange(8 if full else 4)[:, None]


class Late:
    """Drives a background controller whose plans, but for the first, arrive exactly `delay` steps late."""

    def __init__(self, policy, delay, seed=None, **options):
        self.spec, self.policy, self.delay, self.waited = policy.spec, policy, delay, 0
        self.gate = threading.Semaphore(1)
        self.controller = diffusion_policy.Controller(self, seed, background=True, **options)

    def predict(self, *arguments, **options):
        assert self.gate.acquire(timeout=5)
        return self.policy.predict(*arguments, **options)

    def act(self, observation):
        self.waited += self.controller._pending is not None
        if self.waited == self.delay:
            self.waited = 0
            self.gate.release()
            wait([self.controller._pending])
        return self.controller.act(observation)

    def run(self, steps):
        try:
            return [self.act({"t": [t]}).item() for t in range(steps)]
        finally:
            self.gate.release()


def test_the_old_chunk_goes_on_and_stale_actions_are_skipped():
    assert Late(Clock(), 2, skip_stale=False).run(11) == [0, 1, 2, 3, 4, 5, 404, 405, 406, 407, 808]
    late = Late(Clock(), 2)
    assert late.run(11) == [0, 1, 2, 3, 4, 5, 406, 407, 408, 409, 810] and late.controller.delay == 2


def test_blending_fades_the_gap_out():
    assert Late(Clock(), 1, skip_stale=True, blend=2).run(9) == pytest.approx([0, 1, 2, 3, 4, 105, 306, 407, 408])
    # With nothing left of the old chunk, the gap is to the last action.
    assert Late(Clock(), 4, skip_stale=True, blend=1).run(10)[7:] == pytest.approx([7, 207.5, 409])
    controller = Clock().controller(blend=1)
    assert [controller.act({"t": [t]}).item() for t in range(6)] == pytest.approx([0, 1, 2, 3, 204, 405])


def test_a_late_plan_raises_or_holds():
    with pytest.raises(UserError, match="ran out"):
        Late(Clock(), 6).run(9)
    assert Late(Clock(), 6, skip_stale=True, on_late="hold").run(11)[7:] == [7, 7, 7, 408]
    assert Late(Clock(), 6, skip_stale=True, on_late="hold", hold_action=0).run(11)[7:] == [7, 0, 0, 408]


def test_a_plan_that_is_wholly_stale_is_never_executed(caplog):
    assert set(Late(Clock(), 9, skip_stale=True, on_late="hold").run(25)[7:]) == {7}
    assert caplog.text.count("took 9 steps and covers 8") == 1


def test_after_a_bad_observation_nothing_that_was_planned_before_is_sent():
    controller = Clock().controller(2**60, background=True, skip_stale=True)
    controller.act({"t": [0]})
    with pytest.raises(UserError, match="NaN"):
        controller.act({"t": [np.nan]})
    assert controller.act({"t": [2]}) == 202
    controller.close()
    with pytest.raises(UserError, match="closed"):
        controller.act({"t": [3]})


def test_a_failed_plan_raises_or_holds_and_is_tried_again():
    policy = Clock()
    raising, holding = policy.controller(), policy.controller(on_late="hold")
    for t in range(4):
        raising.act({"t": [t]}), holding.act({"t": [t]})
    policy.broken = True
    with pytest.raises(OSError, match="cable"):
        raising.act({"t": [4]})
    assert holding.act({"t": [4]}) == 3 and holding.holding
    with pytest.raises(OSError, match="cable"):
        policy.controller(on_late="hold").act({"t": [0]})  # It knows of no position to hold.
    policy.broken = False
    assert raising.act({"t": [5]}) == holding.act({"t": [5]}) == 505 and not holding.holding


def test_a_plan_from_before_a_reset_is_dropped():
    late = Late(Clock(), 3)
    late.run(5)
    late.controller.reset()
    late.gate.release()
    assert late.controller.act({"t": [1]}) == 101


def test_limits_and_the_largest_step():
    controller = Clock().controller(limits=(2, 30), max_step=10)
    assert [controller.act({"t": [t]}).item() for t in range(8)] == [2, 2, 2, 3, 13, 23, 30, 30]

    policy, observation = diffusion_policy.load("pusht-state"), {"state": [100, 120, 200, 300, 1]}
    free, limited = policy.controller(0).act(observation), policy.controller(0, limits=True, max_step=[1, 2])
    limited.reset(last_action=[0, 0])
    assert limited.act(observation) == pytest.approx(free / free[0])


@pytest.mark.parametrize(
    "options",
    [
        {"blend": -1},
        {"candidates": 0},
        {"limits": True},
        {"limits": (2, 1)},
        {"max_step": 0},
        {"max_step": [1, 2]},
        {"on_late": "stop"},
        {"hold_action": np.nan},
        {"hold_action": "first"},
        {"hold_action": [0, "last"]},
    ],
)
def test_bad_options(options):
    with pytest.raises(UserError):
        Clock().controller(**options)


def test_the_nearest_candidate_is_judged_in_each_numbers_own_units():
    candidates = np.array([[[[1000.0, 0.0]], [[1010.0, 1.0]], [[3000.0, 1.0]]]])
    assert nearest(candidates, np.array([[[1000.0, 1.0]]])).tolist() == [1]


@pytest.mark.parametrize("options", [{"skip_stale": False}, {"blend": 4, "candidates": 3}])
@pytest.mark.parametrize(
    ("horizon", "latency", "switches"), [(8, 3, [0, 11, 19, 27]), (8, 7, [0, 15, 23]), (2, 6, [0, 8, 14, 20, 26])]
)
def test_simulated_latency_is_what_a_controller_does(options, horizon, latency, switches):
    policy = diffusion_policy.load("pusht-state")
    policy.spec = replace(policy.spec, action_horizon=horizon)
    simulator = task_for_policy(policy, None, None).simulator(policy.spec, "reference")
    (rollout,) = roll_out(policy, simulator, [5], 30, timing=Timing(latency, Splicing(**options)))
    late, env = Late(policy, latency, seed=5, **options), PushTEnv(legacy=True)
    state = env.reset(seed=5)[0]
    for expected in rollout.actions:
        action = late.act({"state": state})
        assert action == pytest.approx(expected, abs=0.01)
        state = env.step(action)[0]
    assert rollout.switches.tolist() == switches


def test_compensation_smooths_the_joins(tmp_path):
    options = {"seed": 50_000, "sim": "fast", "latency": 3, "progress": False}
    plain = diffusion_policy.evaluate("pusht-state", 32, skip_stale=False, **options)
    smooth = diffusion_policy.evaluate("pusht-state", 32, skip_stale=True, blend=3, out=tmp_path, videos=1, **options)
    assert smooth.smoothness.jump < plain.smoothness.jump / 2 and smooth.score > 0.9
    assert "3 steps late" in (tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="0 to 7 steps"):
        diffusion_policy.evaluate("pusht-state", latency=8)
