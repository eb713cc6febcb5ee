import re
from dataclasses import fields

import numpy as np
import pytest
import safetensors.torch

import diffusion_policy
from diffusion_policy.errors import DataError
from diffusion_policy.training.recipes.recipe import resolve
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.setup import _layout, _task


def resolved(data, /, **given):
    with diffusion_policy.open_data(data) as source:
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
        task = _task(source, settings, None)
        return resolve(given, source, _layout(source, settings, task), task, None)


@pytest.mark.parametrize(("data", "flags"), [("pusht_zarr", ["--preset", "fast"]), ("arm_zarr", [])])
def test_typing_every_default_changes_nothing(data, flags, request, command, monkeypatch):
    shown = {}

    def parsed(options, *_, default, **__):
        shown.update({entry.name: getattr(default, entry.name) for entry in fields(Settings)})
        raise SystemExit(0)

    monkeypatch.setattr("diffusion_policy.cli.train.parse", parsed)
    command("train", *flags)
    assert shown["batch_size"] is None and shown["hindsight"] is True
    (typed, typed_parts), (plain, parts) = (resolved(request.getfixturevalue(data), **given) for given in (shown, {}))
    assert typed_parts == parts and typed == plain


def test_what_the_user_gave_stays_and_each_choice_is_logged_with_its_reason(pusht_zarr, caplog):
    caplog.set_level("INFO", "diffusion_policy")
    given = {"body_frame": False, "batch_size": 1024, "pred_horizon": 32, "set": {"denoiser.token_steps": 2}}
    settings, config = resolved(pusht_zarr, **given)
    assert vars(settings).items() >= given.items() and config.denoiser.token_steps == 2
    assert re.search(r"because it is turned off \(.*--crop-ratio 0.92", caplog.text) and settings.crop_ratio == 0.92
    assert "--batch-size" not in caplog.text


def test_a_position_and_a_gripper_are_made_relative_to_a_shorter_vector(train_tiny, write_demos):
    random = np.random.default_rng(0)
    places = random.uniform(-100, 100, (10, 1, 3)) + random.normal(size=(10, 21, 3)).cumsum(1)
    episodes = [{"eef_pos": each[:-1], "action": np.c_[each[1:], random.integers(2, size=20)]} for each in places]
    policy = train_tiny(write_demos(episodes)).policy
    chunk = policy.predict({"eef_pos": np.full((1, 2, 3), 900)}, seed=0)[0]
    assert np.abs(chunk[:, :3] - 900).max() < 20 and np.abs(chunk[:, 3]).max() < 4


def test_only_keypoints_are_taken_for_points(pusht_zarr):
    def kinds(**given):
        return [encoder.kind for encoder in resolved(pusht_zarr, body_frame=False, **given)[1].encoders]

    assert kinds() == ["compact", "planar"]
    assert kinds(encoder="resnet18", set={"encoder.keypoints": 0}) == ["resnet18", "vector", "motion"]


def test_fine_tuning_an_improved_policy_uses_the_recipe_that_it_began_with(pusht_zarr, tmp_path):
    options = {"steps": 1, "batch_size": 4, "rollouts": 0, "progress": False}
    run = diffusion_policy.train(pusht_zarr, init="pusht-image-improved", out=tmp_path, **options)
    settings = run.policy.config.training["settings"]
    assert (settings["preset"], settings["learning_rate"]) == ("best", pytest.approx(0.003))


def test_an_empty_name_is_not_the_current_folder(pusht_zarr, monkeypatch):
    monkeypatch.chdir(pusht_zarr)
    with pytest.raises(DataError, match="name is empty"):
        diffusion_policy.train("", steps=1)


def test_pretrained_weights_outlast_a_survey_that_rebuilds_the_network(train_tiny, write_demos, imagenet_file):
    random = np.random.default_rng(0)
    episode = {
        "front": random.integers(256, size=(20, 32, 32, 3), dtype=np.uint8),
        "depth": random.uniform(0.5, 1, (20, 32, 32)).astype(np.float32),
        "action": random.normal(size=(20, 2)),
    }
    run = train_tiny(write_demos([episode]), preset="camera", encoder_weights=imagenet_file, steps=1)
    assert [each.kind for each in run.policy.config.encoders] == ["pretrained", "depth"]
    stored = safetensors.torch.load_file(imagenet_file)["conv1.weight"]
    np.testing.assert_allclose(run.policy.network.encoders[0].backbone.conv1.weight, stored, atol=1e-3)
