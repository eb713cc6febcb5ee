"""Following a moved camera. The frames are warped by OpenCV, so the true move is known."""

import logging

import cv2
import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.deploy.requests import Responder
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.alarm.detector import OutOfDistributionDetector
from diffusion_policy.runtime.registration import registration_for
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.setup import prepare

SIDE = 96
TINY = {"hand.overview_size": 16, "hand.view_size": 16, "hand.channels": 8, "objects.count": 0}


def furnished(colours_seed=0):
    """The same furniture for every seed, in other colours."""
    shapes, colours = np.random.default_rng(0), np.random.default_rng(colours_seed)
    picture = np.full((SIDE, SIDE, 3), colours.integers(20, 120, 3), np.uint8)
    for centre in shapes.uniform(8, SIDE - 8, (9, 2)):
        corners = centre + shapes.uniform(-16, 16, (3, 2))
        cv2.fillPoly(picture, [np.int32(corners)], colours.integers(0, 130, 3).tolist(), cv2.LINE_AA)
    return picture


def affine(right=0, down=0, clockwise=0, zoom=1):
    return cv2.getRotationMatrix2D((47.5, 47.5), -clockwise, zoom) + np.c_[np.zeros((2, 2)), [right, down]]


def warped(frames, matrix):
    return np.stack([cv2.warpAffine(each, matrix, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE) for each in frames])


def recorded(episodes):
    return [{key: each[key] for key in ("camera", "q", "action")} for each in episodes]


@pytest.fixture(scope="module")
def episodes(film_arms):
    return film_arms(1, episodes=8, steps=40, room=furnished())


@pytest.fixture(scope="module")
def run(train_tiny, write_demos, episodes):
    return train_tiny(write_demos(recorded(episodes), fps=10), preset="arm", set=TINY)


@pytest.fixture(scope="module")
def new(film_arms):
    def new(room=None, shift=(0, 0)):
        [episode] = film_arms(1, episodes=1, steps=40, seed=5, room=furnished() if room is None else room, shift=shift)
        return {key: values[::5] for key, values in episode.items()}

    return new


def followed(policy, frames, states):
    """The corrected frames, and for each of their pixels its x and y in the given frame."""
    encoder, frames = policy.network.encoders[0], torch.from_numpy(frames)
    corrected, grid = encoder.follower(frames, *encoder.follower_inputs(frames, [torch.from_numpy(states)]))
    return corrected.numpy(), (grid.numpy() + 1) * (SIDE - 1) / 2


@pytest.mark.parametrize("matrix", [affine(2, -1.5), affine(-9, 12, 7, 1.06), affine(14, -6, -9, 0.92)])
@pytest.mark.parametrize("colours", [0, 1])
def test_a_move_is_undone_even_if_the_room_has_other_colours(run, new, matrix, colours):
    seen = new(furnished(colours))
    corrected, pixels = followed(run.policy, warped(seen["camera"], matrix), seen["q"])
    inner = np.mgrid[24:72, 24:72][::-1].transpose(1, 2, 0)
    errors = np.linalg.norm(pixels[:, 24:72, 24:72] - (inner @ matrix[:, :2].T + matrix[:, 2]), axis=-1)
    assert errors.mean() < 0.7 and errors.mean((1, 2)).max() < 1.2
    assert np.abs(corrected.astype(int) - seen["camera"])[:, 24:72, 24:72].mean() < 5


def test_a_hand_that_is_nearer_than_the_background_is_put_back_too(run, new):
    seen = new(shift=(2, -1.5))
    _, pixels = followed(run.policy, warped(seen["camera"], affine(5, 3)), seen["q"])
    hands = seen["hands"] - (2, -1.5)
    x, y = np.rint(hands).astype(int).T
    assert np.linalg.norm(pixels[range(len(x)), y, x] - np.c_[x, y] - (7, 1.5), axis=1).mean() < 1


def test_frames_are_left_exactly_as_they_are_in_the_same_place_and_in_a_blank_one(run, new):
    seen, repainted = new(), new(furnished(1))["camera"]
    repainted[:, 70:85, 60:80] = 200
    for frames in (seen["camera"], repainted, np.zeros_like(repainted), np.full_like(repainted, 255)):
        np.testing.assert_array_equal(followed(run.policy, frames, seen["q"])[0], frames)


def test_numpy_and_torch_find_the_same_move(run, new):
    frames, follower = warped(new()["camera"], affine(-9, 5, 4)), run.policy.network.encoders[0].follower
    plain = registration_for((SIDE, SIDE))
    ours = type(follower.registration)((SIDE, SIDE), [0])
    landmarks = follower.background.expand(len(frames), -1, -1)
    expected = plain.register(plain.field(frames), landmarks.numpy())
    for found, wanted in zip(ours.register(ours.field(torch.from_numpy(frames)), landmarks), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=0.02)


