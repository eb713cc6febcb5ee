"""A hand slides to a goal in a small MuJoCo scene. The demonstrations have their goals in only a part of it."""

import json
import logging
import signal
import sys

import gymnasium
import mujoco
import numpy as np
import pytest
import torch
from gymnasium import spaces

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.rl.distillation import TeacherLearner
from diffusion_policy.rl.imitation_learner import ImitationLearner
from diffusion_policy.rl.teacher import ScenePointsConfig, not_yet_relevant
from diffusion_policy.runtime.alarm.statistics import TrainingStatistics
from diffusion_policy.tasks.simulator import NO_ROBOT, SCENE, SceneLayout

XML = """
<mujoco>
  <option gravity="0 0 0"/>
  <worldbody>
    <site name="goal"/>
    <body name="lamp" pos="1 1 0"><geom size="0.1" contype="0" conaffinity="0"/></body>
    <body name="ball" pos="0 2 0"><freejoint/><geom size="0.1" contype="0" conaffinity="0"/></body>
    <body name="arm" pos="0 0 0.5">
      <joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/>
      <geom size="0.1" contype="0" conaffinity="0"/><site name="hand" pos="0 0 -0.5"/>
    </body>
  </worldbody>
  <actuator><position joint="x"/><position joint="y"/></actuator>
</mujoco>
"""
SIDE, STEPS = 24, 8
PIXELS = np.stack(np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2), -1)


class Reach(gymnasium.Env):
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    observation_space = spaces.Dict({"top": spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), "hand": action_space})

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(XML)
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        self.goal = (options or {}).get("spread", 0.8) * np.random.default_rng(seed).uniform(-1, 1, 2)
        self.model.site("goal").pos[:2] = self.goal
        return self.moved_to(np.zeros(2)), {}

    def moved_to(self, hand):
        self.data.qpos[-2:] = hand
        mujoco.mj_kinematics(self.model, self.data)
        self.data.site("goal").xpos[:2] = self.goal
        frame = np.zeros((SIDE, SIDE, 3), np.uint8)
        frame[..., 0] = 255 * np.exp(-np.square(PIXELS - self.goal).sum(-1) / 0.03)
        return {"top": frame, "hand": hand.astype(np.float32)}

    def step(self, action):
        return self.moved_to(action), 0.0, False, False, {"is_success": np.linalg.norm(action - self.goal) < 0.1}


def demonstration(seed, spread=0.45):
    env, steps = Reach(), []
    seen = env.reset(seed=seed, options={"spread": spread})[0]
    for _ in range(STEPS):
        action = (seen["hand"] + 0.4 * (env.goal - seen["hand"])).astype(np.float32)
        steps.append(seen | {"action": action})
        seen = env.step(action)[0]
    return {name: np.stack([each[name] for each in steps]) for name in steps[0]}


@pytest.fixture(scope="module")
def narrow(train_tiny, write_demos):
    gymnasium.register("Reach-v0", Reach, max_episode_steps=STEPS)
    sizes = {"hand.hands": 0, "hand.whole_size": SIDE, "hand.channels": 8, "hand.keypoints": 4, "hand.landmarks": 0}
    sizes |= {"condition.width": 32, "mlp.width": 32, "mlp.blocks": 1}
    options = {"pred_horizon": 3, "action_horizon": 1, "batch_size": 16, "sampling_steps": 1, "blur_state": False}
    data = write_demos([demonstration(seed) for seed in range(12)])
    return train_tiny(data, env="Reach-v0", preset="arm", steps=200, set=sizes, learning_rate=0.01, **options).out


@pytest.fixture
def practise(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "diffusion_policy")
    monkeypatch.setattr("diffusion_policy.rl.teacher.WIDTH", 48)
    monkeypatch.setattr("diffusion_policy.rl.teacher.BATCH_SIZE", 64)
    usual = {"out": tmp_path / "run", "progress": False, "threads": 1, "device": "cpu", "round_episodes": 32}
    return lambda policy=None, **changes: diffusion_policy.practise(policy, **usual | changes)


def success(policy):
    return diffusion_policy.evaluate(policy, 128, seed=60_000, progress=False).success_rate


def test_the_plain_command_uses_a_teacher_and_the_policy_reaches_goals_that_it_never_did(practise, narrow, caplog):
    before, after = diffusion_policy.load(narrow), diffusion_policy.load(practise(narrow, steps=900, reuse=8).out)
    assert success(after) > success(before) + 0.15  # Over 128 episodes each, luck moves the gap by about 0.06.
    training = after.config.training
    assert training["algo"] == "teacher" and training["teacher"]["reads"] == ["goal", "hand"]
    assert "goal, as seen from hand" in caplog.text and "The teacher succeeded in" in caplog.text
    assert after.config.encoders == before.config.encoders and after.spec.observations.keys() == {"top", "hand"}

    there = np.array([0.55, 0.55], np.float32)
    assert max(before.spec.action.high) < 0.45 < min(after.spec.action.high)
    assert max(before.spec.observations["hand"].high) < 0.45 < min(after.spec.observations["hand"].high)
    assert after.spec.action.change == before.spec.action.change
    known = [TrainingStatistics.from_plain(each.config.usual).states for each in (before, after)]
    assert known[1].distance(there) < known[0].distance(there) / 2


