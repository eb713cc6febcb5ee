"""What training makes of faults in the data, and that it says what `inspect` says."""

import json

import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.errors import DataError


def episodes(lengths=(40,) * 6):
    random, made = np.random.default_rng(0), []
    for steps in lengths:
        walk = np.sin(random.normal(0, 0.2, (steps + 1, 3)).cumsum(0)).astype(np.float32)
        frames = random.integers(0, 256, (steps, 16, 16, 3), np.uint8)
        made.append({"state": walk[:-1].copy(), "action": walk[1:].copy(), "cam": frames})
    return made


def test_inspect_and_train_give_the_same_warnings(command, write_demos, tiny_flags):
    data = episodes((40, 40, 5, 12, 40, 40))
    data[1]["action"][7, 2], data[4]["cam"][5:25] = 1e30, 9
    for each in data:
        each["state"][:, 0] = 3
    path = write_demos([*data, data[5]])
    found = json.loads(command("inspect", path, "--json", "--skip-episodes", "0").out)["warnings"]
    done = command("train", "--data", path, "--steps", 1, "--skip-episodes", "0", *tiny_flags)
    assert done.status == 0
    assert [line.removeprefix("warning: ") for line in done.err.splitlines() if line.startswith("warning")] == found
    outlier, constant, copied, short, frozen = found
    assert "1e+30" in outlier and "episode 1 step 7" in outlier and "dimensions [0]" in constant and "[6]" in copied
    assert "[2, 3]" in short and "2 of 6" in short and "9 steps: 1, [2]" in short and "episodes [4]" in frozen


@pytest.mark.parametrize(("key", "relative"), [("action", False), ("action", True), ("state", True)])
def test_an_outlier_spoils_neither_the_scaling_nor_a_batch(train_tiny, write_demos, key, relative):
    data, options = episodes(), {"observe": "state", "relative_actions": relative, "batch_size": 256, "steps": 1}
    clean = train_tiny(write_demos(data), **options)
    data[2][key][20, 1] = 1000
    spoilt = train_tiny(write_demos(data), **options)
    assert spoilt.policy.config.codecs == clean.policy.config.codecs
    scalings = [
        {n: v for n, v in run.policy.network.state_dict().items() if "half_range" in n} for run in (clean, spoilt)
    ]
    assert scalings[0] and max(spoilt.policy.spec.action.high + spoilt.policy.spec.observations["state"].high) <= 1
    torch.testing.assert_close(*scalings, rtol=0.2, atol=0)
    assert json.loads((spoilt.out / "metrics.jsonl").read_text().splitlines()[0])["loss"] < 5


def test_an_outlying_action_is_no_part_of_a_measured_error(train_tiny, write_demos):
    run, data = train_tiny(write_demos(episodes()), observe="state"), episodes((50, 50))
    data[1]["action"][20, 1] = 1e6
    assert diffusion_policy.evaluate_on_data(run.policy, write_demos(data), progress=False).action_error < 2


def test_a_column_of_nonsense_stops_training_unless_it_is_not_used(train_tiny, write_demos):
    data = episodes()
    for each in data:
        each["state"][:, 2] = 1e30
    with pytest.raises(DataError, match=r"Every window .* 1e\+30"):
        train_tiny(write_demos(data), observe="state")
    assert train_tiny(write_demos(data), observe="state[0:2]").steps == 3


def test_a_run_keeps_its_choice_of_episodes(train_tiny, write_demos):
    data = episodes()
    data[1]["state"][0] = np.nan
    path = write_demos(data)
    run = train_tiny(path, observe="state", episodes=range(4), skip_episodes=[1])
    assert run.policy.config.training["data"]["episodes"] == 3
    assert diffusion_policy.train(out=run.out, resume=True, progress=False).steps == 3
