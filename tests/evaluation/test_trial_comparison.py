import json
from dataclasses import replace

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import Feature, Policy, Spec
from diffusion_policy.evaluation.comparison import Score, compare_scores
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.rollout import Timing, roll_out
from diffusion_policy.runtime.pace import Pace
from pusht_sim import PushTEnv


def compared(a, of_a, b, of_b):
    return compare_scores(Score.of(a, of_a), Score.of(b, of_b), [])


@pytest.mark.parametrize(
    ("counts", "interval"),
    [((48, 80, 56, 70), (0.0524, 0.3339)), ((3, 10, 9, 10), (0.1705, 0.8090)), ((0, 20, 0, 10), (-0.1611, 0.2775))],
)
def test_the_interval_is_that_of_newcombes_examples(counts, interval):
    assert compared(*counts).interval == pytest.approx(interval, abs=1e-4)


def test_equal_policies_seldom_differ_and_the_advised_trials_mostly_settle_it():
    def fraction_significant(rates, trials):
        draws = np.random.default_rng(0).binomial(trials, rates, (2000, 2)).tolist()
        return np.mean([compared(a, trials, b, trials).significant for a, b in draws])

    assert fraction_significant([0.6, 0.6], 20) < 0.07
    more = compared(9, 20, 14, 20).more_trials
    assert 0.76 < fraction_significant([0.45, 0.7], 20 + more.a) < 0.86
    assert compared(20, 20, 20, 20).more_trials.difference == 0.1
    assert compared(3, 20, 17, 20).more_trials is None and compared(500, 1000, 510, 1000).more_trials is None


class Still(Policy):
    spec = Spec(observations={"x": Feature("vector", (1,))}, action=Feature("vector", (1,), roles=("position",)))

    def predict(self, history, seed=None):
        return np.zeros((1, 8, 1))


def test_compare_takes_two_folders_of_trials(command, tmp_path, pusht_zarr):
    for name, speed, marks in [("a", 1, [True, False, False, None]), ("b", 0.5, [True, True]), ("c", 1, [None])]:
        controller = Still().controller(speed=speed, record=tmp_path / name)
        for mark in marks:
            controller.reset()
            controller.act({"x": [0]})
            if mark is not None:
                controller.mark(mark)
        controller.close()
    out = command("compare", "a", "b").out
    assert "1 of 3 trials succeeded" in out and "B - A: +67 points" in out and "within noise" in out
    assert "About 4 more trials of A and 5 of B" in out
    assert "Trials [3] of A are not marked" in out and "different speeds" in out and "of one policy" in out
    assert json.loads(command("compare", "a", "b", "--json").out)["b"]["successes"] == 2
    assert (
        "is marked" in command("compare", "a", "c").err and "holds no trials" in command("compare", "a", pusht_zarr).err
    )


@pytest.mark.parametrize("speed", [0.5, 0.75])
def test_a_slowed_rollout_sends_what_a_controller_does(speed):
    policy = diffusion_policy.load("pusht-state")
    task = task_for_policy(policy, None, None)
    timing = replace(Timing(), pace=Pace.of(policy.spec, speed), action_horizon=5)
    rollout = list(roll_out(policy, task.simulator(policy.spec, "reference"), [3, 4], 18, timing=timing))[1]
    env, controller = PushTEnv(legacy=True), policy.controller(4, speed=speed, action_horizon=5)
    state, sent = env.reset(seed=4)[0], []
    for _ in range(round(18 / speed)):
        sent.append(controller.act({"state": state}))
        state = env.step(sent[-1])[0]
    np.testing.assert_allclose(rollout.actions, sent, atol=0.05)
    assert len(rollout.snapshots) - 1 == rollout.episode.length == len(sent)


def test_eval_at_half_speed_has_twice_the_steps_and_compares_with_full_speed(command, short_episodes, blank_plots):
    for name, speed in [("full", 1), ("half", 0.5)]:
        assert not command(
            "eval", "pusht-state", "--episodes", 2, "--videos", 1, "--speed", speed, "--out", name
        ).status
    out = command("compare", "full", "half").out
    assert "Mean length: A 20.0, B 40.0" in out and "different speeds" in out
