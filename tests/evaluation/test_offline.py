import json
from pathlib import Path

import numpy as np
import pytest

from diffusion_policy import evaluate_on_data, load


def ramps(count, seed):
    """The action rises by 1 a step, from a level that only the camera shows."""
    generator, episodes = np.random.default_rng(seed), []
    for _ in range(count):
        level = generator.uniform(0, 100)
        frames = np.zeros((20, 32, 32, 3), np.uint8)
        frames[:, :, int(level * 0.28) : int(level * 0.28) + 4] = 255
        steps = np.arange(20, dtype=np.float32)[:, None]
        episodes.append(
            {"useful": frames, "blank": np.zeros_like(frames), "clock": steps, "action": steps + np.float32(level)}
        )
    return episodes


@pytest.fixture(scope="module")
def ramp_run(train_tiny, write_demos):
    sizes = {
        "set": {"denoiser.widths": (16, 16), "condition.width": 32, "encoder.channels": 16},
        "batch_size": 32,
        "holdout": 0.2,
    }
    return train_tiny(write_demos(ramps(40, 0)), preset="fast", steps=200, relative_actions=False, **sizes)


def test_new_data_gives_the_error_its_baseline_and_what_each_camera_adds(ramp_run, write_demos, command, tmp_path):
    done = command("eval", ramp_run.out, "--data", write_demos(ramps(8, 1)), "--out", "scores")
    result = json.loads((tmp_path / "scores/eval.json").read_text())
    assert done.status == 0 and "Held-out action error" in done.out
    assert result["windows"] == 8 * 12
    assert result["repeat_last_action_error"] == pytest.approx(4.5)  # The mean of 1 to 8.
    assert result["shuffled_camera_errors"]["blank"] == result["action_error"]
    assert result["shuffled_camera_errors"]["useful"] > 2 * result["action_error"]
    assert (tmp_path / "scores/actions.png").is_file()
    assert "With useful shuffled" in (tmp_path / "scores/report.html").read_text()


def test_training_episodes_are_recognised_in_any_order_and_left_out(ramp_run, write_demos):
    result = evaluate_on_data(ramp_run.policy, write_demos(ramps(40, 0)[::-1] + ramps(1, 1)), progress=False)
    assert (result.held_out, result.windows) == (True, (8 + 1) * 12)


def test_data_that_was_all_trained_on_is_not_called_held_out(train_tiny, write_demos, caplog):
    data = write_demos(ramps(2, 0))
    result = evaluate_on_data(train_tiny(data, preset="state", holdout=0).policy, data, progress=False)
    assert not result.held_out and "Held-out" not in str(result) and "--holdout 0.1" in caplog.text
    assert result.action_error is None and result.seen_action_error == np.mean(result.errors_by_dimension)


def test_flags_for_rollouts_do_not_go_with_data(command, ramp_run, pusht_zarr):
    for words, cause in [(["--episodes", 5], "--episodes has no effect"), ([], "has no 'blank'")]:
        done = command("eval", ramp_run.out, "--data", pusht_zarr, *words)
        assert done.status == 2 and cause in done.err


def test_skipped_episodes_are_not_measured(ramp_run, write_demos, command):
    episodes = ramps(4, 1)
    skipping = command("eval", ramp_run.out, "--data", write_demos(episodes), "--skip-episodes", "2-3", "--out", "a")
    assert skipping.status == 0
    assert command("eval", ramp_run.out, "--data", write_demos(episodes[:2]), "--out", "b").status == 0
    first, second = (json.loads(Path(name, "eval.json").read_text()) for name in "ab")
    assert (first["windows"], first["action_error"]) == (second["windows"], second["action_error"])


def test_an_export_and_a_server_are_judged_alike(tmp_path, pusht_zarr, blank_plots):
    pytest.importorskip("onnxruntime")
    serving = pytest.importorskip("diffusion_policy.deploy.server")
    stored = Path(__file__).parents[1] / "format-1"
    exported = evaluate_on_data(stored / "onnx", pusht_zarr, windows=8, progress=False)
    with serving.PolicyServer(load(stored / "onnx"), port=0) as server:
        served = evaluate_on_data(server.url, pusht_zarr, windows=8, out=tmp_path, progress=False)
    assert served.errors_by_dimension == pytest.approx(exported.errors_by_dimension, abs=1e-5)
    assert served.verdict == exported.verdict and served.verdict in (tmp_path / "report.html").read_text()
    assert not served.held_out and "does not record" in served.findings[0].text
