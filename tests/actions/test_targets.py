"""Steps learnt as targets: against SciPy's rotations, and in closed loop with a robot that slips."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation as SciPyRotation

import diffusion_policy
from diffusion_policy.actions.codecs import TargetsConfig
from diffusion_policy.encoders.poses import find_poses, relative_pose
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.augmentation import Batch, path_key
from diffusion_policy.models.augmentation.state import Displacement
from diffusion_policy.runtime.chunks import Feedback, PathTracker
from diffusion_policy.spec import Feature, Response, Rotation, Spec

METRES, RADIANS, STEPS = 0.01, 0.1, 8


def arm_spec(frame="world", **observations):
    responses = [Response("pose", axis, METRES) for axis in range(3)] + [Response("pose", 3, RADIANS, frame=frame)] * 3
    action = Feature("vector", (7,), roles=(*["step"] * 6, "gripper"), responses=(*responses, None))
    pose = Feature("vector", (7,), rotations=(Rotation(3, "xyzw"),))
    return Spec(observations={"pose": pose, **observations}, action=action, pred_horizon=STEPS, action_horizon=4)


def wandering(steps, seed=0):
    random = np.random.default_rng(seed)
    turns = SciPyRotation.from_rotvec(0.05 * random.normal(size=(steps, 3)).cumsum(0)) * SciPyRotation.random(rng=seed)
    return np.hstack([0.01 * random.normal(size=(steps, 3)).cumsum(0), turns.as_quat()]).astype(np.float32), turns


@pytest.mark.parametrize("frame", ["world", "body"])
def test_the_controller_gets_the_recorded_steps_back_along_the_recorded_path(frame):
    """Whatever the robot did in the demonstration, and however unlike the sum of its steps that was."""
    spec, (path, turns) = arm_spec(frame), wandering(STEPS)
    path[::2, 3:] *= -1
    steps = torch.randn(1, STEPS, 7, generator=torch.manual_seed(0))
    feedback = Feedback.fitting(spec)
    codec, seen = TargetsConfig(feedback=feedback).build(spec, 7), {"pose": torch.from_numpy(path[None, :2])}
    chunk = codec.decode(codec.encode(steps, seen | {path_key("pose"): torch.from_numpy(path[None])}), seen)[
        :, 1:
    ].numpy()
    course = PathTracker(feedback, chunk, {"pose": path[1:2]}, 0)
    sent = [step + course.next_correction({"pose": now[None]})[0] for step, now in zip(chunk[0], path[1:], strict=True)]
    assert np.stack(sent) == pytest.approx(steps[0, 1:].numpy(), abs=1e-4)
    assert np.abs(chunk - steps[:, 1:].numpy()).max() > 0.3

    turn = turns[-1] * turns[1].inv() if frame == "world" else turns[1].inv() * turns[-1]
    progress = feedback.progress({"pose": path[1]}, {"pose": path[-1]}, 7)
    assert progress[3:6] * RADIANS == pytest.approx(turn.as_rotvec(), abs=1e-5)


def test_without_a_recorded_path_decoding_undoes_encoding_and_committed_steps_stay_finite():
    spec, seen = arm_spec(), {"pose": torch.from_numpy(wandering(2)[0][None])}
    codec, steps = TargetsConfig(feedback=Feedback.fitting(spec)).build(spec, 7), torch.randn(1, STEPS, 7)
    targets = codec.encode(steps, seen)
    assert torch.allclose(codec.decode(targets, seen), steps, atol=1e-5)
    steps[:, [0, 4, 5, 6, 7]] = torch.nan
    assert torch.allclose(codec.encode(steps, seen)[:, 1:4], targets[:, 1:4], atol=1e-5)


def test_displacing_the_hand_moves_its_finger_tips_and_a_held_object_but_no_resting_one():
    hand, turns = wandering(400)
    hand[:, 3:] *= -np.sign(hand[:, 6:])  # Recorded with a negative w, which has to stay so.
    grasp = np.maximum(np.arange(400), 200)  # The object lies still until step 200, where the hand will take it.
    thing = np.hstack([hand[grasp, :3] + turns[grasp].apply([0, 0, 0.05]), hand[grasp, 3:]])
    in_hand = np.hstack([turns.inv().apply(thing[:, :3] - hand[:, :3]), (turns.inv() * turns[grasp]).as_quat()])
    tip = hand[:, :3] + [0, 0.02, 0] * (np.arange(400) // 100 % 2)[:, None]
    vectors = {"pose": hand, "object": np.hstack([thing, in_hand]).astype(np.float32), "tip": tip.astype(np.float32)}
    quaternions = (Rotation(3, "xyzw"), Rotation(10, "xyzw"))
    spec = arm_spec(object=Feature("vector", (14,), rotations=quaternions), tip=Feature("vector", (3,)))
    poses = find_poses(spec, vectors)
    assert [[each.position for each in kind] for kind in (poses.hands, poses.objects, poses.repeats)] == [
        [0],
        [7],
        [14],
    ]

    states = torch.from_numpy(np.hstack([*vectors.values()]))
    displace = Displacement.fitted(
        spec, states, np.array([[0, 400]]), 0.5, Feedback.fitting(spec), poses.hands, poses.objects
    )
    windows = torch.tensor([[49, 50], [349, 350]])
    history = {name: torch.from_numpy(values)[windows] for name, values in vectors.items()}
    carried = displace.columns({name: torch.from_numpy(each) for name, each in vectors.items()}, np.array([[0, 400]]))
    known = history | {name: column[windows[:, 1]] for name, column in carried.items()}
    batch = Batch(known, torch.zeros(2, 2, 7), windows, slice(None))
    torch.manual_seed(0)
    displace(batch)
    before, after = states[windows[:, 1]], torch.cat([batch.history[name] for name in vectors], -1)[:, 1]
    moved = after - before
    assert moved[:, :3].norm(dim=1).min() > 1e-3
    assert torch.allclose(moved[:, -3:], moved[:, :3], atol=2e-4)
    assert not moved[0, 7:14].any() and moved[:, 3:7].abs().max() < 0.3
    for old, new in zip(
        *(relative_pose(each[1:], *poses.hands, *poses.objects) for each in (before, after)), strict=True
    ):
        assert torch.allclose(old, new, atol=1e-5)


def test_a_frozen_reading_does_not_wind_the_correction_up():
    now = {"pose": wandering(1)[0]}
    course = PathTracker(Feedback.fitting(arm_spec()), np.full((1, STEPS, 7), 0.2, np.float32), now, 0)
    assert not np.any([course.next_correction(now) for _ in range(STEPS)])


def answering(spec, **changes):
    first, *others = spec.action.responses
    return replace(spec, action=replace(spec.action, responses=(replace(first, **changes), *others)))


def test_no_loop_is_closed_on_an_axis_that_hardly_answered():
    feedback = Feedback.fitting(answering(arm_spec(), fit=0.04, scale=1e-5, lag=8))
    assert [each.entry for each in feedback.loops] == [1, 2, 3] and feedback.gain == 0.25


def test_fine_tuning_follows_a_reversed_axis_and_refuses_a_position():
    spec = arm_spec()
    config = TargetsConfig(feedback=Feedback.fitting(spec))
    assert config.fine_tuned(answering(spec, scale=-METRES)).feedback.loops[0].response.scale == -METRES
    with pytest.raises(SettingsError, match="without --init"):
        config.fine_tuned(replace(spec, action=replace(spec.action, roles=("position", *spec.action.roles[1:]))))


@pytest.fixture(scope="module")
def run(write_demos, tmp_path_factory):
    """A point that is stepped, a tenth of a unit at a time, along a quarter of a circle and then stays."""
    random, episodes = np.random.default_rng(0), []
    for _ in range(20):
        place, rows = np.array([1.0, 0.0]) + random.normal(0, 0.05, 2), []
        for angle in np.linspace(0, 2.2, 30).clip(max=np.pi / 2):
            step = 6 * (np.array([np.cos(angle), np.sin(angle)]) - place) + random.normal(0, 0.05, 2)
            rows.append((place, step))
            place = place + 0.1 * step
        episodes.append(dict(zip(("place", "action"), np.float32(rows).swapaxes(0, 1), strict=True)))
    settings = {
        "profile": "action=step",
        "steps": 200,
        "batch_size": 128,
        "progress": False,
        "device": "cpu",
        "threads": 1,
    }
    return diffusion_policy.train(write_demos(episodes), out=tmp_path_factory.mktemp("run"), **settings)


def drive(act, drift):
    place, path = np.float32([1, 0]), []
    for _ in range(16):
        path.append(place := np.float32(place + 0.1 * act({"place": place}) + drift))
    return np.array(path)


def test_the_bare_chunks_do_the_task_open_loop(run):
    chunk = []

    def act(observation):
        if not chunk:
            chunk.extend(run.policy.predict({"place": np.tile(observation["place"], (1, 2, 1))}, seed=0)[0])
        return chunk.pop(0)

    path = drive(act, 0)
    assert np.abs(np.linalg.norm(path, axis=1) - 1).mean() < 0.05 and path[-1, 1] > 0.7


def test_a_controller_takes_back_a_quarter_of_a_slip_at_each_step(run):
    steps = np.arange(1, run.policy.spec.action_horizon + 1)
    slipped = (drive(run.policy.controller(0).act, 0.01) - drive(run.policy.controller(0).act, 0))[: len(steps)]
    assert slipped[:, 0] == pytest.approx(0.01 * (1 - 0.75**steps) / 0.25, rel=0.03)


def test_an_export_closes_the_loop_as_its_checkpoint_does(run, tmp_path):
    pytest.importorskip("onnxscript")
    exported = diffusion_policy.export(run.out, tmp_path / "onnx").policy
    assert drive(exported.controller(0).act, 0.02) == pytest.approx(drive(run.policy.controller(0).act, 0.02), abs=1e-3)
