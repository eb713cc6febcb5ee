import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusion_policy.models.chooser import Chooser, Scorer
from diffusion_policy.rl.chooser_actor import EpsilonGreedy
from diffusion_policy.rl.experience import Experience
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.rl.team import QMixer, TeamLearner, td_lambda

quick = settings(max_examples=20, derandomize=True, deadline=None)
PAYOFFS = np.float32([[[7, 7], [7, 7]], [[0, 1], [1, 8]]])


def chooser_for(features, recurrent):
    return Chooser(Scorer(features + 8 * recurrent, (1, 2), 32, 2), recurrent_width=8 * recurrent)


def two_step_game(choices):
    """Episodes for `choices` (episodes, time, agent). Agents see the state and their number. Chunks are one-hot."""
    count, game = len(choices), choices[:, 0, 0]
    state = np.eye(3, dtype="f4")[np.stack([0 * game, 1 + game], 1).ravel()]
    reward = np.stack([0 * game, PAYOFFS[game, choices[:, 1, 0], choices[:, 1, 1]]], 1)
    columns = {
        "features": np.concatenate([state[:, None].repeat(2, 1), np.tile(np.eye(2, dtype="f4"), (2 * count, 1, 1))], 2),
        "chunks": np.tile(np.eye(2, dtype="f4")[:, None], (2 * count, 2, 1, 1, 1)),
        "choice": choices.reshape(-1, 2),
        "available": np.ones((2 * count, 2, 2), bool),
        "present": np.ones((2 * count, 2), bool),
        "state": state,
        "reward": reward.ravel().astype("f4"),
    }
    return Experience(columns, np.full(count, 2), np.ones(count, bool))


def greedy_return(chooser):
    choices, memory = np.zeros((1, 2, 2), int), None
    for time in range(2):
        features, chunks = (torch.tensor(two_step_game(choices).columns[name][time]) for name in ("features", "chunks"))
        recalled = chooser.recall(features, memory)
        choices[0, time] = chooser(recalled, chunks).argmax(-1).numpy()
        memory = chooser.remember(recalled, chunks[[0, 1], choices[0, time]])
    return two_step_game(choices).columns["reward"].sum()


