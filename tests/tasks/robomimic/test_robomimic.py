"""robosuite against robomimic's own Square demonstrations."""

import json
from contextlib import closing

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import diffusion_policy
from diffusion_policy.datasets.subset import JoinedSource
from diffusion_policy.spec import Feature, Spec
from diffusion_policy.tasks.catalogue import make_task, task_for_data
from diffusion_policy.tasks.simulator import NO_ROBOT, SceneLayout

STATE = ["obs/object", "obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos"]
# The controller of one arm, as robosuite described it before 1.5.
CONTROLLER = {"type": "OSC_POSE", "input_max": 1, "input_min": -1, "kp": 150, "damping": 1, "control_delta": True}
CONTROLLER |= {"output_max": [0.05] * 3 + [0.5] * 3, "output_min": [-0.05] * 3 + [-0.5] * 3, "interpolation": None}


@pytest.fixture(scope="module")
def square(test_data):
    with h5py.File(test_data / "robomimic_square_ph.hdf5") as file:
        yield file


@pytest.fixture(scope="module")
def task(square):
    with diffusion_policy.open_data(square.filename) as source:
        task = task_for_data(source, None, {})
        assert list(task.layout(source, images=True).observations) == STATE
    with closing(task.world()):
        yield task


def start_from(world, state):
    world.reset(0)
    env = world._env
    env.sim.set_state_from_flattened(state.astype(float))
    env.sim.forward()
    env.robots[0].composite_controller.update_state()
    env.robots[0].part_controllers["right"].update_initial_joints(state[1:8].astype(float))


def excerpt(square, path, env_name, rolled=0):
    """Every fortieth step of one demonstration, in a file with `env_args`."""
    with h5py.File(path, "w") as file:
        for key in ["actions", "states", *STATE]:
            file[f"data/demo_0/{key}"] = np.roll(square["data/demo_0"][key][::40], rolled * (key == "obs/object"), 1)
        options = {"robots": ["Panda"], "controller_configs": CONTROLLER, "control_freq": 20, "has_renderer": True}
        file["data"].attrs["env_args"] = json.dumps({"env_name": env_name, "type": 1, "env_kwargs": options})
    return path


def test_observations_are_those_that_the_file_recorded(task, square):
    assert task.environment.id == "robomimic/square"
    demo = square["data/demo_3"]
    for step in (0, 50, 100):
        start_from(task.world(), demo["states"][step])
        for key, seen in task.world().observe(STATE).items():
            np.testing.assert_allclose(seen, demo[key][step], atol=1e-5)


def test_a_teachers_points_are_where_the_file_recorded_the_hand_and_the_nut(task, square):
    demo, model = square["data/demo_3"], task.world().model
    layout = SceneLayout.of(model)
    points = layout.of_states(model, demo["states"][:]).reshape(len(demo["states"]), -1, 3)
    hand, nut = layout.names.index("gripper0_right_grip_site"), layout.names.index("SquareNut_main")
    np.testing.assert_allclose(points[:, hand], demo["obs/robot0_eef_pos"], atol=1e-5)
    np.testing.assert_allclose(points[:, nut], demo["obs/object"][:, :3], atol=1e-5)
    assert layout.robots[nut] == NO_ROBOT != layout.robots[hand]


def test_a_replayed_demonstration_succeeds(task, square):
    demo, world = square["data/demo_1"], task.world()
    start_from(world, demo["states"][0])
    successes = [world.step(action)[1] for action in demo["actions"]]
    assert any(successes) and not any(successes[:60])


def test_a_seed_fixes_the_start(task):
    first, other, again = (task.world().reset(seed) or task.world().snapshot() for seed in (1, 2, 1))
    assert np.array_equal(first, again) and np.abs(first - other)[9:12].max() > 0.01


@pytest.mark.parametrize(
    ("env_name", "rolled", "env", "pose_first"),
    [("NutAssemblySquare", 7, "square", False), ("PickPlaceCan", 0, "can", True), ("Stack", 0, "Stack", None)],
)
def test_env_args_name_the_task_and_the_data_shows_its_order(square, tmp_path, env_name, rolled, env, pose_first):
    with diffusion_policy.open_data(excerpt(square, tmp_path / "demos.hdf5", env_name, rolled)) as source:
        environment = task_for_data(source, None, {}).environment
    assert environment.id == f"robomimic/{env}" and environment.kwargs.get("object_pose_first") is pose_first
    assert environment.kwargs["controller_configs"] == CONTROLLER and "has_renderer" not in environment.kwargs


def test_frames_are_drawn_once_from_the_states_and_hide_the_object(square, tmp_path):
    first, copy = (excerpt(square, tmp_path / name, "NutAssemblySquare") for name in ("one.hdf5", "copy.hdf5"))
    with diffusion_policy.open_data(f"drawn:{first}") as source, diffusion_policy.open_data(f"drawn:{copy}") as again:
        assert source.path == again.path and "obs/object" not in source.columns and source.fps == 20
        assert task_for_data(source, None, {}).environment.id == "robomimic/square"
        front, wrist = (source.read_all(f"obs/{name}_image") for name in ("agentview", "robot0_eye_in_hand"))
    assert front.shape == wrist.shape == (4, 84, 84, 3)
    # The nut is brown. It starts at the far side of the table, and ends on the peg at the near side.
    brown = (front[..., 0].astype(int) - front[..., 2]) > 50
    assert brown[0, :42].sum() > 30 > brown[-1, :42].sum() and brown[-1, 42:].sum() > brown[0, 42:].sum()


