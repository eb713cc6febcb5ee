import json
from pathlib import Path

import numpy as np
import pytest

import diffusion_policy
import pusht_data
from diffusion_policy.datasets.formats.readers import open_source
from pusht_sim import PushTEnv


def test_the_bundled_files_total_under_20_mb():
    assert pusht_data.DEMONSTRATIONS.is_file()
    assert sum(path.stat().st_size for path in Path(pusht_data.__file__).parent.rglob("*") if path.is_file()) < 20e6


@pytest.mark.parametrize(("name", "observed"), [("pusht-image", {"image", "agent_pos"}), ("pusht-state", {"state"})])
def test_a_bundled_policy_imitates_the_human_demonstrations_well(name, observed):
    training = json.loads((pusht_data.POLICIES[name] / "config.json").read_text())["training"]
    assert (training["method"], training["data"]["episodes"], training["data"]["steps"]) == ("imitation", 206, 25_650)
    policy = diffusion_policy.load(name)
    assert policy.spec.observations.keys() == observed
    assert diffusion_policy.evaluate(policy, 8, seed=50_000, progress=False).score > 0.8


@pytest.mark.parametrize("name", ["pusht-image", "pusht-state"])
def test_an_improved_policy_is_its_start_and_a_chooser_and_finishes_sooner(name):
    start, improved = diffusion_policy.load(name), diffusion_policy.load(f"{name}-improved")
    weights = improved.network.proposer.state_dict()
    assert all(weights[key].equal(value) for key, value in start.network.state_dict().items())
    assert improved.spec == start.spec and improved.config.training["method"] == "practice"
    before, after = (
        diffusion_policy.evaluate(each, 64, seed=50_000, sim="fast", progress=False) for each in (start, improved)
    )
    assert after.success_rate > 0.95 and after.mean_length < before.mean_length - 15


def test_the_bundled_team_finishes_sooner_than_one_pusher():
    one, two = (
        diffusion_policy.evaluate(name, 64, seed=50_000, sim="fast", progress=False)
        for name in ("pusht-state-improved", "pusht-duo")
    )
    assert two.success_rate > 0.95 and two.mean_length < min(120, one.mean_length)


def test_the_bundled_demonstrations_are_labelled_rollouts_that_reach_the_goal():
    with open_source(pusht_data.DEMONSTRATIONS) as source:
        assert source.attributes["source"] == "policy rollouts"
        assert source.attributes["first_seed"] < 50_000
        assert 150 <= len(source.episode_ends) <= 250
        states, actions, ends = source.read_all("state"), source.read_all("action"), source.episode_ends
        frame = source.read("img", 0, 1)[0]
    env = PushTEnv(render_action=False)
    env.reset(options={"state": states[0]})
    assert np.abs(env.render() - frame.astype(float)).mean() < 0.25
    rewards = []
    for last in ends - 1:
        env.reset(options={"state": states[last]})
        rewards.append(env.step(actions[last])[1])
    assert np.mean(rewards) > 0.9
