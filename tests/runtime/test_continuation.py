"""Continuing from committed actions, in every backend and under a controller."""

from copy import deepcopy

import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.models.ddpm import NoisePrediction, VelocityPrediction
from diffusion_policy.models.objectives import CoarseFlow, Flow


@pytest.fixture(scope="module")
def policy(state_run):
    return state_run.policy


@pytest.fixture
def states(history):
    return {"state": history["state"]}


@pytest.mark.parametrize("objective", [CoarseFlow(), Flow(), NoisePrediction(), VelocityPrediction()])
def test_each_objective_gives_the_clean_actions_back_from_its_own_target(objective):
    clean, noise = torch.randn(2, 50, 3, 2, generator=torch.Generator().manual_seed(0))
    sample, time, target = objective.corrupt(clean, noise, torch.linspace(0, 0.95, 50))
    of_sample, of_output = (share[:, None, None] for share in objective.shares(time))
    torch.testing.assert_close(of_sample * sample + of_output * target, clean, atol=1e-4, rtol=0)


def test_a_chunk_begins_with_the_committed_actions_and_is_drawn_towards_them(policy, states):
    free = policy.predict(states, seed=0, full=True)
    np.testing.assert_allclose(policy.predict(states, seed=0, full=True, committed=free[:, :0]), free, atol=1e-3)
    committed = (free[:, :3] + 20).clip(0, 512)
    chunks = policy.predict(states, seed=0, full=True, committed=committed)
    np.testing.assert_array_equal(chunks[:, :3], committed)
    pull = (chunks - free).mean((0, 2))
    assert 2 < pull[3] < 15 and abs(pull[8]) < pull[3] / 2


def test_whatever_its_weights_the_correction_is_at_most_twice_the_gap(policy):
    continuation, generator = deepcopy(policy.network.continuation), torch.Generator().manual_seed(0)
    continuation.last.weight.data.normal_(generator=generator)
    prefix, condition = torch.full((4, 16, 2), torch.nan), torch.zeros(4, continuation.given.in_features - 7)
    prefix[:, 1:4] = 30 * torch.randn(4, 3, 2, generator=generator)
    sample, time = torch.zeros(4, 16, 2), torch.full((4,), 500.0)
    output = continuation.around(lambda sample, *_: 0 * sample, prefix, condition)(sample, time, condition)
    clean = continuation.objective.shares(time)[1][:, None, None] * output
    assert (clean[:, 4:].abs().amax(1) / prefix[:, 1:4].abs().amax(1)).max().item() == pytest.approx(2, abs=1e-3)


def test_learning_it_changes_no_other_weight(train_tiny, pusht_zarr, policy):
    plain = train_tiny(pusht_zarr, preset="state", steps=6, prefix=False)
    weights = policy.network.state_dict()
    assert all(torch.equal(value, weights[name]) for name, value in plain.policy.network.state_dict().items())
    assert weights["continuation.last.weight"].any() and not plain.policy.spec.prefix_steps
    with pytest.raises(UserError, match="train --init"):
        plain.policy.predict({"state": np.ones((1, 2, 5))}, committed=np.ones((1, 1, 2)))
    assert train_tiny(pusht_zarr, init=plain.out).policy.spec.prefix_steps == 7


@pytest.mark.parametrize("committed", [np.ones((10, 8, 2)), np.ones((9, 1, 2)), np.full((10, 1, 2), np.nan), "fast"])
def test_committed_actions_that_do_not_fit_are_refused(policy, states, committed):
    with pytest.raises(UserError, match="committed"):
        policy.predict(states, committed=committed)


def test_latency_uses_it_without_a_flag(policy, short_episodes):
    class Spy(diffusion_policy.Policy):
        spec, about = policy.spec, policy.about

        def predict(self, history, seed=None, **options):
            lengths.append(options["committed"].shape[1] if "committed" in options else None)
            return policy.predict(history, seed, **options)

    for options, expected in [({"latency": 3}, [None, 7, 3, 3, 3]), ({}, [None] * 3)]:
        lengths = []
        diffusion_policy.evaluate(Spy(), 1, seed=50_000, **options)
        assert lengths == expected


def test_an_export_and_a_server_continue_alike_and_the_graph_needs_no_prefix(policy, states, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    exported, committed = diffusion_policy.export(policy, tmp_path / "onnx").policy, states["state"][:, :, :2]
    with diffusion_policy.PolicyServer(exported, port=0) as server, diffusion_policy.load(server.url) as remote:
        for options in ({}, {"committed": committed}):
            expected = policy.predict(states, seed=1, **options)
            np.testing.assert_allclose(remote.predict(states, seed=1, **options), expected, atol=0.05)
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "policy.onnx")
    assert [each.name for each in session.get_inputs()] == ["observation/state", "noise"]