@pytest.mark.parametrize("recurrent", [False, True], ids=["feed-forward", "recurrent"])
@pytest.mark.parametrize(
    ("algo", "earns", "matrix"), [("qmix", 8, PAYOFFS[1]), ("vdn", 7, [[-1.5, 2.5], [2.5, 6.5]])], ids=["qmix", "vdn"]
)
def test_the_two_step_game(algo, earns, matrix, recurrent):
    """10,000 steps under full exploration, with one-step targets as in the paper."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    rounds = [two_step_game(random.integers(2, size=(250, 2, 2))) for _ in range(20)]
    options = PracticeSettings(algo=algo, discount=0.99, trace=0, replay="uniform", batch_size=128, learning_rate=5e-3)
    learner = TeamLearner(chooser_for(5, recurrent), options, rounds[0], 2)
    for number, experience in enumerate(rounds):
        learner.absorb(experience)
        while not learner.needs_experience:
            learner.update(number / 19)
    assert greedy_return(learner.ema.chooser) == earns

    columns = two_step_game(np.array([[[1, 0], [a, b]] for a in (0, 1) for b in (0, 1)])).columns
    episodes = {name: torch.tensor(values).unflatten(0, (4, 2)) for name, values in columns.items()}
    everywhere = torch.ones(4, 2, dtype=bool)
    episodes |= {"mask": everywhere, "learnable": everywhere, "target": torch.zeros(4, 2, 1), "weight": torch.ones(4)}
    assert learner.errors(episodes)[1].detach().numpy()[1::2].reshape(2, 2) == pytest.approx(np.array(matrix), abs=0.5)


@quick
@given(st.integers(0, 999), st.integers(2, 4))
def test_the_mixer_is_monotonic_in_every_utility_whatever_its_weights(seed, agents):
    torch.manual_seed(seed)
    mixer, utilities = QMixer(agents, 5), (5 * torch.randn(64, agents)).requires_grad_()
    for parameter in mixer.parameters():
        parameter.data.normal_()
    mixer(utilities, torch.randn(64, 5)).sum().backward()
    assert (utilities.grad >= 0).all() and utilities.grad.any()


@quick
@given(st.integers(0, 999), st.integers(2, 6), st.booleans(), st.floats(0, 1))
def test_td_lambda_is_the_weighted_mean_of_the_n_step_returns(seed, length, terminated, trace):
    rewards, values = np.random.default_rng(seed).normal(size=(2, 8))
    values[length:] = 0
    end = length if terminated else length - 1

    def n_step(t, n):
        return sum(0.9**k * rewards[t + k] for k in range(n)) + 0.9**n * values[t + n]

    expected = [
        (1 - trace) * sum(trace ** (n - 1) * n_step(t, n) for n in range(1, end - t))
        + trace ** (end - t - 1) * n_step(t, end - t)
        for t in range(end)
    ]
    found = td_lambda(torch.tensor(rewards)[None], torch.tensor(values)[None], torch.arange(8)[None] < end, 0.9, trace)
    assert found[0, :end].numpy() == pytest.approx(expected)


def random_learner(algo, recurrent, replay="uniform"):
    torch.manual_seed(0)
    random, lengths = np.random.default_rng(0), np.array([2, 5, 3, 4])
    shapes = {"features": (2, 3), "chunks": (2, 4, 1, 2), "state": (2,), "reward": ()}
    columns = {name: random.normal(size=(14, *shape)).astype("f4") for name, shape in shapes.items()}
    columns |= {"choice": random.integers(2, size=(14, 2)), "present": random.random((14, 2)) < 0.9}
    columns["available"] = np.tile([True, True, True, False], (14, 2, 1))
    experience = Experience(columns, lengths, np.array([True, False, True, False]))
    learner = TeamLearner(
        chooser_for(3, recurrent), PracticeSettings(algo=algo, replay=replay, batch_size=4), experience, 7
    )
    learner.absorb(experience)
    return learner


def loss_and_gradient(learner, items):
    episodes = learner.tensors(items | {"weight": np.ones(len(items["mask"]), "f4")})
    episodes["target"] = learner.targets(episodes)
    loss = learner.errors(episodes)[0]
    return torch.cat(
        [loss[None], *(each.flatten() for each in torch.autograd.grad(loss, list(learner.live.parameters())))]
    )


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("algo", ["qmix", "vdn", "iql"])
def test_padding_and_unavailable_choices_change_no_loss_or_gradient(algo, recurrent):
    learner = random_learner(algo, recurrent)
    tight = learner.buffer.sample(4, 0).items
    expected = loss_and_gradient(learner, tight)
    assert expected[1:].any()

    wide = {name: np.concatenate([values, np.zeros_like(values)], 1) for name, values in tight.items()}
    for name in ("features", "chunks", "state", "reward"):
        wide[name][~wide["mask"]] = np.nan
    wide["chunks"][..., 3, :, :] = 99
    assert torch.allclose(loss_and_gradient(learner, wide), expected, atol=1e-6)
    wide["available"][..., 3], wide["available"][..., :3] = True, False
    assert not torch.allclose(loss_and_gradient(learner, wide), expected, atol=1e-6)


@pytest.mark.parametrize("epsilon", [0, 0.5, 1])
def test_an_unavailable_choice_is_never_taken(epsilon):
    random = np.random.default_rng(0)
    available = torch.tensor(random.random((5000, 4)) < 0.5) | (torch.arange(4) == 2)
    values = torch.tensor(random.normal(size=(5000, 4))).float() + 100 * ~available
    seen = {"features": None, "chunks": None, "available": available}
    choice = EpsilonGreedy(epsilon)(lambda *_: values, seen, random)["choice"]
    assert available[range(5000), choice].all() and len(choice.unique()) == 4


def test_the_episode_with_the_largest_error_is_replayed_most():
    learner = random_learner("vdn", False, "proportional")
    items = learner.buffer.sample(4, 0).items
    columns = {name: values[0, :2] for name, values in items.items()} | {"reward": np.float32([0, 1e4])}
    learner.absorb(Experience(columns, np.array([2]), np.array([True])))
    learner.settings = PracticeSettings(algo="vdn", batch_size=40)
    for _ in range(8):
        learner.update(0)
    assert (learner.buffer.sample(1000, 0).ids == 4).mean() > 0.9
