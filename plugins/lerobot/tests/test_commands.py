"""LeRobot's own commands drive the toy arm with a policy that was trained here."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from lerobot.scripts import lerobot_rollout
from toy_arm import JOINTS, STEPS, Arm

import diffusion_policy
from diffusion_policy.cli import main
from lerobot_policy_dp.modeling_dp import DPPolicy

OBSERVED, COMMANDED = ([JOINTS[at] for at in order] for order in ([3, 0, 5, 1, 4, 2], [2, 4, 1, 5, 0, 3]))
SPARE = [*OBSERVED[:2], "rail.pos", *OBSERVED[2:]]
"""With a joint more than the policy knows, LeRobot does no reordering of its own."""


@pytest.fixture(scope="module")
def run(recorded, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return diffusion_policy.train(recorded, out=out, preset="fast", steps=20, batch_size=8, progress=False)


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("arm")
    assert main(["export", str(run.out), "--to", "lerobot", "--out", str(out)]) == 0
    return out


def ours(policy, seed, start=0, **options):
    """What our controller does with the arm, in a loop without LeRobot."""
    arm, actions = Arm(start), []
    controller = policy.controller(seed, **options)
    controller.reset(last_action=arm.state())
    for _ in range(STEPS):
        frames = {f"observation.images.{name}": frame for name, frame in arm.frames().items()}
        actions.append(controller.act({"observation.state": arm.state(), **frames}))
        arm.move(dict(zip(JOINTS, actions[-1], strict=True)))
    assert np.ptp(actions, axis=0).min() > 1
    return np.array(actions)


def sent(log, start=0):
    lines = map(json.loads, log.read_text().splitlines())
    return np.array([[line[name] for name in JOINTS] for line in lines if line["seed"] == start], np.float32)


def flags(policy, log, changes):
    given = {"policy.path": policy, "policy.seed": 7, "robot.type": "toy", "robot.log": log, "play_sounds": False}
    given |= {"return_to_initial_position": False} | changes
    return [
        f"--{name}={json.dumps(each) if isinstance(each, list | dict | bool) else each}" for name, each in given.items()
    ]


@pytest.fixture
def roll_out(exported, tmp_path, monkeypatch):
    """`lerobot-rollout` in this process, which spares its seconds of imports."""
    monkeypatch.setattr(lerobot_rollout.ProcessSignalHandler, "_register_handlers", lambda _: None)

    def roll_out(changes):
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout", *flags(exported, tmp_path / "log", changes)])
        lerobot_rollout.main()
        return sent(tmp_path / "log")

    return roll_out


def test_lerobot_rollout_sends_our_controllers_actions_to_shuffled_joints(run, exported, run_program, tmp_path):
    robot = {"robot.discover_packages_path": "toy_arm", "robot.observed": SPARE, "robot.commanded": COMMANDED}
    done = run_program("lerobot-rollout", *flags(exported, tmp_path / "log", robot))
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(sent(tmp_path / "log"), ours(run.policy, 7))


def test_lerobot_eval_gives_each_episode_its_own_controller_and_seed(run, exported, run_program, tmp_path):
    env = [
        f"--env.observed={json.dumps(SPARE)}",
        f"--env.commanded={json.dumps(COMMANDED)}",
        f"--env.log={tmp_path}/log",
    ]
    counts = ["--seed=50000", "--eval.n_episodes=4", "--eval.batch_size=2", "--eval.use_async_envs=false"]
    words = [f"--policy.path={exported}", "--env.discover_packages_path=toy_arm", "--env.type=toy", *env, *counts]
    done = run_program("lerobot-eval", *words, f"--output_dir={tmp_path}/scores")
    assert done.returncode == 0 and (tmp_path / "scores/eval_info.json").is_file(), done.stderr
    for seed in range(50_000, 50_004):
        np.testing.assert_array_equal(sent(tmp_path / "log", seed), ours(run.policy, seed, seed))


def test_a_missing_joint_is_one_message_before_the_robot_is_connected(exported, run_program, tmp_path):
    robot = {"robot.discover_packages_path": "toy_arm", "robot.observed": ["base.pos", *JOINTS[1:]]}
    done = run_program("lerobot-rollout", *flags(exported, tmp_path / "log", robot))
    assert done.returncode == 2 and "Traceback" not in done.stderr and not (tmp_path / "log").exists()
    assert done.stderr.splitlines()[-1].startswith(
        "error: The policy observes 'shoulder_pan.pos', which the robot lacks"
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"robot.observed": OBSERVED, "robot.commanded": COMMANDED},
        {"robot.views": ["hand", "front"], "rename_map": {"observation.images.hand": "observation.images.wrist"}},
    ],
)
def test_neither_the_order_of_joints_nor_a_renamed_camera_changes_an_action(changes, run, roll_out):
    np.testing.assert_array_equal(roll_out(changes), ours(run.policy, 7))


def test_options_reach_the_controller(run, roll_out):
    options = {"blend": 2, "max_step": 0.5}
    np.testing.assert_array_equal(actions := roll_out({"policy.controller": options}), ours(run.policy, 7, **options))
    assert np.abs(np.diff(actions, axis=0, prepend=Arm(0).state()[None])).max() < 0.501


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"policy.speed": 0.5, "policy.n_action_steps": 3}, {"speed": 0.5, "action_horizon": 3}),
        ({"fps": 60}, {"control_hz": 60}),
        ({"fps": 20, "policy.speed": 0.5}, {"control_hz": 20, "speed": 0.5}),
    ],
)
def test_a_lower_speed_another_rate_and_sooner_plans_reach_the_controller(changes, options, run, roll_out):
    np.testing.assert_array_equal(roll_out(changes), ours(run.policy, 7, **options))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_at_a_terminal_the_rollout_ends_by_asking_how_the_trial_went(exported, run_program, tmp_path):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"maybe\ns\n")
    changes = {"robot.discover_packages_path": "toy_arm", "policy.record": tmp_path / "trials"}
    done = run_program("lerobot-rollout", *flags(exported, tmp_path / "log", changes), stdin=terminal)
    os.close(keyboard), os.close(terminal)
    assert done.returncode == 0 and "Trial 0: success" in done.stdout, done.stderr
    with diffusion_policy.open_data(tmp_path / "trials") as source:
        np.testing.assert_array_equal(source.read_all("action"), sent(tmp_path / "log"))


def test_planning_in_the_background_starts_with_the_same_chunk(run, roll_out):
    actions = roll_out({"policy.controller": {"background": True, "on_late": "hold"}})
    assert len(actions) == STEPS
    np.testing.assert_array_equal(actions[:4], ours(run.policy, 7)[:4])


def test_a_hub_id_runs_from_the_hubs_cache(run, exported, roll_out, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--someone--arm", "a" * 40
    shutil.copytree(exported, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    np.testing.assert_array_equal(roll_out({"policy.path": "someone/arm"}), ours(run.policy, 7))


def test_an_onnx_export_runs_too(run, roll_out, tmp_path):
    diffusion_policy.export(run.policy, tmp_path / "onnx")
    assert main(["export", str(tmp_path / "onnx"), "--to", "lerobot", "--out", str(tmp_path / "arm")]) == 0
    np.testing.assert_allclose(roll_out({"policy.path": tmp_path / "arm"}), ours(run.policy, 7), atol=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"robot.commanded": JOINTS[:5]}, "commands 'gripper.pos', which the robot lacks"),
        ({"robot.commanded": SPARE}, "needs a command for 'rail.pos'"),
        ({"policy.names": {"action": list("abcdef")}}, "commands 'a', 'b'"),
        ({"policy.speed": 2}, "at most 1"),
        ({"policy.n_action_steps": 99}, "action_horizon is 99"),
        ({"policy.server": "arm"}, "Write ws://"),
        ({"policy.controller": {"backgrund": True}}, "nearest is 'background'"),
        ({"policy.controller": {"blend": -1}}, "blend is -1"),
        ({"inference.type": "rtc"}, "--policy.controller"),
    ],
)
def test_a_mistake_never_connects_the_robot(changes, message, roll_out, tmp_path):
    with pytest.raises(ValueError, match=message):
        roll_out(changes)
    assert not (tmp_path / "log").exists()


def test_a_loop_of_ones_own_has_to_name_the_joints(run, exported):
    policy, arm = DPPolicy.from_pretrained(exported, cli_overrides=["--seed=7"]), Arm(0)
    batch = {f"observation.images.{name}": torch.tensor(frame[None]) for name, frame in arm.frames().items()}
    batch["observation.state"] = torch.tensor(arm.state(OBSERVED)[None])
    with pytest.raises(diffusion_policy.UserError, match="never matched by position"):
        policy.select_action(batch)
    policy.meet(OBSERVED, JOINTS[::-1])
    np.testing.assert_array_equal(policy.select_action(batch)[0], ours(run.policy, 7)[0, ::-1])


def test_an_arm_that_is_parked_outside_the_recorded_range_is_led_back_step_by_step(run, roll_out, monkeypatch):
    start, parked = Arm.__init__, {"shoulder_pan.pos": -95.0, "wrist_roll.pos": -60.0}
    monkeypatch.setattr(Arm, "__init__", lambda arm, seed: start(arm, seed) or arm.angles.update(parked))
    steps = np.abs(np.diff(roll_out({}), axis=0, prepend=Arm(0).state()[None]))
    # The demonstrations moved by up to 10 a step, and the guard allows twice that.
    assert steps.max() < 21 and steps[0, 4] > 15
