"""What self-imitation plays, as the environment sees it."""

from collections import defaultdict

import gymnasium
import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.improve.imitating.straying import Detour, Straying, worth
from diffusion_policy.improve.plan import PROBES

SHOWN, TAKEN, MOST = 5, 10, 40


class Wait(gymnasium.Env):
    """Even seeds succeed after a while, whatever is done, and odd ones never."""

    action_space = gymnasium.spaces.Box(-99, 99, (1,), np.float32)
    observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    played = None

    def reset(self, *, seed=None, options=None):
        self.lucky, self.actions = seed % 2 == 0, []
        self.played[seed].append(self.actions)
        return np.zeros(1, "f4"), {}

    def step(self, action):
        self.actions.append(action.item())
        return np.zeros(1, "f4"), 0.0, False, False, {"is_success": self.lucky and len(self.actions) == TAKEN}


@pytest.fixture(scope="module")
def steady(train_tiny, write_demos):
    """With one sampling step it has no randomness, so any change of action is a shift. It is slower than was shown."""
    gymnasium.register("Wait-v0", Wait, max_episode_steps=MOST)
    random = np.random.default_rng(0)
    episodes = [
        {name: random.uniform(-1, 1, (SHOWN, 1)).astype("f4") for name in ("observation", "action")} for _ in "abcd"
    ]
    shape = {"obs_horizon": 1, "pred_horizon": 4, "action_horizon": 1, "relative_actions": False, "holdout": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Wait, "played", defaultdict(list))
        yield train_tiny(write_demos(episodes), env="Wait-v0", preset="arm", sampling_steps=1, **shape).out


def practised(policy, tmp_path, **changes):
    Wait.played.clear()
    usual = {"out": tmp_path / "run", "rollouts": 0, "threads": 1, "device": "cpu", "progress": False}
    return diffusion_policy.practise(policy, **usual | changes)


def test_it_strays_only_when_overdue_or_after_a_failure_and_then_both_ways(steady, tmp_path):
    practised(steady, tmp_path, steps=4, reuse=0.01, batch_size=4, learning_rate=1e-9)
    starts = {seed: [*map(np.array, tries)] for seed, tries in Wait.played.items() if seed >= PROBES and tries[0]}
    timed, later = list(starts.items())[:16], list(starts.items())[16:]
    own = timed[0][1][0][0]
    for seed, (only,) in timed:
        assert only == pytest.approx([own] * (MOST if seed % 2 else TAKEN), abs=0.01)
    failed = [tries for seed, tries in later if seed % 2]
    assert {len(tries) for seed, tries in later if not seed % 2} == {1} and max(map(len, failed)) == 3
    for first, second, third in (tries for tries in failed if len(tries) == 3):
        assert len(first) == len(second) == 18  # By the policy's own pace, and not the demonstrations'.
        assert np.ptp(first[:TAKEN]) < 1e-5 and np.ptp(first[TAKEN:]) > 0.05
        assert np.ptp(second[:TAKEN]) > 0 and np.ptp((second + third)[:TAKEN]) < 1e-5


def test_the_continuation_keeps_up_with_the_encoders(steady, tmp_path):
    before = diffusion_policy.load(steady).network.continuation.state_dict()
    after = practised(steady, tmp_path, steps=12, average_rate=1).policy.network.continuation.state_dict()
    assert not torch.equal(before["last.weight"], after["last.weight"])


def test_detours_come_to_resemble_those_that_helped():
    straying, helpful = Straying(3, np.random.default_rng(0)), Detour(0.5, 0.3, np.array([0.0, 0, 1]))
    before = np.mean([straying.detour(None).shift for _ in range(500)], 0)
    straying.helped.extend([helpful] * 20)
    after = np.mean([straying.detour(None).shift for _ in range(500)], 0)
    assert np.abs([*before, *after[:2]]).max() < 0.1 and after[2] > 0.35


def test_the_chunks_that_made_the_difference_are_worth_most():
    times = np.arange(20) / 10
    plain, mended = worth(times[:10], None), worth(times[:10], Detour(0.35, 0.2, np.ones(1)))
    assert plain.sum() == pytest.approx(worth(times[:3], None).sum())
    assert np.flatnonzero(mended == mended.max()).tolist() == [3, 4, 5] and mended.min() > plain.max()
    wandered = worth(times, None)
    assert wandered[-1] > plain.max() > wandered[10]
