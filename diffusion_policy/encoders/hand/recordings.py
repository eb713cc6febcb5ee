"""Registering episodes that were recorded with the camera in different places to one view, before training.

The background tells which episodes share the commonest place. The hands are found in those, and each other episode is
then registered as a running policy would register it, by its background and its hands together.
"""

import logging
from dataclasses import replace

import cv2
import numpy as np
import torch

from diffusion_policy.datasets.camera_places import common_landmarks, episode_moves, sample_rows
from diffusion_policy.encoders.base import Demonstrations, Warps
from diffusion_policy.encoders.hand.camera import HandCamera, HandConfig, HandMap
from diffusion_policy.encoders.hand.following import Follower
from diffusion_policy.errors import some
from diffusion_policy.runtime.registration import SIDE, Registration, centred_grid, registration_for

log = logging.getLogger(__name__)

FRAMES_AN_EPISODE = 8
FEWEST_IN_PLACE = 4
"""With fewer episodes in one place, the hands are first looked for in all, as their backgrounds register them."""
LEAST_IN_PLACE = 1 / 3
SURE_FIT, LEAST_FIT = 0.5, 0.3
"""An episode's background alone shows that it is in place from the first, and any fit counts from the second."""


def register_recordings(config: HandConfig, data: Demonstrations) -> None:
    """Set `data.warps` for the camera of `config`, if it is a fixed one that is to be followed."""
    camera = config.features[0]
    if not (config.landmarks and config.is_fixed(data)):
        return
    owners = np.searchsorted(data.episodes[:, 1], data.stretches[:, 0], side="right")
    rows = torch.from_numpy(sample_rows(data.episodes))

    def frames_of(episode: int) -> np.ndarray:
        return config.pictures(data, rows[episode]).numpy()

    landmarks = common_landmarks(frames_of, np.unique(owners).tolist())
    if not landmarks.any():
        return
    places = episode_moves(map(frames_of, range(len(data.episodes))), landmarks)
    if (in_place := (places.moved < 0.5) & (places.fits > SURE_FIT)).all():
        return
    known = replace(data, stretches=data.stretches[in_place[owners]])
    if len(known.stretches) < FEWEST_IN_PLACE:
        known, moved = data, np.flatnonzero(places.moved >= 0.5).tolist()
        registration = registration_for(frames_of(0).shape[1:3])
        data.warps[camera] = {episode: _homography(registration, places.moves[episode]) for episode in moved}
    hand_map = config.found_hands(known)[1]
    follower, data.warps[camera] = config.fitted_follower(known, hand_map), {}
    # With neither a common place nor a hand to go by, it may be a large object that stands elsewhere each time.
    if follower and (hand_map.hands or in_place.mean() >= LEAST_IN_PLACE):
        _warp(data, camera, *_followed(config, data, hand_map, follower, np.flatnonzero(~in_place)))


def register_for_fine_tuning(encoder: HandCamera, data: Demonstrations) -> None:
    """Register new episodes to the view that the policy knows or, if most show another scene, follow that instead."""
    config, camera = encoder.config, encoder.name
    if not encoder.follower:
        return
    warps, lost = _followed(config, data, encoder, encoder.follower, np.arange(len(data.episodes)))
    if 2 * len(lost) <= len(data.episodes):
        _warp(data, camera, warps, lost)
        return
    log.info("%s is followed from where it stands in these episodes.", camera)
    register_recordings(config, data)
    if follower := config.fitted_follower(data, encoder):
        encoder.follower.load_state_dict(follower.state_dict())
    else:
        log.info("Too little stays still in %s to follow it when it is moved.", camera)
        encoder.follower.forget()


def warp_frames(frames: np.ndarray, episodes: np.ndarray, warps: Warps) -> None:
    """Bring uint8 `frames` (rows, height, width, 3) of those `episodes` (rows,) into the common view, in place."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for frame, episode in zip(frames, episodes.tolist(), strict=True):
        if episode in warps:
            frame[:] = cv2.warpPerspective(frame, warps[episode], frame.shape[1::-1], None, flags, cv2.BORDER_REPLICATE)


def _followed(
    config: HandConfig, data: Demonstrations, hand_map: HandMap, follower: Follower, episodes: np.ndarray
) -> tuple[Warps, list[int]]:
    """The warps of those `episodes` that have moved, and the episodes that could not be registered."""
    rows, warps, lost = torch.from_numpy(sample_rows(data.episodes)), Warps(), []
    rows = rows[:, :: max(1, rows.shape[1] // FRAMES_AN_EPISODE)]
    registration = registration_for(follower.size)
    for episode in episodes.tolist():
        frames = config.pictures(data, rows[episode])
        found = follower.register(frames, *hand_map.at_rows(data, config.features[1:], rows[episode]))
        if found.fits.median() < LEAST_FIT:
            lost.append(episode)
        elif found.moved.median() >= 0.5:
            move, parallax = np.split(np.median(found.moves[found.moved >= 0.5].numpy(), axis=0), [8])
            # One homography cannot fit every depth, and what lies beside the hands matters most.
            move[:2] += parallax.reshape(-1, 2).sum(0) / max(hand_map.hands, 1)
            warps[episode] = _homography(registration, move)
    return warps, lost


def _homography(registration: Registration, move: np.ndarray) -> np.ndarray:
    """The nearest to `move` (8,) in the middle of the frame, from the pixels of the common view to an episode's."""
    places = centred_grid(5, 5, SIDE / 8).reshape(-1, 2)
    both = np.stack([places, places + registration.flow(places, move[None])[0]]) / registration.scale
    return cv2.findHomography(*both + registration.middle)[0]


def _warp(data: Demonstrations, camera: str, warps: Warps, lost: list[int]) -> None:
    data.warps[camera] = warps
    if warps:
        log.info(
            f"{camera} stood elsewhere in {len(warps)} of the {len(data.episodes)} episodes, {some(sorted(warps))}, "
            "so their frames are registered to one view."
        )
    if lost:
        log.warning(
            f"{camera} shows little of its usual background in {len(lost)} of the {len(data.episodes)} episodes, "
            f"{some(lost)}, so their frames are used as they are. If it stood far from its place, skip them."
        )