def test_the_export_follows_the_camera_as_torch_does(run, new, tmp_path):
    pytest.importorskip("onnxruntime")
    exported, seen = diffusion_policy.export(run.policy, tmp_path / "onnx", sampling_steps=1).policy, new()
    policy, steps = run.policy.with_sampler(sampling_steps=1), run.policy.spec.obs_horizon

    def chunks(policy, frames):
        history = {"camera": frames[:, None].repeat(steps, 1), "q": seen["q"][:, None].repeat(steps, 1)}
        return policy.predict(history, seed=0)

    moved = warped(seen["camera"], affine(-9, 6, 5))
    expected, other = chunks(policy, moved), chunks(policy, moved[::-1])
    assert np.abs(chunks(exported, moved) - expected).max() < 0.02 * np.abs(other - expected).max()
    assert OutOfDistributionDetector.of(exported.spec, exported.about).survey({"camera": moved[0], "q": seen["q"][0]})[
        1
    ]


def test_a_followed_move_is_logged_once_and_does_not_stop_the_robot(run, new, caplog):
    seen, controller = new(), run.policy.controller(on_alarm="raise", check_observations=False)
    for frame in warped(seen["camera"][:1].repeat(10, 0), affine(-10)):
        controller.act({"camera": frame, "q": seen["q"][0]})
    assert caplog.text.count("the policy follows it: its picture has shifted left by 10%.") == 1
    reply = wire.unpack(Responder(run.policy).answer(wire.pack({"camera": frame, "q": seen["q"][0]})))
    assert "shifted left by 10%" in reply["camera"] and "alarm" not in reply


@pytest.mark.parametrize(
    ("matrix", "remedy"),
    [
        (affine(right=27), "turn it right."),
        (affine(down=-25), "tilt it up."),
        (affine(clockwise=20), "roll it clockwise."),
    ],
)
def test_a_move_that_is_too_far_raises_the_alarm_and_says_the_way_back(run, new, matrix, remedy):
    seen, controller = new(), run.policy.controller()
    controller.act({"camera": warped(seen["camera"], matrix)[0], "q": seen["q"][0]})
    [alarm] = controller.alarms
    assert alarm.cause == "moved" and "too far" in alarm.message and alarm.message.endswith(f"camera, {remedy}")


def read_back(path, **settings):
    given = {"data": [str(path)], "holdout": 0} | (settings or {"set": TINY})
    data = prepare(given, ProcessGroup(torch.device("cpu")))[0].data
    return data.read("camera", torch.arange(data.steps)).numpy()


def test_recordings_from_several_places_are_registered_to_the_commonest(episodes, write_demos, caplog):
    caplog.set_level(logging.INFO, "diffusion_policy")
    moves = {0: affine(8, -5, 4), 3: affine(-6, -9, -5, 1.05), 4: affine(-6, -9, -5, 1.05), 7: affine(3, 2)}
    mixed = recorded(episodes)
    for number, matrix in moves.items():
        mixed[number]["camera"] = warped(mixed[number]["camera"], matrix)
    frames = read_back(write_demos(mixed)).reshape(8, 40, SIDE, SIDE, 3)
    errors = [
        np.abs(found - each["camera"].astype(int))[:, 20:76, 20:76].mean()
        for found, each in zip(frames, episodes, strict=True)
    ]
    assert np.flatnonzero(errors).tolist() == list(moves) and max(errors) < 4
    assert "camera stood elsewhere in 4 of the 8 episodes, [0, 3, 4, 7]" in caplog.text


def test_an_object_on_a_plain_table_is_not_taken_for_the_background(episodes, write_demos):
    frames = np.full((8, 40, SIDE, SIDE, 3), 90, np.uint8)
    for own, (x, y) in zip(frames, [(30, 30)] * 4 + [(36, 28), (22, 35), (40, 40), (27, 20)], strict=True):
        own[:, y : y + 20, x : x + 16] = (250, 40, 40)
    plain = [each | {"camera": own} for each, own in zip(recorded(episodes), frames, strict=True)]
    np.testing.assert_array_equal(read_back(write_demos(plain)), np.concatenate(frames))


def test_fine_tuning_registers_new_recordings_to_the_view_that_the_policy_knows(run, episodes, write_demos):
    moved = [each | {"camera": warped(each["camera"], affine(7, -4, 3))} for each in recorded(episodes[:2])]
    frames = read_back(write_demos(moved, fps=10), init=str(run.out))
    expected = np.concatenate([each["camera"] for each in episodes[:2]])
    assert np.abs(frames - expected.astype(int))[:, 20:76, 20:76].mean() < 4
