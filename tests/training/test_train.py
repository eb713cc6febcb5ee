import json
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.errors import NonFiniteError, SettingsError
from diffusion_policy.models.network import PolicyNetwork
from diffusion_policy.tasks.catalogue import make_task
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.recipes.presets import PRESETS
from diffusion_policy.training.recipes.recipe import resolve
from pusht_sim.batch import Batch


@pytest.mark.parametrize(("name", "pictures"), [("default_run", ["hands.png"]), ("image_run", [])])
def test_a_run_leaves_plain_files(request, files_in, name, pictures):
    run = request.getfixturevalue(name)
    files = files_in(run.out)
    checkpoint = {f"checkpoint/{name}" for name in ("config.json", "model.safetensors", "resume.safetensors")}
    assert files.keys() == {"README.md", "settings.json", "metrics.jsonl", "curves.png", *pictures, *checkpoint}
    assert not any(path.is_symlink() for path in run.out.rglob("*"))
    assert files["curves.png"].startswith(b"\x89PNG")
    metrics = [json.loads(line) for line in files["metrics.jsonl"].splitlines()]
    assert metrics == run.metrics
    assert metrics[-1]["step"] == run.steps == 6
    assert metrics[-1].keys() >= {"loss", "action_error", "action_error_shuffled_images"}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_saves_loads_and_rolls_out(
    preset, train_tiny, pusht_zarr, history, short_episodes, request
):
    weights = {"encoder_weights": request.getfixturevalue("imagenet_file")} if preset == "camera" else {}
    run = train_tiny(pusht_zarr, preset=preset, steps=1, batch_size=2, sampling_steps=2, holdout_windows=2, **weights)
    policy, row = diffusion_policy.load(run.out, device="cpu"), {name: values[:1] for name, values in history.items()}
    np.testing.assert_array_equal(policy.predict(row, seed=0), run.policy.predict(row, seed=0))
    assert diffusion_policy.evaluate(policy, 1, seed=50_000).mean_length == short_episodes


def test_the_notebook_preset_has_the_tutorials_networks(pusht_zarr):
    with diffusion_policy.open_data(pusht_zarr) as source:
        task = make_task("pusht", {})
        _, config = resolve({"preset": "notebook"}, source, task.layout(source, images=True), task, None)
    with torch.device("meta"):
        network = PolicyNetwork(config)
    assert sum(weights.numel() for weights in network.denoiser.parameters()) == 79_947_266
    assert sum(weights.numel() for weights in network.parameters()) == 79_947_266 + 11_176_512


@pytest.mark.parametrize("denoiser", ["compact", "unet"])
@pytest.mark.parametrize(("observed", "predicted", "executed"), [(1, 1, 1), (3, 18, 16)])
def test_any_horizons_train_and_act(train_tiny, pusht_zarr, history, denoiser, observed, predicted, executed):
    horizons = {"obs_horizon": observed, "pred_horizon": predicted, "action_horizon": executed}
    policy = train_tiny(pusht_zarr, preset="state", denoiser=denoiser, steps=1, **horizons).policy
    assert policy.predict({"state": history["state"][:, [0] * observed]}).shape == (10, executed, 2)


@pytest.mark.parametrize(("observed", "predicted", "executed"), [(1, 1, 1), (3, 18, 16)])
def test_the_default_recipe_takes_any_horizons(train_default, tiny_history, observed, predicted, executed):
    policy = train_default(steps=2, obs_horizon=observed, pred_horizon=predicted, action_horizon=executed).policy
    history = {name: values[:, [0] * observed] for name, values in tiny_history.items()}
    assert policy.predict(history).shape == (10, executed, 3)


def test_a_policy_learns_which_action_follows_which_observation(train_tiny, write_demos):
    """Each episode runs along a line at its own pace, so a chunk that is one step late is wrong by that pace."""
    random = np.random.default_rng(0)
    paces = np.tile([-10, 10], 10)
    lines = [np.float32(500 + random.uniform(-5, 5) + pace * np.arange(-4, 5))[:, None] for pace in paces]
    data = write_demos([{"position": line[:-1], "action": line[1:]} for line in lines])
    network = {"set": {"denoiser.widths": (32,), "condition.width": 32, "condition.layers": 2}, "learning_rate": 0.01}
    run = train_tiny(
        data, preset="fast", env="none", steps=300, batch_size=64, pred_horizon=3, action_horizon=2, **network
    )
    chunks = run.policy.predict({"position": np.repeat([[[490], [500]], [[510], [500]]], 16, 0)}, seed=0)
    assert np.abs(chunks[..., 0] - np.repeat([[510, 520], [490, 480]], 16, 0)).mean() < 4
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] / 3


def test_a_policy_learns_from_its_camera_and_the_shuffled_error_shows_it(train_tiny, write_demos):
    episodes = []
    for side in [0, 1] * 20:
        frames = np.zeros((2, 24, 32, 3), np.uint8)
        frames[:, 8:16, 16 * side : 16 * side + 16] = 255
        episodes.append({"camera": frames, "action": np.full((2, 1), 100.0 * side, np.float32)})
    horizons = {"obs_horizon": 1, "pred_horizon": 1, "action_horizon": 1}
    options = {"batch_size": 16, "holdout": 0.4, "holdout_windows": 32, "learning_rate": 0.01}
    figures = train_tiny(write_demos(episodes), env="none", steps=120, **horizons, **options).metrics[-1]
    assert figures["action_error"] < 15
    assert figures["action_error_shuffled_images"] > 30


