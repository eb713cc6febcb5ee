"""`record` in a real window on a virtual screen, driven by real X events."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from diffusion_policy import open_data
from pusht_sim import PushTEnv

DESKTOP = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
HEADLESS = {name: value for name, value in os.environ.items() if name not in DESKTOP}
RECORD = [sys.executable, "-m", "diffusion_policy", "record"]


@pytest.fixture(scope="module")
def screen():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    words = ["Xvfb", "-displayfd", "1", "-noreset", "-nolisten", "tcp", "-screen", "0", "800x800x24"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        # In a UTF-8 locale SDL encodes the title in a way that xdotool cannot search.
        yield HEADLESS | {"DISPLAY": f":{server.stdout.readline().strip()}", "SDL_VIDEODRIVER": "x11", "LC_ALL": "C"}
        server.terminate()


class Sitting:
    def __init__(self, screen, *flags):
        self.screen = screen
        self.xdotool("mousemove", 799, 799)
        self.process = subprocess.Popen([*RECORD, *map(str, flags)], env=screen, stdout=subprocess.PIPE, text=True)

    def xdotool(self, *words):
        return subprocess.run(["xdotool", *map(str, words)], env=self.screen, capture_output=True, text=True).stdout

    def wait_for(self, hint):
        deadline = time.monotonic() + 60
        while not (found := self.xdotool("search", "--onlyvisible", "--name", f"Push-T: {hint}").split()):
            assert time.monotonic() < deadline and self.process.poll() is None, hint
            time.sleep(0.05)
        self.window = found[0]

    def move(self, point):
        self.xdotool("mousemove", "--window", self.window, *np.round(point).astype(int))

    def press(self, key):
        self.xdotool("windowfocus", self.window, "key", key)

    def push(self, seed, towards=None):
        start = PushTEnv(legacy=True).reset(seed=seed)[0]
        self.wait_for("Move the cursor")
        self.move(start[:2])
        self.wait_for("Recording")
        for point in np.linspace(start[:2], start[2:4] if towards is None else towards, 12):
            self.move(point)
            time.sleep(0.1)
        return start


@pytest.fixture
def sit(screen):
    sittings = []
    yield lambda *flags: sittings.append(Sitting(screen, *flags)) or sittings[-1]
    for sitting in sittings:
        sitting.process.kill()
        sitting.process.communicate()


def test_mouse_episodes_survive_retry_pause_and_a_kill_and_then_train(sit, tmp_path, command, train_tiny):
    out = tmp_path / "mine.zarr"
    sitting = sit("--out", out, "--seed", 3)
    sitting.push(3, towards=(500, 10))
    sitting.press("r")
    first = sitting.push(3)
    sitting.press("space")
    sitting.wait_for("Paused")
    sitting.move((7, 7))
    time.sleep(0.4)
    sitting.press("Return")
    sitting.push(4)
    sitting.process.kill()
    sitting.process.wait()

    sitting = sit("--out", out, "--seed", 3)
    second = sitting.push(4)
    sitting.press("Return")
    sitting.push(5)
    sitting.press("q")
    assert sitting.process.wait(30) == 0 and "holds 2" in sitting.process.stdout.read()

    with open_data(out) as source:
        states, actions, (end, _) = source.read_all("state"), source.read_all("action"), source.episode_ends
        frame = source.read("img", end - 1, end)[0]
    np.testing.assert_allclose(states[[0, end]], [first, second], atol=1e-3)
    assert np.abs(actions[end - 1] - first[2:4]).max() < 40  # The second attempt, and nothing from the pause.
    env = PushTEnv(legacy=True, render_action=False)
    env.reset(seed=3)
    replayed = [env.step(action)[0] for action in actions[: end - 1]]
    np.testing.assert_allclose(replayed, states[1:end], atol=1e-3)
    assert np.abs(states[end - 1, 2:4] - first[2:4]).max() > 1
    assert np.abs(env.render() - frame.astype(float)).mean() < 0.05

    summary = json.loads(command("inspect", out, "--json").out)
    assert (summary["episodes"], summary["source"]) == (2, "mouse")
    assert train_tiny(out, preset="fast").policy.config.environment.id == "pusht"


def test_an_episode_that_reaches_the_goal_is_kept_without_a_key(sit, tmp_path):
    start = PushTEnv(legacy=True).reset(seed=3)[0]
    goal = json.dumps({"goal_pose": start[2:].tolist()})
    sitting = sit("--out", tmp_path / "a", "--seed", 3, "--episodes", 1, "--env-kwargs", goal)
    sitting.wait_for("Move the cursor")
    sitting.move(start[:2])
    assert sitting.process.wait(30) == 0
    with open_data(tmp_path / "a") as source:
        assert source.episode_ends.tolist() == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_without_a_display_it_says_so(tmp_path):
    done = subprocess.run(RECORD, cwd=tmp_path, env=HEADLESS, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "error: There is no display" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_mouse_takes_over_from_a_policy_and_hands_back(sit, tmp_path, state_run):
    out = tmp_path / "corrected.zarr"
    sitting = sit("--out", out, "--policy", state_run.out, "--take-over", "--episodes", 1)
    sitting.wait_for("The policy plays")
    time.sleep(0.2)
    sitting.move((2, 2))
    sitting.xdotool("mousedown", 1)
    sitting.wait_for("Move the cursor")
    # A policy of six updates leaves the pusher near its start.
    start = PushTEnv(legacy=True).reset(seed=1000)[0][:2]
    for shift in sorted(np.ndindex(9, 9), key=lambda each: np.hypot(*np.subtract(each, 4))):
        sitting.move(grabbed := np.round(start + 35 * np.subtract(shift, 4)).clip(0, 511))
        time.sleep(0.25)
        if sitting.xdotool("search", "--onlyvisible", "--name", "Push-T: Recording"):
            break
    sitting.xdotool("mouseup", 1)
    sitting.wait_for("The policy plays")
    sitting.press("Return")
    assert sitting.process.wait(30) == 0
    with open_data(out) as source:
        marks, actions = source.read_all("intervention")[:, 0] > 0, source.read_all("action")
    assert np.count_nonzero(np.diff(marks)) == 2 and not marks[0]
    assert np.abs(actions[marks][-1] - grabbed).max() < 1
