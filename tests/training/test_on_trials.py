import time

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.datasets.columns import SERVO_JOINTS


def test_trials_at_the_guards_neither_widen_them_nor_pass_for_other_units(
    train_tiny, write_demos, tmp_path, blank_plots
):
    """LeRobot's normalized joints end at 100, and a policy may command more."""
    paths = [
        np.float32(60 + 45 * np.sin(np.arange(41)[:, None] / 5 + seed + np.arange(5))).clip(max=100)
        for seed in range(4)
    ]
    names = dict.fromkeys(["state", "action"], SERVO_JOINTS)
    demos = write_demos([{"state": each[:-1], "action": each[1:]} for each in paths], fps=30, names=names)
    run = train_tiny(demos)
    policy, before, state = run.policy, run.policy.spec.action, paths[0][0]
    policy.predict = lambda history, **_: np.full((1, 15, 5), 130 if history["state"][0, -1, 0] < 90 else -20)
    controller, sent = policy.controller(record=tmp_path / "trials"), []
    for _ in range(40):
        sent.append(controller.act({"state": state}))
        state = sent[-1].clip(max=100)
    controller.mark(True)
    controller.close()
    assert np.max(sent) > 110 and np.abs(np.diff(sent, axis=0)).max() == pytest.approx(2 * max(before.change), 1e-3)
    for data in ([demos, tmp_path / "trials"], tmp_path / "trials"):
        after = train_tiny(data, init=run.out).policy.spec.action
        assert (after.low, after.high, after.change) == (before.low, before.high, before.change)


def test_a_trial_adds_no_pause_and_no_start_and_a_paused_one_is_no_data(
    train_tiny, write_demos, tmp_path, blank_plots, monkeypatch
):
    paths = [np.float32(np.sin(np.arange(41)[:, None] / 5 + seed + np.arange(3))) for seed in range(4)]
    demos = write_demos([{"state": each[:-1], "action": each[1:]} for each in paths], fps=30)
    run = train_tiny(demos)
    controller = run.policy.controller(record=tmp_path / "trials", check_observations=False, on_alarm=None)
    for paused in (False, True):
        controller.reset()
        for step in range(40):
            if paused and step == 20:
                later = time.monotonic
                monkeypatch.setattr(time, "monotonic", lambda now=later: now() + 30)
            controller.act({"state": paths[0][10 + max(step - 20, 0)]})  # The readings freeze for 20 steps.
        controller.mark(True)
    controller.close()
    with diffusion_policy.open_data(tmp_path / "trials") as source:
        assert source.episode_numbers.tolist() == [0]
    before = run.policy.config.usual
    for data in ([demos, tmp_path / "trials"], tmp_path / "trials"):
        after = train_tiny(data, init=run.out).policy.config.usual
        assert len(after["starts"]) == 4
        for name in ("repeats", "pauses"):
            assert after[name] == before[name], name
