"""The simulators, against the libraries that they are built on."""

from contextlib import closing

import numpy as np
import pytest

from diffusion_policy.tasks.aloha.world import Aloha
from diffusion_policy.tasks.arms import gl_context, import_mujoco
from diffusion_policy.tasks.metaworld.names import TIER_OF
from diffusion_policy.tasks.metaworld.world import MetaWorld


@pytest.fixture(scope="module")
def world():
    """This task's reset moves a body that has no joint, so the last episode's backdrop must not be reused."""
    with closing(MetaWorld("shelf-place")) as world:
        yield world


def play(world, seed, steps):
    world.reset(seed)
    script = world.script()
    for _ in range(steps):
        world.step(script())
    return world.observe([*world.cameras, *world.vectors()])


def test_the_tiers_hold_every_task_of_meta_world():
    import_mujoco()
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    assert sorted(f"{task}-v3" for task in TIER_OF) == sorted(ALL_V3_ENVIRONMENTS)


def test_an_episode_depends_on_its_seed_alone(world):
    first, other, again = (play(world, seed, 20) for seed in (1, 2, 1))
    assert all(np.array_equal(first[key], again[key]) for key in first)
    assert not any(np.array_equal(first[key], other[key]) for key in first)


def test_a_frame_is_the_one_that_mujoco_draws_whole(world, monkeypatch):
    mujoco = import_mujoco()
    # If another test imported MuJoCo first, its own renderer would look for a screen.
    monkeypatch.setattr(f"{mujoco.Renderer.__module__}.gl_context.GLContext", gl_context)
    play(world, 3, 0)
    play(world, 4, 0)
    script = world.script()
    for _ in range(40):
        world.step(script())
    renderer = mujoco.Renderer(world.model, 128, 128)
    renderer.update_scene(world.data, "corner2")
    renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = 0
    whole = renderer.render()[::-1, ::-1]
    renderer.close()
    assert whole.std() > 20
    np.testing.assert_array_equal(world.observe(["image"])["image"], whole)


def test_aloha_moves_as_in_gym_aloha_and_its_script_succeeds(monkeypatch):
    world = Aloha()
    from gym_aloha.env import AlohaEnv

    monkeypatch.setattr("dm_control.mujoco.Physics.render", lambda *_, **__: np.zeros(1))  # Half a second a step.
    peer = AlohaEnv("transfer_cube", obs_type="pixels_agent_pos")
    peer.reset(seed=7)
    world.reset(7)
    script, actions, succeeded = world.script(), [], False
    while not succeeded and len(actions) < 400:
        actions.append(script())
        reward, succeeded = world.step(actions[-1])
        seen, their_reward, _, _, info = peer.step(actions[-1])
        assert (reward, succeeded) == (their_reward, info["is_success"])
    assert succeeded and np.abs(actions).max() > 1.5
    np.testing.assert_allclose(world.vectors()["joints"], seen["agent_pos"], atol=1e-9)


def test_unstable_physics_fails_an_aloha_episode_and_not_the_next(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warning to a file.
    world = Aloha()
    world.reset(0)
    world.data.qvel[:] = 1e12
    assert world.step(np.zeros(14)) == (0, False)
    world.reset(0)
    script = world.script()
    assert any(world.step(script())[0] for _ in range(150))


def test_the_cloud_lies_where_the_simulator_says_that_things_are(world):
    play(world, 0, 5)
    seen = world.observe(["points", "depth", "hand"])
    points, block = seen["points"][:, :3], world.data.body("obj").xpos
    blue = points[seen["points"][:, 5] > 2 * seen["points"][:, 3:5].max(1)]
    assert np.linalg.norm(np.median(blue, axis=0) - block) < 0.03
    assert np.linalg.norm(points - seen["hand"][3:6], axis=1).min() < 0.012  # A finger tip is a ball of 1 cm.
    assert seen["depth"][0, 0] == 0 and 0.5 < seen["depth"][-1, 64] < 1.5
