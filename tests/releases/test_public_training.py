"""Training, and importing a checkpoint, still work as version 0.1.0 documents them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import diffusion_policy

V1 = Path(__file__).parents[1] / "fixtures/v1"
PUSHT, ARM, PENDULUM = (V1 / f"{name}.zarr.zip" for name in ("pusht", "arm", "pendulum"))
BRIEF = ["--steps", 1, "--batch-size", 4, "--rollouts", 0, "--checks", 1, "--device", "cpu", "--threads", 1]
SHORT_PENDULUM = ["--env", "Pendulum-v1", "--env-kwargs", '{"max_episode_steps": 12}']

pytestmark = pytest.mark.usefixtures("blank_plots")


def test_the_default_recipe_on_push_t_and_its_run_folder(run, command, metrics_of, shapes_of, history_for):
    run("train", "--data", PUSHT, "--out", "a", *BRIEF, "--rollouts", 1, "--holdout", 0.2, "--save-every-s", 60)
    checkpoint = [f"checkpoint/{name}" for name in ("config.json", "model.safetensors", "resume.safetensors")]
    assert all(Path("a", name).is_file() for name in ["settings.json", "curves.png", *checkpoint])
    assert metrics_of("a")[-1].keys() >= {
        *("step", "elapsed_s", "loss", "learning_rate", "action_error", "action_error_shuffled_images"),
        *("locator_error", "score", "success_rate"),
    }
    assert command("train", "--data", PUSHT, "--out", "a", *BRIEF).status == 2
    assert command("train", "--out", "a", "--resume", "--seed", 5).status == 2
    run("train", "--out", "a", "--resume", "--threads", 2)

    Path("a/checkpoint/resume.safetensors").unlink()
    policy = diffusion_policy.load("a")
    assert shapes_of(policy) == {"image": (96, 96, 3), "agent_pos": (2,)}
    spec = policy.spec
    assert (spec.obs_horizon, spec.pred_horizon, spec.action_horizon, spec.full_horizon) == (2, 16, 8, 15)
    assert len(policy.denoising_path(history_for(policy), seed=0)) == 2 + 1


def test_keywords_a_settings_file_and_flags_mean_the_same(run, tmp_path, metrics_of, shapes_of, chunks_of):
    brief = {"batch_size": 4, "rollouts": 0, "checks": 1, "device": "cpu", "threads": 1, "precision": "float32"}
    done = diffusion_policy.train(data=PUSHT, preset="state", steps=2, seed=1, hindsight=False, symmetry=False, **brief)
    assert (done.steps, done.out.resolve(), done.metrics) == (2, tmp_path / "runs/state", metrics_of(done.out))
    assert shapes_of(done.policy) == {"state": (5,)}

    Path("settings.toml").write_text(f"data = [{json.dumps(str(PUSHT))}]\npreset = 'state'\nseed = 9\nbatch-size = 64")
    flags = ["--config", "settings.toml", *BRIEF, "--steps", 2, "--precision", "float32", "--seed", 1]
    run("train", *flags, "--no-hindsight", "--no-symmetry")
    np.testing.assert_array_equal(chunks_of("runs/state-2"), chunks_of(done.policy))
    for name, flag in {"hindsight": "--no-symmetry", "symmetry": "--no-hindsight"}.items():
        run("train", *flags, flag, "--out", name)
        assert not np.array_equal(chunks_of(name), chunks_of(done.policy))


def test_without_the_body_frame_there_is_no_locator_and_four_euler_steps(run, metrics_of, history_for):
    run("train", "--data", PUSHT, "--no-body-frame", "--out", "a", *BRIEF, "--frames-in-memory-gb", 0)
    policy = diffusion_policy.load("a")
    assert len(policy.denoising_path(history_for(policy), seed=0)) == 4 + 1
    assert "locator_error" not in metrics_of("a")[-1] and "data_wait_share" in metrics_of("a")[-1]


def test_push_t_as_an_unknown_robot_is_scored_through_env_keys(run, command, read_json, shapes_of):
    run("train", "--data", PUSHT, "--preset", "fast", "--env", "none", "--observe", "img", "state[0:2]", *BRIEF)
    assert shapes_of(diffusion_policy.load("runs/fast")) == {"img": (96, 96, 3), "state[0:2]": (2,)}
    assert command("eval", "runs/fast").status == 2
    keys = '{"img": "image", "state[0:2]": "agent_pos"}'
    run("eval", "runs/fast", "--env", "pusht", "--env-keys", keys, "--episodes", 1, "--videos", 0, "--sim", "fast")
    assert len(read_json("runs/fast/eval/eval.json")["episodes"]) == 1


def test_columns_offsets_rotations_and_horizons_and_then_the_error_on_data(run, read_json, shapes_of):
    columns = ["--observe", "wrist", "arm=eef[0:7]", "hand=grip+force", "--action", "action[0:7]", "grip"]
    geometry = ["--relative-to", "arm[0:3]", "--rotations", "action[3:7]=xyzw", "arm[3:7]=xyzw"]
    camera = ["--preset", "fast", "--image-size", 16, "--crop-ratio", 0.8, "--colour-jitter", 0.1]
    horizons = ["--obs-horizon", 1, "--pred-horizon", 8, "--action-horizon", 2]
    run("train", "--data", ARM, "--out", "arm", *columns, *geometry, *camera, *horizons, *BRIEF, "--prioritized")
    policy = diffusion_policy.load("arm")
    assert shapes_of(policy) == {"wrist": (24, 32, 3), "arm": (7,), "hand": (2,)} and policy.spec.control_hz == 10
    with np.load(V1 / "inputs.npz") as inputs:
        history = {"wrist": inputs["wrist"][:, -1:], "arm": inputs["eef"][:, -1:], "hand": inputs["hand"][:, -1:]}
    chunks = policy.predict(history, seed=0)
    assert chunks.shape == (4, 2, 8)
    assert np.abs(chunks[..., :3] - history["arm"][..., :3]).max() < 0.8
    np.testing.assert_allclose(np.linalg.norm(chunks[..., 3:7], axis=-1), 1, atol=1e-5)

    run("eval", "arm", "--data", ARM, "--windows", 4, "--out", "errors")
    assert {"eval.json", "actions.png", "report.html"} <= {path.name for path in Path("errors").iterdir()}
    written = read_json("errors/eval.json")
    assert written["held_out"] and written["shuffled_camera_errors"].keys() == {"wrist"}
    assert written["action_error"] == pytest.approx(np.mean(written["errors_by_dimension"]))
    assert written["repeat_last_action_error"] == pytest.approx(np.mean(written["repeat_errors_by_dimension"]))


def test_cameras_in_an_unknown_scene_get_the_pretrained_resnet(command):
    done = command("train", "--data", ARM, "--encoder-weights", "missing.pt", *BRIEF)
    assert done.status == 2 and "missing.pt" in done.err


def test_several_datasets_epochs_the_transformer_and_an_environment_that_is_remembered(run, metrics_of):
    from diffusion_policy.datasets.writer import write_episodes

    rng = np.random.default_rng(0)
    more = [{"observation": rng.uniform(-1, 1, (20, 3)), "action": rng.uniform(-2, 2, (20, 1))} for _ in range(10)]
    write_episodes("more.zarr", more, attributes={"fps": 10})
    recipe = ["--preset", "state", "--denoiser", "transformer", "--no-relative-actions", "--holdout", 0]
    budget = ["--epochs", 5, "--minutes", 5, *BRIEF]
    done = run("train", "--data", PENDULUM, "more.zarr", *recipe, *budget, *SHORT_PENDULUM, "--out", "a")
    assert "20 episodes" in done.err and metrics_of("a")[-1]["step"] == 1
    assert diffusion_policy.evaluate("a", episodes=1, progress=False).episodes[0].length == 12


def test_classic_samples_with_ddpm_and_an_epoch_is_a_pass_over_the_windows(run, metrics_of, history_for):
    recipe = ["--preset", "classic", "--encoder", "none", "--holdout", 0, "--rollouts", 0, "--checks", 1]
    run("train", "--data", PUSHT, *recipe, "--epochs", 1, "--batch-size", 65, "--tensorboard", "--out", "a")
    assert metrics_of("a")[-1]["step"] == 2 and list(Path("a/tensorboard").iterdir())  # There are 130 windows.
    policy = diffusion_policy.load("a")
    history = {"state": history_for(policy)["state"][:1]}
    assert len(policy.denoising_path(history, seed=0)) == 100 + 1
    assert len(policy.with_sampler("ddim").denoising_path(history, seed=0)) == 10 + 1


def test_a_checkpoint_of_the_state_notebook_imports(run, history_for, chunks_of):
    unet = diffusion_policy.ConditionalUnet1D(2, global_cond_dim=10, diffusion_step_embed_dim=8, down_dims=(8, 16))
    assert unet(sample=torch.zeros(1, 8, 2), timestep=3, global_cond=torch.zeros(1, 10)).shape == (1, 8, 2)
    torch.save(unet.state_dict(), "theirs.ckpt")
    flags = ["--pred-horizon", 8, "--action-horizon", 4, "--diffusion-steps", 5]
    run("import-checkpoint", "theirs.ckpt", "--data", PUSHT, "--out", "theirs", *flags)
    policy = diffusion_policy.load("theirs")
    assert policy.denoising_path(history_for(policy), seed=0).shape == (5 + 1, 4, 8, 2)
    assert chunks_of(policy).shape == (4, 4, 2)
