"""Evaluation, comparison and practice still work as version 0.1.0 documents them."""

import json
from pathlib import Path

import numpy as np
import pytest

import diffusion_policy

V1 = Path(__file__).parents[1] / "fixtures/v1"
BRIEF = ["--steps", 1, "--batch-size", 4, "--rollouts", 0, "--checks", 1, "--device", "cpu", "--threads", 1]
SHORT_PENDULUM = ["--env", "Pendulum-v1", "--env-kwargs", '{"max_episode_steps": 12}']

pytestmark = pytest.mark.usefixtures("blank_plots")


def test_eval_writes_its_files_and_compare_pairs_them(run, read_json):
    seeds = ["--episodes", 3, "--seed", 50_000, "--sim", "fast"]
    run("eval", "pusht-state-improved", *seeds, "--out", "a", "--videos", 1, "--batch-size", 2)
    late = ["--latency", 3, "--skip-stale", "--blend", 2, "--candidates", 2]
    run("eval", "pusht-state", *seeds, "--out", "b", "--videos", 0, *late, "--sampler", "euler", "--sampling-steps", 4)
    assert Path("a/report.html").is_file() and len(list(Path("a").rglob("*.mp4"))) == 1
    a, b = read_json("a/eval.json"), read_json("b/eval.json")
    assert a.keys() >= {"format_version", "score_interval", "success_interval", "mean_length", "mean_total_reward"}
    assert a["smoothness"].keys() >= {"jump", "step", "acceleration"}
    assert a["episodes"][0].keys() >= {"seed", "score", "success", "length", "total_reward"}
    assert [episode["seed"] for episode in a["episodes"]] == [50_000, 50_001, 50_002]
    assert (a["score"], a["success_rate"]) == (1, 1)
    assert a["protocol"]["after_practice"] and not b["protocol"]["after_practice"]
    assert (b["protocol"]["latency"], b["protocol"]["sampling_steps"]) == (3, 4)
    assert json.loads(run("compare", "a", "b/eval.json", "--json").out)["score"]["b"] == pytest.approx(b["score"])


def test_evaluate_starts_at_the_reporting_seeds_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = diffusion_policy.evaluate(V1 / "checkpoints/pendulum", episodes=2)
    assert [episode.seed for episode in result.episodes] == [100_000, 100_001] and not list(tmp_path.iterdir())
    assert result.score_interval[0] <= result.score <= result.score_interval[1] and str(result)
    result = diffusion_policy.evaluate("pusht-duo", 2, seed=50_000, sim="fast")
    assert result.success_rate == 1 and result.success_interval[0] == pytest.approx(0.342, abs=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--algo apex --replay rank --proposals 3 --jitter 0.1 --reward env --discount 0.9 --seed 1",
        "--algo apex-ddpg --offset 0.1 --learning-rate 5e-4 --sampler euler --sampling-steps 1",
        "--algo impala --trace 0.8 --actors 0 --minutes 5",
    ],
    ids=lambda flags: flags.split()[1],
)
def test_improve_gives_a_policy_with_the_same_observations(flags, run, metrics_of, shapes_of, chunks_of):
    start = V1 / "checkpoints/pendulum"
    run("improve", start, "--out", "b", *flags.split(), *BRIEF, *SHORT_PENDULUM, "--env-keys", "{}")
    assert metrics_of("b")[-1].keys() >= {
        *("practice_length", "practice_total_reward", "loss", "policy_lag", "decisions_per_s", "bytes_per_s"),
        *("actors_heard", "nodes_heard", "wait_share", "dropped_rounds", "actors_replaced"),
        *(("entropy", "log_ratio") if "impala" in flags else ("value",)),
    }
    assert metrics_of("b")[-1]["practice_length"] == 12
    assert shapes_of(diffusion_policy.load("b")) == {"observation": (3,)}
    assert not np.allclose(chunks_of("b"), chunks_of(start))


def test_a_recurrent_team_practises_on_two_pushers(tmp_path):
    brief = {"steps": 1, "batch_size": 4, "rollouts": 0, "checks": 1, "threads": 1}
    start = diffusion_policy.load(V1 / "checkpoints/body-state")
    done = diffusion_policy.practise(start, algo="vdn", recurrent=True, out=tmp_path / "team", **brief)
    assert done.policy.spec.agents == ("pusher_0", "pusher_1") and done.policy.spec.memory_size > 0
