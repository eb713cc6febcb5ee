"""Finding the grasped object in a wrist camera without labels, checked against where the test put it."""

import cv2
import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.encoders.objects.silhouette import Silhouette, find_grasped, learn_segmenter, moments

SIDE, STEPS, GRASP = 64, 36, 24
BETWEEN_THE_FINGERS = np.array([32.0, 40.0])
RED, GREEN = (200, 40, 40), (40, 190, 60)


def approaches(count, seed=0, colour=RED):
    """The frames, the ball's centres, the commands and the episodes. A green box stands beside the ball."""
    random, frames, centres, commands = np.random.default_rng(seed), [], [], []
    table = np.random.default_rng(1).integers(90, 190, (40, 40, 1), dtype=np.uint8).repeat(5, 0).repeat(5, 1)
    for _ in range(count):
        start, (top, left) = random.uniform(10, 54, 2), random.integers(0, 20, 2)
        for step in range(STEPS):
            near = min(step / GRASP, 1)
            centre, radius = start + near * (BETWEEN_THE_FINGERS - start), 3 + 7 * near
            frame = table[top + 3 * step :][:SIDE, left + 2 * step :][:, :SIDE].repeat(3, 2)
            if step <= GRASP:
                cv2.circle(frame, np.rint(centre - [0, 2.4 * radius]).astype(int).tolist(), round(radius), GREEN, -1)
            if colour:
                cv2.circle(frame, np.rint(16 * centre).astype(int).tolist(), round(16 * radius), colour, -1, 8, 4)
            frame[52:, 8:16] = frame[52:, 48:56] = 20
            frames.append(frame), centres.append(centre), commands.append([*(centre / 32 - 1), step > GRASP])
    episodes = np.column_stack([np.arange(count), np.arange(1, count + 1)]) * STEPS
    return np.stack(frames), np.stack(centres), np.array(commands, np.float32), episodes


@pytest.mark.parametrize("closing", ["high", "low", "after opening"])
def test_the_labels_cover_what_is_grasped_and_not_what_stands_beside_it(closing):
    frames, _, commands, episodes = approaches(8)
    gripper = 1 - commands[:, 2:] if closing == "low" else commands[:, 2:]
    if closing == "after opening":
        gripper[np.arange(len(gripper)) % STEPS < 2] = 1
    labels = find_grasped(frames.__getitem__, gripper, episodes, 5)
    assert np.array_equal(labels.masks, (labels.frames == RED).all(-1))


def test_nothing_is_labelled_if_nothing_is_carried_off():
    frames, _, commands, episodes = approaches(8, colour=None)
    assert find_grasped(frames.__getitem__, commands[:, 2:], episodes, 5) is None


def test_labels_that_do_not_hold_on_other_episodes_are_dropped():
    frames, _, commands, episodes = approaches(8)
    labels = find_grasped(frames.__getitem__, commands[:, 2:], episodes, 5)
    assert learn_segmenter(labels, 90, mixed=False)
    labels.masks[3::4] = np.roll(labels.masks[3::4], 25, -1)
    assert learn_segmenter(labels, 90, mixed=False) is None


def test_the_moments_are_opencvs():
    mask = cv2.fillPoly(np.zeros((101, 101), np.float32), [np.array([[20, 30], [80, 55], [30, 50]])], 1)
    known, found = cv2.moments(mask), moments(torch.from_numpy(mask)[None])[0]
    spread = known["mu20"] + known["mu02"]
    centre = [known[name] / known["m00"] / 50 - 1 for name in ("m10", "m01")]
    axis = [(known["mu20"] - known["mu02"]) / spread, 2 * known["mu11"] / spread]
    assert found[3:7].tolist() == pytest.approx(centre + axis, abs=0.02)
    assert np.sign(found[7:9].numpy()).tolist() == [1, 1]  # Towards the tip.
    assert not moments(torch.zeros(1, 8, 8))[0, [0, 1, *range(3, 10)]].any()


def test_the_default_recipe_follows_the_object_in_dimmer_light_and_exports_that(write_demos, tmp_path):
    frames, _, commands, episodes = approaches(12)
    columns = {"wrist": frames, "state": np.roll(commands, 1, 0), "action": commands}
    data = write_demos([{name: values[a:b] for name, values in columns.items()} for a, b in episodes.tolist()])
    settings = {"steps": 6, "batch_size": 8, "precision": "float32", "profile": ["action[2]=gripper"]}
    run = diffusion_policy.train(data, out=tmp_path / "run", progress=False, device="cpu", **settings)
    (encoder,) = (each for each in diffusion_policy.load(run.out).network.encoders if isinstance(each, Silhouette))
    frames, centres, commands, _ = approaches(3, seed=1)
    found = encoder({"wrist": torch.from_numpy((0.6 * frames).astype(np.uint8))[:, None]})
    places = ((found[:, :10] * encoder.spread + encoder.at_grasp)[:, 3:5].numpy() + 1) * (SIDE - 2) / 2 + 0.5
    assert np.quantile(np.linalg.norm(places - centres, axis=1), 0.9) < 2
    assert (cv2.imread(str(run.out / "hands.png"))[:240, :240] == (255, 255, 0)).all(-1).sum() > 100
    pytest.importorskip("onnxscript")
    history = {"wrist": frames[:6].reshape(3, 2, SIDE, SIDE, 3), "state": commands[:6].reshape(3, 2, 3)}
    exported = diffusion_policy.export(run.out, tmp_path / "onnx").policy
    assert exported.predict(history, seed=0) == pytest.approx(run.policy.predict(history, seed=0), abs=1e-2)
