import numpy as np
import pytest
import shapely
import torch

from diffusion_policy.tasks.pusht.body import ContactFeatures, ContactsConfig
from pusht_sim import PushTEnv
from pusht_sim.geometry import BLOCK_BOXES


def features(waypoints):
    contacts = ContactsConfig(boxes=BLOCK_BOXES, centre_of_gravity=(0, 45), effector_radius=15, reach=1)
    return ContactFeatures(contacts)(torch.zeros(2), waypoints).squeeze(0)


def test_the_touch_follows_shapelys_distance():
    points = np.random.default_rng(0).uniform(-80, 140, (2000, 2))
    distances = shapely.distance(shapely.union_all([shapely.box(*box) for box in BLOCK_BOXES]), shapely.points(points))
    touch = features(torch.tensor(points)[:, None])[:, 0].numpy()
    assert touch[distances > 0] == pytest.approx(np.tanh((15 - distances[distances > 0]) / 10), abs=1e-3)
    assert (touch[distances == 0] > np.tanh(1.49)).all()


@pytest.mark.parametrize(("start", "target"), [((40, -16), (40, -12)), ((31, 100), (27, 100)), ((-76, 9), (-72, 9))])
def test_the_push_and_the_turn_are_those_of_the_simulator(start, target):
    env, origin = PushTEnv(), np.array([200.0, 200.0])
    env.reset(options={"state": [*origin + start, *origin, 0]})
    for _ in range(5):
        x, y, angle = env.step(origin + target)[4]["block_pose"]
    moved = np.array([x - 45 * np.sin(angle), y + 45 * np.cos(angle) - 45]) - origin
    _, *push, arm = features(torch.tensor([target], dtype=torch.float32)).tolist()
    assert moved / np.linalg.norm(moved) == pytest.approx(push / np.linalg.norm(push), abs=0.05)
    assert np.sign(arm) == np.sign(angle) != 0
