"""The names, commands, flags and presets that version 0.1.0 documents are still there."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

# Each name, with the parameters that the docs give it: by position up to the star, and by keyword after it.
NAMES = {
    "diffusion_policy": {
        "train": "data * preset out resume config",
        "evaluate": "policy episodes * out videos seed sim env env_kwargs env_keys sampler sampling_steps latency",
        "evaluate_on_data": "policy data * out windows",
        "practise": "policy * out resume",
        "load": "policy * threads api_key timeout_s",
        "export": "policy out * sampler",
        "open_data": "",
        "EpisodeWriter": "* fps source",
        "PolicyServer": "policy host port",
        "Controller": "* seed background skip_stale blend candidates limits max_step on_late hold_action",
        "Policy": "",
        "Spec": "",
        "Feature": "",
        "UserError": "",
        "create_sample_indices": "episode_ends sequence_length pad_before pad_after",
        "sample_sequence": "train_data sequence_length buffer_start_idx buffer_end_idx sample_start_idx sample_end_idx",
        "get_data_stats": "data",
        "normalize_data": "data stats",
        "unnormalize_data": "ndata stats",
        "PushTImageDataset": "dataset_path pred_horizon obs_horizon action_horizon",
        "ConditionalUnet1D": "input_dim global_cond_dim diffusion_step_embed_dim down_dims kernel_size n_groups",
    },
    "diffusion_policy.datasets.writer": {"write_episodes": "path episodes attributes"},
    "diffusion_policy.datasets.windows": {"window_rows": "", "create_sample_indices": "", "sample_sequence": ""},
    "diffusion_policy.datasets.statistics": {"get_data_stats": "", "normalize_data": "", "unnormalize_data": ""},
    "diffusion_policy.datasets.tutorial": {"PushTImageDataset": ""},
    "diffusion_policy.datasets.download": {"fetch_zarr": "", "digest": "source keys"},
    "diffusion_policy.replay": {
        "Buffer": "",
        "UniformBuffer": "capacity * seed",
        "ProportionalBuffer": "capacity * alpha beta epsilon cap seed",
        "RankBuffer": "capacity * alpha beta seed",
        "Sample": "items ids weights",
        "n_step": "rewards lengths terminated n discount",
        "NStep": "starts returns ends discounts",
        "SumTree": "capacity",
    },
    "pusht_sim": {
        "PushTEnv": "legacy block_cog damping render_action render_size reset_to_state * goal_pose render_mode",
        "PushTImageEnv": "legacy block_cog damping render_size * goal_pose render_mode",
        "PushTPairEnv": "",
        "PushTVectorEnv": "num_envs obs legacy * goal_pose max_episode_steps autoreset_mode render_mode",
    },
    "pusht_sim.batch": {"Batch": "count goal_pose legacy * pushers"},
    "pusht_sim.drawing": {"draw": "* action"},
}

FLAGS = {
    "train": """data out resume preset minutes steps epochs env env-kwargs env-keys init prioritized config tensorboard
        seed device precision threads denoiser no-body-frame no-hindsight no-symmetry no-relative-actions observe action
        relative-to rotations checks holdout rollouts save-every-s frames-in-memory-gb batch-size learning-rate
        image-size crop-ratio colour-jitter encoder encoder-weights obs-horizon pred-horizon action-horizon""",
    "eval": """episodes seed out sim videos sampler sampling-steps env env-kwargs env-keys latency skip-stale blend
        candidates data windows batch-size""",
    "improve": """out resume algo minutes steps seed actors address env env-kwargs env-keys reward discount sampler
        sampling-steps proposals jitter replay offset trace batch-size learning-rate recurrent device threads""",
    "export": "out sampler",
    "serve": "host port api-key max-message-mb",
    "compare": "json",
    "record": "out policy episodes",
    "inspect": "out json",
    "convert": "",
    "import-checkpoint": "data out pred-horizon action-horizon diffusion-steps",
}


@pytest.mark.parametrize("module", NAMES)
def test_each_name_imports_and_takes_its_parameters(module, assert_names_import):
    assert_names_import(module, NAMES[module])


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_offers_its_flags(name, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert set(FLAGS[name].split()) <= set(re.findall(r"--([a-z-]+)", run(name, "--help").out))
    assert name in run("--help").out


@pytest.mark.parametrize("preset", ["fast", "state", "best", "camera", "classic", "notebook", "paper"])
def test_each_preset_is_known(preset, run):
    assert "--minutes" in run("train", "--preset", preset, "--help").out


def test_the_scripts_of_a_checkout_run_and_the_package_imports_no_torch():
    program = """
import runpy, sys, diffusion_policy, diffusion_policy.replay, pusht_sim
assert "torch" not in sys.modules
for script in ("train.py", "eval.py"):
    sys.argv = [script, "--help"]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=CHECKOUT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "--preset" in done.stdout and "--episodes" in done.stdout


def test_a_mistake_is_one_message_and_status_2(command):
    done = command("eval", "nowhere")
    assert done.status == 2 and "nowhere" in done.err and "Traceback" not in done.err
    Path("settings.toml").write_text("minuets = 3")
    done = command("train", "--config", "settings.toml")
    assert done.status == 2 and "minutes" in done.err
