import os
import subprocess
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # Read when huggingface_hub is first imported.

import numpy as np
import pytest
from lerobot.datasets import LeRobotDataset
from toy_arm import CAMERAS, FPS, JOINTS, SHAPE, Arm


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DIFFUSION_POLICY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """Four episodes that LeRobot wrote."""
    root, joints = tmp_path_factory.mktemp("data") / "toy", {"dtype": "float32", "shape": (6,), "names": JOINTS}
    camera = {"dtype": "image", "shape": SHAPE, "names": ["height", "width", "channels"]}
    features = {"action": joints, "observation.state": joints} | {f"observation.images.{n}": camera for n in CAMERAS}
    dataset = LeRobotDataset.create("someone/toy", FPS, features, root, use_videos=False)
    for seed in range(4):
        arm = Arm(seed)
        for step in range(24):
            action = (15 * np.arange(6) + 40 * np.sin(step / 4 + seed + np.arange(6))).astype(np.float32)
            frames = {f"observation.images.{name}": frame for name, frame in arm.frames().items()}
            dataset.add_frame({"action": action, "observation.state": arm.state(), "task": "wave", **frames})
            arm.move(dict(zip(JOINTS, action, strict=True)))
        dataset.save_episode()
    dataset.finalize()
    return root


@pytest.fixture(scope="session")
def run_program(tmp_path_factory):
    """Runs one of this environment's programs, where it can import the toy arm."""
    folder = tmp_path_factory.mktemp("programs")

    def run_program(name, *words, path=Path(__file__).parent, stdin=subprocess.DEVNULL):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(path), *filter(None, [os.environ.get("PYTHONPATH")])]),
            "HF_HOME": str(folder),
        }
        command = [Path(sys.executable).with_name(name), *map(str, words)]
        return subprocess.run(
            command, cwd=folder, env=environment, stdin=stdin, capture_output=True, text=True, check=False
        )

    return run_program
