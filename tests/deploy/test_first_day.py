"""The way of docs/lerobot.md on a simulated arm, through the server. The plugin's tests run it with LeRobot's loop."""

import json

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import EpisodeWriter, PolicyServer
from diffusion_policy.datasets.formats.zarr.trials import TrialSource

HOME, PARKED, STEPS, TRIALS = np.float32([-30, 20]), np.float32([-30, 0]), 24, 20


class Arm:
    """Two joints, in degrees, that move half way to their targets in a step. Only its camera shows the cube."""

    def __init__(self, seed, pose):
        random = np.random.default_rng(seed)
        self.angles, self.cube = pose + random.uniform(-2, 2, 2), random.uniform([10, -30], [40, 30])

    def observe(self):
        frame, places = np.full((32, 32, 3), 40.0), np.stack(np.mgrid[-50:50:32j, -50:50:32j], -1)
        for channel, centre in enumerate([self.cube, self.angles]):
            frame[..., channel] += 200 * np.exp(-np.square(places - centre).sum(-1) / 60)
        return {"joints": np.float32(self.angles), "front": frame.astype(np.uint8)}

    def move_to(self, target):
        self.angles = (self.angles + target) / 2

    @property
    def on_cube(self):
        return np.linalg.norm(self.angles - self.cube) < 6


def demonstrate(path):
    with EpisodeWriter(path, fps=10, source="scripted") as writer:
        for seed in range(30):
            arm = Arm(seed, HOME)
            start = arm.angles
            for share in (1 - np.cos(np.linspace(0, np.pi, STEPS - 6))) / 2, np.ones(6):
                for target in start + share[:, None] * (arm.cube - start):
                    writer.add(arm.observe() | {"action": np.float32(target)})
                    arm.move_to(target)
            writer.end_episode()


def run_trials(url):
    """Each trial's outcome, the commands that the arm got, and where it stood when the policy took over."""
    with diffusion_policy.load(url) as policy:
        controller = policy.controller()
        for seed in range(50_000, 50_000 + TRIALS):
            arm, sent, starts = Arm(seed, PARKED), [], []
            controller.reset(seed)
            while len(starts) < 2 * STEPS:
                before = arm.angles
                sent.append(controller.act(arm.observe()))
                arm.move_to(sent[-1])
                starts += [] if controller.easing else [before]
            controller.mark(arm.on_cube)
            yield arm.on_cube, np.array(sent), starts[0]
        controller.close()


def test_from_demonstrations_to_trials_a_comparison_the_viewer_and_fine_tuning(command, read_rrd, blank_plots):
    demonstrate("demos.zarr")
    trials = {}
    for name, updates in [("hasty", 3), ("patient", 300)]:
        done = command("train", "--data", "demos.zarr", "--steps", updates, "--threads", 1, "--out", f"runs/{name}")
        assert done.status == 0, done.err
        with PolicyServer(f"runs/{name}", port=0, speed=0.5, ease_in=True, record=f"trials/{name}") as server:
            trials[name] = list(run_trials(server.url))
    for _, sent, start in trials["hasty"] + trials["patient"]:
        assert np.abs(start - HOME).max() < 2.5 and np.abs(np.diff(sent[:30], axis=0)).max() < 1.1

    outcome = json.loads(command("compare", "trials/hasty", "trials/patient", "--json").out)
    successes = [number for number, (success, *_) in enumerate(trials["patient"]) if success]
    assert (outcome["a"]["trials"], outcome["b"]["trials"], outcome["b"]["successes"]) == (
        TRIALS,
        TRIALS,
        len(successes),
    )
    assert outcome["significant"] and outcome["interval"][0] > 0.2

    assert command("view", "trials/patient", "--save", "trials.rrd").status == 0
    saved = {int(name.split()[1].rstrip(":")): each for name, each in read_rrd("trials.rrd").items()}
    assert sorted(number for number, each in saved.items() if "success" in each.name) == successes
    with TrialSource("trials/patient") as source:
        np.testing.assert_allclose(saved[0].pictures("/cameras/front")[0], source.read("front", 0, 1)[0], atol=25)
    for number, (_, sent, _) in enumerate(trials["patient"]):
        assert saved[number].numbers("/joints/1/sent")[:, 0] == pytest.approx(sent[:, 1], abs=1e-4)

    diffusion_policy.mark_trial("trials/patient", False, successes.pop())
    diffusion_policy.mark_trial("trials/patient", None, successes.pop())
    done = command(
        "train", "--init", "runs/patient", "--data", "demos.zarr", "trials/patient", "--steps", 5, "--out", "runs/next"
    )
    assert done.status == 0, done.err
    learnt = diffusion_policy.load("runs/next").about["training"]["data"]
    assert (learnt["episodes"], learnt["steps"]) == (30 + len(successes), (30 + len(successes)) * STEPS)

    # The README's two lines, with no option, from where the arm is parked.
    policy, arm = diffusion_policy.load("runs/next"), Arm(0, PARKED - 40)
    assert (
        np.abs(policy.controller(seed=0).act(arm.observe()) - arm.angles) <= 2.01 * np.array(policy.spec.action.change)
    ).all()
