"""The commands work on other people's datasets, given nothing but their path."""

import json

import pytest

SAMPLES = {"dp3/egg.zarr": 3, "lerobot_v20_gr00t_sim": 5, "lerobot_v30_rebot_arm": 1}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_is_inspected_trained_on_and_evaluated(
    command, test_data, tiny_unet_flags, sentence_model, tmp_path, sample
):
    path = test_data / "samples" / sample
    assert json.loads(command("inspect", path, "--json").out)["episodes"] == SAMPLES[sample]
    flags = [*tiny_unet_flags[:1], *[f"instruction.model={sentence_model}"] * ("gr00t" in sample), *tiny_unet_flags[1:]]
    done = command("train", "--data", path, "--preset", "fast", "--steps", 2, "--out", "run", *flags)
    assert done.status == 0 and "--data" in done.out, done.err
    assert command("eval", "run", "--data", path, "--windows", 4).status == 0
    assert json.loads((tmp_path / "run/eval/eval.json").read_text())["held_out"]
