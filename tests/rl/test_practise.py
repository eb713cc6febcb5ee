import json
import shutil
import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.rl.chooser_learners import ChooserLearner
from pusht_sim import PushTImageEnv


def earned(policy):
    return diffusion_policy.evaluate(policy, 64, seed=50_000, progress=False).mean_total_reward


@pytest.mark.parametrize(
    "changes",
    [{"algo": "apex"}, {"replay": "rank"}, {"algo": "impala"}, {"algo": "apex-ddpg", "offset": 1.5}],
    ids=["apex", "rank", "impala", "apex-ddpg"],
)
def test_each_learner_improves_a_policy_in_a_gymnasium_environment(practise_tiny, aimless, changes):
    """Acting at random earns 0 on average, and the most there is to earn is 600."""
    run = practise_tiny(aimless, steps=200, learning_rate=0.01, discount=0.5, average_rate=0.1, **changes)
    assert earned(aimless) < 80 and earned(run.out) > 300
    assert {"loss", "policy_lag", "practice_total_reward"} <= run.metrics[-1].keys()
    assert 1e-3 < json.loads((run.out / "settings.json").read_text())["reward_scale"] < 1e-1


def test_the_policy_stays_frozen_and_the_one_given_is_untouched(practise_tiny, image_run, short_episodes):
    given = diffusion_policy.load(image_run.out)
    improved = diffusion_policy.load(practise_tiny(given).out)
    before, after = given.network.state_dict(), improved.network.proposer.state_dict()
    assert given.config.chooser is None and after.keys() == before.keys()
    assert all(torch.equal(value, after[name]) for name, value in before.items())
    assert improved.config.training["method"] == "practice"
    assert improved.config.training["started_from"]["method"] == "imitation"

    assert improved.spec == given.spec
    assert improved.controller(seed=0).act(PushTImageEnv().reset(seed=0)[0]).shape == (2,)


@pytest.mark.parametrize("algo", ["apex", "apex-ddpg"])
def test_an_improved_policys_row_does_not_depend_on_its_batch(practise_tiny, state_run, history, short_episodes, algo):
    policy = practise_tiny(state_run.out, algo=algo, proposals=3).policy
    together = policy.predict(history, seed=range(10))
    alone = [policy.predict({"state": history["state"][[row]]}, seed=[row])[0] for row in range(10)]
    assert together == pytest.approx(np.stack(alone), abs=0.01)


@pytest.mark.parametrize("preset", ["classic", "state"])
def test_other_architectures_practise(practise_tiny, train_tiny, pusht_zarr, short_episodes, history, preset):
    start = train_tiny(pusht_zarr, preset=preset, body_frame=False)
    policy = diffusion_policy.load(
        practise_tiny(start.out, round_episodes=2, proposals=2, steps=1, sampling_steps=2).out
    )
    assert policy.sampling_steps == 2
    assert policy.config.chooser.describer is None and policy.predict(history).shape == (10, 8, 2)


def test_practice_plays_no_selection_or_reporting_seed(practise_tiny, state_run, short_episodes, monkeypatch):
    from pusht_sim.batch import Batch

    seeds, reset = [], Batch.reset
    monkeypatch.setattr(Batch, "reset", lambda self, given: (seeds.extend(given), reset(self, given)))
    practise_tiny(state_run.out, round_episodes=64, steps=40)
    assert len(set(seeds)) > 150 and max(seeds) < 50_000


def test_a_budget_in_steps_repeats_exactly_without_ray(practise_tiny, aimless):
    one, two, other = (
        (practise_tiny(aimless, steps=9, seed=seed).out / "checkpoint/model.safetensors").read_bytes()
        for seed in (0, 0, 1)
    )
    assert one == two != other


