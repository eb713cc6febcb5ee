import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusion_policy.models.chooser import Chooser, Scorer
from diffusion_policy.rl.chooser_actor import EpsilonGreedy, exploration_rate, softmax_draw
from diffusion_policy.rl.chooser_learners import Apex, Impala, first_errors, v_trace
from diffusion_policy.rl.experience import Experience
from diffusion_policy.rl.settings import PracticeSettings


def test_v_trace_gives_the_reference_vector():
    steps = np.arange(5.0)
    targets, advantages = v_trace(steps - 2.5, steps, steps, np.array(1.0), np.full(5, 0.9), 3.7, 1, 2.2)
    assert targets == pytest.approx([0.20018185, 2.70968245, 8.51362793, 11.93239657, 7.33])
    assert advantages == pytest.approx([0.20018185, 1.70968245, 6.51362793, 10.87661422, 1.98])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 8))
def test_v_trace_equals_the_papers_sum(seed, length):
    log_ratios, rewards, values = np.random.default_rng(seed).normal(size=(3, length + 1))
    rho, c = np.minimum(np.exp(log_ratios), 1.5), np.minimum(np.exp(log_ratios), 0.7)
    deltas = (rho * (rewards + 0.9 * np.roll(values, -1) - values))[:-1]
    expected = [
        values[s] + sum(0.9 ** (t - s) * c[s:t].prod() * deltas[t] for t in range(s, length)) for s in range(length)
    ]
    targets, _ = v_trace(log_ratios[:-1], rewards[:-1], values[:-1], values[-1], np.full(length, 0.9), 1.5, 0.7)
    assert targets == pytest.approx(expected)


def test_the_exploration_ladder():
    assert [exploration_rate(actor, 8) for actor in range(8)] == pytest.approx([0.4**power for power in range(1, 9)])


def test_choices_follow_their_stated_probabilities():
    logits, random = torch.tensor([0.0, 1.0, 2.0, -1.0]), np.random.default_rng(0)
    seen = {"features": None, "chunks": None}

    def chooser(features, chunks):
        return logits.expand(40_000, 4)

    greedy = EpsilonGreedy(0.4)(chooser, seen, random)["choice"]
    assert np.bincount(greedy) / 40_000 == pytest.approx([0.1, 0.1, 0.7, 0.1], abs=0.01)
    drawn = softmax_draw(chooser, seen, random)
    assert np.bincount(drawn["choice"]) / 40_000 == pytest.approx(logits.softmax(0).numpy(), abs=0.01)
    assert torch.allclose(drawn["log_probability"], logits.log_softmax(0)[drawn["choice"]])


def test_an_actors_first_priorities_are_its_n_step_errors():
    columns = {
        "reward": np.float32([0, 0, 1, 2, 9]),
        "value": np.ones(5, "f4"),
        "best_value": np.float32([0, 0, 8, 0, 6]),
    }
    experience = Experience(columns, np.array([3, 2]), np.array([True, False]))
    errors = first_errors(experience, PracticeSettings(n_steps=2, discount=0.5))
    assert errors == pytest.approx([0.25 * 8 - 1, 0.5 - 1, 0, 2 + 0.5 * 6 - 1])


def test_the_online_network_picks_and_the_target_network_values():
    torch.manual_seed(0)
    learner = Apex(Chooser(Scorer(3, (2, 1), 8, 2)), PracticeSettings())
    learner.live.chooser = Chooser(Scorer(3, (2, 1), 8, 2))
    features, chunks = torch.randn(50, 3), torch.randn(50, 4, 2, 1)
    online, target = learner.live.chooser(features, chunks), learner.ema.chooser(features, chunks)
    assert (online.argmax(1) != target.argmax(1)).any()
    targets = learner.targets({"next_features": features, "next_chunks": chunks, "return": 2.0, "discount": 0.5})
    assert torch.allclose(targets, 2 + 0.5 * target[range(50), online.argmax(1)], atol=1e-6)


@pytest.mark.parametrize("kind", [Apex, Impala])
@pytest.mark.parametrize(("terminated", "expected"), [(True, 1.25), (False, 2.0)])
def test_a_time_out_bootstraps_and_an_end_does_not(kind, terminated, expected):
    """One state that pays 1, at discount 1/2: worth 2 for ever, and 1.5 then 1 if it ends after two steps."""
    torch.manual_seed(0)
    options = PracticeSettings(
        discount=0.5, batch_size=32, width=8, learning_rate=0.01, average_rate=0.3, replay="uniform", trace=1
    )
    learner = kind(Chooser(Scorer(1, (1, 1), 8, 1)), options)
    columns = {"features": np.ones((32, 1), "f4"), "chunks": np.zeros((32, 2, 1, 1), "f4"), "reward": np.ones(32, "f4")}
    columns |= {"choice": np.zeros(32, int), "log_probability": np.full(32, np.log(0.5), "f4")}
    for step in range(250):
        if learner.needs_experience:
            learner.absorb(Experience(columns, np.full(16, 2), np.full(16, terminated)))
        value = learner.update(step / 250)["value"]
    assert value == pytest.approx(expected, abs=0.08)
