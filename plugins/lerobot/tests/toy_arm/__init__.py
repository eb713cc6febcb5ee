"""A simulated SO-101 with two cameras, as a robot and as an environment of LeRobot's."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from lerobot.envs.configs import EnvConfig
from lerobot.robots import Robot, RobotConfig
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig

JOINTS = [
    f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
]
CAMERAS, SHAPE, FPS, STEPS = ["wrist", "front"], (48, 64, 3), 30, 24


class Arm:
    """Each joint moves half way to its target in a step. It speaks in names alone."""

    def __init__(self, seed):
        angles = 15.0 * np.arange(6) + np.random.default_rng(seed).uniform(-20, 20, 6)
        self.angles = dict(zip(JOINTS, angles.tolist(), strict=True))

    def move(self, targets):
        self.angles = {name: (angle + float(targets[name])) / 2 for name, angle in self.angles.items()}

    def state(self, names=JOINTS):
        return np.array([self.angles.get(name, 0) for name in names], np.float32)

    def frames(self):
        rows, columns = np.mgrid[: SHAPE[0], : SHAPE[1]][..., None]
        phases = zip(CAMERAS, self.state().reshape(2, 3) / 10, strict=True)
        return {
            name: (128 + 120 * np.sin(rows / 3 + at) * np.cos(columns / 2 - at)).astype(np.uint8) for name, at in phases
        }


def note(file, seed, targets):
    with Path(file).open("a") as lines:
        print(json.dumps({"seed": seed} | {name: float(value) for name, value in targets.items()}), file=lines)


@RobotConfig.register_subclass("toy")
@dataclass(kw_only=True)
class ToyRobotConfig(RobotConfig):
    log: str
    observed: list[str] = field(default_factory=JOINTS.copy)
    commanded: list[str] = field(default_factory=JOINTS.copy)
    views: list[str] = field(default_factory=CAMERAS.copy)
    steps: int = STEPS


class ToyRobot(Robot):
    config_class, name, is_connected, is_calibrated = ToyRobotConfig, "toy", False, True

    def __init__(self, config):
        super().__init__(config)
        self.config, self.arm, self.steps = config, Arm(0), 0

    @property
    def observation_features(self):
        return dict.fromkeys(self.config.observed, float) | dict.fromkeys(self.config.views, SHAPE)

    @property
    def action_features(self):
        return dict.fromkeys(self.config.commanded, float)

    def connect(self, calibrate=True):
        Path(self.config.log).touch()
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass

    def get_observation(self):
        if self.steps == self.config.steps:
            raise KeyboardInterrupt  # As its user would end the run.
        joints = {name: self.arm.angles.get(name, 0.0) for name in self.config.observed}
        return joints | dict(zip(self.config.views, self.arm.frames().values(), strict=True))

    def send_action(self, action):
        note(self.config.log, 0, action)
        self.arm.move(action)
        self.steps += 1
        return action


@TeleoperatorConfig.register_subclass("toy_leader")
@dataclass(kw_only=True)
class ToyLeaderConfig(TeleoperatorConfig):
    pass


class ToyLeader(Teleoperator):
    """It swings every joint, and cannot be driven."""

    config_class, name, is_connected, is_calibrated = ToyLeaderConfig, "toy_leader", True, True
    steps = 0

    @property
    def action_features(self):
        return dict.fromkeys(JOINTS, float)

    @property
    def feedback_features(self):
        return {}

    def get_action(self):
        self.steps += 1
        return dict(zip(JOINTS, (15 * np.arange(6) + 30 * np.sin(self.steps / 4 + np.arange(6))).tolist(), strict=True))

    def do_nothing(self, *_, **__):
        pass

    connect = disconnect = calibrate = configure = send_feedback = do_nothing


class ToyEnv(gymnasium.Env):
    def __init__(self, log, observed, commanded):
        self.log, self.observed, self.commanded = log, observed, commanded
        pixels = spaces.Dict({name: spaces.Box(0, 255, SHAPE, np.uint8) for name in CAMERAS})
        self.observation_space = spaces.Dict(pixels=pixels, agent_pos=spaces.Box(-180, 180, (len(observed),)))
        self.action_space = spaces.Box(-180, 180, (len(commanded),))

    def reset(self, *, seed=None, options=None):
        self.arm, self.episode = Arm(seed), seed
        return self.observe(), {}

    def step(self, action):
        note(self.log, self.episode, targets := dict(zip(self.commanded, action, strict=True)))
        self.arm.move(targets)
        return self.observe(), 0.0, False, False, {"is_success": False}

    def observe(self):
        return {"pixels": self.arm.frames(), "agent_pos": self.arm.state(self.observed)}


gymnasium.register("toy_arm/Toy-v0", ToyEnv, max_episode_steps=STEPS)


@EnvConfig.register_subclass("toy")
@dataclass
class ToyEnvConfig(EnvConfig):
    task: str | None = "Toy-v0"
    log: str = ""
    observed: list[str] = field(default_factory=JOINTS.copy)
    commanded: list[str] = field(default_factory=JOINTS.copy)

    def sim_settings(self):
        arguments = {"log": self.log, "observed": self.observed, "commanded": self.commanded}
        names = {"state_names": self.observed, "action_names": self.commanded}
        return {
            "type": "gym",
            "task": self.task,
            "kwargs": {"gym_id": "toy_arm/Toy-v0", "gym_kwargs": arguments},
        } | names
