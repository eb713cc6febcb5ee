"""Controllers, the server and exports still work as version 0.1.0 documents them."""

import urllib.request
from pathlib import Path

import numpy as np
import pytest

import diffusion_policy
import pusht_sim
from diffusion_policy import UserError

V1 = Path(__file__).parents[1] / "fixtures/v1"


def test_a_controller_solves_push_t():
    policy, env = diffusion_policy.load("pusht-image-improved"), pusht_sim.PushTImageEnv(legacy=True)
    assert isinstance(policy, diffusion_policy.Policy) and isinstance(policy.spec, diffusion_policy.Spec)
    assert isinstance(policy.spec.observations["image"], diffusion_policy.Feature)
    controller = policy.controller(seed=0)
    observation, _ = env.reset(seed=7)
    first = controller.act(observation)
    controller.reset()
    np.testing.assert_array_equal(controller.act(observation), first)
    for _ in range(300):
        observation, _, terminated, _, _ = env.step(controller.act(observation))
        if terminated:
            break
    assert terminated
    with pytest.raises(UserError, match="agent_pos"):
        controller.act({"image": observation["image"]})


def test_a_team_solves_push_t_with_a_controller_each():
    env, controllers = pusht_sim.PushTPairEnv(), diffusion_policy.load("pusht-duo").controllers(seed=0)
    observations, _ = env.reset(seed=7)
    while env.agents:
        actions = {agent: controllers[agent].act(observations[agent]) for agent in env.agents}
        observations, _, terminated, _, _ = env.step(actions)
    assert all(terminated.values()) and env.state().shape == (7,)
    assert diffusion_policy.evaluate("pusht-state", 1, env="pusht-pair", seed=50_000, sim="fast").score > 0.5


def test_predict_takes_a_seed_a_row_and_images_in_either_form(history_for):
    policy = diffusion_policy.load(V1 / "checkpoints/body-image")
    history = history_for(policy)
    chunks = policy.predict(history, seed=[5, 6, 7, 8])
    floats = {"image": np.moveaxis(history["image"][2:], -1, 2) / 255, "agent_pos": history["agent_pos"][2:]}
    np.testing.assert_allclose(policy.predict(floats, seed=[7, 8], full=True)[:, :8], chunks[2:], atol=0.01)
    assert policy.with_sampler(sampling_steps=20).denoising_path(history, seed=0).shape == (21, 4, 16, 2)


def test_a_served_policy_and_the_options_of_real_time_control(monkeypatch, history_for):
    local = diffusion_policy.load(V1 / "checkpoints/body-state")
    history = history_for(local)
    monkeypatch.setenv("DIFFUSION_POLICY_API_KEY", "secret")
    with diffusion_policy.PolicyServer(local, "127.0.0.1", 0) as server:
        assert urllib.request.urlopen(server.url.replace("ws", "http", 1) + "/healthz").status == 200
        with pytest.raises(UserError):
            diffusion_policy.load(server.url, api_key="wrong")
        with diffusion_policy.load(server.url, api_key=None, timeout_s=30) as policy:
            np.testing.assert_array_equal(policy.predict(history, seed=0), local.predict(history, seed=0))
            options = {"skip_stale": True, "blend": 2, "candidates": 2, "limits": True, "on_late": "hold"}
            controller = policy.controller(0, background=True, max_step=0.5, hold_action=0, **options)
            state = history["state"][0, -1]
            controller.reset(last_action=state[:2])
            assert np.abs(controller.act({"state": state}) - state[:2]).max() == pytest.approx(0.5, abs=1e-3)
            assert (controller.holding, controller.delay) == (False, 0)
    assert local.controller(0, limits=(255, 256)).act({"state": state}) == pytest.approx(255.5, abs=0.5)


def test_an_export_is_fed_through_the_documented_names(read_json, history_for, chunks_of):
    import onnxruntime

    folder = V1 / "exports/qmix"
    policy = diffusion_policy.load(folder, threads=1)
    inputs = {f"observation/{name}": values for name, values in history_for(policy).items()}
    inputs["noise"] = np.random.default_rng(0).standard_normal(
        (4, *read_json(folder / "policy.json")["noise_shape"]), "f"
    )
    inputs["memory"] = np.zeros((4, policy.spec.memory_size), np.float32)
    actions, memory = onnxruntime.InferenceSession(folder / "policy.onnx").run(["actions", "next_memory"], inputs)
    np.testing.assert_allclose(actions[:, :8], chunks_of(policy), atol=1e-3)
    assert memory.any()