def test_checks_use_selection_seeds_and_leave_training_as_it_was(
    train_tiny, pusht_zarr, state_run, history, monkeypatch, short_episodes
):
    seeds, reset = [], Batch.reset
    monkeypatch.setattr(Batch, "reset", lambda batch, started: seeds.extend(started) or reset(batch, started))
    run = train_tiny(pusht_zarr, preset="state", steps=6, checks=2, rollouts=3)
    assert seeds == [50_000] + [50_000, 50_001, 50_002] * 2  # The first only compiles the simulator.
    scored = [record for record in run.metrics if "score" in record]
    assert [record["step"] for record in scored] == [3, 6]
    assert scored[-1].keys() >= {"score_interval", "success_rate", "success_interval"}
    assert scored[-1]["score"] == diffusion_policy.evaluate(run.out, 3, seed=50_000, sim="fast", device="cpu").score
    np.testing.assert_array_equal(run.policy.predict(history, seed=0), state_run.policy.predict(history, seed=0))


def test_checks_and_saves_leave_the_default_recipe_as_it_was(train_default, default_run):
    run = train_default(steps=6, checks=3, save_every_s=0)
    torch.testing.assert_close(run.policy.network.state_dict(), default_run.policy.network.state_dict(), atol=0, rtol=0)


def test_training_needs_no_network_and_restores_torchs_state(train_default, default_run, tiny_history, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("Training must not use the network."))
    random, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        run = train_default(steps=6, seed=1, threads=threads + 1)
    assert torch.equal(torch.get_rng_state(), random) and torch.get_num_threads() == threads
    assert not np.allclose(run.policy.predict(tiny_history, seed=0), default_run.policy.predict(tiny_history, seed=0))


def test_an_epoch_is_one_pass_over_the_windows(train_default):
    horizons = {"obs_horizon": 2, "pred_horizon": 16, "action_horizon": 8}
    # Ten episodes of 24 steps hold 17 windows each.
    assert train_default(epochs=2, holdout=0, batch_size=85, **horizons).steps == 4


@pytest.mark.parametrize(("native", "precision"), [(False, "float32"), (True, "bfloat16")])
def test_mixed_precision_follows_the_hardware(train_default, monkeypatch, native, precision):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, out: seen.add(getattr(out, "dtype", None))):
        train_default(steps=1, precision="auto")
    assert getattr(torch, precision) in seen and (torch.bfloat16 in seen) == native


@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_divergence_stops_the_run_and_spares_the_last_save(train_default, tiny_history, tmp_path, monkeypatch, broken):
    loss, calls = PolicyNetwork.denoise, []

    def diverging(*arguments, **options):
        calls.append(value := (denoised := loss(*arguments, **options)).losses)
        if len(calls) >= 3 and broken == "gradient":
            value.register_hook(lambda gradient: gradient * torch.nan)
        return denoised._replace(losses=value * torch.nan) if len(calls) >= 3 and broken == "loss" else denoised

    monkeypatch.setattr(PolicyNetwork, "denoise", diverging)
    with pytest.raises(NonFiniteError, match="learning-rate"):
        train_default(steps=6, save_every_s=0, out=tmp_path)
    assert np.isfinite(diffusion_policy.load(tmp_path).predict(tiny_history)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"stpes": 3}, "nearest is 'steps'"), ({"steps": "many"}, "steps is 'many'"), ({"minutes": np.nan}, "minutes")],
)
def test_a_bad_keyword_is_refused_before_anything_is_written(tiny_zarr, tmp_path, changes, message):
    with pytest.raises(SettingsError, match=message):
        diffusion_policy.train(tiny_zarr, out=tmp_path / "run", **changes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "changes",
    [
        {"encoder": "compact", "crop_ratio": 0.1},
        {"encoder": "none", "denoiser": "unet", "pred_horizon": 2, "action_horizon": 1},
    ],
    ids=["frames smaller than the first kernel", "one value a group"],
)
def test_sizes_too_small_for_a_network_work_or_are_refused_at_once(train_tiny, write_demos, tmp_path, changes):
    values = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    episode = {"camera": np.zeros((20, 32, 32, 3), np.uint8), "x": values, "action": values}
    try:
        run = train_tiny(write_demos([episode]), preset="fast", steps=1, out=tmp_path / "run", **changes)
    except diffusion_policy.UserError:
        assert not list(tmp_path.iterdir())
    else:
        assert run.policy.controller().act({name: rows[0] for name, rows in episode.items()}).shape == (2,)


def test_a_slow_load_leaves_time_to_train(train_default, monkeypatch, caplog):
    monkeypatch.setattr("diffusion_policy.training.run.LOADING_S", 0)
    monkeypatch.setattr(
        "diffusion_policy.training.train.time", SimpleNamespace(monotonic=lambda: time.monotonic() - 600)
    )
    run = train_default(minutes=5, steps=5)
    assert run.steps == 5 and "do not count against --minutes" in caplog.text


def test_a_run_without_a_simulator_sets_no_time_aside_for_rollouts(train_default, monkeypatch):
    updates, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda *given: updates.append(1) or update(*given))
    monkeypatch.setattr(time, "monotonic", lambda: float(len(updates)))  # An update takes one second.
    monkeypatch.setattr("diffusion_policy.training.run.CHECK_UPDATES", 1)
    assert 57 <= train_default(minutes=1, env="none", rollouts=8, checks=1).steps <= 60