@pytest.mark.parametrize("algo", ["apex", "impala"])
def test_the_teacher_can_practise_with_a_chooser_which_the_policy_does_not_keep(practise, narrow, monkeypatch, algo):
    stages, absorb = set(), TeacherLearner.absorb

    def noted(course, experience, progress):
        stages.add((experience.stage, "chunks" in experience.columns))
        absorb(course, experience, progress)

    monkeypatch.setattr(TeacherLearner, "absorb", noted)
    run = practise(narrow, teacher_algo=algo, steps=40, rollouts=0, width=16, proposals=2)
    assert stages == {("choosing", True), ("teaching", False)}
    assert run.policy.config.chooser is None and run.policy.config.training["settings"]["teacher_algo"] == algo


def test_the_demonstrations_are_played_again_for_the_points_that_they_do_not_hold(
    practise, narrow, write_demos, monkeypatch
):
    given = []
    monkeypatch.setattr(TeacherLearner, "__init__", lambda *arguments: given.extend(arguments[3:]) or sys.exit())
    seeds = [9, 2, 14, 5, 0]  # The recording does not say which.
    with pytest.raises(SystemExit):
        practise(narrow, data=write_demos([demonstration(seed, spread=0.8) for seed in seeds]))
    layout, _, shown = given
    goals = [each[SCENE][0, -1].reshape(-1, 3)[layout.names.index("goal"), :2] for each in shown]
    drawn = [0.8 * np.random.default_rng(seed).uniform(-1, 1, 2) for seed in seeds]
    np.testing.assert_allclose(sorted(map(tuple, goals)), sorted(map(tuple, drawn)), 1e-6)


def test_without_demonstrations_the_teacher_begins_from_the_successes_of_the_policy(practise, narrow, caplog):
    practise(narrow, data=(), steps=20, rollouts=0)
    assert "of the policy's successes, the teacher finds what matters: goal, as seen from hand" in caplog.text


def test_without_the_state_only_the_denoiser_learns(practise, narrow):
    run = practise(narrow, algo="self", steps=10, rollouts=0)
    before, after = (diffusion_policy.load(each).network.state_dict() for each in (narrow, run.out))
    changed = {name.partition(".")[0] for name in before if not torch.allclose(before[name], after[name], atol=1e-7)}
    assert changed == {"conditioner", "denoiser", "continuation"} and "teacher" not in run.policy.config.training


def test_a_run_that_is_stopped_while_its_teacher_practises_resumes(practise, narrow, monkeypatch):
    update = ImitationLearner.update
    with monkeypatch.context() as patch:
        patch.setattr(ImitationLearner, "update", lambda *given: signal.raise_signal(signal.SIGINT) or update(*given))
        with pytest.raises(KeyboardInterrupt):
            practise(narrow, steps=12, rollouts=0)
    run = practise(resume=True)
    assert run.steps == 12 and "loss" in run.metrics[-1]
    assert json.loads((run.out / "settings.json").read_text())["algo"] == "teacher"


def test_a_teacher_needs_a_camera_policy_and_mujoco(practise, narrow, aimless, monkeypatch):
    with pytest.raises(UserError, match="--algo apex"):
        practise(aimless, algo="teacher")
    monkeypatch.setattr(SceneLayout, "of", lambda model: None)
    with pytest.raises(UserError, match=r"does not give MuJoCo's model and data\. Use --algo self"):
        practise(narrow, algo="teacher")
    assert practise(narrow, steps=1, rollouts=0).policy.config.training["algo"] == "self"


def test_a_scene_has_the_bodies_the_sites_and_the_axes_of_what_can_turn():
    model = mujoco.MjModel.from_xml_string(XML)
    data, layout = mujoco.MjData(model), SceneLayout.of(model)
    data.qpos[3:7] = [np.sqrt(0.5), 0, 0, np.sqrt(0.5)]  # A quarter turn about z.
    mujoco.mj_kinematics(model, data)
    points = dict(zip(layout.names, layout.read(data).reshape(-1, 3), strict=True))
    assert points["the x axis of ball"] == pytest.approx([0, 2.04, 0], abs=1e-6)
    assert points["the z axis of ball"] == pytest.approx([0, 2, 0.04], abs=1e-6)
    assert [name for name, robot in zip(layout.names, layout.robots, strict=True) if robot != NO_ROBOT] == [
        "arm",
        "hand",
    ]


def test_points_that_keep_still_or_only_repeat_another_are_left_out():
    random = np.random.default_rng(0)
    cube, cup, arm = random.normal(size=(3, 200, 3))
    points = {"wall": 0 * cube, "cube": cube, "its lid": cube + 0.1, "cup": 0.5 * cup}
    points |= {"elbow": 3 + 2 * arm, "finger": cube + 0.1 * arm}
    layout = SceneLayout([], [], [], [*points], [NO_ROBOT] * 4 + [7, 7])
    found = ScenePointsConfig.fitted(layout, torch.from_numpy(np.hstack([*points.values()])))
    objects, hands = ([layout.names[point] for point in each] for each in (found.objects, found.hands))
    assert objects in (["cube", "cup"], ["its lid", "cup"]) and hands == ["finger"]


def test_a_goal_does_not_matter_until_something_has_moved():
    objects = torch.zeros(6, 3, 3)
    objects[3:, 0, 2] = 0.2  # The first is lifted, and the second follows later. The third is the goal.
    objects[5:, 1, 0] = 0.1
    assert not_yet_relevant(objects).T.tolist() == [[False] * 6, [False] * 6, [True] * 3 + [False] * 3]
    assert not not_yet_relevant(objects[:3]).any()  # Where nothing moves, the hand itself has to reach the goal.
