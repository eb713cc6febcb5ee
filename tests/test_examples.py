import json
import re
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def test_reacher_runs_from_start_to_finish_and_its_policy_evaluates_by_command(tmp_path):
    def run(*words):
        done = subprocess.run([sys.executable, *map(str, words)], cwd=CHECKOUT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    out = tmp_path / "reacher"
    printed = run("examples/reacher.py", "--out", out, "--demonstrations", 12, "--minutes", 0.05, "--episodes", 10)
    assert float(re.search(r"Demonstrator: success ([\d.]+)%", printed)[1]) >= 90
    assert len(list(out.glob("eval/videos/*.mp4"))) == 4
    run("eval.py", out / "run", "--env", "examples.reacher:ReacherHold-v0", "--episodes", 2, "--videos", 0)
    first, again = (json.loads((out / name / "eval.json").read_text())["episodes"][1] for name in ("eval", "run/eval"))
    assert abs(first["total_reward"] - again["total_reward"]) < 0.05
