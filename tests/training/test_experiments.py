"""Naming the held-out episodes, keeping them through fine-tuning, weighing datasets, and keeping checkpoints."""

import json
import logging

import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy import UserError, evaluate_on_data
from diffusion_policy.rl.imitation_data import load_demonstrations
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.setup import prepare
from diffusion_policy.training.split import BatchOrder

CPU = torch.device("cpu")


def episodes(count, seed):
    states = np.random.default_rng(seed).normal(size=(count, 24, 2)).cumsum(1).astype(np.float32)
    return [{"state": each, "action": each + 1} for each in states]


def unseen(policy, *data):
    result = evaluate_on_data(policy, data, windows=32, progress=False)
    return [each.episode for each in result.by_episode] if result.held_out else []


@pytest.fixture(scope="module")
def monday(write_demos):
    return write_demos(episodes(12, 0), "monday.zarr")


@pytest.fixture(scope="module")
def tuesday(write_demos):
    return write_demos(episodes(4, 1), "tuesday.zarr")


@pytest.fixture(scope="module")
def first(train_tiny, monday):
    return train_tiny(monday, holdout_episodes=[3, 7])


def test_named_episodes_are_the_ones_held_out(first, train_tiny, monday, tuesday, command):
    assert unseen(first.policy, monday) == [3, 7]
    run = train_tiny([monday, tuesday], skip_episodes="0-1", holdout_episodes="2,13")
    assert unseen(run.policy, tuesday) == [1] and unseen(run.policy, monday) == [0, 1, 2]
    for named, cause in [("12", "names episode 12"), ("0-11", "leaves no episode"), ("x", "Cannot read 'x'")]:
        done = command("train", "--data", monday, "--holdout-episodes", named, "--steps", 1, "--out", "a")
        assert done.status == 2 and cause in done.err


def test_fine_tuning_keeps_them_held_out_and_forgetting_is_measured(
    first, train_tiny, monday, tuesday, command, caplog
):
    alone = train_tiny(tuesday, init=first.out, holdout=0)
    with caplog.at_level(logging.INFO, "diffusion_policy"):
        both = train_tiny([tuesday, monday], init=alone.out)
    assert unseen(both.policy, monday) == [3, 7] and "held out 7,11 too" in caplog.text
    practice = load_demonstrations(both.policy, (str(tuesday), str(monday)), CPU).data
    assert practice.trained_on == both.policy.config.trained_on
    for name, run in {"before": first, "after": both}.items():
        assert command("eval", run.out, "--data", monday, "--windows", 8, "--out", name).status == 0
    assert json.loads(command("compare", "before", "after", "--json").out)["episodes"] == 2


def test_a_fraction_of_the_new_episodes_joins_them_and_resuming_keeps_the_split(first, train_tiny, monday, tuesday):
    run = train_tiny([monday, tuesday], init=first.out, holdout=0.25, max_episodes=12)
    assert len(run.policy.config.held_out) == 3 and set(first.policy.config.held_out) < set(run.policy.config.held_out)
    stored = json.loads((run.out / "settings.json").read_text())
    settings = {
        name: stored[name] for name in stored.keys() - {"format_version", "command", "data_fingerprint", "given"}
    }
    resumed = prepare(settings, ProcessGroup(CPU), run.out / "checkpoint")[0].data
    assert sorted(resumed.held_out_hashes) == list(run.policy.config.held_out)


def test_training_on_them_has_to_be_asked_for_and_is_warned_of(first, train_tiny, monday, caplog):
    run = train_tiny(monday, init=first.out, holdout=0)
    assert unseen(run.policy, monday) == [] and "held out of episodes 3,7" in caplog.text
    with pytest.raises(UserError, match="add --holdout 0"):
        train_tiny(monday, init=first.out, episodes="3,7")


def test_a_policy_that_does_not_record_them_gets_the_flag_to_add(train_tiny, monday, tuesday, caplog):
    file = train_tiny(monday, holdout_episodes="5,11").out / "checkpoint/config.json"
    file.write_text(json.dumps({key: each for key, each in json.loads(file.read_text()).items() if key != "held_out"}))
    train_tiny([monday, tuesday], init=file.parent)
    assert "add --holdout-episodes 5,11." in caplog.text


@pytest.mark.parametrize(("weights", "fraction"), [((), 0.25), ((1, 1), 0.5), ((1, 9), 0.9)])
def test_each_dataset_gets_its_fraction_of_the_batches(monday, tuesday, weights, fraction):
    given = {"data": [str(monday), str(tuesday)], "data_weights": weights, "holdout": 0, "trim_idle": False}
    learner = prepare(given, ProcessGroup(CPU))[0]
    rows = torch.cat([learner.data.training[learner._windows(step), 0] for step in range(10)])
    assert (rows >= 12 * 24).float().mean() == pytest.approx(fraction, abs=0.01)


def test_a_fraction_of_under_one_window_a_pass_is_still_drawn():
    order = BatchOrder(10, 10, 0, groups=np.arange(10) // 9, fractions=np.array([0.97, 0.03]))
    assert np.mean([(order(step) == 9).sum() for step in range(400)]) == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize(
    ("words", "cause"), [([1], "1 --data-weights for 2"), ([1, 0], "> 0"), ([1, 1, "--prioritized"], "Leave one out")]
)
def test_bad_weights_are_refused(command, monday, tuesday, words, cause):
    done = command("train", "--data", monday, tuesday, "--steps", 1, "--data-weights", *words)
    assert done.status == 2 and cause in done.err


def test_several_datasets_are_evaluated_together_and_apart(first, monday, tuesday, command, tmp_path, blank_plots):
    done = command("eval", first.out, "--data", monday, tuesday, "--out", "both")
    listed = json.loads((tmp_path / "both/eval.json").read_text())["by_dataset"]
    assert [(each["name"], each["episodes"]) for each in listed] == [("monday.zarr", 2), ("tuesday.zarr", 4)]
    assert listed[0]["error"] == pytest.approx(evaluate_on_data(first.policy, monday, progress=False).error, rel=1e-4)
    assert "In tuesday.zarr: " in done.out and "on 4 episodes" in (tmp_path / "both/report.html").read_text()


def test_a_checkpoint_is_kept_at_each_check(monday, tmp_path):
    settings = {"steps": 8, "batch_size": 4, "holdout_episodes": "0", "progress": False}
    run = diffusion_policy.train(monday, keep_checkpoints=True, out=tmp_path, **settings)
    kept = {int(each.name): diffusion_policy.load(each) for each in (tmp_path / "checkpoints").iterdir()}
    assert sorted(kept) == [each["step"] for each in run.metrics if "action_error" in each] == [2, 4, 6, 8]
    assert kept[4].config.training["updates"] == 4
    early, last, final = (each.network.denoiser.state_dict() for each in (kept[2], kept[8], run.policy))
    assert all(torch.equal(last[key], final[key]) for key in final)
    assert not all(torch.equal(early[key], final[key]) for key in final)
