"""Frames of another size than the recorded one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from diffusion_policy import Feature, Spec, points_from_depth
from diffusion_policy.errors import ObservationError
from diffusion_policy.runtime.frame_sizes import resized
from diffusion_policy.runtime.observations import conform
from diffusion_policy.spec import same_aspect_ratio


def scene(height, width):
    """The same smooth picture at any size."""
    y, x = np.meshgrid(*((np.arange(side) + 0.5) / side for side in (height, width)), indexing="ij")
    return np.rint(128 + 100 * np.stack([np.sin(7 * x), np.cos(5 * y), np.sin(4 * (x + y))], -1)).astype(np.uint8)


def seen(value, shape=(48, 64, 3)):
    feature = Feature("image" if len(shape) == 3 else "depth", shape)
    return conform(Spec(observations={"cam": feature}, action=Feature("vector", (1,))), {"cam": value}, history=False)[
        "cam"
    ]


def padded(picture, side):
    square, top, left = np.zeros((side, side, 3), np.uint8), *((side - each) // 2 for each in picture.shape[:2])
    square[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return square


@pytest.mark.parametrize("size", [(24, 32), (7, 9), (45, 60), (96, 128), (131, 175)])
def test_resizing_agrees_with_pillow(size):
    frame = np.random.default_rng(0).integers(64, 192, (48, 64, 3), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BICUBIC))
    assert_allclose(resized(frame[None], size)[0].astype(int), expected, atol=1)


@pytest.mark.parametrize("size", [(24, 32), (60, 80), (480, 640)])
def test_any_size_in_any_form_gives_the_recorded_picture(size):
    for frame in (scene(*size), scene(*size).transpose(2, 0, 1) / 255):
        assert seen(frame).dtype == np.uint8
        assert_allclose(seen(frame)[1:-1, 1:-1].astype(int), scene(48, 64)[1:-1, 1:-1], atol=2)


def test_the_modes_of_real_cameras_are_told_apart():
    wide, usual = [(240, 424), (360, 640), (480, 848), (480, 854), (1080, 1920)], [(96, 128), (480, 640), (600, 800)]
    groups = [wide, usual, [(640, 480)], [(400, 640), (800, 1280)], [(1024, 1280)], [(84, 84), (224, 224)]]
    sizes = [(number, size) for number, group in enumerate(groups) for size in group]
    assert all(same_aspect_ratio(one, two) == (first == second) for first, one in sizes for second, two in sizes)


@pytest.mark.parametrize(
    ("recorded", "inner"), [((48, 64), (168, 224)), ((64, 48), (224, 168)), ((36, 64), (125, 224))]
)
def test_a_padded_square_gives_its_picture(recorded, inner):
    found = seen(padded(scene(*inner), 224), (*recorded, 3))
    assert_allclose(found.astype(int), scene(*recorded), atol=3)


def test_a_scene_that_is_black_along_an_edge_keeps_its_place():
    picture = scene(48, 64)
    picture[:9] = 0
    assert_array_equal(seen(padded(picture, 64)), picture)


@pytest.mark.parametrize(
    "frame",
    [scene(36, 64), scene(64, 48), scene(224, 224), padded(scene(126, 224), 224), np.zeros((224, 224, 3), np.uint8)],
    ids=["wide", "turned", "cropped to a square", "a wide camera, padded", "black"],
)
def test_other_proportions_are_refused_with_both_shapes(frame):
    with pytest.raises(ObservationError, match=rf"\({len(frame)}, {frame.shape[1]}, 3\).*\(48, 64, 3\)"):
        seen(frame)


def test_depth_keeps_its_edges_and_holes():
    depth = np.random.default_rng(0).choice([0, 500, 900], (48, 64)).astype(np.uint16)
    larger = depth.repeat(3, 0).repeat(3, 1)
    for value in (larger, larger[..., None], larger[None]):
        assert_array_equal(seen(value, (48, 64)), depth)
    assert_array_equal(seen(depth, (144, 192)), larger)


def test_a_cloud_is_the_same_from_any_size_of_depth_and_colour():
    def sloping_wall(scale):
        """The plane z = 1 + x / 2 + y / 4, seen with a focal length of 500 pixels at 480 x 640."""
        y, x = ((np.mgrid[: 480 // scale, : 640 // scale].T + 0.5) * scale - [240, 320]).T / 500
        return 1 / (1 - x / 2 - y / 4)

    options = {"colour": scene(240, 320), "calibrated_size": (480, 640), "count": 500}
    x, y, z, red, *_ = points_from_depth(sloping_wall(8), (500, 500, 319.5, 239.5), **options).T
    assert_allclose(z, 1 + x / 2 + y / 4, atol=1e-5)
    assert_allclose(red, 128 + 100 * np.sin(7 * (500 * x / z + 320) / 640), atol=2)
    with pytest.raises(ObservationError, match=r"60 high and 80 wide.*360 high and 640 wide"):
        points_from_depth(sloping_wall(8), (500, 500, 319.5, 239.5), calibrated_size=(360, 640))
