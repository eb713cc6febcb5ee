"""The commands of docs/lerobot.md, read from the page, with the toy arm in place of an SO-101."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from lerobot.rollout.strategies import dagger
from lerobot.scripts import lerobot_rollout
from toy_arm import JOINTS, ToyRobot

import diffusion_policy
from diffusion_policy.cli import main
from diffusion_policy.datasets.formats.zarr.trials import TrialSource

PAGE = Path(__file__).parents[3] / "docs/lerobot.md"
TOYS = {
    "ROBOT": "--robot.type=toy --robot.discover_packages_path=toy_arm --robot.log=log --robot.steps=-1 "
    "--play_sounds=false --policy.units=degrees",  # It has no encoders whose ticks would show its units.
    "LEADER": "--teleop.type=toy_leader --strategy.smooth_handover=false",
}
CORRECTION_STEPS = 30


def commands():
    """Each command as its words, after the shell's arrays have been filled in."""
    guide = PAGE.read_text().partition("## An SO-101")[2].partition("## The plugin")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).replace("\\\n", "")
    arrays = {"RUN": re.search(r"^RUN=\((.*)\)$", script, re.MULTILINE)[1], **TOYS}
    for name, words in arrays.items():
        script = script.replace(f'"${{{name}[@]}}"', words)
    return [
        shlex.split(line) for line in script.splitlines() if line.startswith(("diffusion-policy", "lerobot-rollout"))
    ]


@contextmanager
def terminal(words):
    """Yields a function that types a line, and returns the first line of output that has `awaited` in it."""
    paths = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    options = {"env": os.environ | {"PYTHONPATH": paths}, "text": True, "stderr": subprocess.STDOUT}
    program = Path(sys.executable).with_name(words[0])
    with subprocess.Popen([program, *words[1:]], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as process:

        def typed(line, awaited):
            print(line, file=process.stdin, flush=True)
            seen = []
            for each in process.stdout:
                if awaited in each:
                    return each
                seen.append(each)
            assert not awaited.strip("\0"), "".join(seen)

        try:
            yield typed
        finally:
            process.terminate()


def keep_score(serve, roll_out, marks):
    with terminal([*serve, "--port", "0"]) as server:
        url = re.search(r"ws://[\d.]+:\d+", server("", "Serving"))[0]
        words = [word.replace("ws://127.0.0.1:8000", url).replace("--duration=30", "--duration=4") for word in roll_out]
        with terminal(words) as robot:
            robot("", "will NOT move")
            for number, mark in enumerate(marks):
                robot("/start", "/start to run again")
                robot("/reset", "Robot reset")
                assert server(mark, "Trial").startswith(f"Trial {number}:")
            robot("/stop", "\0")  # Until it has ended.


def test_the_pages_commands_go_all_the_way(recorded, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lerobot_rollout.ProcessSignalHandler, "_register_handlers", lambda _: None)
    Path("demos").mkdir()
    Path("demos/cube").symlink_to(recorded)
    inspect, train, judge, export, first_run, view, serve, trials, correct, tune, serve_next, next_trials, compare = (
        commands()
    )

    def run(words, *more):
        if words[0] == "diffusion-policy":
            assert main([*words[1:], *more]) == 0
        else:
            monkeypatch.setattr(sys, "argv", [*words, *more])
            lerobot_rollout.main()

    for words in (inspect, [*train, "--steps", "30"], judge, export):
        run(words)
    run(first_run, "--robot.steps=400", "--return_to_initial_position=false")
    run(view, "--save", "first.rrd")
    sent = np.array([[json.loads(line)[name] for name in JOINTS] for line in Path("log").read_text().splitlines()])
    change = np.array(diffusion_policy.load("runs/cube").spec.action.change)
    assert (np.abs(np.diff(sent, axis=0)) < 0.25 * 2.01 * change).all() and Path("first.rrd").stat().st_size

    keep_score(serve, trials, "sf")

    # The keys that a person would press, by the count of the robot's observations.
    keys = {
        5: "space",
        7: "tab",
        7 + CORRECTION_STEPS: "tab",
        40: "space",
        50: "space",
        52: "tab",
        52 + CORRECTION_STEPS: "tab",
    }
    listeners, count, observe = [], iter(range(10_000)), ToyRobot.get_observation
    monkeypatch.setattr(dagger, "create_key_listener", lambda press, **_: listeners.append(press))

    def observe_and_press(robot):
        if listeners and (key := keys.get(next(count))):
            listeners[0](key)
        return observe(robot)

    monkeypatch.setattr(ToyRobot, "get_observation", observe_and_press)
    run(correct, "--dataset.num_episodes=2", "--policy.record=trials/corrected", "--dataset.single_task=wave")
    run(tune, "--steps", "5")
    assert diffusion_policy.load("runs/cube-2").about["training"]["data"]["episodes"] == 4 + 2 + 1

    keep_score(serve_next, next_trials, "s")
    capsys.readouterr()
    run(compare)
    out = capsys.readouterr().out
    assert "1 of 2 trials succeeded" in out and "1 of 1 trials succeeded" in out and "more trials" in out

    with TrialSource("trials/first") as first, TrialSource("trials/corrected") as corrected:
        assert first.read_all("trial/easing")[[0, -1], 0].tolist() == [1, 0] and first.steps == 100
        eased = np.split(corrected.read_all("trial/easing"), corrected.episode_ends[:-1])
        assert [each.any() for each in eased] == [True, False]  # Not after a takeover.
