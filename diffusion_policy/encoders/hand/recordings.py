"""Registering episodes that were recorded from different camera positions to one view, before training.

1. The background shows which episodes have the most common position. The hands and a `Follower` are fitted to those.
2. The follower registers a few frames of each other episode by its background and hands, as a running policy would.
3. If the camera has moved, the episode's move is the median over those frames, with the hands' mean parallax added to
   its shift. One homography H (3, 3) is fitted to x -> x + u(x), and each frame is replaced by frame(H x).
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

FRAMES_PER_EPISODE = 8
MIN_SEGMENTS_IN_PLACE = 4
"""If fewer segments share the usual camera position, all are aligned by background before the search for hands."""
MIN_FRACTION_IN_PLACE = 1 / 3
"""If no hand is found, frames are warped only if at least this fraction of episodes share the usual camera position."""
SURE_FIT, MIN_FIT = 0.5, 0.3
"""Thresholds on the fraction of landmarks matched. An episode needs `SURE_FIT` of the background's to count as recorded
from the usual camera position, and `MIN_FIT` of all to be warped."""


def register_recordings(config: HandConfig, data: Demonstrations) -> None:
    """Set `data.warps` for episodes in which a fixed camera had been moved. Do nothing if `config.landmarks` is 0."""
    camera = config.features[0]
    if not (config.landmarks and config.is_fixed(data)):
        return
    owners = np.searchsorted(data.episodes[:, 1], data.segments[:, 0], side="right")
    rows = torch.from_numpy(sample_rows(data.episodes))

    def frames_of(episode: int) -> np.ndarray:
        return config.pictures(data, rows[episode]).numpy()

    landmarks = common_landmarks(frames_of, np.unique(owners).tolist())
    if not landmarks.any():
        return
    points = episode_moves(map(frames_of, range(len(data.episodes))), landmarks)
    if (in_place := (points.moved < 0.5) & (points.fits > SURE_FIT)).all():
        return
    known = replace(data, segments=data.segments[in_place[owners]])
    if len(known.segments) < MIN_SEGMENTS_IN_PLACE:
        known, moved = data, np.flatnonzero(points.moved >= 0.5).tolist()
        registration = registration_for(frames_of(0).shape[1:3])
        data.warps[camera] = {episode: _homography(registration, points.moves[episode]) for episode in moved}
    hand_map = config.find_hand_map(known)[1]
    follower, data.warps[camera] = config.fitted_follower(known, hand_map), {}
    # Without a hand or a usual camera position as a reference, a large moved object can look like a moved camera.
    if follower and (hand_map.hands or in_place.mean() >= MIN_FRACTION_IN_PLACE):
        _set_warps(data, camera, *_episode_warps(config, data, hand_map, follower, np.flatnonzero(~in_place)))


def register_for_fine_tuning(encoder: HandCamera, data: Demonstrations) -> None:
    """Align new episodes with the policy's original view. If most show another scene, refit the landmarks to them."""
    config, camera = encoder.config, encoder.name
    if not encoder.follower:
        return
    warps, lost = _episode_warps(config, data, encoder, encoder.follower, np.arange(len(data.episodes)))
    if 2 * len(lost) <= len(data.episodes):
        _set_warps(data, camera, warps, lost)
        return
    log.info("Most episodes show a scene in %s that the policy does not know, so that view is followed.", camera)
    register_recordings(config, data)
    if follower := config.fitted_follower(data, encoder):
        encoder.follower.load_state_dict(follower.state_dict())
    else:
        log.info("Too little stays still in %s to follow it when it is moved.", camera)
        encoder.follower.forget()


def warp_frames(frames: np.ndarray, episodes: np.ndarray, warps: Warps) -> None:
    """Warp uint8 `frames` (rows, height, width, 3) to the usual view in place, given each frame's episode index."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for frame, episode in zip(frames, episodes.tolist(), strict=True):
        if episode in warps:
            frame[:] = cv2.warpPerspective(frame, warps[episode], frame.shape[1::-1], None, flags, cv2.BORDER_REPLICATE)


def _episode_warps(
    config: HandConfig, data: Demonstrations, hand_map: HandMap, follower: Follower, episodes: np.ndarray
) -> tuple[Warps, list[int]]:
    """Return the warps of the `episodes` whose camera has moved, and the episodes that could not be registered."""
    rows, warps, lost = torch.from_numpy(sample_rows(data.episodes)), Warps(), []
    rows = rows[:, :: max(1, rows.shape[1] // FRAMES_PER_EPISODE)]
    registration = registration_for(follower.size)
    for episode in episodes.tolist():
        frames = config.pictures(data, rows[episode])
        found = follower.register(frames, *hand_map.at_rows(data, config.features[1:], rows[episode]))
        if found.fits.median() < MIN_FIT:
            lost.append(episode)
        elif found.moved.median() >= 0.5:
            move, parallax = np.split(np.median(found.moves[found.moved >= 0.5].numpy(), axis=0), [8])
            # One homography cannot fit every depth, and what lies beside the hands matters most.
            move[:2] += parallax.reshape(-1, 2).sum(0) / max(hand_map.hands, 1)
            warps[episode] = _homography(registration, move)
    return warps, lost


def _homography(registration: Registration, move: np.ndarray) -> np.ndarray:
    """Convert the registration's `move` (8,) to a homography (3, 3) from the usual view's pixels to an episode's.

    The homography is fitted on a central 5 x 5 grid.
    """
    points = centred_grid(5, 5, SIDE / 8).reshape(-1, 2)
    both = np.stack([points, points + registration.flow(points, move[None])[0]]) / registration.scale
    return cv2.findHomography(*both + registration.middle)[0]


def _set_warps(data: Demonstrations, camera: str, warps: Warps, lost: list[int]) -> None:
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
