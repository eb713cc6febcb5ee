"""A program that follows the docs of commit 549ed9c keeps working. The `test_public_*` files cover version 0.1.0.

Nothing here reaches past what those docs show. A change that fails a test here needs an upgrade step in the changelog.
"""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import DataError, OutputError, UserError

DEMONSTRATIONS = runpy.run_path(str(Path(__file__).parents[1] / "fixtures/v2/demonstrations.py"))
BRIEF = {"steps": 1, "batch_size": 4, "holdout_windows": 4, "device": "cpu", "threads": 1, "progress": False}
BRIEF_FLAGS = ["--steps", 1, "--batch-size", 4, "--holdout-windows", 4, "--device", "cpu", "--threads", 1]

pytestmark = pytest.mark.usefixtures("blank_plots")

# Each name, with the parameters that the docs give it: by position up to the star, and by keyword after it.
NAMES = {
    "diffusion_policy": {
        "train": "data * on_metrics",
        "practise": "policy * on_metrics",
        "evaluate": "policy * instruction",
        "open_data": "* episodes skip_episodes",
        "points_from_depth": "depth intrinsics * colour depth_scale camera_pose crop count",
        "Controller": "* on_alarm check_observations max_age_s",
        "LoadedPolicy": "",
    },
    "diffusion_policy.encoders.base": {"Encoder": "", "EncoderConfig": "", "Auxiliary": ""},
    "diffusion_policy.encoders.camera": {"CameraConfig": ""},
    "diffusion_policy.encoders.keypoints": {"SpatialSoftmax": "channels keypoints"},
    "diffusion_policy.actions.base": {"Codec": "", "CodecConfig": ""},
    "diffusion_policy.tasks.task": {"Task": ""},
    "diffusion_policy.datasets.source": {"EpisodeSource": ""},
}

FLAGS = {
    "train": """set instructions episodes skip-episodes no-trim-idle no-prefix motion blur-state objective max-episodes
        auxiliary-batch-size""",
    "eval": "instruction skip-episodes no-skip-stale",
    "improve": "data privileged reuse rollouts checks",
    "bench": "tasks data out minutes threads episodes nudged practice first-seed seed config jobs address",
    "export": "to",
    "record": "take-over",
    "inspect": "episodes skip-episodes",
    "convert": "episodes skip-episodes",
}
SUITES = "metaworld metaworld-joints metaworld-depth metaworld-points metaworld-mt50 robomimic robomimic-cameras aloha"


def episodes(kind, count=10):
    return [DEMONSTRATIONS[kind](seed) for seed in range(count)]


@pytest.fixture(scope="module")
def reaching(write_demos):
    untold = [{key: values for key, values in each.items() if key != "task"} for each in episodes("reaching")]
    return write_demos(untold, fps=10)


@pytest.fixture(scope="module")
def arm_run(reaching, tmp_path_factory):
    reported = []
    out = tmp_path_factory.mktemp("run")
    return diffusion_policy.train(reaching, out=out, holdout=0.2, on_metrics=reported.append, **BRIEF), reported


def history_of(episode, *names):
    return {name: episode[name][None, 4:6] for name in names}


