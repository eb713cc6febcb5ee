import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.training.frames import load_frames
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.setup import prepare


def weights(run):
    return run.policy.network.state_dict()


def test_the_spec_comes_from_the_data_and_the_log_says_what_was_chosen(train_tiny, arm_zarr, arm_history, caplog):
    caplog.set_level("INFO", "diffusion_policy")
    policy = diffusion_policy.load(train_tiny(arm_zarr, image_size=20).out)
    shapes = {name: feature.shape for name, feature in policy.spec.observations.items()}
    assert shapes == {"front": (30, 40, 3), "wrist": (16, 16, 3), "grip": (1,), "joints": (3,)}
    assert "Ignoring timestamp" in caplog.text and "tracks joints" in caplog.text
    assert policy.predict(arm_history, seed=0).shape == (10, 4, 3)


def test_columns_are_chosen_sliced_joined_and_named(train_tiny, arm_zarr):
    run = train_tiny(arm_zarr, observe=["wrist", "joints[0:2]", "arm=joints+grip"], action=["action[2]", "grip"])
    spec = run.policy.spec
    assert {name: each.shape for name, each in spec.observations.items()} == {
        "wrist": (16, 16, 3),
        "joints[0:2]": (2,),
        "arm": (4,),
    }
    assert spec.action_size == 2
    assert diffusion_policy.evaluate_on_data(run.out, arm_zarr, progress=False).held_out


def test_cameras_alone_are_enough(train_tiny, arm_zarr, arm_history):
    assert train_tiny(arm_zarr, observe="front").policy.predict(arm_history, seed=0).shape == (10, 4, 3)


def test_an_unclear_action_lists_the_candidates(train_tiny, write_demos, arm_episodes):
    data = write_demos([{"command": each["action"], "joints": each["joints"]} for each in arm_episodes])
    with pytest.raises(UserError, match=r"--action, from command \(3,\), joints \(3,\)"):
        train_tiny(data)
    assert list(train_tiny(data, action="command").policy.spec.observations) == ["joints"]


def test_relative_actions_move_with_their_observation(train_tiny, write_demos):
    positions = (np.random.default_rng(0).uniform(-100, 100, (10, 1, 2)) + np.zeros((10, 20, 2))).astype(np.float32)
    data = write_demos(
        [
            {"x": np.pad(each, [(0, 0), (1, 0)]), "action": np.pad(each + 3, [(0, 0), (0, 1)], constant_values=7)}
            for each in positions
        ]
    )
    policy = train_tiny(data, relative_to="x[1:3]").policy
    chunk = policy.predict({"x": np.full((1, 2, 3), [0, 500, -500])}, seed=0)
    np.testing.assert_allclose(chunk.mean(1)[0], [503, -497, 7], atol=1.5)


def test_half_turns_are_learnt_and_measured_though_their_signs_flip(train_tiny, write_demos):
    generator, turns = np.random.default_rng(0), np.float32([[1, 0, 0, 0], [0, 0.6, 0.8, 0]])  # w is 0: pointing down.
    quaternions = generator.choice([-1, 1], (20, 20, 1)) * turns[np.arange(20) % 2, None]
    noisy = (quaternions + generator.normal(0, 0.01, quaternions.shape)).astype(np.float32)
    data = write_demos([{"q": each, "action": each} for each in noisy])
    settings = {"set": {"denoiser.widths": (32, 32), "denoiser.token_steps": 1}, "batch_size": 32, "steps": 200}
    run = train_tiny(data, preset="fast", rotations=["q=xyzw", "action=xyzw"], **settings)
    chunks = diffusion_policy.load(run.out).predict(
        {"q": np.vstack([turns, -turns])[:, None].repeat(2, 1)}, seed=[0] * 4
    )
    np.testing.assert_allclose(chunks[:2], chunks[2:], atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(chunks, axis=-1), 1, atol=1e-5)
    assert np.abs(chunks[:2] @ turns[..., None]).mean() > 0.97 and run.metrics[-1]["action_error"] < 0.1
    assert diffusion_policy.evaluate_on_data(run.policy, data, progress=False).repeat_last_action_error < 0.05


@pytest.mark.parametrize("denoiser", ["compact", "transformer"])
def test_a_task_id_selects_the_behaviour(train_tiny, write_demos, denoiser):
    data = write_demos(
        [{"task_index": np.full(20, n % 2), "action": np.full((20, 1), 10.0 * (n % 2))} for n in range(10)]
    )
    sizes = {"set": {"denoiser.width": 16, "denoiser.layers": 1} if denoiser == "transformer" else {}, "batch_size": 32}
    policy = train_tiny(
        data, preset="fast", observe="task_index", denoiser=denoiser, relative_actions=False, steps=200, **sizes
    ).policy
    chunks = policy.predict({"task_index": np.repeat([[[0]], [[1]]], 2, axis=1)}, seed=0)
    np.testing.assert_allclose(chunks.mean((1, 2)), [0, 10], atol=1.5)


