"""The default recipe as a whole."""

import cv2
import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.spec import Feature, Spec
from diffusion_policy.training.recipes.geometry import tracked_offsets

QUIET = {"progress": False, "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def run(slider_zarr, tmp_path_factory):
    return diffusion_policy.train(slider_zarr, out=tmp_path_factory.mktemp("run"), steps=4, batch_size=4, **QUIET)


@pytest.fixture
def history(film_arms):
    frames = film_arms(1, episodes=1, steps=6)[0]["camera"].reshape(3, 2, 96, 96, 3)
    return {"camera": frames, "q": np.random.default_rng(0).uniform(250, 650, (3, 2, 2)).astype(np.float32)}


def test_it_is_the_default_and_shows_the_hand_that_it_found(run):
    assert run.policy.config.recipe["preset"] == "arm"
    assert run.policy.config.encoders[0].landmarks
    first = cv2.imread(str(run.out / "hands.png"))[:240, :240]
    ring = np.argwhere((first == (255, 255, 0)).all(-1)).mean(0)
    hand = np.argwhere(first.min(-1) > 120).mean(0)
    assert np.linalg.norm(ring - hand) < 10


def test_the_checkpoint_acts_as_the_run_did(run, history):
    expected = run.policy.predict(history, seed=0)
    assert np.array_equal(diffusion_policy.load(run.out, device="cpu").predict(history, seed=0), expected)
    one = {name: values[:1] for name, values in history.items()}
    assert run.policy.predict(one, seed=0) == pytest.approx(expected[:1], abs=1e-4)


def test_it_resumes_bit_for_bit(run, slider_zarr, history, tmp_path, monkeypatch):
    from diffusion_policy.training.learner import Learner

    update = Learner.update

    def stop_at_the_third(self, step, *arguments):
        if step == 2:
            raise RuntimeError("The power failed.")
        return update(self, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power"):
        patch.setattr(Learner, "update", stop_at_the_third)
        diffusion_policy.train(slider_zarr, out=tmp_path, save_every_s=0, steps=4, batch_size=4, **QUIET)
    assert (tmp_path / "checkpoint/resume.safetensors").exists()
    resumed = diffusion_policy.train(out=tmp_path, resume=True, **QUIET)
    assert np.array_equal(resumed.policy.predict(history, seed=0), run.policy.predict(history, seed=0))


def test_it_goes_either_way_round_an_obstacle_and_never_through_it(write_demos, tmp_path):
    """From (0, -1) to (0, 1), past a disc of radius 0.2 at the origin. The mean of the two ways hits it."""
    generator, episodes, along = np.random.default_rng(0), [], np.linspace(-1, 1, 25)
    for number in range(40):
        bulge = (-1) ** number * generator.uniform(0.5, 0.6) * np.cos(np.pi / 2 * along)
        path = np.column_stack([bulge + generator.normal(0, 0.02), along]).astype(np.float32)
        episodes.append({"place": path[:-1], "action": np.diff(path, axis=0)})
    settings = {"steps": 600, "batch_size": 128, "holdout": 0, "prefix": False}
    policy = diffusion_policy.train(write_demos(episodes), out=tmp_path, **settings, **QUIET).policy

    path = np.tile(np.float32([0, -1]), (200, 2, 1))
    while path.shape[1] < 26:
        steps = policy.predict({"place": path[:, -2:]}, seed=path.shape[1])
        path = np.concatenate([path, path[:, -1:] + steps.cumsum(1)], 1)[:, :26]
    assert np.linalg.norm(path, axis=-1).min() > 0.2
    assert 0.15 < (path[:, 13, 0] > 0).mean() < 0.85  # The sampler magnifies any lean of the network.
    assert np.median(np.linalg.norm(path[:, -1] - [0, 1], axis=-1)) < 0.15


def test_offsets_reach_past_a_gripper_between_two_arms():
    generator = np.random.default_rng(0)
    joints = generator.normal(size=(200, 8))
    targets = joints + generator.normal(0, 0.05, joints.shape)
    targets[:, [3, 7]] = generator.integers(2, size=(200, 2))
    spec = Spec(observations={"joints": Feature("vector", (8,))}, action=Feature("vector", (8,)))
    offsets = tracked_offsets(fit_profile(spec, {"joints": joints}, targets, np.array([[0, 200]])), gaps=True)
    assert (offsets.stop, offsets.skipped) == (7, (3,))


def test_a_batch_shared_among_cores_learns_what_the_whole_one_does(write_demos, tmp_path):
    """Without a camera there is no BatchNorm and no jitter, so without dropout only the rounding differs."""
    path = np.random.default_rng(0).normal(size=(3, 41, 2)).cumsum(1).astype(np.float32)
    data = write_demos([{"place": each[:-1], "action": np.diff(each, axis=0)} for each in path])
    settings = {"steps": 5, "batch_size": 64, "precision": "float32", "warmup_steps": 0, "progress": False}
    settings["set"] = {"mlp.dropout": 0}
    chunks = [
        diffusion_policy.train(data, out=tmp_path / str(number), device="cpu", **settings | changes).policy.predict(
            {"place": path[:, :2]}, seed=0
        )
        for number, changes in enumerate([{"threads": 1}, {"threads": 2}, {"threads": 1, "steps": 4}])
    ]
    assert np.abs(chunks[1] - chunks[0]).max() < np.abs(chunks[2] - chunks[0]).max() / 20


def test_jitter_on_two_cores_is_the_same_each_time(slider_zarr, history, tmp_path):
    settings = QUIET | {"steps": 3, "batch_size": 64, "threads": 2}
    first, second = (diffusion_policy.train(slider_zarr, out=tmp_path / name, **settings).policy for name in "ab")
    assert np.array_equal(first.predict(history, seed=0), second.predict(history, seed=0))


def test_a_camera_alone_is_enough(slider_zarr, history, tmp_path):
    diffusion_policy.train(slider_zarr, out=tmp_path, observe=["camera"], steps=2, batch_size=4, **QUIET)
    assert np.isfinite(diffusion_policy.load(tmp_path).predict({"camera": history["camera"]}, seed=0)).all()
