import json
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import zarr

import diffusion_policy
from diffusion_policy.datasets.download import digest
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.terminal import progress_bar
from pusht_sim import PushTEnv

CHECKOUT = Path(__file__).parents[2]

HELP = """
import contextlib, runpy, sys
import diffusion_policy, pusht_sim
from diffusion_policy import Controller, Policy, Spec
from diffusion_policy.cli import COMMANDS, main

for words in [[], ["--version"], *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main(words)
for script in sys.argv[1:]:
    sys.argv[1:] = ["--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_path(script, run_name="__main__")
assert "torch" not in sys.modules
"""


def test_importing_and_asking_for_help_need_no_torch(tmp_path):
    words = [sys.executable, "-c", HELP, CHECKOUT / "train.py", CHECKOUT / "eval.py"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    assert [done.stdout.count(f"diffusion-policy {name} [-h]") for name in ("train", "eval", "record")] == [2, 2, 1]


def test_every_public_name_resolves():
    assert [getattr(diffusion_policy, name).__name__ for name in diffusion_policy.__all__] == diffusion_policy.__all__


def test_train_then_eval_with_default_folders(command, pusht_zarr, tiny_unet_flags, short_episodes):
    flags = ["--preset=state", "--steps=2", "--no-symmetry", "--env-kwargs", '{"legacy": false}', *tiny_unet_flags]
    done = command("train", "--data", pusht_zarr, *flags)
    assert done.status == 0 and "Recognised Push-T" in done.err
    run = Path("runs/state")
    assert f"diffusion-policy eval {run}" in done.out
    settings = json.loads((run / "settings.json").read_text())
    expected = {"steps": 2, "minutes": None, "symmetry": False, "batch_size": 4, "env_kwargs": {"legacy": False}}
    assert settings.items() >= expected.items()

    for folder, videos in [(run / "eval", 1), (run / "eval-2", 0)]:
        done = command("eval", run, "--episodes", 2, "--seed", 50_000, "--videos", videos)
        assert done.status == 0
        assert f"score {json.loads((folder / 'eval.json').read_text())['score']:.3f} (95%" in done.out
        assert len(list(folder.glob("videos/*.mp4"))) == done.out.count(str(folder / "videos")) == videos


def test_progress_in_a_log_gives_the_time_left(monkeypatch, capsys):
    clock = count(0, 60)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr("diffusion_policy.terminal.time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress_bar("Training", 10) as update:
        update(4, "resumed")
        update(6, "score 0.5")
    out, err = capsys.readouterr()
    assert (out, err.splitlines()[-1].split()) == ("", ["Training", "60%", "ETA", "0:02:00", "score", "0.5"])


def test_recorded_rollouts_are_labelled_replay_and_train(command, state_run, train_tiny, short_episodes):
    words = ["record", "--policy", state_run.out, "--out", "rollouts.zarr", "--episodes", 2, "--seed", 7]
    assert command(*words, "--env-kwargs", '{"goal_pose": [200, 200, 0]}').status == 0
    root = zarr.open_group("rollouts.zarr", mode="r")
    assert (root.attrs["source"], root.attrs["first_seed"]) == ("policy rollouts", 7)
    assert root["meta/episode_ends"][:].tolist() == [short_episodes, 2 * short_episodes]
    env = PushTEnv(legacy=True, render_action=False, goal_pose=(200, 200, 0))
    env.reset(seed=8)
    for frame, state, action in zip(
        *(root[f"data/{key}"][short_episodes:] for key in ("img", "state", "action")), strict=True
    ):
        np.testing.assert_allclose(state, env.state, atol=1e-3)
        np.testing.assert_array_equal(frame, env.render())
        env.step(action)
    config = train_tiny("rollouts.zarr", preset="fast", steps=1).policy.config
    assert config.environment.kwargs == {"goal_pose": [200, 200, 0]}
    assert config.training["data"]["source"] == "policy rollouts"


def test_recording_only_successes_keeps_them_or_writes_nothing(command, state_run, monkeypatch):
    monkeypatch.setattr("diffusion_policy.tasks.pusht.task.PushT.max_steps", 2)
    # The goal is where one episode's block starts, far from its pusher.
    starts = [PushTEnv(legacy=True).reset(seed=seed)[0] for seed in range(1, 20)]
    start = max(starts, key=lambda state: np.linalg.norm(state[:2] - state[2:4]))
    options = json.dumps({"goal_pose": start[2:].tolist()})
    words = ["record", "--policy", state_run.out, "--seed", 0, "--only-successes", "--env-kwargs", options]
    done = command(*words, "--episodes", 2, "--out", "two.zarr")
    assert done.status == 2 and "Only 1 of" in done.err and not list(Path().iterdir())
    assert command(*words, "--episodes", 1, "--out", "one.zarr").status == 0
    np.testing.assert_allclose(zarr.open_group("one.zarr", mode="r")["data/state"][:], [start], atol=1e-3)


@pytest.fixture
def served(write_demos, pusht_episodes, monkeypatch, tmp_path):
    """A small dataset behind the name pusht-human, on a loopback server. Yields its path and the requests for it."""
    path, requests = write_demos(pusht_episodes[:2], "pusht.zip"), []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=path.parent)) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("DIFFUSION_POLICY_PUSHT_URL", f"http://127.0.0.1:{server.server_port}/pusht.zip")
        monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path / "cache"))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield path, requests
        server.shutdown()
        thread.join()


def test_the_human_demonstrations_are_downloaded_once(command, served, tiny_unet_flags, monkeypatch):
    path, requests = served
    with open_source(path) as source:
        monkeypatch.setattr("diffusion_policy.tasks.pusht.HUMAN_DIGEST", digest(source, ("action", "state", "img")))
    runs = [
        command("train", "--data", "pusht-human", "--preset", "state", "--steps", 1, *tiny_unet_flags) for _ in range(2)
    ]
    assert [(done.status, "Downloading" in done.err) for done in runs] == [(0, True), (0, False)]
    assert requests == ["/pusht.zip"]
    assert diffusion_policy.load("runs/state-2").config.training["data"]["name"] == "pusht-human"


@pytest.mark.usefixtures("served")
def test_other_arrays_do_not_pass_for_the_human_demonstrations(command, tiny_unet_flags, tmp_path, files_in):
    done = command("train", "--data", "pusht-human", "--steps", 1, *tiny_unet_flags)
    assert done.status == 2 and "not those of the published demonstrations" in done.err
    assert not files_in(tmp_path)


def test_the_next_command_skips_the_episodes_that_training_did(command, default_flags, blank_plots):
    flags = ["--steps", 1, "--skip-episodes", "3,7", *default_flags]
    assert command("train", *flags).out.endswith("--skip-episodes 3,7\n")