@pytest.mark.parametrize("controller", [CONTROLLER, None])
def test_older_steps_are_in_the_world_frame_for_both_of_transports_robots(controller):
    task = make_task("robomimic/transport", {"controller_configs": controller})
    hands = ["obs/robot0_eef_pos", "obs/robot1_eef_pos"]
    with closing(task.world()) as world:
        world.reset(0)
        before = world.observe(hands)
        for _ in range(5):
            world.step(np.tile([1.0, 0, 0, 0, 0, 0, 0], 2))
        moves = np.array([world.observe(hands)[key] - before[key] for key in hands])
        assert not world._env.lite_physics
    np.testing.assert_allclose(moves / np.linalg.norm(moves, axis=1, keepdims=True), [[1, 0, 0]] * 2, atol=0.2)


@pytest.mark.parametrize(
    ("controller", "expected"),
    [
        (CONTROLLER | {"control_delta": False}, ("absolute", "world", False)),
        (
            {"type": "BASIC", "body_parts": {"right": CONTROLLER | {"gripper": {"type": "GRIP"}}}},
            ("delta", "base", True),
        ),
    ],
)
def test_a_controller_means_what_it_did_in_its_own_version(controller, expected):
    with closing(make_task("robomimic/lift", {"controller_configs": controller}).world()) as world:
        arm = world._env.robots[0].part_controllers["right"]
        assert (arm.input_type, arm.input_ref_frame, world._env.lite_physics) == expected


def absolute_copy(square, path):
    """One demonstration as the authors of Diffusion Policy convert it: each step becomes the controller's goal."""
    demo, excerpted = square["data/demo_1"], excerpt(square, path, "NutAssemblySquare")
    steps = demo["actions"][:]
    grip = Rotation.from_quat(demo["obs/robot0_eef_quat"][:]) * Rotation.from_euler("z", -90, degrees=True)
    turned = Rotation.from_rotvec(0.5 * steps[:, 3:6]) * grip
    goals = np.hstack([demo["obs/robot0_eef_pos"][:] + 0.05 * steps[:, :3], turned.as_rotvec(), steps[:, 6:]])
    with h5py.File(excerpted, "r+") as file:
        del file["data/demo_0"]
        square.copy(demo, file["data"], "demo_0")
        file["data/demo_0/actions"][:] = goals
    return goals


def test_absolute_poses_under_a_controller_of_steps_replay_to_success(square, tmp_path):
    goals = absolute_copy(square, tmp_path / "low_dim_abs.hdf5")
    with diffusion_policy.open_data(tmp_path / "low_dim_abs.hdf5") as source:
        task = task_for_data(source, None, {})
        with pytest.raises(diffusion_policy.UserError, match=r"absolute poses, and those of .* are steps"):
            task_for_data(JoinedSource([source, diffusion_policy.open_data(square.filename)]), None, {})
    with closing(task.world()) as world:
        start_from(world, square["data/demo_1/states"][0])
        assert any(world.step(goal)[1] for goal in goals)


def test_a_stored_policy_of_absolute_poses_gets_them_played_as_poses(square, tmp_path):
    def ranged(values):
        return Feature("vector", values.shape[1:], low=tuple(values.min(0)), high=tuple(values.max(0)))

    demo, task = square["data/demo_1"], make_task("robomimic/square", {"controller_configs": CONTROLLER})
    hand = {"obs/robot0_eef_pos": ranged(demo["obs/robot0_eef_pos"][:])}
    for actions, absolute in [(absolute_copy(square, tmp_path / "abs.hdf5"), True), (demo["actions"][:], False)]:
        assert task.blueprint(Spec(observations=hand, action=ranged(actions))).keywords["absolute_actions"] is absolute


@pytest.mark.parametrize(
    ("env_name", "mask", "steps"),
    [
        ("Lift", "20_percent", 400),
        ("NutAssemblySquare", "worse", 500),
        ("TwoArmTransport", "20_percent", 700),
        ("TwoArmTransport", "better", 1100),
    ],
)
def test_episodes_are_as_long_as_robomimic_allows_for_that_data(square, tmp_path, env_name, mask, steps):
    with h5py.File(excerpt(square, tmp_path / "demos.hdf5", env_name), "r+") as file:
        file[f"mask/{mask}"] = [b"demo_0"]
    with diffusion_policy.open_data(tmp_path / "demos.hdf5") as source:
        assert task_for_data(source, None, {}).max_steps == steps


def test_a_file_of_robosuite_1_5_that_names_no_controller_gets_the_defaults_of_1_5(square, tmp_path):
    with h5py.File(excerpt(square, tmp_path / "demos.hdf5", "Lift"), "r+") as file:
        arguments = {"env_name": "Lift", "env_version": "1.5.1", "type": 1, "env_kwargs": {"robots": "Panda"}}
        file["data"].attrs["env_args"] = json.dumps(arguments)
    with diffusion_policy.open_data(tmp_path / "demos.hdf5") as source:
        task = task_for_data(source, None, {})
    with closing(task.world()) as world:
        assert world._env.lite_physics and world._env.robots[0].part_controllers["right"].input_ref_frame == "base"
