import json
import signal
import sys
from types import SimpleNamespace

import av
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import diffusion_policy
from diffusion_policy import PolicyServer, UserError
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.rollout import roll_out
from diffusion_policy.rl.chooser_learners import ChooserLearner
from pusht_sim import PushTPairEnv

UNIT = spaces.Box(-1, 1, (1,), np.float32)
RELAY = "pettingzoo:relay"


class Relay(ParallelEnv):
    """Three agents, paid together when each pushes the way of its `hint`. The last leaves after two steps."""

    possible_agents, max_cycles, metadata = ["a", "b", "c"], 6, {}

    def observation_space(self, agent):
        return spaces.Dict(observation=UNIT, hint=spaces.Box(-50, 50, (1,), np.float32))

    def action_space(self, agent):
        return UNIT

    def observe(self):
        return {
            each: {"observation": np.float32([0]), "hint": np.float32([50 * self.signs[each]])} for each in self.agents
        }

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        self.signs = dict(zip(self.agents, np.random.default_rng(seed).choice([-1, 1], 3), strict=True))
        return self.observe(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.steps += 1
        seen, pot = self.observe(), sum(self.signs[each] * action[0] for each, action in actions.items())
        left = {each: each == "c" and self.steps == 2 for each in actions}
        self.agents = [each for each in actions if not left[each] and self.steps < 6]
        return seen, dict.fromkeys(actions, pot), left, dict.fromkeys(actions, self.steps == 6), {}


@pytest.fixture(autouse=True)
def relay(monkeypatch):
    monkeypatch.setitem(sys.modules, "relay", SimpleNamespace(parallel_env=Relay))


@pytest.mark.parametrize("algo", ["qmix", "vdn", "iql"])
def test_a_team_learns_in_any_pettingzoo_environment(practise_tiny, aimless, algo):
    """Only the chooser sees the hint. Acting at random earns 0 on average, and the most there is to earn is 14."""
    run = practise_tiny(aimless, algo=algo, env=RELAY, steps=300, learning_rate=0.01, discount=0.5, average_rate=0.1)
    before = diffusion_policy.evaluate(aimless, 64, seed=50_000, env=RELAY, progress=False)
    after = diffusion_policy.evaluate(run.out, 64, seed=50_000, progress=False)
    assert before.mean_total_reward < 2 and after.mean_total_reward > 6
    assert run.policy.controllers().keys() == {"a", "b", "c"}


def test_an_id_in_pettingzoos_registry(aimless):
    pettingzoo.register("parallel", "Relay-v0", Relay)
    result = diffusion_policy.evaluate(aimless, 2, env="pettingzoo:Relay-v0", progress=False)
    assert result.mean_length == 6 and result.protocol["agents"] == ["a", "b", "c"]


@pytest.fixture(scope="module")
def recurrent_team(practise_tiny):
    return practise_tiny(
        "pusht-state", algo="qmix", recurrent=True, round_episodes=2, learning_rate=0.05, average_rate=1
    )


def drive(policy, seed, steps):
    env, controllers, actions = PushTPairEnv(), policy.controllers(seed), []
    seen, _ = env.reset(seed=seed)
    for _ in range(steps):
        actions.append({agent: controllers[agent].act(seen[agent]) for agent in env.agents})
        seen = env.step(actions[-1])[0]
    return np.array([np.ravel(list(action.values())) for action in actions])


def test_controllers_that_each_see_their_own_observation_do_what_evaluation_does(recurrent_team):
    policy = diffusion_policy.load(recurrent_team.out)
    assert list(policy.spec.observations) == ["state", "partner_pos"] and policy.spec.memory_size == 80
    simulator = task_for_policy(policy, None, None).simulator(policy.spec, "reference")
    _, rollout = roll_out(policy, simulator, [4, 5], 40)
    assert drive(policy, 5, 40) == pytest.approx(rollout.actions, abs=0.05)


def test_memory_survives_export_and_serving(recurrent_team, tmp_path):
    exported = diffusion_policy.export(recurrent_team.policy, tmp_path).policy
    history = {"state": np.float32([[[100, 120, 200, 300, 1]] * 2]), "partner_pos": np.full((1, 2, 2), 50)}
    with PolicyServer(exported, port=0) as server, diffusion_policy.load(server.url) as remote:
        here, there = memories = np.zeros((2, 1, 80), np.float32)
        for seed in range(3):
            before = memories.copy()
            recurrent_team.policy.predict(history, seed, memory=here)
            remote.predict(history, seed, memory=there)
            assert there == pytest.approx(here, abs=1e-3) and not np.allclose(memories, before)
        assert remote.controllers().keys() == {"pusher_0", "pusher_1"}


def test_a_team_starts_as_two_copies_of_an_improved_pusher_that_may_also_hold(practise_tiny, short_episodes):
    single = diffusion_policy.load("pusht-state-improved")
    team = practise_tiny(single, algo="vdn", width=128, layers=3, learning_rate=1e-12, steps=1).policy
    random = np.random.default_rng(0)
    state = random.uniform(100, 400, (200, 1, 5)).repeat(2, 1)
    chunks = team.predict({"state": state, "partner_pos": random.uniform(0, 512, (200, 2, 2))}, seed=0)
    copies = np.isclose(chunks, single.predict({"state": state}, seed=0), atol=0.01).all((1, 2))
    holds = np.isclose(chunks, state[:, -1:, :2], atol=0.01).all((1, 2))
    assert (copies | holds).all() and copies.mean() > 0.5 and holds.any()


def test_a_team_that_is_no_better_than_its_start_is_still_a_team(practise_tiny, state_run, short_episodes):
    kept, trained = (practise_tiny(state_run.out, algo="qmix", rollouts=each).policy for each in (4, 0))
    assert kept.config.training["selection"]["kept"]["update"] == 0
    for team in (kept, trained):  # The alarm knows nothing of what only a team observes.
        seen = {name: np.full(feature.shape, feature.low or 3.0) for name, feature in team.spec.observations.items()}
        assert [each.act(seen).shape for each in team.controllers().values()] == [(2,), (2,)]


def test_no_agent_holds_while_nothing_moves(practise_tiny, short_episodes):
    team = practise_tiny("pusht-state", algo="vdn", learning_rate=1e-12, steps=1).policy
    state, partner = np.random.default_rng(0).uniform(100, 400, (300, 1, 5)).repeat(2, 1), np.full((300, 2, 2), 50.0)
    team.network.chooser.forward = lambda features, chunks: -chunks.abs().sum((-1, -2))
    partner[::2, 0] += 5
    chunks = team.predict({"state": state, "partner_pos": partner}, seed=0)
    assert np.isclose(chunks, state[:, -1:, :2], atol=0.01).all((1, 2)).tolist() == [True, False] * 150


def test_a_team_resumes_and_is_filmed(command, state_run, short_episodes, tmp_path, monkeypatch):
    update = ChooserLearner.update
    with monkeypatch.context() as patch:
        patch.setattr(ChooserLearner, "update", lambda *given: (signal.raise_signal(signal.SIGINT), update(*given))[1])
        words = ["--algo", "qmix", "--steps", 3, "--round-episodes", 4, "--rollouts", 2, "--batch-size", 8]
        assert command("improve", state_run.out, *words, "--out", "run").status == 130
    assert "Resuming from update 1" in command("improve", "--out", "run", "--resume").err
    assert command("eval", "run", "--episodes", 2, "--videos", 1).status == 0
    assert json.loads((tmp_path / "run/eval/eval.json").read_text())["protocol"]["agents"] == ["pusher_0", "pusher_1"]
    with av.open(next((tmp_path / "run/eval/videos").iterdir())) as video:
        frame = next(video.decode(video=0)).to_ndarray(format="rgb24").astype(int)
    for colour in [(78, 126, 255), (222, 88, 182)]:
        assert (np.abs(frame - colour).max(-1) < 25).sum() > 100
    assert "two pushers" in (tmp_path / "run/eval/report.html").read_text()


def test_mistakes(command, recurrent_team, aimless, pusht_zarr):
    team = recurrent_team.out
    mistakes = {
        "Use --algo qmix": ["improve", team],
        "has one agent. Use --algo apex": ["improve", aimless, "--algo", "qmix"],
        "not a camera": ["improve", "pusht-image", "--algo", "vdn"],
        "--recurrent is for a team": ["improve", "pusht-state", "--recurrent"],
        "has no parallel_env": ["improve", "pusht-state", "--algo", "iql", "--env", "pettingzoo:json"],
        "The policy is a team": ["eval", team, "--env", "pusht"],
        "Leave out --data": ["eval", team, "--data", pusht_zarr],
        "record cannot write": ["record", "--policy", team],
        "imitation trains one": ["train", "--data", pusht_zarr, "--init", team],
    }
    for message, words in mistakes.items():
        done = command(*words)
        assert done.status == 2 and message in done.err, words
    with pytest.raises(UserError, match="not a team"):
        diffusion_policy.load("pusht-state").controllers()


def test_a_checkpoint_does_not_choose_what_is_imported(practise_tiny, aimless, monkeypatch):
    run = practise_tiny(aimless, algo="iql", env=RELAY)
    monkeypatch.delitem(sys.modules, "relay")
    with pytest.raises(UserError, match="may not choose what is imported"):
        diffusion_policy.evaluate(run.out, 1)
