"""Finding objects without labels, checked against where the test put them."""

import json

import cv2
import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.encoders.objects.detector import learn_objects
from diffusion_policy.encoders.objects.encoder import Objects, ObjectsConfig, detections_key
from diffusion_policy.encoders.objects.finding import Candidate, find_objects, redundant_points
from diffusion_policy.models.augmentation.state import carried

SIDE, STEPS, GRASP = 96, 40, 20
HOME, BIN = np.array([48.0, 10.0]), np.array([80.0, 20.0])


def disc(frame, centre, radius, colour):
    cv2.circle(frame, np.rint(16 * centre).astype(int).tolist(), 16 * radius, colour, -1, cv2.LINE_AA, 4)


def fetching(room, count, draw, seed=0):
    """A hand goes to an object, and takes it to a bin. `draw(frame, grasp, angle, random)` paints the object."""
    random, frames, hands, grasps, angles = np.random.default_rng(seed), [], [], [], []
    texture = np.random.default_rng(2).integers(130, 256, (4, 4, 1), dtype=np.uint8).repeat(3, 0).repeat(3, 1)
    for _ in range(count):
        start, angle, look = random.uniform([24, 48], [72, 76]), random.uniform(0, 2 * np.pi), random.integers(1000)
        above = start - [0, 9]
        path = np.concatenate([np.linspace(HOME, above, GRASP), np.linspace(above, BIN, STEPS - GRASP)])
        for step, hand in enumerate(path):
            frame, grasp = room.copy(), np.add(hand, [0, 9]) if step >= GRASP else start
            draw(frame, grasp, angle, np.random.default_rng(look))
            x, y = np.rint(hand - 5.5).astype(int)
            frame[y : y + 12, x : x + 12] = texture
            frames.append(frame), hands.append(hand), grasps.append(grasp), angles.append(angle)
    episodes = np.column_stack([np.arange(count), np.arange(1, count + 1)]) * STEPS
    return np.stack(frames), np.stack(hands), np.stack(grasps), np.array(angles), episodes


def ball(frame, grasp, angle, random):
    disc(frame, grasp, 3, (230, 40, 40))


def learnt_from(frames, hands, episodes):
    return learn_objects(frames.__getitem__, hands[:, None], hands, episodes, most=2, updates=150, mixed=False)


def detect(learnt, frames):
    return learnt.detector(torch.from_numpy(frames)).detach().numpy()


def test_an_object_is_found_in_new_episodes_and_followed_in_the_hand(room):
    frames, hands, _, _, episodes = fetching(room, 12, ball)
    learnt = learnt_from(frames, hands, episodes)
    frames, _, grasps, _, _ = fetching(room, 3, ball, seed=1)
    found = detect(learnt, frames)[:, 0]
    errors = found[:, :2] - grasps
    assert np.linalg.norm(np.median(errors, 0)) < 2
    assert np.quantile(np.linalg.norm(errors - np.median(errors, 0), axis=1), 0.9) < 1
    assert np.median(found[:, 2]) > 0.9 > 0.5 > detect(learnt, room[None])[0, 0, 2]


def test_an_object_that_turns_gets_two_points_which_tell_its_angle(room):
    def mallet(frame, grasp, angle, random):
        along = np.array([np.cos(angle), np.sin(angle)])
        for distance, radius, colour in [(4, 2, (40, 220, 40)), (8, 4, (40, 220, 40)), (0, 3, (230, 40, 40))]:
            disc(frame, grasp + distance * along, radius, colour)

    frames, hands, _, _, episodes = fetching(room, 32, mallet)
    learnt = learnt_from(frames, hands, episodes)
    frames, _, _, angles, episodes = fetching(room, 12, mallet, seed=1)
    grasp, centre = detect(learnt, frames[episodes[:, 0]])[:, :2, :2].transpose(1, 0, 2)
    turned = np.arctan2(*(centre - grasp).T[::-1]) - angles[episodes[:, 0]]
    assert np.median(np.cos(turned)) > 0.95


def test_a_point_that_cannot_be_told_from_its_twins_is_dropped(room):
    def among_twins(frame, grasp, angle, random):
        for centre in [grasp, *random.uniform([8, 30], [88, 90], (3, 2))]:
            disc(frame, centre, 3, (230, 40, 40))

    frames, hands, _, _, episodes = fetching(room, 24, among_twins)
    assert learnt_from(frames, hands, episodes) is None


def test_a_tiny_marker_is_found_beside_large_objects_only_if_the_hand_goes_there(room):
    random, episodes = np.random.default_rng(0), 10
    box, marker, speck = (random.uniform(low, np.add(low, 16), (episodes, 2)) for low in ([60, 20], [15, 60], [50, 70]))
    frames = np.repeat(room[None], episodes, 0)
    for frame, *centres in zip(frames, box, marker, speck, strict=True):
        for centre, radius, colour in zip(
            centres, (7, 1, 1), [(250, 250, 250), (40, 160, 40), (200, 40, 200)], strict=True
        ):
            disc(frame, centre, radius, colour)
    home = np.tile(HOME, (episodes, 1))

    def found(*visited):
        return find_objects(frames, room[None], np.stack([home, *visited], 1)[:, :, None] - [0, 9], 2)

    assert np.abs(found(box, marker)[-1].places - marker).max() < 1
    assert all(np.abs(each.places - box).max() < 12 for each in found(box))