def test_the_transformers_actions_see_nothing_later(train_tiny, arm_zarr):
    sizes = {"set": {"denoiser.width": 16, "denoiser.layers": 2}, "encoder": "none"}
    denoiser = train_tiny(arm_zarr, preset="notebook", denoiser="transformer", **sizes).policy.network.denoiser
    sample, time, condition = torch.randn(1, 16, 3), torch.ones(1), torch.randn(1, 8)
    before = denoiser(sample, time, condition)
    later_action, later_observation = sample + (torch.arange(16) == 9)[:, None], condition + (torch.arange(8) >= 4)
    for after, first in [(denoiser(later_action, time, condition), 9), (denoiser(sample, time, later_observation), 1)]:
        assert (after != before).any(-1)[0].tolist() == [False] * first + [True] * (16 - first)


def test_a_wide_action_gets_a_wide_enough_denoiser(write_demos, tmp_path):
    values = np.random.default_rng(0).normal(size=(40, 70)).astype(np.float32)
    run = diffusion_policy.train(
        write_demos([{"x": values[:, :2], "action": values}]), preset="fast", steps=1, out=tmp_path, progress=False
    )
    assert run.policy.config.denoiser.widths[0] > 70 * run.policy.config.denoiser.token_steps


def test_streaming_gives_the_same_weights_and_decodes_once(
    train_tiny, write_demos, arm_episodes, caplog, monkeypatch, tmp_path
):
    monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path))  # Other tests cache the same frames.
    caplog.set_level("INFO", "diffusion_policy")
    data, settings = write_demos(arm_episodes), {"image_size": 20, "crop_ratio": 0.8, "colour_jitter": 0.2}
    held, streamed, again = (train_tiny(data, frames_in_memory_gb=limit, **settings) for limit in (1, 0, 0))
    torch.testing.assert_close(weights(held), weights(streamed), atol=0, rtol=0)
    assert caplog.text.count("Decoding front at 20 x 15") == caplog.text.count("Decoding wrist") == 1
    assert 0 < again.metrics[-1]["data_wait_share"] < 1


def test_training_and_the_policy_resize_alike(train_tiny, arm_zarr, arm_history):
    camera = train_tiny(arm_zarr, observe="front", image_size=20).policy.network.encoders[0]
    with diffusion_policy.open_data(arm_zarr) as source:
        cached = load_frames(source, "front", (15, 20), in_memory=True).frames[4:6]
    assert torch.equal(camera({"front": cached[None]}), camera({"front": torch.from_numpy(arm_history["front"][:1])}))


def test_unknown_cameras_get_the_pretrained_preset_and_need_its_file_only_once(
    train_tiny, arm_zarr, imagenet_file, tmp_path
):
    file = shutil.copy(imagenet_file, tmp_path)
    run = train_tiny(arm_zarr, observe=["wrist", "joints"], encoder_weights=file)
    stored, encoder = safetensors.torch.load_file(file), run.policy.network.encoders[0].backbone
    assert run.policy.config.training["settings"]["preset"] == "camera"
    assert torch.equal(encoder.layer3[0].bn1.running_var, stored["layer3.0.bn1.running_var"])
    assert 0 < (encoder.conv1.weight - stored["conv1.weight"]).abs().max() < 1e-3
    assert str(tmp_path) not in (run.out / "checkpoint/config.json").read_text()
    del stored
    (tmp_path / imagenet_file.name).unlink()
    assert diffusion_policy.train(out=run.out, resume=True, progress=False).steps == 3


