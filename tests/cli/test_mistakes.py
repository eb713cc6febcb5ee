import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

ROWS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
SPOILT = np.where(np.arange(40)[:, None] == 17, np.nan, ROWS)


@pytest.fixture
def refused(command, tmp_path, files_in):
    """Checks for status 2, one message that matches `cause`, and no change on disk."""

    def refused(cause, *words):
        before = files_in(tmp_path), set(tmp_path.iterdir())
        done = command(*words)
        assert (done.status, done.out) == (2, "")
        assert done.err.count("error: ") == 1 and "Traceback" not in done.err
        assert re.match(f"error: .*({cause})", done.err.splitlines()[-1]), done.err
        assert (files_in(tmp_path), set(tmp_path.iterdir())) == before

    return refused


@pytest.mark.parametrize(
    ("columns", "ends", "cause"),
    [
        ({"x": ROWS}, [20, 40], "'action'"),
        ({"action": ROWS}, [20, 40], "to observe"),
        ({"x": ROWS, "action": ROWS}, None, "episode_ends"),
        ({"x": ROWS[:39], "action": ROWS}, [20, 40], "39"),
        ({"x": ROWS, "action": ROWS}, [30, 20, 40], "episode_ends"),
        ({"x": ROWS, "action": ROWS}, [20, 50], "50"),
        ({"x": ROWS, "action": SPOILT}, [20, 40], "action.*NaN"),
        ({"x": SPOILT, "action": ROWS}, [20, 40], "x.*NaN"),
        ({"x": ROWS[:0], "action": ROWS[:0]}, [], "empty|no episodes"),
        ({"x": ROWS[:4], "action": ROWS[:4]}, [2, 4], "longer episodes"),
    ],
)
def test_bad_data(refused, tiny_flags, columns, ends, cause):
    root = zarr.create_group("demos.zarr")
    for key, values in columns.items():
        root.create_array(f"data/{key}", data=values, chunks=(8, 3))
    if ends is not None:
        root.create_array("meta/episode_ends", data=np.array(ends, np.int64), chunks=(8,))
    refused(cause, "train", "--data", "demos.zarr", "--steps", 1, "--out", "run", *tiny_flags)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit", "no command 'fit'"),
        ("train --data missing.zarr", "missing.zarr"),
        ("train --resume", "--out"),
        ("train --resume --out missing", "no run to resume"),
        ("train --preset fats", "no preset 'fats'.*fast"),
        ("eval missing", "missing does not exist.*pusht-image"),
        ("eval .", "no checkpoint"),
        ("record --policy missing --out new.zarr", "missing does not exist"),
    ],
)
def test_things_that_do_not_exist(refused, words, cause):
    refused(cause, *words.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 0", "steps is 0"),
        ("--minutes -1", "minutes is -1"),
        ("--seed -1", "seed is -1"),
        ("--pred-horizon 4 --action-horizon 4", "1 to 3"),
        ("--set denoiser.layers=4", "no setting 'denoiser.layers' in this policy"),
        ("--encoder eyes", "no 'eyes' among the encoders"),
        ("--encoder body", "no 'body' among the encoders. Use one of hand, compact"),
        ("--init=", "name is empty"),
        ("--skip-episodes 1 --skip-episodes 2", "given twice"),
        ("--objective flow --sampler ddim", "does not suit"),
        ("--device abacus", "no device 'abacus'"),
        ("--env cartpole", "no environment 'cartpole'"),
        ('--env none --env-kwargs {"legacy":true}', "need an environment"),
    ],
)
def test_bad_training_flags(refused, tiny_zarr, flags, cause):
    refused(cause, "train", "--data", tiny_zarr, "--steps", 1, *flags.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--set denoiser.widths=[12]", "multiple of 8"),
        ("--no-body-frame --set encoder.features=[]", "no setting 'encoder.features'"),
        ('--env-kwargs {"gravity":1}', "no option 'gravity'"),
        ('--env-kwargs {"goal_pose":[1,2]}', "goal_pose"),
    ],
)
def test_bad_training_flags_for_push_t(refused, pusht_zarr, flags, cause):
    refused(cause, "train", "--data", pusht_zarr, "--steps", 1, "--rollouts", 0, *flags.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--episodes 0", "episodes is 0"),
        ("--seed -1", "seed is -1"),
        ("--videos -1", "videos is -1"),
        ("--sampling-steps 0", "sampling_steps is 0"),
        ("--env cartpole", "no environment 'cartpole'"),
    ],
)
def test_bad_evaluation_flags(refused, state_run, flags, cause):
    refused(cause, "eval", state_run.out, "--out", "scores", *flags.split())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --stpes 3", "--stpes"),
        ("train --steps many", "many"),
        ("train --env-kwargs [1]", "JSON"),
        ("eval", "POLICY"),
    ],
)
def test_words_that_do_not_parse(command, words, cause):
    done = command(*words.split())
    assert done.status == 2 and cause in done.err and "Traceback" not in done.err


def test_recording_keeps_off_the_seeds_that_are_scored(refused, state_run):
    refused(
        "seed is 49999", "record", "--policy", state_run.out, "--out", "new.zarr", "--seed", 49_999, "--episodes", 2
    )


def test_a_policy_for_another_task(refused, train_tiny, write_demos):
    run = train_tiny(write_demos([{"x": ROWS, "action": ROWS}]), steps=1)
    refused("no environment", "eval", run.out, "--out", "scores")
    refused("Push-T takes 2", "eval", run.out, "--out", "scores", "--env", "pusht")


@pytest.mark.parametrize("fraction", [0, 0.5, 0.999])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("checkpoint/model.safetensors", "eval run"),
        ("checkpoint/config.json", "eval run"),
        ("checkpoint/resume.safetensors", "train --resume --out run"),
        ("settings.json", "train --resume --out run"),
    ],
)
def test_a_truncated_file(refused, default_run, name, words, fraction):
    path = Path(shutil.copytree(default_run.out, "run"), name)
    content = path.read_bytes().rstrip()
    path.write_bytes(content[: int(fraction * len(content))])
    refused(f"{path.name} is truncated", *words.split())


@pytest.mark.parametrize(
    ("out", "cause"), [("used", "not empty"), ("used/notes", "as a file"), ("used/notes/x", "Cannot create")]
)
def test_a_used_output_path(refused, state_run, default_flags, out, cause):
    Path("used").mkdir()
    Path("used/notes").write_text("keep")
    train = ["train", "--steps", 1, "--out", out, *default_flags]
    refused(cause, *train)
    refused(cause, *train, "--resume")
    refused(cause, "eval", state_run.out, "--episodes", 1, "--out", out)
    refused("already exists|Cannot write", "record", "--policy", state_run.out, "--episodes", 1, "--out", out)


def test_training_again_into_a_run_suggests_resuming(refused, default_run, tiny_zarr):
    shutil.copytree(default_run.out, "run")
    refused("--resume", "train", "--data", tiny_zarr, "--steps", 1, "--out", "run")
