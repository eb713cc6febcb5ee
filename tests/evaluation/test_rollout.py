import weakref
from dataclasses import astuple

import gymnasium
import numpy as np
import pytest

from diffusion_policy import Feature, Policy, Spec, evaluate
from diffusion_policy.evaluation.result import SmoothnessMeter
from diffusion_policy.evaluation.rollout import Episode, Rollout, roll_out
from diffusion_policy.runtime.predictor import draw_noise
from diffusion_policy.tasks.catalogue import make_task
from pusht_sim import PushTEnv

SEEDS = range(50_000, 50_005)


class Chaser(Policy):
    """Heads for the block. Its noise and every step of its history count, and its arithmetic is exact by row."""

    def __init__(self, obs_horizon=2, action_horizon=8):
        self.spec = Spec(
            observations={"state": Feature("vector", (5,))},
            action=Feature("vector", (2,)),
            obs_horizon=obs_horizon,
            action_horizon=action_horizon,
        )

    def predict(self, history, seed=None):
        state = np.float32(history["state"])
        target = state[:, -1, 2:4] + sum(0.1 * (state[:, -1, :2] - past[:, :2]) for past in state.swapaxes(0, 1))
        return target[:, None] + 30 * draw_noise(seed, len(state), (self.spec.action_horizon, 2))


def play(policy, seed, env_id="pusht_sim/PushT-v0", **options):
    env, controller = gymnasium.make(env_id, disable_env_checker=True, **options), policy.controller(seed)
    observation, actions, rewards, terminated, truncated = env.reset(seed=seed)[0], [], [], False, False
    while not (terminated or truncated):
        actions.append(controller.act(observation if isinstance(observation, dict) else {"state": observation}))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        rewards.append(reward)
    return np.array(actions), rewards, terminated


@pytest.mark.parametrize("horizons", [(2, 8), (1, 1), (4, 3), (3, 7)])
def test_rollouts_equal_a_gymnasium_loop_at_any_batch_size(horizons):
    # The goal lies where the second episode's block starts, so that episode ends while the others go on.
    options = {"goal_pose": PushTEnv(legacy=True).reset(seed=SEEDS[1])[0][2:].tolist()}
    policy = Chaser(*horizons)
    expected = [play(policy, seed, max_episode_steps=25, **options) for seed in SEEDS]
    assert {terminated for *_, terminated in expected} == {False, True}
    for batch_size in (1, 2, 128):
        simulator = make_task("pusht", options).simulator(policy.spec, "reference")
        rollouts = roll_out(policy, simulator, SEEDS, 25, batch_size)
        for seed, rollout, (actions, rewards, terminated) in zip(SEEDS, rollouts, expected, strict=True):
            np.testing.assert_array_equal(rollout.actions, actions)
            assert vars(rollout.episode) == {
                "seed": seed,
                "task": None,
                "score": max(rewards),
                "success": terminated,
                "length": len(rewards),
                "total_reward": pytest.approx(sum(rewards)),
            }


def test_a_policy_sees_the_frames_that_the_image_environment_shows(image_run):
    policy = image_run.policy
    (rollout,) = roll_out(policy, make_task("pusht", {}).simulator(policy.spec, "reference"), SEEDS[:1], 20, 1)
    np.testing.assert_array_equal(
        rollout.actions, play(policy, SEEDS[0], "pusht_sim/PushTImage-v0", max_episode_steps=20)[0]
    )


def test_evaluation_follows_the_benchmarks_protocol():
    result = evaluate(Chaser(), 2, seed=SEEDS[0], env="pusht", progress=False)
    rewards = [play(Chaser(), seed)[1] for seed in SEEDS[:2]]
    assert result.score == pytest.approx(np.mean([max(episode) for episode in rewards]))
    assert (result.mean_length, result.success_rate) == (300, 0)


class Countdown:
    """Episode n succeeds at step n with a reward of 0.5, and would earn more if it went on."""

    def reset(self, seeds):
        self.left = np.array(seeds)

    def observe(self, rows):
        return {"state": self.snapshot(rows)}

    def snapshot(self, rows):
        return np.zeros((len(rows), 5))

    def step(self, rows, actions):
        self.left[rows] -= 1
        return 0.5 - 0.01 * self.left[rows], *[self.left[rows] == 0] * 3


def test_nothing_after_an_episodes_end_is_scored():
    episodes = [rollout.episode for rollout in roll_out(Chaser(), Countdown(), [8, 1, 30, 20, 9], 20)]
    assert [(episode.length, episode.success) for episode in episodes] == [
        (8, True),
        (1, True),
        (20, False),
        (20, True),
        (9, True),
    ]
    assert [episode.score for episode in episodes] == pytest.approx([0.5, 0.5, 0.4, 0.5, 0.5])


def test_memory_does_not_grow_with_the_number_of_episodes(monkeypatch, short_episodes):
    alive, most = weakref.WeakValueDictionary(), []

    def watched(*arguments, **options):
        for rollout in roll_out(*arguments, **options):
            alive[rollout.episode.seed] = rollout
            most.append(len(alive))
            yield rollout

    monkeypatch.setattr("diffusion_policy.evaluation.evaluate.roll_out", watched)
    evaluate(Chaser(), 12, seed=SEEDS[0], env="pusht", batch_size=2, progress=False)
    assert len(most) == 12 and max(most) <= 4


def test_smoothness_tells_joins_from_steps():
    planned = np.array([[0.0, 0], [3, 4], [6, 8], [6, 28], [9, 32], [99, 99]])
    meter = SmoothnessMeter()
    meter.add(Rollout(Episode(0, 0, False, 5), None, planned, None, np.array([0, 3]), False))
    assert astuple(meter.result()) == pytest.approx((20, 5, 2 * np.hypot(3, 16) / 3))
