import numpy as np
import pytest
from scipy.spatial.transform import Rotation as Turn

from diffusion_policy.runtime.chunks import Splicing
from diffusion_policy.runtime.guards import Limits
from diffusion_policy.runtime.rotations import difference, shifted
from diffusion_policy.spec import Feature, Rotation, Spec

AXIS = np.array([2, -1, 2]) / 3


def written(angles, kind):
    """A gripper at 1, then turns about one axis."""
    angles = np.asarray(angles, float)[..., None]
    w, xyz = np.cos(angles / 2), AXIS * np.sin(angles / 2)
    parts = {"xyzw": [xyz, w], "wxyz": [w, xyz], "axis-angle": [AXIS * angles]}[kind]
    return np.concatenate([np.ones_like(angles), *parts], -1).astype(np.float32)


@pytest.mark.parametrize("kind", ["xyzw", "wxyz", "axis-angle"])
@pytest.mark.parametrize("gap", [0, 0.4])
def test_blending_goes_the_short_way_between_the_two_forms_of_a_rotation(kind, gap):
    chunks, expected = written([[3, 3.1]], kind), written([3 + gap - 2 * np.pi], kind)
    action = Feature("vector", expected.shape[1:], rotations=(Rotation(1, kind),))
    joined = Splicing(blend=1).join(action, chunks, expected, 0)
    assert joined == pytest.approx(written([[3 + gap / 2, 3.1]], kind), abs=1e-5)


def limits(kind, *options, **described):
    action = Feature("vector", written(0, kind).shape, rotations=(Rotation(1, kind),), **described)
    return Limits(Spec(observations={}, action=action), *options)


@pytest.mark.parametrize("kind", ["xyzw", "wxyz", "axis-angle"])
def test_a_rotation_keeps_its_sign_from_one_action_to_the_next(kind):
    angles = np.arange(2.5, 12, 0.5)
    as_predicted = written([(angles + np.pi) % (2 * np.pi) - np.pi], kind)  # With w >= 0, or an angle of at most pi.
    assert limits(kind).along(as_predicted) == pytest.approx(written([angles], kind), abs=1e-5)


def test_but_never_leaves_the_limits_for_it():
    chunk = written([[3.1, -3.1]], "axis-angle")
    assert limits("axis-angle", (-2.08, 2.08)).along(chunk) == pytest.approx(chunk)


@pytest.mark.parametrize("kind", ["xyzw", "wxyz", "axis-angle"])
def test_a_turn_is_shortened_along_the_sphere(kind):
    chunk, expected = written([[3, *[3.5 - 2 * np.pi] * 3]], kind), written([[3, 3.2, 3.4, 3.5]], kind)
    assert limits(kind, None, 0.2).along(chunk) == pytest.approx(expected, abs=1e-5)
    assert limits(kind, change=(0.1,) * chunk.shape[2]).along(chunk) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("rotation", "write"),
    [
        (Rotation(0, "euler"), lambda turns: turns.as_euler("xyz")),
        (Rotation(0, "euler", 360, 0), lambda turns: turns.as_euler("xyz", degrees=True) % 360),
        (Rotation(0, "axis-angle", 360), lambda turns: turns.as_rotvec(degrees=True)),
        (Rotation(0, "6d"), lambda turns: turns.as_matrix()[..., :2].swapaxes(1, 2).reshape(-1, 6)),
        (Rotation(0, "6d-interleaved"), lambda turns: turns.as_matrix()[..., :2].reshape(-1, 6)),
    ],
)
def test_each_form_turns_as_scipy_does(rotation, write):
    origin, step = Turn.random(50, 0), Turn.from_rotvec(np.random.default_rng(0).normal(0, 0.3, (50, 3)))
    feature = Feature("vector", write(origin).shape[1:], rotations=(rotation,))
    gap = difference(feature, write(step * origin), write(origin))
    assert gap[:, :3] == pytest.approx(step.as_rotvec())
    found = shifted(feature, write(origin), gap)
    assert np.abs(difference(feature, found, write(step * origin))).max() < 1e-6
    if rotation.kind != "axis-angle":  # That one may go on past half a turn.
        assert found == pytest.approx(write(step * origin))


def test_an_angle_is_blended_shortened_and_clipped_on_its_circle_and_written_as_it_was_recorded():
    angle = Rotation(0, "angle", 360, -180)
    action = Feature("vector", (1,), rotations=(angle,), low=(140,), high=(220,), change=(2,), roles=("position",))
    limit = Limits(Spec(observations={}, action=action))
    assert limit.along(np.float32([[[177], [-170], [-170], [-174]]])).ravel() == pytest.approx([177, -179, -175, -174])
    assert [limit(np.float32([each]), None).item() for each in (-10, 10)] == pytest.approx([-120, 120])
    joined = Splicing(blend=1).join(action, np.float32([[[-170], [-169]]]), np.float32([[176]]), 0)
    assert joined.ravel() == pytest.approx([-177, -169])


def test_an_orientation_keeps_near_those_that_were_recorded_in_either_sign():
    ends = {"low": (1, 0.9, -0.1, -0.1, -0.1), "high": (1, 1, 0.1, 0.1, 0.1)}
    limit = limits("xyzw", roles=("gripper", *["position"] * 4), **ends)
    assert limit(np.float32([1, -1, 0, 0, 0]), None) == pytest.approx([1, 1, 0, 0, 0])
    assert limit(np.float32([1, 0.1, 0, 0, 1]), None)[1] > 0.85  # Upside down.
