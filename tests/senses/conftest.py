import numpy as np
import pytest

import diffusion_policy

LEFT, RIGHT = "go to the red block", "go to the blue block"


@pytest.fixture(scope="session")
def two_tasks():
    """From the middle, to a block on the left or to one on the right. Only the instruction says which."""
    generator, episodes = np.random.default_rng(0), []
    for text, side, count in [(LEFT, -1, 16), (RIGHT, 1, 4)]:
        for _ in range(count):
            path = np.linspace(generator.normal(0, 0.1, 2), [side, 1], 21, dtype=np.float32)
            episodes.append({"place": path[:-1], "action": np.diff(path, axis=0), "task": np.full(20, text)})
    return episodes


@pytest.fixture(scope="session")
def told_settings(sentence_model):
    small = {"mlp.width": 32, "mlp.blocks": 1, "condition.width": 32, "instruction.model": sentence_model}
    return {"batch_size": 64, "set": small, "motion": False, "progress": False, "device": "cpu", "threads": 1}


@pytest.fixture(scope="session")
def told_run(write_demos, two_tasks, told_settings, tmp_path_factory):
    data = write_demos(two_tasks)
    return diffusion_policy.train(data, out=tmp_path_factory.mktemp("run"), steps=200, **told_settings), data


def scene(hand, block):
    """A camera 1 m above a table sees two square pillars. Depth is in millimetres."""
    depth = np.full((48, 64), 1000, np.uint16)
    for (x, y), height_mm, half in [(block, 50, 3), (hand, 200, 4)]:
        row, column = round(24 + 40 * y), round(32 + 40 * x)
        depth[row - half : row + half, column - half : column + half] -= height_mm
    depth[:2] = 0
    return depth


@pytest.fixture(scope="session")
def ranged_episodes():
    generator, episodes = np.random.default_rng(0), []
    for _ in range(4):
        block = generator.uniform(-0.4, 0.4, 2)
        path = np.linspace(generator.uniform(-0.4, 0.4, 2), block, 21, dtype=np.float32)
        depth = np.stack([scene(hand, block) for hand in path[:-1]])
        options = {"depth_scale": 0.001, "crop": [(-1, -1, 0), (1, 1, 0.99)], "count": 128}
        clouds = np.stack([diffusion_policy.points_from_depth(each, (32, 32, 31.5, 23.5), **options) for each in depth])
        state = np.column_stack([np.linspace(0, 1, 20), path[:-1], np.full(20, 0.8)]).astype(np.float32)
        episodes.append({"depth": depth, "point_cloud": clouds, "state": state, "action": np.diff(path, axis=0)})
    return episodes


@pytest.fixture(scope="session")
def ranged_run(write_demos, ranged_episodes, train_tiny):
    data = write_demos(ranged_episodes)
    return train_tiny(data, preset="arm", steps=5), data
