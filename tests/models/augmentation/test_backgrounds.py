"""Training in other rooms, checked in scenes where the test knows what is background and which colour counts."""

import cv2
import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.encoders.objects.detector import learn_objects
from diffusion_policy.models.augmentation.backgrounds import Background, OtherRooms, RoomChanges

SIDE, STEPS = 96, 24
RED, GREEN = (230, 40, 40), (40, 200, 40)
HAND = np.random.default_rng(2).integers(130, 256, (4, 4, 1), dtype=np.uint8).repeat(3, 0).repeat(3, 1)


def scene(background, hand, balls):
    frame = background.copy()
    for centre, colour in balls:
        cv2.circle(frame, np.rint(centre).astype(int).tolist(), 4, colour, -1)
    x, y = np.rint(hand - 5.5).astype(int)
    frame[y : y + 12, x : x + 12] = HAND
    return frame


def strange_room(random):
    """A plain table of any colour that is neither red nor green, with stripes lying on it."""
    table = np.full((SIDE, SIDE, 3), random.uniform([60, 60, 150], [200, 200, 255]), np.uint8)
    for x, y in random.integers(0, SIDE - 14, (3, 2)):
        table[y : y + 5, x : x + 14] = (250, 220, 30)
    return table


@pytest.fixture(scope="module")
def lingering(room):
    """A hand that rests in one place for two thirds of the time, so that the median frame shows it."""
    random = np.random.default_rng(0)
    hands = np.where(np.arange(48)[:, None] % 3, 30, random.uniform(45, 85, (48, 2)))
    return np.stack([scene(room, hand, [(random.uniform(10, 86, 2), RED)]) for hand in hands])


def test_the_background_is_found_behind_a_hand_that_lingers_and_under_noise(room, lingering):
    assert np.abs(np.median(lingering, axis=0) - room).max() > 100
    noisy = (lingering + np.random.default_rng(0).normal(0, 4, lingering.shape)).clip(0, 255).astype(np.uint8)
    background = Background.estimate(noisy)
    within = np.abs(noisy.astype(int) - background.colours).max(-1) <= background.tolerance
    assert (within == (lingering == room).all(-1)).mean() > 0.98
    assert np.abs(background.colours.astype(int) - room).max() < 30


def test_only_the_background_changes_and_only_in_the_stated_share(room, lingering):
    rooms = OtherRooms.fitted(torch.from_numpy(lingering), RoomChanges(brightness=(1, 1), warmth=0), 0.75)
    frames = lingering.copy()
    rooms.change(torch.from_numpy(frames), torch.arange(48) / 48)
    changed = (frames != lingering).any(-1)
    assert not changed[(lingering != room).any(-1)].any()
    assert not changed[36:].any() and changed[:36].mean() > 0.4


def test_a_gpu_would_change_the_frames_as_the_cpu_does(lingering, monkeypatch):
    rooms = OtherRooms.fitted(torch.from_numpy(lingering), RoomChanges(), 0.5)
    ours, theirs = torch.tensor(lingering), torch.tensor(lingering)
    rooms.change(ours, draws := torch.arange(48) / 48)
    monkeypatch.setattr(OtherRooms, "_change_with_opencv", OtherRooms._change_with_torch)
    rooms.change(theirs, draws)
    assert (ours.int() - theirs).abs().max() <= 1 < np.abs(ours.numpy().astype(int) - lingering).mean()


def test_the_detector_tells_a_red_ball_from_its_green_twin_in_a_room_that_it_never_saw(room):
    random, frames, hands = np.random.default_rng(0), [], []
    for red, green in random.uniform([16, 40], [80, 84], (12, 2, 2)):
        hands += [*np.linspace([48, 10], red - [0, 11], STEPS)]
        frames += [scene(room, hand, [(green, GREEN), (red, RED)]) for hand in hands[-STEPS:]]
    frames, hands, episodes = np.stack(frames), np.stack(hands), STEPS * (np.arange(12)[:, None] + [0, 1])
    rooms = OtherRooms.fitted(torch.from_numpy(frames[::5]), RoomChanges(), 0.75)
    options = {"most": 1, "updates": 150, "mixed": False, "rooms": rooms}
    detector = learn_objects(frames.__getitem__, hands[:, None], hands, episodes, **options).detector
    places = np.array([random.permutation([[25, 60], [70, 60]]) for _ in range(20)]) + random.uniform(-9, 9, (20, 2, 2))
    unseen = [scene(strange_room(random), hands[0], [(green, GREEN), (red, RED)]) for red, green in places]
    found = detector(torch.from_numpy(np.stack(unseen))).detach().numpy()[:, 0]
    assert (np.linalg.norm(found[:, :2] - places[:, 0], axis=1) < 3).all() and np.median(found[:, 2]) > 0.9
    alone = scene(room, hands[0], [(places[0, 1], GREEN)])
    assert detector(torch.from_numpy(alone[None]))[0, 0, 2] < 0.5


def test_a_policy_grips_by_colour_in_a_room_that_it_never_saw(room, write_demos, tmp_path):
    """It grips a red ball and not a green one. Each path is shown with both, so only the views can tell."""
    random, episodes = np.random.default_rng(0), []

    def film(background, path, colour):
        return np.stack([scene(background, hand, [(np.add(hand, [0, 11]), colour)]) for hand in path])

    for ends in random.uniform(20, 70, (6, 2, 2)):
        path = np.linspace(*ends, STEPS + 1, dtype=np.float32)
        for colour in (RED, GREEN):
            action = np.column_stack([path[1:], np.full(STEPS, colour == RED, np.float32)])
            episodes.append({"camera": film(room, path[:-1], colour), "hand": path[:-1], "action": action})
    settings = {"steps": 150, "batch_size": 16, "stored_share": 0.1, "set": {"objects.count": 0}}
    run = diffusion_policy.train(write_demos(episodes), out=tmp_path, progress=False, device="cpu", **settings)
    assert run.policy.config.encoders[0].hands == 1
    hands = np.float32(random.uniform(30, 60, (16, 1, 2))).repeat(2, 1)
    for colour in (RED, GREEN):
        frames = np.stack([film(strange_room(random), path, colour) for path in hands])
        grips = run.policy.predict({"camera": frames, "hand": hands}, seed=0)[:, 0, 2]
        assert ((grips > 0.5) == (colour == RED)).all()
