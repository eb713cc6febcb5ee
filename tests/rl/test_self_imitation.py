"""Practice where the simulator says only whether the task succeeded, and where it misbehaves."""

import json
import logging
import shutil
import signal
import time

import gymnasium
import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.rl.chooser_learners import Apex
from diffusion_policy.rl.imitation_learner import ImitationLearner


class Target(gymnasium.Env):
    """One step, which has to hit the number that is shown. `fault` is called with the count of steps so far."""

    action_space = observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    steps, fault = 0, staticmethod(lambda steps: None)

    def __init__(self, tolerance=0.15):
        self.tolerance = tolerance

    def reset(self, *, seed=None, options=None):
        self.target = np.random.default_rng(seed).uniform(-0.9, 0.9, 1).astype("f4")
        return self.target, {}

    def step(self, action):
        Target.steps += 1
        self.fault(Target.steps)
        return self.target, 0.0, True, False, {"is_success": abs(action - self.target).item() < self.tolerance}


@pytest.fixture(scope="module")
def timid(train_tiny, write_demos):
    """Its demonstrator went only two thirds of the way, so it hits the targets near the middle."""
    gymnasium.register("Target-v0", Target, max_episode_steps=2)
    targets = np.linspace(-0.9, 0.9, 40, dtype="f4").reshape(-1, 1, 1)
    data = write_demos([{"observation": each, "action": 0.66 * each} for each in targets])
    shape = {"obs_horizon": 1, "pred_horizon": 1, "action_horizon": 1, "relative_actions": False, "holdout": 0}
    sizes = {"condition.width": 16, "mlp.width": 16, "mlp.blocks": 1, "mlp.muon": False}
    options = {"set": sizes, "batch_size": 32, "learning_rate": 0.02, "optimizer": "adamw", "sampling_steps": 1}
    return train_tiny(data, env="Target-v0", preset="arm", steps=150, **shape, **options).out


@pytest.fixture
def practise(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Target, "steps", 0)
    caplog.set_level(logging.INFO, "diffusion_policy")
    usual = {"out": tmp_path / "run", "progress": False, "threads": 1, "device": "cpu", "steps": 20, "reuse": 64}
    return lambda policy=None, **changes: diffusion_policy.practise(policy, **usual | changes)


def success(policy):
    return diffusion_policy.evaluate(policy, 300, seed=60_000, progress=False).success_rate


def same_weights(one, other):
    ours, theirs = (diffusion_policy.load(each).network.state_dict() for each in (one, other))
    return ours.keys() == theirs.keys() and all(torch.equal(value, theirs[name]) for name, value in ours.items())


def test_the_plain_command_learns_from_success_alone_and_says_what_it_found(practise, timid, caplog):
    run = practise(timid, steps=500, reuse=16, round_episodes=32)
    assert success(run.out) > success(timid) + 0.12  # Over 300 episodes each, luck moves the gap by about 0.04.
    training = diffusion_policy.load(run.out).config.training
    assert (training["algo"], training["settings"]["reward"]) == ("self", "success")
    assert training["simulator_steps"] == training["practice_episodes"] > 900
    assert "beside 40 demonstrated steps" in caplog.text and "the starting policy succeeds in" in caplog.text
    assert run.policy.about["after_practice"] and str(timid.parents[1]) not in json.dumps(training)


@pytest.mark.parametrize("changes", [{"learning_rate": 5}, {"algo": "apex", "jitter": 1, "learning_rate": 1e-9}])
def test_a_policy_that_got_worse_is_not_handed_back(practise, timid, caplog, changes):
    run = practise(timid, **changes)
    assert same_weights(run.out, timid) and "Practice found nothing better" in caplog.text
    assert run.metrics[-1]["success_rate"] < run.metrics[0]["success_rate"]


def test_an_environment_that_never_succeeds(practise, timid, tmp_path):
    with pytest.raises(UserError, match=r"Only 0 of 3\d\d episodes.*starting policy is kept"):
        practise(timid, env_kwargs={"tolerance": 0})
    assert same_weights(tmp_path / "run", timid)


