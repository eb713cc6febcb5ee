"""Real Ray processes, on loopback."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import diffusion_policy
from diffusion_policy import UserError

TINY = ["--width", "16", "--batch-size", "64", "--round-episodes", "8", "--rollouts", "0", "--save-every-s", "0.2"]


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """Ray keeps its token in the home folder."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_worker_niceness", "0")  # On a busy machine its workers would hardly run.


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def metrics(run):
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def alive(processes):
    return [process for process in psutil.wait_procs(processes, 0)[1] if process.status() != psutil.STATUS_ZOMBIE]


def test_killing_an_actor_and_then_the_learner(state_run, tmp_path):
    run, command = tmp_path / "run", [sys.executable, "-m", "diffusion_policy", "improve"]
    words = [str(state_run.out), "--actors", "2", "--minutes", "30", "--out", str(run), *TINY]
    learner = psutil.Popen([*command, *words])
    try:
        wait_for(lambda: any(record.get("actors_heard") == 2 for record in metrics(run)))
        family = [learner, *learner.children(recursive=True)]
        listening = [
            each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"
        ]
        addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening]
        assert len(addresses) >= 3 and all(address.is_loopback for address in addresses)

        next(process for process in family if process.name().startswith("ray::Worker")).kill()
        # The first record after the death may still hold a round of the dead actor.
        wait_for(
            lambda: sum(each.get("actors_heard") == 2 and each["actors_replaced"] == 1 for each in metrics(run)) > 1
        )
        family = learner.children(recursive=True)
    finally:
        learner.kill()
        learner.wait()
    wait_for(lambda: not alive(family), 20)

    # A kill in the middle of a save leaves the metrics ahead of the checkpoint.
    before = max(diffusion_policy.load(run).config.training["updates"], metrics(run)[-1]["step"])
    learner = psutil.Popen(
        [*command, "--out", str(run), "--resume", "--actors", "1"], stderr=subprocess.PIPE, text=True
    )
    try:
        wait_for(lambda: metrics(run)[-1]["step"] > before + 50)
        family = learner.children(recursive=True)
    finally:
        learner.terminate()
        log = learner.communicate()[1]
    assert learner.returncode == 130 and "Resuming from update" in log
    steps = [record["step"] for record in metrics(run)]
    assert steps == sorted(set(steps))
    wait_for(lambda: not alive(family), 20)


TWO_NODES = """
import sys, gymnasium, numpy as np, diffusion_policy
from actors import two_nodes

class Pointer(gymnasium.Env):
    action_space = observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    def reset(self, *, seed=None, options=None):
        self.sign = 1 - 2 * (seed % 2)
        return np.float32([self.sign]), {}
    def step(self, action):
        return np.float32([self.sign]), self.sign * action[0], False, False, {}

gymnasium.register("Pointer-v0", Pointer, max_episode_steps=6)
with two_nodes() as address:
    diffusion_policy.practise(
        sys.argv[1], out="run", algo="impala", actors=2, address=address, steps=1200, width=16, batch_size=32,
        round_episodes=32, learning_rate=0.01, rollouts=64, checks=1,
    )
"""


def test_actors_on_two_nodes_feed_one_learner(aimless, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "benchmarks")}
    subprocess.run([sys.executable, "-c", TWO_NODES, aimless], cwd=tmp_path, env=environment, check=True, timeout=300)
    records = metrics(tmp_path / "run")
    assert max(record.get("nodes_heard", 0) for record in records) == 2
    assert max(record.get("policy_lag", 0) for record in records) > 0
    # How far the actors lag depends on the machine's load. The gain has been 2.4 to 4, and its standard error is 0.2.
    assert records[-1]["mean_total_reward"] - records[0]["mean_total_reward"] > 1
    with pytest.raises(UserError, match="Give --address again"):
        diffusion_policy.practise(out=tmp_path / "run", resume=True)


def test_a_cluster_that_does_not_answer(practise_tiny, aimless, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Nothing answers"):
            practise_tiny(aimless, actors=1, address=f"127.0.0.1:{closed.getsockname()[1]}", out=tmp_path / "run")
    assert practise_tiny(aimless, out=tmp_path / "run").steps == 4
