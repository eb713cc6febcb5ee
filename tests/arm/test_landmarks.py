"""Measuring a bump to the camera."""

import cv2
import numpy as np
import pytest
import torch

from diffusion_policy.encoders.hand.landmarks import Landmarks
from diffusion_policy.encoders.hand.views import View


@pytest.fixture(scope="module")
def frames(film_arms):
    return np.concatenate([episode["camera"][::4] for episode in film_arms(1, episodes=4)])


@pytest.fixture(scope="module")
def landmarks(frames):
    landmarks = Landmarks((96, 96), 192)
    assert landmarks.fit(torch.from_numpy(frames[:45]))
    return landmarks


def bumped(frames, affine, gain):
    moved = np.stack([cv2.warpAffine(frame, affine, (96, 96), borderMode=cv2.BORDER_REFLECT) for frame in frames])
    noise = np.random.default_rng(0).normal(0, 2, moved.shape)
    return torch.from_numpy(np.rint(gain * moved + noise).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(("shift", "degrees", "gain"), [((2.5, -1.5), 0, 0.8), ((-1, 3), 1.5, 1)])
def test_a_bump_is_measured_and_the_view_is_put_back(landmarks, frames, shift, degrees, gain):
    affine = cv2.getRotationMatrix2D((48, 48), degrees, 1) + np.c_[np.zeros((2, 2)), shift]
    bump = landmarks(seen := bumped(frames[45:], affine, gain))
    places = np.array([[30, 66, 48], [30, 30, 66], [1, 1, 1]])
    assert np.abs(bump.maps.numpy() @ places - affine @ places).max() < 0.5
    assert bump.gain.numpy() == pytest.approx(gain, abs=0.03)

    view, centres = View(96, 0.6, 16, 8, 2), torch.full((len(seen), 2), 45.0)
    expected = view.crop(torch.from_numpy(frames[45:]), centres, None)
    undone, left = ((view.crop(seen, centres, each) - expected).abs().mean() for each in (bump, None))
    assert undone < left / 3


def test_nothing_is_corrected_in_the_same_scene_or_in_another(landmarks, frames):
    others = np.stack([frames[0, ::-1], np.zeros_like(frames[0]), np.full_like(frames[0], 255)])
    bump = landmarks(torch.from_numpy(np.concatenate([frames[45:], others])))
    assert (bump.maps - torch.eye(2, 3)).abs().max() < 0.2
    assert (bump.maps[-3:] == torch.eye(2, 3)).all()
    assert bump.gain.numpy() == pytest.approx(1, abs=0.03)


def test_a_camera_that_wanders_has_no_landmarks(frames):
    wandering = np.stack([np.roll(frame, 2 * number, 1) for number, frame in enumerate(frames[:45])])
    assert not Landmarks((96, 96), 192).fit(torch.from_numpy(wandering))


def test_after_fine_tuning_a_bump_counts_from_the_new_camera(film_arms, write_demos, train_tiny):
    filmed = [{key: each[key] for key in ("camera", "q", "action")} for each in film_arms(1)]
    moved = [each | {"camera": np.roll(each["camera"], 3, 2)} for each in filmed]
    first = train_tiny(write_demos(filmed), preset="arm", set={"hand.overview_size": 16})
    second = train_tiny(write_demos(moved), init=first.out, preset="arm")
    frames = torch.from_numpy(moved[0]["camera"][:1])
    shifts = [
        run.policy.network.encoders[0].landmarks(frames).maps[0, 0] @ torch.tensor([48.0, 48, 1])
        for run in (first, second)
    ]
    assert shifts == pytest.approx([51, 48], abs=0.3)
