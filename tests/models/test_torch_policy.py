import copy
from unittest import mock

import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.errors import NonFiniteError, SettingsError


@pytest.fixture(scope="module")
def ddpm_run(train_tiny, pusht_zarr):
    return train_tiny(pusht_zarr, preset="classic", set={"objective.noise_levels": 6}, sampler="ddpm", sampling_steps=6)


def test_bytes_and_floats_with_channels_first_give_the_same_chunk(image_run, history):
    expected = image_run.policy.predict(history, seed=0)
    assert (expected.shape, expected.dtype) == ((10, image_run.policy.spec.action_horizon, 2), np.float32)
    floats = np.moveaxis(history["image"], -1, 2).astype(np.float32) / 255
    np.testing.assert_array_equal(image_run.policy.predict(history | {"image": floats}, seed=0), expected)
    assert not np.array_equal(image_run.policy.predict(history | {"image": 1 - floats}, seed=0), expected)


def test_reversed_and_read_only_views_are_accepted(image_run, history):
    view = history["image"][..., ::-1].copy()[..., ::-1]
    view.flags.writeable = False
    policy = image_run.policy
    np.testing.assert_array_equal(policy.predict(history | {"image": view}, seed=0), policy.predict(history, seed=0))


@pytest.mark.parametrize("name", ["image_run", "state_run", "ddpm_run"])
def test_a_rows_chunk_does_not_depend_on_its_batch(request, name, history):
    policy = request.getfixturevalue(name).policy
    together = policy.predict(history, seed=list(range(10)))
    for row in (0, 7):
        alone = {key: values[row : row + 1] for key, values in history.items()}
        np.testing.assert_allclose(policy.predict(alone, seed=row)[0], together[row], atol=0.01)
        assert not np.allclose(policy.predict(alone, seed=99)[0], together[row], atol=0.01)


@pytest.mark.parametrize(("run", "count"), [("state_run", 2100), ("image_run", 129)])
def test_a_large_batch_keeps_its_rows_in_order(run, count, history, request):
    policy, rows = request.getfixturevalue(run).policy, np.arange(count) % 10
    chunks = policy.predict({name: history[name][rows] for name in policy.spec.observations}, seed=rows)
    np.testing.assert_allclose(chunks, chunks[rows], atol=0.01)


def test_actions_stay_in_the_action_space(state_run, history):
    history["state"][..., :2] = (2, 510)
    chunks = state_run.policy.predict(history, seed=0)
    assert (chunks.min(), chunks.max()) == (0, 512)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_action_raises_instead_of_being_clamped(state_run, history, value):
    policy = diffusion_policy.load(state_run.out).with_sampler(sampling_steps=1)
    policy.network.denoiser.register_forward_hook(lambda module, inputs, output: torch.full_like(output, value))
    with pytest.raises(NonFiniteError, match="NaN or infinity"):
        policy.predict(history, seed=0)


def test_the_sampler_can_change_within_the_objective(ddpm_run, history):
    policy = ddpm_run.policy
    before, quick = policy.predict(history, seed=0), policy.with_sampler("ddim", 2)
    assert (quick.sampler, quick.sampling_steps) == ("ddim", 2)
    assert not np.allclose(quick.predict(history, seed=0), before)
    np.testing.assert_array_equal(policy.predict(history, seed=0), before)
    with pytest.raises(SettingsError, match="ddpm or ddim"):
        policy.with_sampler("euler")
    with pytest.raises(SettingsError, match="1 to 6"):
        policy.with_sampler("ddim", 7)


@pytest.mark.parametrize("name", ["pusht-image", "pusht-state"])
def test_one_row_at_a_time_gives_the_batchs_chunks_with_or_without_a_trace(name, history, monkeypatch):
    def singly(policy):
        rows = ({key: values[row : row + 1] for key, values in history.items()} for row in range(10))
        return np.concatenate([policy.predict(rows_history, seed=row) for row, rows_history in enumerate(rows)])

    policy = diffusion_policy.load(name, device="cpu")
    expected = policy.predict(history, seed=range(10))
    with mock.patch.object(torch.jit, "freeze", wraps=torch.jit.freeze) as freeze:
        np.testing.assert_allclose(singly(policy), expected, atol=0.02)
    assert freeze.call_count == 1
    with mock.patch.object(policy.network, "forward", side_effect=AssertionError("the trace is not in use")):
        singly(policy)
    monkeypatch.delattr(torch.jit, "trace")
    np.testing.assert_allclose(singly(copy.deepcopy(policy)), expected, atol=0.02)


@pytest.mark.parametrize("run", ["image_run", "ddpm_run"])
def test_the_denoising_path_ends_in_the_prediction(run, history, request):
    policy = request.getfixturevalue(run).policy
    path = policy.denoising_path(history, seed=3)
    assert path.shape == (policy.sampling_steps + 1, 10, 16, 2) and not np.allclose(path[0], path[-1])
    np.testing.assert_allclose(path[-1, :, 1:9], policy.predict(history, seed=3), atol=1e-3)