@pytest.mark.parametrize("algo", ["apex", "impala"])
def test_an_interrupted_run_is_usable_and_resumes(practise_tiny, aimless, command, tmp_path, monkeypatch, algo):
    start, update, calls = shutil.copytree(aimless, tmp_path / "start"), ChooserLearner.update, []

    def interrupted(self, progress):
        calls.append(self.optimizer.state_dict()["state"].get(0, {"step": torch.zeros(())})["step"].item())
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return update(self, progress)

    monkeypatch.setattr(ChooserLearner, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        practise_tiny(start, algo=algo, steps=6, out="run")
    assert diffusion_policy.load("run").config.training["finished"] is False
    shutil.rmtree(start)

    refused = command("improve", "--out", "run", "--resume", "--discount", 0.5)
    assert refused.status == 2 and "cannot change" in refused.err
    assert command("improve", "--out", "run", "--resume").status == 0
    assert calls == [0, 1, 2, 3, 4, 5]
    assert diffusion_policy.load("run").config.training["finished"] is True
    weights = (tmp_path / "run/checkpoint/model.safetensors").read_bytes()
    assert command("improve", "--out", "run", "--resume").status == 0
    assert (tmp_path / "run/checkpoint/model.safetensors").read_bytes() == weights


def test_the_command_leaves_curves_and_a_run_that_evaluates(command, state_run, short_episodes, tmp_path):
    done = command(
        "improve", state_run.out, "--steps", 4, "--round-episodes", 4, "--rollouts", 4, "--checks", 1, "--tensorboard"
    )
    assert done.status == 0 and "on 4 selection seeds" in done.err and "diffusion-policy eval runs/apex" in done.out
    assert (tmp_path / "runs/apex/curves.png").is_file() and list((tmp_path / "runs/apex/tensorboard").iterdir())
    assert command("eval", "runs/apex", "--episodes", 2, "--videos", 0).status == 0
    assert "after practice" in (tmp_path / "runs/apex/eval/report.html").read_text()
    assert "diffusion-policy improve" in command("train", "--out", "runs/apex", "--resume").err


def test_an_improved_policy_practises_on_from_its_chooser(practise_tiny, aimless, caplog):
    first = practise_tiny(aimless, steps=30, learning_rate=0.05, average_rate=1)
    again = practise_tiny(first.out, learning_rate=1e-9, seed=1)
    for one, other in zip(*(run.policy.network.chooser.parameters() for run in (first, again)), strict=True):
        assert torch.allclose(one, other, atol=1e-6)
    practise_tiny(first.out, algo="impala")
    assert "A new one starts" in caplog.text


def test_fine_tuning_drops_the_chooser(practise_tiny, train_tiny, state_run, pusht_zarr, short_episodes, caplog):
    tuned = train_tiny(pusht_zarr, init=practise_tiny(state_run.out).out)
    assert diffusion_policy.load(tuned.out).config.chooser is None and "chooser is left out" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algo": "ppo"}, "algo"),
        ({"minute": 1}, "nearest is 'minutes'"),
        ({"proposals": 1}, "nothing to choose"),
        ({"discount": 1.5}, "<= 1"),
        ({"address": "127.0.0.1:6379"}, "--actors N"),
        ({"address": "ray://head", "actors": 1}, "HOST:PORT"),
        ({"reward": "success"}, "--reward env"),
        ({"env_kwargs": {"pay": "nan"}}, "reward that is NaN"),
        ({"env": "Pendulum-v1"}, "--env-keys"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(practise_tiny, aimless, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        practise_tiny(aimless, out=tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_nothing_is_overwritten(command, state_run, files_in):
    before = files_in(state_run.out)
    assert "not empty" in command("improve", state_run.out, "--out", state_run.out).err
    assert "diffusion-policy train" in command("improve", "--out", state_run.out, "--resume").err
    assert "Name the policy" in command("improve").err
    assert files_in(state_run.out) == before


@pytest.mark.parametrize(("reward", "rewards", "terminated"), [("env", [0, 0, 7, 0], False), ("success", [0, 1], True)])
def test_what_an_episode_pays_and_how_it_ends(practise_tiny, aimless, monkeypatch, reward, rewards, terminated):
    class Clocked(gymnasium.Env):
        """Shows the time, succeeds from step 3 on without ending, and pays only at its limit."""

        action_space = observation_space = gymnasium.spaces.Box(-9, 9, (1,))

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.float32([0]), {}

        def step(self, action):
            self.time += 1
            return np.float32([self.time]), 7 * (self.time == 5), False, False, {"is_success": self.time >= 3}

    monkeypatch.setitem(gymnasium.registry, "Clocked-v0", EnvSpec("Clocked-v0", Clocked, max_episode_steps=5))
    rounds, absorb = [], ChooserLearner.absorb
    monkeypatch.setattr(ChooserLearner, "absorb", lambda self, played, _: (rounds.append(played), absorb(self, played)))
    run = practise_tiny(aimless, env="Clocked-v0", reward=reward, reward_scale=1, round_episodes=1, steps=1)
    assert rounds[0].columns["reward"].tolist() == rewards and rounds[0].terminated.tolist() == [terminated]
    times = run.policy.network.proposer.encoders[0].scaling.inverse(torch.tensor(rounds[0].columns["features"]))
    assert times.ravel().tolist() == pytest.approx([0, 2, 4, 5][: len(rewards)], abs=1e-4)
