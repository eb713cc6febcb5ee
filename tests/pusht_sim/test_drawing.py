from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pusht_sim.drawing import Canvas, draw
from pusht_sim.geometry import GOAL_POSE

STATE = (400, 100, 150, 300, 0)


def random_states(count):
    return np.random.default_rng(0).uniform((0, 0, -150, -150, 0), (512, 512, 660, 660, 7), (count, 5)).tolist()


@pytest.mark.parametrize(
    ("x", "y", "colour"),
    [
        (50, 50, (255, 255, 255)),
        (300, 310, (144, 238, 144)),
        (5, 200, (211, 211, 211)),
        (400, 100, (78, 126, 255)),
        (413, 100, (65, 105, 225)),
        (150, 400, (143, 163, 184)),
        (150, 300, (119, 136, 153)),
    ],
)
def test_colours(x, y, colour):
    assert tuple(draw(STATE, (300, 300, 0), 512)[y, x]) == colour


@pytest.mark.parametrize("size", [96, 512])
def test_the_cross_is_red_centred_on_the_action_and_leaves_no_trace(size):
    plain = draw(STATE, GOAL_POSE, size)
    marked = draw(STATE, GOAL_POSE, size, action=(384, 192))
    assert (marked.shape, marked.dtype) == ((size, size, 3), np.uint8)
    ys, xs = np.nonzero((marked != plain).any(axis=-1))
    assert (marked[ys, xs] == (255, 0, 0)).all()
    assert (xs.mean(), ys.mean()) == pytest.approx((size * 3 / 4, size * 3 / 8), abs=0.5)
    assert np.ptp(xs) / size == pytest.approx(8 / 96, abs=0.012)
    assert np.array_equal(draw(STATE, GOAL_POSE, size), plain)
    assert np.array_equal(draw(STATE, GOAL_POSE, size, action=(1e30, 0)), plain)


def test_a_picture_does_not_depend_on_earlier_ones():
    for state in random_states(150):
        assert np.array_equal(draw(state, GOAL_POSE, 512), Canvas(GOAL_POSE).picture(state, 512))


def test_threads_can_share_a_goal():
    states = random_states(400)
    expected = [draw(state, GOAL_POSE, 96) for state in states]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda state: draw(state, GOAL_POSE, 96), states)), expected)


@pytest.mark.parametrize(
    "bad", [{"state": STATE[:4]}, {"goal_pose": (1, 2)}, {"size": 0}, {"action": (np.nan, 1)}], ids=str
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        draw(**{"state": STATE, "goal_pose": GOAL_POSE, "size": 96, **bad})
