"""LeRobot's own SO-101 driver, with a stand-in for its serial port, and a policy from each of its two units."""

import sys

import numpy as np
import pytest
from lerobot.motors import MotorCalibration
from lerobot.robots.so_follower import SOFollower, SOFollowerRobotConfig
from lerobot.scripts import lerobot_rollout
from toy_arm import JOINTS

import diffusion_policy
from diffusion_policy.cli import main
from diffusion_policy.datasets.writer import write_episodes

RANGES = [(758, 3447), (813, 3184), (886, 3101), (905, 3230), (0, 4095), (2031, 3500)]


class Connected(Exception):
    """All was checked, and the robot would now be opened."""


@pytest.fixture(scope="module", params=[True, False], ids=["degrees", "normalized"])
def recording(request, tmp_path_factory):
    """An exported policy, and the `use_degrees` of its data. No joint goes near 100 in either unit."""
    folder = tmp_path_factory.mktemp("units")
    bus = SOFollower(SOFollowerRobotConfig(port="none", calibration_dir=folder, use_degrees=request.param)).bus
    bus.calibration = {
        name: MotorCalibration(motor.id, 0, 0, *ends)
        for (name, motor), ends in zip(bus.motors.items(), RANGES, strict=True)
    }
    episodes = []
    for seed in range(4):
        ticks = (2200 + 400 * np.sin(np.arange(33)[:, None] / 6 + seed + np.arange(6))).astype(int)
        read = np.float32([list(bus._normalize(dict(enumerate(row.tolist(), 1))).values()) for row in ticks])
        episodes.append({"observation.state": read[:-1], "action": read[1:]})
    write_episodes(folder / "data", episodes, attributes={"fps": 30, "names": dict.fromkeys(episodes[0], JOINTS)})
    run = diffusion_policy.train(folder / "data", out=folder / "run", steps=2, batch_size=8, progress=False)
    assert main(["export", str(run.out), "--to", "lerobot", "--out", str(folder / "arm")]) == 0
    return folder, request.param


def test_an_so101_is_connected_only_in_the_units_of_the_recording(recording, monkeypatch):
    folder, use_degrees = recording

    def connect(*_, **__):
        raise Connected

    def roll_out(*flags):
        robot = ["--robot.type=so101_follower", "--robot.port=none", f"--robot.calibration_dir={folder}"]
        words = [f"--policy.path={folder / 'arm'}", *robot, "--play_sounds=false", *flags]
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout", *words])
        lerobot_rollout.main()

    monkeypatch.setattr(SOFollower, "connect", connect)
    monkeypatch.setattr(lerobot_rollout.ProcessSignalHandler, "_register_handlers", lambda _: None)
    right, wrong = ([], ["--robot.use_degrees=false"])[:: 1 if use_degrees else -1]
    with pytest.raises(Connected):
        roll_out(*right)
    with pytest.raises(diffusion_policy.UserError, match=f"Pass --robot.use_degrees={str(use_degrees).lower()}"):
        roll_out(*wrong)
