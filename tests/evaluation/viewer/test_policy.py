"""What `view --policy` adds, against where the test drew things and against the policy's own predictions."""

import cv2
import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import Feature, Spec
from diffusion_policy.datasets.formats.zarr.trials import Plans
from diffusion_policy.evaluation.viewer.overlay import planned_states
from diffusion_policy.spec import Response

pytest.importorskip("rerun")

HEIGHT, WIDTH, STEPS, GRASP = 144, 192, 40, 20


def fetching(seed, shift=(0, 0)):
    """A hand goes to a red ball, and takes it to a bin. The state is the hand's pixel, and the target its next."""
    room, hand = (
        np.random.default_rng(0).integers(*each, np.uint8) for each in [(20, 90, (9, 12, 3)), (130, 256, (4, 4, 1))]
    )
    room, hand = room.repeat(16, 0).repeat(16, 1), hand.repeat(6, 0).repeat(6, 1)
    start = np.random.default_rng(seed).uniform([48, 72], [144, 120])
    path = np.concatenate([np.linspace([96, 20], start - [0, 18], GRASP), np.linspace(start - [0, 18], [160, 36], 21)])
    balls = np.where(np.arange(STEPS)[:, None] < GRASP, start, path[:-1] + np.array([0, 18]))
    frames = np.repeat(room[None], STEPS, 0)
    for frame, ball, (x, y) in zip(frames, balls, np.rint(path - 11.5).astype(int), strict=False):
        cv2.circle(frame, np.rint(16 * ball).astype(int).tolist(), 96, (230, 40, 40), -1, cv2.LINE_AA, 4)
        frame[y : y + 24, x : x + 24] = hand
    episode = {"camera": np.roll(frames, shift, (2, 1)), "hand": np.float32(path[:-1]), "action": np.float32(path[1:])}
    return episode, balls + shift


@pytest.fixture(scope="module")
def policy(write_demos, tmp_path_factory):
    """It reads the frames at half their size."""
    data = write_demos([fetching(seed)[0] for seed in range(10)])
    settings = {"steps": 6, "batch_size": 8, "set": {"objects.updates": 120}, "precision": "float32", "image_size": 96}
    out = tmp_path_factory.mktemp("run")
    return diffusion_policy.train(data, out=out, holdout=0, progress=False, device="cpu", **settings).policy


@pytest.fixture(scope="module")
def shown(policy, write_demos, read_rrd, tmp_path_factory):
    """A new episode; the same after a bump to the camera; and the same with its lens covered and a lost reading."""
    episodes = [fetching(50)[0], fetching(50, (4, -3))[0], fetching(50)[0]]
    episodes[2]["camera"][16:], episodes[2]["hand"][30] = 0, np.nan
    path = tmp_path_factory.mktemp("shown") / "a.rrd"
    diffusion_policy.view(write_demos(episodes), policy=policy, save=path)
    return dict(sorted(read_rrd(path).items()))


def marks(saved, name):
    """The first mark of each step."""
    rows = saved.column(f"/cameras/camera/{name}", "Points2D:positions")[1]
    return np.array([row[0] if row else [np.nan] * 2 for row in rows]) - 0.5


def test_the_marks_lie_on_the_hand_and_the_ball_even_after_a_bump(shown):
    (episode, balls), (still, bumped, _) = fetching(50), shown.values()
    offsets = marks(still, "hands") - episode["hand"]
    assert np.abs(offsets).max() < 12 and offsets.std(0).max() < 1.5
    assert np.median(marks(bumped, "hands") - marks(still, "hands"), 0) == pytest.approx([4, -3], abs=1)
    assert np.nanmedian(np.linalg.norm(marks(still, "objects") - balls, axis=1)) < 5
    assert np.nanmedian(marks(bumped, "objects") - marks(still, "objects"), 0) == pytest.approx([4, -3], abs=1.5)


def test_the_close_crop_is_the_frame_around_the_hand(shown, policy):
    still, frames = next(iter(shown.values())), fetching(50)[0]["camera"]
    crops = still.pictures(r"/crops/camera/hand\ 1")
    side = round(WIDTH * next(each.spans[0] for each in policy.config.encoders if each.kind == "hand"))
    around = cv2.getRectSubPix(frames[18], (side, side), marks(still, "hands")[18].tolist())
    expected = cv2.resize(around, crops.shape[1:3], interpolation=cv2.INTER_AREA)
    assert len(crops) == STEPS and np.corrcoef(crops[18].ravel(), expected.ravel())[0, 1] > 0.95
    assert np.abs(crops[18].astype(int) - expected).mean() < 8