@pytest.mark.parametrize("module", NAMES)
def test_each_name_imports_and_takes_its_parameters(module, assert_names_import):
    assert_names_import(module, NAMES[module])


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_offers_its_flags(name, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert set(FLAGS[name].split()) <= set(re.findall(r"--([a-z-]+)", run(name, "--help").out))


def test_each_suite_and_each_group_of_tasks_is_known(command):
    assert set(SUITES.split()) <= set(re.findall(r"[\w-]+", command("bench", "no-such-suite").err))
    groups = ["easy", "medium", "hard", "very-hard", "not-easy", "tuning", "not-tuning"]
    assert "first_seed" in command("bench", "metaworld", "--tasks", *groups, "--first-seed", 0).err


@pytest.mark.parametrize("prefix", [suite for suite in SUITES.split() if suite.startswith("metaworld")])
def test_each_kind_of_meta_world_data_is_known(prefix, command):
    assert "pick-place" in command("inspect", f"{prefix}/pick-plaec").err


def test_the_default_recipe_its_run_folder_and_its_callback(arm_run):
    run, reported = arm_run
    files = {"README.md", "hands.png", "curves.png", "metrics.jsonl", "settings.json"}
    assert files <= {path.name for path in run.out.iterdir()}
    assert json.loads((run.out / "settings.json").read_text())["preset"] == "arm"
    assert all({"step", "elapsed_s"} <= metrics.keys() for metrics in reported)
    assert {"loss", "action_error", "action_error_shuffled_images"} <= {key for each in reported for key in each}


def test_the_spec_the_condition_and_committed_actions(arm_run):
    policy, history = diffusion_policy.load(arm_run[0].out), history_of(episodes("reaching")[0], "camera", "hand")
    spec, hand = policy.spec, policy.spec.observations["hand"]
    assert len(hand.low) == len(hand.high) == 2 and len(spec.action.change) == len(spec.action.roles) == 3
    assert list(spec.action.roles[:2]) == ["position"] * 2
    assert policy.condition(history).shape[0] == 1 and policy.condition(history).ndim == 2
    chunk = policy.predict(history, seed=0, full=True)
    continued = policy.predict(history, seed=0, full=True, committed=chunk[:, : spec.prefix_steps])
    assert spec.prefix_steps > 0 and continued.shape == chunk.shape == (1, spec.full_horizon, 3)


def test_a_controller_raises_the_alarm_and_takes_an_observations_age(arm_run):
    controller, episode = arm_run[0].policy.controller(on_alarm="log", max_age_s=0.5), episodes("reaching")[0]
    for step in range(12):
        covered = {"camera": np.full_like(episode["camera"][step], step), "hand": episode["hand"][step]}
        assert controller.act(covered, age_s=0.01).shape == (3,)
    alarm = controller.alarms[0]
    assert alarm.cause == "covered" and alarm.step >= 0 and "camera" in alarm.message
    assert controller.holding is False and controller.delay == 0
    controller.reset(last_action=episode["action"][0])
    assert not controller.alarms


@pytest.mark.parametrize(
    "flags",
    [
        "--preset arm --motion True --blur-state False --no-prefix --no-trim-idle --set hand.hands=0 hand.landmarks=0",
        "--encoder hand --denoiser mlp --objective coarse --set hand.spans=[0.5] hand.overview_size=16 "
        "condition.width=8 condition.layers=1 encoder.keypoints=2 encoder.channels=4",
        "--preset fast --objective noise --set denoiser.widths=[8,8] denoiser.kernel_size=3 denoiser.token_steps=1 "
        "denoiser.time_size=4 encoder.latest_frame_only=false encoder.levels=signed objective.noise_levels=4",
        "--preset fast --denoiser transformer --set denoiser.width=8 denoiser.layers=1 denoiser.dropout=0.1",
    ],
    ids=["switches", "views", "unet", "transformer"],
)
def test_the_documented_fields_of_parts_can_be_set(flags, run, reaching):
    data = ["--data", reaching, "--episodes", "0-4,6", "--skip-episodes", 3]
    run("train", *data, "--out", "a", *BRIEF_FLAGS, *flags.split())
    assert diffusion_policy.load("a").predict(history_of(episodes("reaching")[0], "camera", "hand")).ndim == 3


def test_depth_and_points_are_read_and_observed(write_demos, tmp_path):
    data, episode = write_demos(episodes("ranging", 3)), episodes("ranging")[0]
    with diffusion_policy.open_data(data, episodes="0-2", skip_episodes=[1]) as source:
        assert [source.columns[name].kind for name in ("depth", "cloud")] == ["depth", "points"]
        assert list(source.episode_numbers) == [0, 2] and source.signature("depth") != ""
        assert source.read("depth", 0, 1).dtype == np.float32 and source.read_stored("depth", 0, 1).dtype == np.uint16
    policy = diffusion_policy.train(data, out=tmp_path, set={"points.hand": 0}, **BRIEF).policy
    options = {"colour": np.zeros((48, 48, 3), np.uint8), "camera_pose": np.eye(4), "crop": [(-9, -9, 0), (9, 9, 9)]}
    cloud = diffusion_policy.points_from_depth(
        episode["depth"][0], (40, 40, 24, 24), depth_scale=1e-3, count=80, **options
    )
    history = history_of(episode, "depth", "position") | {"cloud": np.stack([cloud] * 2)[None]}
    assert cloud.shape == (80, 6) and policy.predict(history).shape == (1, policy.spec.action_horizon, 2)


def test_instructions_are_trained_on_and_given_as_task_or_prompt(write_demos, sentence_model, tmp_path):
    texts, vectors = ["go to the red block", "fold laundry"], episodes("reaching")
    vectors = [{name: each[name] for name in ("hand", "action")} for each in vectors]
    data, model = [write_demos(vectors[:5]), write_demos(vectors[5:])], {"instruction.model": sentence_model}
    run = diffusion_policy.train(data, instructions=texts, set=model, holdout=0.2, out=tmp_path, **BRIEF)
    assert sorted(run.policy.spec.instructions) == sorted(texts)
    assert set(run.metrics[-1]["action_error_by_task"]) == set(texts)
    hand = vectors[0]["hand"][0]
    actions = [run.policy.controller(seed=0).act({"hand": hand, key: texts[0]}) for key in ("task", "prompt")]
    np.testing.assert_array_equal(*actions)


def test_the_verdict_on_data_and_the_ranking(arm_run, reaching, run):
    run("eval", arm_run[0].out, "--data", reaching, "--windows", 8, "--skip-episodes", 0, "--out", "judged")
    result = json.loads(Path("judged/eval.json").read_text())
    names = """verdict findings action_error seen_action_error errors_by_dimension names repeat_last_action_error parts
        repeat_errors_by_dimension baseline_errors_by_dimension shuffled_camera_errors errors_by_task
        repeat_errors_by_task by_episode held_out windows"""
    assert set(names.split()) <= result.keys() and {"topic", "status", "text", "advice"} <= result["findings"][0].keys()
    assert Path("judged/actions.png").exists() and Path("judged/report.html").exists()
    found = json.loads(run("inspect", reaching, "--json").out)
    assert {"tasks", "ranking", "skip_episodes", "idle_share", "trimmed_share", "lag_steps"} <= found.keys()
    assert {"episode", "score", "faults"} <= found["ranking"][0].keys()


def test_an_export_for_lerobot_is_a_folder_with_its_config(arm_run, run):
    run("export", arm_run[0].out, "--to", "lerobot", "--out", "cube")
    assert json.loads(Path("cube/config.json").read_text())["type"] == "dp"


def test_the_kinds_of_error(tmp_path):
    assert issubclass(DataError, UserError) and issubclass(OutputError, UserError)
    with pytest.raises(DataError):
        diffusion_policy.open_data(tmp_path / "missing.zarr")
