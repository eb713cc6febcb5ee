"""Hands are found from frames and joint angles alone, and compared with where they were drawn."""

import cv2
import numpy as np
import pytest
import torch

from diffusion_policy import UserError
from diffusion_policy.encoders.hand.views import CropEncoder, sample_crops, sample_crops_uint8
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.setup import prepare


def cameras(path, *observe, **settings):
    given = {"data": [str(path)], "observe": observe, "holdout": 0} | settings
    learner, _ = prepare(given, ProcessGroup(torch.device("cpu")))
    return learner.network.encoders[: len(observe) - 1]


@pytest.mark.parametrize("arms", [1, 2])
def test_each_hand_is_found_and_followed_in_new_episodes(write_demos, film_arms, arms):
    [camera] = cameras(write_demos(film_arms(arms)), "camera", "q")
    assert camera.config.hands == arms
    new = film_arms(arms, episodes=2, seed=1)
    found = camera.locate(torch.tensor(np.concatenate([each["q"] for each in new]))).numpy()
    found = found[:, found[:, :, 0].mean(0).argsort()]
    true = np.concatenate([each["hands"] for each in new]).reshape(-1, arms, 2)
    # The hand is 12 pixels wide, and its elbow is 20 away.
    assert np.linalg.norm(found - true, axis=-1).max() < 6
    assert (found - true).std(0).max() < 1


def test_units_do_not_matter(write_demos, film_arms):
    episodes = film_arms(1)
    for each in episodes:
        each["q"] = np.column_stack([each["q"], 1000 * (np.arange(60) > 30), np.full(60, 7)]).astype(np.float32)
    [camera] = cameras(write_demos(episodes), "camera", "q")
    found = camera.locate(torch.tensor(episodes[0]["q"]))[:, 0].numpy()
    assert np.linalg.norm(found - episodes[0]["hands"], axis=-1).mean() < 3


def test_an_angle_may_wrap(write_demos, film_arms):
    episodes = film_arms(1)
    for each in episodes:
        each |= {name: np.float32((each[name] + 0.5) % (2 * np.pi) - np.pi) for name in ("q", "action")}
    assert np.abs(np.diff(episodes[0]["q"][:, 0])).max() > 6
    [camera] = cameras(write_demos(episodes), "camera", "q")
    found = camera.locate(torch.tensor(episodes[0]["q"]))[:, 0].numpy()
    assert np.linalg.norm(found - episodes[0]["hands"], axis=-1).max() < 5


def test_a_hand_that_is_out_of_view_half_of_the_time_is_found(write_demos, film_arms, room):
    episodes = film_arms(1, episodes=10)
    edge = int(np.median([each["hands"][:, 1] for each in episodes]))
    for each, other in zip(episodes, film_arms(2, episodes=10, seed=3), strict=True):
        far = np.linalg.norm(np.mgrid[:96, :96].T - each["hands"][:, None, None], axis=-1) > 10
        each["camera"] = np.where(far[..., None], room, each["camera"])  # Or the elbow, always in view, would do.
        each["camera"][:, :, 60:] = other["camera"][:, :, 60:]  # Somebody else works beside the robot.
        each["camera"] = each["camera"][:, :edge]
    [camera] = cameras(write_demos(episodes), "camera", "q")
    true, states = (np.concatenate([each[key] for each in episodes]) for key in ("hands", "q"))
    errors = np.linalg.norm(camera.locate(torch.tensor(states))[:, 0].numpy() - true, axis=-1)
    assert camera.config.hands == 1 and errors[true[:, 1] < edge].mean() < 5


def test_the_user_can_give_the_pixels_of_a_hand_that_has_no_corners(write_demos, film_arms, room):
    episodes = film_arms(1, episodes=3)
    for each in episodes:
        each["camera"] = np.repeat(room[None], 60, 0)
    given = [["camera", e, step, *episodes[e]["hands"][step].tolist()] for e in range(3) for step in (5, 25, 45)]
    [camera] = cameras(path := write_demos(episodes), "camera", "q", set={"hand.pixels": given, "objects.count": 0})
    found = camera.locate(torch.tensor(episodes[1]["q"]))[:, 0].numpy()
    assert np.linalg.norm(found - episodes[1]["hands"], axis=-1).mean() < 2
    mistakes = {
        "no camera": ["top", 0, 0, 1, 1],
        "not exist": ["camera", 3, 0, 1, 1],
        "outside": ["camera", 0, 0, 96, 1],
    }
    for words, pixels in [*((words, [*given, wrong]) for words, wrong in mistakes.items()), ("at least 3", given[:2])]:
        with pytest.raises(UserError, match=words):
            cameras(path, "camera", "q", set={"hand.pixels": pixels})


