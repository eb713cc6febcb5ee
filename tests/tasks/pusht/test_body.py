import json
import math

import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy.tasks.pusht.scene import GOAL, POSE
from pusht_sim import PushTEnv


def test_turning_the_whole_scene_about_its_centre_changes_only_the_bodys_axes():
    torch.manual_seed(0)
    body, angle = diffusion_policy.load("pusht-state", device="cpu").network.encoders[0], 0.9
    effector, pose, goal = 200 + 60 * torch.randn(8, 2, 2), *(200 + 30 * torch.randn(2, 8, 1, 3))
    rotation = torch.tensor([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])

    def turned(values):
        return torch.cat([(values[..., :2] - 256) @ rotation + 256, values[..., 2:] + angle], -1)

    before = body({"state": effector, POSE: pose, GOAL: goal})
    after = body({"state": turned(effector), POSE: turned(pose), GOAL: turned(goal)})
    torch.testing.assert_close(before[:, :-4], after[:, :-4], atol=1e-3, rtol=0)
    assert (before[:, -4:] - after[:, -4:]).abs().max() > 0.5
    assert not torch.allclose(body({"state": effector, POSE: pose}), before, atol=0.1)


def test_the_bundled_locator_finds_blocks_that_it_has_not_seen():
    env, states, frames = PushTEnv(legacy=True, render_action=False), [], []
    for seed in range(50_000, 50_040):
        states.append(env.reset(seed=seed)[0])
        frames.append(env.render())
    locator = diffusion_policy.load("pusht-image", device="cpu").network.encoders[0].locator
    images, poses = torch.from_numpy(np.stack(frames)), torch.from_numpy(np.float32(states)[:, 2:])
    assert locator.error({"image": images[:, None], POSE: poses[:, None]}) < 2
    assert locator.error({"image": images.roll(1, 0)[:, None], POSE: poses[:, None]}) > 50


def test_a_locator_learns_from_the_recorded_poses(train_tiny, pusht_zarr):
    run = train_tiny(pusht_zarr, preset="fast", steps=100, auxiliary_batch_size=8, set={"body.locator_width": 16})
    assert run.metrics[-1]["locator_loss"] < 30  # Guessing the middle is off by over 100 px.


@pytest.mark.parametrize("change", [{"crop_ratio": 0.9}, {"env": "none"}, {"relative_actions": False}])
def test_settings_that_rule_out_the_bodys_frame_train_end_to_end(train_tiny, pusht_zarr, change):
    policy = train_tiny(pusht_zarr, preset="fast", **change).policy
    assert policy.config.encoders[0].kind == "compact" and policy.config.codecs[-1].kind == "scale"


def test_data_without_the_blocks_pose_trains_end_to_end(train_tiny, write_demos, pusht_episodes, history, caplog):
    caplog.set_level("INFO", "diffusion_policy")
    run = train_tiny(
        write_demos([episode | {"state": episode["state"][:, :2]} for episode in pusht_episodes]), preset="fast"
    )
    assert "does not hold the body's pose" in caplog.text
    policy = diffusion_policy.load(run.out)
    assert policy.config.encoders[0].kind == "compact"
    stored = json.loads((run.out / "settings.json").read_text())
    assert (policy.config.denoiser.token_steps, stored["batch_size"]) == (4, 4)  # The other recipe, but our batch.
    assert diffusion_policy.train(out=run.out, resume=True, progress=False).steps == run.steps
    assert policy.predict(history, seed=0).shape == (10, 8, 2)


def test_an_image_policy_reads_no_pose_even_if_it_is_offered_one(history):
    policy = diffusion_policy.load("pusht-image")
    alone = policy.predict({name: history[name] for name in ("image", "agent_pos")}, seed=0)
    np.testing.assert_array_equal(policy.predict(history | {"body_pose": np.zeros((10, 3))}, seed=0), alone)


@pytest.mark.parametrize(
    "change", [{}, {"pred_horizon": 32}, {"set": {"denoiser.token_steps": 4}}, {"set": {"denoiser.widths": (16,)}}]
)
def test_the_denoiser_can_tell_the_halves_of_a_chunk_apart(train_tiny, write_demos, change):
    values = np.random.default_rng(0).uniform(100, 400, (60, 5)).astype(np.float32)
    data = write_demos([{"state": values, "action": values[:, :2]}])
    policy = train_tiny(data, preset="state", env="pusht", **change).policy
    sample, rest = torch.randn(1, policy.spec.pred_horizon, 2), (torch.ones(1), torch.randn(1, 16))
    half, denoiser = policy.spec.pred_horizon // 2, policy.network.denoiser
    assert not torch.allclose(denoiser(sample.roll(half, 1), *rest), denoiser(sample, *rest).roll(half, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"preset": "classic", "body_frame": True, "env": "none"}, "no simulator declares"),
        ({"set": {"denoiser.kernel_size": 1, "denoiser.token_steps": 2}}, "from 3"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(train_tiny, pusht_zarr, change, cause):
    with pytest.raises(diffusion_policy.UserError, match=cause):
        train_tiny(pusht_zarr, **{"preset": "fast"} | change)


def test_another_goal_than_the_trained_one_is_a_warning(caplog, short_episodes):
    diffusion_policy.evaluate("pusht-state", 1, seed=50_000)
    assert "trained for" not in caplog.text
    diffusion_policy.evaluate("pusht-state", 1, seed=50_000, env_kwargs={"goal_pose": [200, 300, 0]})
    assert "trained for, (256, 256, 0.785)" in caplog.text