def test_a_crash_now_and_then_costs_only_its_round(practise, timid, monkeypatch, caplog):
    monkeypatch.setattr(Target, "fault", staticmethod(lambda steps: 1 / (steps not in (80, 95, 110))))
    assert practise(timid, steps=80).steps == 80 and caplog.text.count("raised ZeroDivisionError") == 3


@pytest.mark.parametrize(("fault", "said"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: time.sleep(60), "hung")])
def test_one_that_breaks_for_good_leaves_the_best_policy_and_resumes(
    practise, timid, tmp_path, monkeypatch, fault, said
):
    if said == "hung" and not hasattr(signal, "setitimer"):
        pytest.skip("needs a timer")
    with monkeypatch.context() as patch:
        patch.setattr("diffusion_policy.rl.experience.STEP_S", 0.5)
        patch.setattr(Target, "fault", staticmethod(lambda steps: steps > 76 and fault()))
        with pytest.raises(UserError, match=f"{said}.*3 faults in a row.*--resume.*starting policy is kept"):
            practise(timid)
    assert same_weights(tmp_path / "run", timid)
    assert practise(resume=True).steps == 20


@pytest.mark.parametrize(("algo", "learner"), [("self", ImitationLearner), ("apex", Apex)])
def test_an_interrupted_run_holds_the_start_until_a_check_and_resumes(
    practise, timid, tmp_path, monkeypatch, algo, learner
):
    update = learner.update
    with monkeypatch.context() as patch:
        patch.setattr(learner, "update", lambda *given: signal.raise_signal(signal.SIGINT) or update(*given))
        with pytest.raises(KeyboardInterrupt):
            practise(timid, algo=algo)
    assert same_weights(tmp_path / "run", timid)
    run = practise(resume=True)
    assert run.steps == 20 and [line["step"] for line in run.metrics[:2]] == [0, 1]


def test_apex_starts_its_replay_from_the_demonstrations(practise, timid, monkeypatch):
    rounds, store = [], Apex.store
    monkeypatch.setattr(Apex, "store", lambda self, played: rounds.append(played) or store(self, played))
    network = practise(timid, algo="apex", steps=1, rollouts=0).policy.network
    shown = network.proposer.decode(torch.tensor(rounds[0].columns["chunks"][:, 0]), {})
    np.testing.assert_allclose(np.sort(shown.ravel()), 0.66 * np.linspace(-0.9, 0.9, 40), atol=1e-5)
    assert rounds[0].columns["reward"].tolist() == [1] * 40


def test_the_full_state_reaches_only_a_critic_that_is_not_saved(practise_tiny, image_run, short_episodes, caplog):
    caplog.set_level(logging.INFO, "diffusion_policy")
    plain, helped = (practise_tiny(image_run.out, algo="impala", privileged=each) for each in (False, True))
    assert (
        caplog.text.count("the simulator's full state") == 1 and plain.metrics[-1]["loss"] != helped.metrics[-1]["loss"]
    )
    shapes = [{name: each.shape for name, each in run.policy.network.state_dict().items()} for run in (plain, helped)]
    assert shapes[0] == shapes[1] and helped.policy.spec == plain.policy.spec
    for changes, message in [({"privileged": True}, "--algo impala"), ({"algo": "self"}, "--algo apex")]:
        with pytest.raises(UserError, match=message):
            practise_tiny(image_run.out, **changes)


def test_demonstrations_that_have_moved_are_asked_for(practise, timid, tmp_path, caplog):
    with pytest.raises(UserError, match="name them with --data"):
        practise(timid, data=tmp_path / "gone.zarr")
    assert not (tmp_path / "run").exists()
    settings = shutil.copytree(timid, tmp_path / "copy") / "settings.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"data": [str(tmp_path / "gone.zarr")]}))
    assert practise(settings.parent, rollouts=0).steps == 20 and "goes on without them" in caplog.text