def test_given_pixels_choose_among_the_things_that_move(write_demos, film_arms):
    episodes = film_arms(2)
    for arm in (0, 2):
        true = [each["hands"][:, arm : arm + 2] for each in episodes]
        given = [["camera", episode, 9 * episode, *true[episode][9 * episode].tolist()] for episode in range(5)]
        chosen = {"hand.pixels": given, "hand.hands": 1, "hand.landmarks": 0, "objects.count": 0}
        [camera] = cameras(write_demos(episodes), "camera", "q", set=chosen)
        found = camera.locate(torch.tensor(episodes[5]["q"]))[:, 0].numpy()
        assert np.linalg.norm(found - true[5], axis=-1).mean() < 3


@pytest.mark.parametrize(
    ("name", "hands", "words"), [("g1_head", 1, "Found a hand"), ("cr5_wrist", 0, "as on a wrist")]
)
def test_a_real_camera_is_told_fixed_or_moving(test_data, caplog, name, hands, words):
    caplog.set_level("INFO", "diffusion_policy")
    given = {"data": [str(test_data / f"samples/lerobot_v21_{name}")], "episodes": "0-1", "set": {"objects.count": 0}}
    config = prepare(given, ProcessGroup(torch.device("cpu")))[0].network.config.encoders[0]
    assert (config.hands, bool(config.landmarks)) == (hands, bool(hands)) and words in caplog.text


def test_each_camera_is_judged_alone(write_demos, film_arms, room, caplog):
    caplog.set_level("INFO", "diffusion_policy")
    episodes = film_arms(1)
    world = np.random.default_rng(1).integers(256, size=(40, 40, 3), dtype=np.uint8).repeat(5, 0).repeat(5, 1)
    for each, other in zip(episodes, film_arms(1, seed=2), strict=True):
        each["wrist"] = np.stack(
            [cv2.getRectSubPix(world, (96, 96), (50 + x, 50 + y)) for x, y in each["hands"].tolist()]
        )
        each["empty"], each["elsewhere"] = np.repeat(room[None], 60, 0), other["camera"]
    found = cameras(write_demos(episodes), "camera", "wrist", "empty", "elsewhere", "q")
    assert {each.name: each.config.hands for each in found} == {"camera": 1, "wrist": 0, "empty": 0, "elsewhere": 0}
    assert "The background of wrist moves" in caplog.text and "elsewhere is a fixed camera" in caplog.text


@pytest.mark.parametrize("span", [0.3, 1.2])
def test_a_view_is_centred_on_its_point_and_keeps_its_scale(span):
    frames = torch.zeros((1, 90, 120, 3), dtype=torch.uint8)
    frames[0, 29:36, 77:84] = 255  # Its middle is 10 right of the point, and 8 above.
    view = CropEncoder(120, span, 32, 8, 2).crop(frames, torch.tensor([[70.0, 40.0]]), None)[0, ..., 0]
    line = (torch.arange(32) - 15.5) * span * 120 / 32
    assert [float(view.sum(axis) @ line / view.sum()) for axis in (0, 1)] == pytest.approx([10, -8], abs=0.6)


@pytest.mark.parametrize("pool", [1, 2, 3])
def test_training_and_inference_draw_the_same_views(film_arms, pool):
    frames = torch.tensor(film_arms(2, episodes=1, steps=2)[0]["camera"])
    maps = torch.tensor([[[1.3, 0.05, -7.2], [-0.05, 1.3, 30.4]], [[0.7, 0, 60.5], [0, 0.7, 41.1]]])
    expected = sample_crops(frames, maps, 24, pool)
    assert expected.max() > 150
    assert (sample_crops_uint8(frames, maps, 24, pool) - expected).abs().max() < 5  # OpenCV rounds places and levels.