def test_the_plan_is_the_controllers_and_its_path_leads_from_the_hand_through_its_targets(shown, policy):
    still, episode = next(iter(shown.values())), fetching(50)[0]
    controller = policy.controller(0, limits=False, check_observations=False)
    actions = np.array(
        [controller.act({name: episode[name][step] for name in ("camera", "hand")}) for step in range(12)]
    )
    planned = np.hstack([still.numbers(f"/joints/{entry}/plan") for entry in range(2)])
    assert planned[:12] == pytest.approx(actions, abs=1e-3)
    steps, paths = still.column("/cameras/camera/plan", "LineStrips2D:strips")
    horizon = policy.spec.action_horizon
    assert steps == list(range(0, STEPS, horizon))
    (path,), now = np.array(paths[1]) - 0.5, steps[1]
    assert path[0] == pytest.approx(marks(still, "hands")[now], abs=0.01)
    assert path[1 : 1 + horizon] - path[0] == pytest.approx(planned[now : now + horizon] - episode["hand"][now], abs=2)


def test_a_covered_lens_raises_an_alarm_at_its_step_and_a_lost_reading_is_named(shown):
    name, faulty = list(shown.items())[2]
    events = dict(reversed(faulty.events()))
    assert "alarm" in name and events[16].startswith("alarm") and "'camera'" in events[16]
    assert events[30].startswith("error") and "'hand'" in events[30]
    assert not any("'camera'" in text for _, text in next(iter(shown.values())).events())


def test_entries_that_answer_no_action_follow_the_commanded_motion():
    """Under steps, the hand's position answers the action, and a joint's angle is only a function of it."""
    steps = np.random.default_rng(0).normal(size=(200, 1))
    position = 0.1 * (steps.cumsum(0) - steps)
    action = Feature("vector", (1,), roles=("step",), responses=(Response("state", 0, scale=0.1),))
    spec = Spec(observations={"state": Feature("vector", (2,))}, action=action)
    state, plans = np.hstack([position, 5 - 3 * position]), Plans(np.array([20]), np.ones((1, 4, 1)))
    (path,) = planned_states(spec, {"state": state}, steps, plans)["state"]
    assert path - state[20] == pytest.approx(np.arange(5)[:, None] * [0.1, -0.3], rel=0.02)


def test_push_ts_targets_are_drawn_where_they_lie_in_the_picture(state_run, pusht_zarr, read_rrd, tmp_path):
    diffusion_policy.view(pusht_zarr, policy=state_run.out, episodes=0, save=tmp_path / "a.rrd")
    (saved,) = read_rrd(tmp_path / "a.rrd").values()
    planned = np.hstack([saved.numbers(f"/joints/{entry}/plan") for entry in range(2)])
    (path,) = saved.column("/cameras/img/plan", "LineStrips2D:strips")[1][0]
    assert np.array(path[:8]) == pytest.approx(planned[:8] * 96 / 512, abs=1e-3)


def test_a_whole_frame_encoder_shows_its_central_crop(train_tiny, pusht_zarr, pusht_episodes, read_rrd, tmp_path):
    run = train_tiny(pusht_zarr, preset="fast", crop_ratio=0.5, steps=1)
    diffusion_policy.view(pusht_zarr, policy=run.policy, episodes=0, save=tmp_path / "a.rrd")
    (saved,) = read_rrd(tmp_path / "a.rrd").values()
    assert np.array_equal(saved.pictures("/crops/img/input"), pusht_episodes[0]["img"][:, 24:72, 24:72])


def test_a_trial_gets_the_marks_and_keeps_the_plans_that_it_ran(policy, read_rrd, tmp_path):
    episode, controller = fetching(50)[0], policy.controller(7, record=tmp_path / "trials", limits=False)
    sent = [controller.act({name: episode[name][step] for name in ("camera", "hand")}) for step in range(10)]
    controller.mark(False)
    controller.close()
    (saved,) = read_rrd(
        diffusion_policy.view(tmp_path / "trials", policy=policy, save=tmp_path / "a.rrd").path
    ).values()
    assert saved.numbers("/joints/0/plan")[:, 0] == pytest.approx(np.array(sent)[:, 0], abs=1e-4)
    assert np.abs(marks(saved, "hands") - episode["hand"][:10]).max() < 12
    assert saved.column("/cameras/camera/plan", "LineStrips2D:strips")[0][:2] == [0, policy.spec.action_horizon]