def test_an_encoder_that_cannot_be_had_names_the_flag_for_training_from_scratch(train_tiny, arm_zarr, tmp_path):
    with pytest.raises(UserError, match="--encoder resnet18"):
        train_tiny(arm_zarr, preset="camera", encoder_weights="nobody/nothing", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_several_datasets_train_as_their_concatenation(train_tiny, write_demos, arm_episodes, arm_zarr):
    parts = [write_demos(arm_episodes[:3]), write_demos(arm_episodes[3:])]
    torch.testing.assert_close(weights(train_tiny(parts)), weights(train_tiny(arm_zarr)), atol=0, rtol=0)
    other = write_demos([arm_episodes[0] | {"joints": arm_episodes[0]["joints"][:, :2]}])
    with pytest.raises(UserError, match=r"'joints' is \(3,\) in one and \(2,\)"):
        train_tiny([arm_zarr, other])


def test_fine_tuning_starts_from_the_policy_and_keeps_its_scaling(train_tiny, write_demos, arm_episodes, tmp_path):
    parent = train_tiny(write_demos(arm_episodes[:5]), observe=["arm=joints+grip"])
    later = write_demos([{key: 2 * each[key] for key in ("joints", "grip", "action")} for each in arm_episodes[5:]])
    child = train_tiny(later, init=parent.out, learning_rate=1e-7)
    torch.testing.assert_close(weights(child), weights(parent), atol=1e-5, rtol=0)
    assert len(child.policy.config.trained_on) == 10
    with pytest.raises(UserError, match="decides its parts"):
        train_tiny(later, init=parent.out, set={"denoiser.width": 16})
    with pytest.raises(UserError, match="has no 'grip'"):
        train_tiny(write_demos([{key: arm_episodes[0][key] for key in ("joints", "action")}]), init=parent.out)
    shutil.rmtree(parent.out)
    assert diffusion_policy.train(out=child.out, resume=True, progress=False).steps == child.steps


def test_a_bundled_policy_fine_tunes(pusht_zarr, tmp_path):
    run = diffusion_policy.train(pusht_zarr, init="pusht-image", steps=1, rollouts=0, out=tmp_path, progress=False)
    assert diffusion_policy.evaluate(run.policy, 2, seed=50_000, sim="fast", progress=False).score > 0.5


def test_tensorboard_reads_the_metrics(train_default):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train_default(tensorboard=True)
    logged = EventAccumulator(str(run.out / "tensorboard")).Reload().Scalars("action_error")[-1]
    assert (logged.step, logged.value) == (3, pytest.approx(run.metrics[-1]["action_error"]))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_settings_file_stands_for_flags_and_flags_win(command, tiny_zarr, tmp_path, encoding, newline):
    lines = [
        f"data = {json.dumps(str(tiny_zarr))}",
        'preset = "arm"',
        "minutes = 9",
        "batch-size = 4",
        "seed = 1",
        "set = { encoder.spans = [0.5], objects.count = 0, condition.width = 8 }",
        'out = "é"',
    ]
    (tmp_path / "a.toml").write_text("\n".join(lines), encoding, newline=newline)
    assert command("train", "--config", "a.toml", "--steps", 1, "--seed", 2, "--set", "condition.width=16").status == 0
    stored = json.loads((tmp_path / "é/settings.json").read_text())
    assert stored.items() >= {"preset": "arm", "minutes": None, "batch_size": 4, "seed": 2}.items()
    assert stored["set"] == {"encoder.spans": [0.5], "objects.count": 0, "condition.width": 16}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("batch_sise = 4", "The nearest is 'batch_size'"),
        ("steps = 'x'", "steps is 'x'. Expected int"),
        ("steps: 3", "not valid TOML"),
        ("preset = [1]", "no preset"),
        ("out = 3", "out must"),
    ],
)
def test_a_bad_settings_file_is_refused(command, tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    done = command("train", "--config", "a.toml")
    assert done.status == 2 and cause in done.err


def test_fine_tuning_holds_out_new_episodes_and_follows_a_new_goal(train_tiny, write_demos, pusht_episodes):
    parent = train_tiny(write_demos(pusht_episodes[:9]), preset="state", holdout=0)
    child = train_tiny(write_demos(pusht_episodes, env_kwargs={"goal_pose": [200, 300, 1]}), init=parent.out)
    assert child.policy.config.trained_on == parent.policy.config.trained_on
    assert diffusion_policy.load(child.out).config.encoders[0].scene.goal == (200, 300, 1)


def test_data_at_another_rate_is_refused(train_tiny, write_demos, arm_episodes):
    unknown, slow, quick = (write_demos(arm_episodes[:2], **rate) for rate in ({}, {"fps": 10}, {"fps": 30}))
    parent = train_tiny(slow)
    for data, changes in [([unknown, slow, quick], {}), (quick, {"init": parent.out})]:
        with pytest.raises(UserError, match="frame rate"):
            train_tiny(data, **changes)


def test_a_resumed_run_keeps_the_mirror_of_a_policy_without_a_scene(train_tiny, pusht_zarr):
    run = train_tiny(pusht_zarr, preset="state", relative_to="state[0:2]")
    settings, _ = RunFolder(run.out).read_settings(Settings, "train")
    assert run.policy.config.encoders[0].kind == "vector"
    assert prepare(vars(settings), ProcessGroup(torch.device("cpu")), saved=run.out)[0].transforms


def test_a_list_flag_given_twice_is_refused(command):
    assert "Write --data A B" in command("train", "--data", "a", "--data", "b").err