def test_only_points_that_move_together_can_stand_in_for_each_other():
    handle, goal, error = np.random.default_rng(0).uniform(20, 80, (3, 10, 2))
    points = [Candidate(places, np.zeros(2)) for places in (handle, goal, handle + 9 + error / 60)]
    assert redundant_points(points) == [True, False, True]
    assert redundant_points(points[:1]) == [False]


def test_an_object_is_carried_from_when_it_moves_with_the_hand(room):
    _, hands, grasps, _, episodes = fetching(room, 4, ball)
    held = carried(torch.tensor(grasps)[:, None].float(), torch.tensor(hands)[:, None].float(), episodes).view(4, STEPS)
    assert not held[:, :GRASP].any() and held[:, GRASP + 3 :].all()


@pytest.fixture(scope="module")
def fetched(room, write_demos, tmp_path_factory):
    frames, hands, grasps, _, episodes = fetching(room, 12, ball)
    hands = hands.astype(np.float32)
    data = write_demos(
        [
            {"camera": frames[a : b - 1], "hand": hands[a : b - 1], "action": hands[a + 1 : b]}
            for a, b in episodes.tolist()
        ]
    )
    settings = {"steps": 6, "batch_size": 8, "set": {"objects.updates": 150}, "precision": "float32"}
    run = diffusion_policy.train(data, out=tmp_path_factory.mktemp("run"), progress=False, device="cpu", **settings)
    history = {"camera": frames[:6].reshape(3, 2, SIDE, SIDE, 3), "hand": hands[:6].reshape(3, 2, 2)}
    return run, history, grasps


def test_the_default_recipe_marks_the_object_and_exports_its_detector(fetched, tmp_path):
    run, history, _ = fetched
    picture = cv2.imread(str(run.out / "hands.png"))
    tile = picture[len(picture) // 2 :][:240, :240].astype(int)
    ball_pixels, cross = (
        np.argwhere(each) for each in (tile[..., 2] - tile[..., 1] > 100, tile[..., 0] - tile[..., 2] > 100)
    )
    assert np.linalg.norm(ball_pixels.mean(0) - cross.mean(0)) < 6
    pytest.importorskip("onnxscript")
    exported = diffusion_policy.export(run.out, tmp_path / "onnx").policy
    assert exported.predict(history, seed=0) == pytest.approx(run.policy.predict(history, seed=0), abs=1e-2)


def test_the_second_stage_reads_the_state_as_it_is_only_if_objects_were_found(fetched, tmp_path):
    def stored_blur(run):
        return run.policy.config.training["settings"]["stored_blur"]

    data = json.loads((fetched[0].out / "settings.json").read_text())["data"]
    blind = diffusion_policy.train(data, out=tmp_path, steps=1, set={"objects.count": 0}, progress=False, device="cpu")
    assert stored_blur(fetched[0]) == 0 and stored_blur(blind) > 0.5


def test_training_hides_only_a_point_that_another_can_stand_in_for(fetched):
    spec = fetched[0].policy.spec
    encoder = Objects(ObjectsConfig(features=("camera", "hand"), count=2, hands=1, dropout=0.4), spec)
    encoder.redundant[0] = True
    seen = {"hand": torch.zeros(4000, 2, 2), detections_key("camera"): torch.tensor([1.0, 1, 1, 0]).expand(4000, 2, 4)}
    torch.manual_seed(0)
    doubts = encoder.train()(seen).view(4000, 2, -1)[..., -1]
    assert (doubts > 0).float().mean(0).tolist() == pytest.approx([0.4, 0], abs=0.03)
    assert not encoder.eval()(seen).view(4000, 2, -1)[..., -1].any()


@pytest.mark.parametrize(("confidence", "is_held", "share"), [(1.0, 0.0, 0), (0.1, 0.0, 0.25), (1.0, 1.0, 0)])
def test_training_mistakes_something_else_only_for_a_hidden_point(fetched, confidence, is_held, share):
    encoder = Objects(ObjectsConfig(features=("camera", "hand"), count=1, hands=1), fetched[0].policy.spec)
    stored = torch.tensor([5.0, 9.0, confidence, is_held]).expand(4000, 1, 4)
    seen = {"hand": torch.zeros(4000, 2, 2), detections_key("camera"): stored}
    torch.manual_seed(0)
    changed = (encoder.train()(seen) != encoder.eval()(seen)).any(1)
    assert changed.float().mean() == pytest.approx(share, abs=0.02)


def test_a_displaced_hand_leaves_a_resting_object_behind_and_takes_a_carried_one_along(fetched):
    run, history, _ = fetched
    encoder = next(each for each in run.policy.network.encoders if isinstance(each, Objects))
    hand = torch.from_numpy(history["hand"][:1])

    def offset(hand, is_held):
        stored = torch.tensor([[[0.0, 9.0, 1.0, is_held]]]).expand(1, encoder.config.count, 4)
        return encoder({"hand": hand, detections_key("camera"): stored})[0, :2]

    assert torch.allclose(offset(hand + 3, 1.0), offset(hand, 1.0), atol=1e-4)
    assert (offset(hand + 3, 0.0) < offset(hand, 0.0) - 0.05).all()
