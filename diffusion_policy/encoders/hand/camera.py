"""The encoder that crops a camera's frames around each hand found in them, or else reads them whole."""

import logging
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import cv2
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.configs import Count, Fraction, Width
from diffusion_policy.datasets.camera_places import is_fixed, sample_rows
from diffusion_policy.encoders.base import Demonstrations, Encoder, Frames, Survey, SurveyedConfig
from diffusion_policy.encoders.hand.finding import GivenPixels, Hand, StateFeatures, find_hands, track_corners
from diffusion_policy.encoders.hand.following import Bump, BumpEstimator, Follower
from diffusion_policy.encoders.hand.views import KEYPOINT_GAIN, CropEncoder, Jitter, draw_hands, pictured_rows
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.augmentation import Transform
from diffusion_policy.models.augmentation.backgrounds import ChangeRooms, OtherRooms, RoomChanges
from diffusion_policy.models.layers import Tensors, full_precision
from diffusion_policy.models.layers.images import resize
from diffusion_policy.models.layers.poses import joined_feature
from diffusion_policy.runtime.alarm.detector import follows
from diffusion_policy.runtime.frame_sizes import shrunk_size
from diffusion_policy.spec import Feature, Spec

log = logging.getLogger(__name__)

OVERVIEW_OFFSET_GAIN = 1.5
OVERVIEW_MARGIN = 0.125
"""An overview crop centred on the hands is wider than the frame by this fraction, so that it still shows most of it."""
MAX_FOLLOWER_FRAMES = 320
MIN_GIVEN_PIXELS = 3
Pixels = Annotated[int, Meta(ge=8, le=512, multiple_of=4)]
Span = Annotated[float, Meta(ge=0.05, le=4)]
Pictures = Callable[[Demonstrations, str, Tensor], Tensor]
"""A function that gives a camera's uint8 RGB pictures at some rows, in which to look for hands and landmarks."""


def corrected_frames_key(camera: str) -> str:
    """The key in `seen` of a camera's latest frames, after `Follower` has warped them to the demonstrations' view."""
    return f"corrected_frames/{camera}"


def live_pixels_key(camera: str) -> str:
    """The key in `seen` of each corrected pixel's source in the live frame: (batch, height, width, 2), from -1 to 1."""
    return f"live_pixels/{camera}"


def other_rooms(data: Demonstrations, camera: str, changes: RoomChanges, fraction: float) -> OtherRooms | None:
    """Return the background augmentation for `fraction` of a fixed camera's frames, or None if there is none.

    The random backgrounds are cached, so the hand encoder and the object detector share them.
    """
    if not (fraction and (rooms := copy(data.cached(_painted_rooms, camera, changes)))):
        return None
    rooms.share = fraction
    return rooms


def _painted_rooms(data: Demonstrations, camera: str, changes: RoomChanges) -> OtherRooms | None:
    return OtherRooms.fitted(data.take(camera, data.spread_rows()), changes, 1.0)


def _recorded_frames(data: Demonstrations, camera: str, rows: Tensor) -> Tensor:
    return data.take(camera, rows)


def is_fixed_camera(data: Demonstrations, camera: str, pictures: Pictures = _recorded_frames) -> bool:
    """Whether the camera's background stays still within the training episodes."""
    return data.cached(_has_still_background, camera, pictures)


def _has_still_background(data: Demonstrations, camera: str, pictures: Pictures) -> bool:
    rows = torch.from_numpy(sample_rows(data.segments))
    return bool(is_fixed(lambda episode: pictures(data, camera, rows[episode]).numpy(), len(rows)))


def state_feature(spec: Spec | None, vectors: Sequence[str], *, rotations: bool = True) -> Feature | None:
    """Return the `Feature` that describes the concatenated state `vectors`, or None if `vectors` is empty."""
    assert spec is not None
    if not vectors:
        return None
    state = joined_feature(spec, vectors)
    return state if rotations else replace(state, rotations=())


@dataclass(frozen=True, kw_only=True)
class HandConfig(SurveyedConfig):
    traces = storable = True
    as_pictures = staticmethod(_recorded_frames)
    kind: str = "hand"
    features: tuple[str, ...]
    """The camera's name, followed by the names of the state vectors from which the hands' pixels are predicted."""
    hands: Annotated[int, Meta(ge=0, le=2)] = 2
    """The maximum number of hands to look for. In a checkpoint, the number that was found."""
    pixels: tuple[tuple[str, int, int, float, float], ...] = ()
    """Labels for a hand that is not found automatically, each (camera, episode, step, x, y), with x and y in pixels."""
    reads_rotations: bool = False
    """Whether the state's rotations are converted to a continuous form (6D, or cosine and sine). New policies do so."""
    spans: Annotated[tuple[Span, ...], Meta(min_length=1, max_length=4)] = (1.125, 0.4)
    """The width of each hand-centred crop, as a fraction of the frame's longer side."""
    view_size: Pixels = 32
    overview_size: Pixels | None = None
    """The side in pixels of a further crop of the whole frame, whose keypoints are also given relative to each hand."""
    overview_follows: Fraction = 0.0
    """The overview crop is centred this fraction of the way from the frame's centre to the hands' mean pixel."""
    whole_size: Pixels = 64
    """The side in pixels to which the whole frame is resized if the camera shows no hand."""
    landmarks: Annotated[int, Meta(ge=0, le=4096)] = 0
    """The number of background points used to correct for a moved camera. 0 in a checkpoint if too few stay still."""
    bump_landmarks: Annotated[int, Meta(ge=0, le=4096)] = 0
    """The number of points that a checkpoint of format 2 has instead of `landmarks`."""
    channels: Width = 32
    keypoints: Annotated[int, Meta(ge=1, le=512)] = 16
    image_size: Annotated[int, Meta(ge=8, le=4096)] | None = 160
    colour_jitter: Fraction = 0.25
    other_rooms: Fraction = 0.25
    """The fraction of training frames given a random background, distractors and lighting, if a hand was found."""
    room_changes: RoomChanges = field(default_factory=RoomChanges)
    steps: Count = 1
    """How many of the latest frames the encoder reads."""

    @classmethod
    def groups(cls, spec: Spec) -> list[tuple[str, ...]]:
        return [(name, *spec.vectors) for name in spec.images]

    def frames(self, spec: Spec) -> dict[str, Frames]:
        camera = self.features[0]
        return {camera: Frames(self.steps, shrunk_size(spec.observations[camera].shape, self.image_size))}

    def facts(self) -> dict[str, Any]:
        return {follows(self.features[0]): True} if self.landmarks else {}

    def pictures(self, data: Demonstrations, rows: Tensor) -> Tensor:
        """The camera's uint8 RGB pictures at `rows`, in which to look for hands and landmarks."""
        return self.as_pictures(data, self.features[0], rows)

    def is_fixed(self, data: Demonstrations) -> bool:
        return bool(self.given_pixels(data)) or is_fixed_camera(data, self.features[0], self.as_pictures)

    def given_pixels(self, data: Demonstrations) -> GivenPixels | None:
        """Validate this camera's labels in `pixels`, and map them to training's resized and warped frames."""
        assert data.spec is not None
        camera, rows, pixels = self.features[0], [], []
        height, width = data.spec.observations[camera].shape[:2]
        scale = np.divide(self.frames(data.spec)[camera].size, (height, width))[::-1]
        for entry in self.pixels:
            name, episode, step, x, y = entry
            if name not in data.spec.sensors:
                raise SettingsError(f"In hand.pixels, {name!r} is no camera. Use {', '.join(data.spec.sensors)}.")
            if name != camera:
                continue
            if not (0 <= episode < len(data.episodes) and 0 <= step < np.diff(data.episodes[episode])[0]):
                raise SettingsError(
                    f"In hand.pixels, {list(entry)} names a frame that does not exist. Count the {len(data.episodes)} "
                    "episodes that are used, and the steps of each, from 0."
                )
            if not (0 <= x < width and 0 <= y < height):
                raise SettingsError(
                    f"In hand.pixels, {list(entry)} lies outside the frame. Give x under {width} from the left, and "
                    f"then y under {height} from the top."
                )
            back = np.linalg.inv(data.warps.get(camera, {}).get(episode, np.eye(3)))
            pixels.append(cv2.perspectiveTransform((np.array([[[x, y]]]) + 0.5) * scale - 0.5, back)[0, 0])
            rows.append(data.episodes[episode, 0] + step)
        if 0 < len(rows) < MIN_GIVEN_PIXELS:
            raise SettingsError(
                f"hand.pixels has {len(rows)} for {camera}. Give at least {MIN_GIVEN_PIXELS}, with the hand far apart."
            )
        return GivenPixels(np.array(rows), np.array(pixels)) if rows else None

    def find_hand_map(self, data: Demonstrations) -> tuple[list[Hand], "HandMap"]:
        """Find the hands in the training segments, and fit the map from the state to their pixels."""
        camera, *vectors = self.features
        hands, hand_map = [], HandMap(state := state_feature(data.spec, vectors), 0)
        if vectors and self.hands and self.is_fixed(data):
            states = torch.cat([data.take(name, torch.arange(int(data.episodes.max()))) for name in vectors], -1)
            (features := hand_map.features).fit(states[data.training_rows])
            tracks = track_corners(
                lambda rows: self.pictures(data, torch.from_numpy(rows)).numpy(),
                features.scaled(states).numpy(),
                data.segments,
            )
            height, width = data.take(camera, data.training_rows[:1]).shape[1:3]
            hands = find_hands(tracks, features, states, (height, width), data.segments, self.given_pixels(data))
            if hands := hands[: self.hands]:
                (hand_map := HandMap(state, len(hands))).fit_to(states[data.training_rows], hands)
        return hands, hand_map

    def fitted_follower(self, data: Demonstrations, hand_map: "HandMap") -> Follower | None:
        """Fit the moved-camera correction to the training frames. Return None if too little stays still in them."""
        rows = torch.from_numpy(sample_rows(data.segments).ravel())
        frames = self.pictures(data, rows := rows[:: 1 + len(rows) // MAX_FOLLOWER_FRAMES])
        follower = Follower(frames.shape[1:3], self.landmarks, hand_map.features.state_size, hand_map.hands)
        return follower if follower.fit(frames, *hand_map.at_rows(data, self.features[1:], rows)) else None

    def survey(self, data: Demonstrations, earlier: Sequence[Survey]) -> Survey:
        camera, (hands, hand_map) = self.features[0], self.find_hand_map(data)
        if hands:
            log.info(
                f"Found {('a hand', 'two hands')[len(hands) - 1]} in {camera}, so the views are centred there. In "
                f"held-out episodes, {' and '.join(f'{hand.predicted:.0%}' for hand in hands)} of the moving corners "
                "nearby move as predicted."
            )
        elif self.hands and not self.is_fixed(data):
            log.info("The background of %s moves with the robot, as on a wrist, so it is viewed whole.", camera)
        elif self.hands and self.features[1:]:
            log.info(
                f"{camera} is a fixed camera, but nothing in it moves as the robot's state predicts, so it is viewed "
                "whole. If it shows a hand, give that hand's pixel in about six frames, far apart: "
                f"""--set 'hand.pixels=[["{camera}", EPISODE, STEP, X, Y], ...]'"""
            )
        follower = self.fitted_follower(data, hand_map) if self.landmarks and self.is_fixed(data) else None
        if self.landmarks and self.is_fixed(data) and not follower:
            log.info("Too little stays still in %s to follow it when it is moved.", camera)
        weights = hand_map.state_dict() if hands else {}
        weights = weights | (follower.state_dict(prefix="follower.") if follower else {})
        landmarks = self.landmarks if follower else 0
        config = replace(self, hands=len(hands), reads_rotations=True, landmarks=landmarks, bump_landmarks=0)
        return HandSurvey(config, weights, camera=camera, hand_map=hand_map)

    def build(self, spec: Spec) -> Encoder:
        return HandCamera(self, spec)


class HandMap(nn.Module):
    """Maps the robot's state to each hand's pixel, by the regression that `finding.py` describes."""

    pixel_weights: Tensor

    def __init__(self, state: Feature | None, hands: int) -> None:
        super().__init__()
        self.features, self.hands = StateFeatures(state), hands
        self.register_buffer("pixel_weights", torch.zeros(self.features.size, 2 * hands))

    def fit_to(self, states: Tensor, hands: list[Hand]) -> None:
        """Copy the regression weights of `hands`, and fit the normalisation to the training `states` (rows, size)."""
        self.features.fit(states)
        self.pixel_weights.copy_(torch.from_numpy(np.hstack([hand.weights for hand in hands])))

    def locate(self, states: Tensor) -> Tensor:
        """Map `states` (batch, size) to each hand's x and y (batch, hands, 2), in pixels of the resized frame."""
        with full_precision(states):
            return (self.features(states) @ self.pixel_weights).unflatten(-1, (-1, 2))

    def follower_inputs(self, frames: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the standardised states and the hands' pixels that `Follower` takes. Each vector is (batch, size)."""
        if not self.hands:
            return (nothing := self.pixel_weights.new_zeros(frames.shape[0], 0, 2)), nothing
        states = torch.cat(list(vectors), -1)
        return self.features.scaled(states), self.locate(states)

    def at_rows(self, data: Demonstrations, vectors: Sequence[str], rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.follower_inputs(rows, [data.take(name, rows) for name in vectors])


@dataclass(frozen=True, kw_only=True)
class HandSurvey(Survey):
    camera: str
    hand_map: HandMap


def hands_in(camera: str, surveys: Sequence[Survey]) -> HandMap | None:
    """Return the state-to-pixel map for `camera`, or None if none of the `surveys` found a hand in that camera."""
    maps = (each.hand_map for each in surveys if isinstance(each, HandSurvey) and each.camera == camera)
    return next((each for each in maps if each.hands), None)


class HandCamera(HandMap, Encoder):
    """Encodes crops around the hands as keypoints. At inference, it first corrects the frames of a moved camera."""

    view = CropEncoder
    middle: Tensor

    def __init__(self, config: HandConfig, spec: Spec) -> None:
        super().__init__(state_feature(spec, config.features[1:], rotations=config.reads_rotations), config.hands)
        self.config, (self.name, *self.vectors) = config, config.features
        self.frame_size = height, width = config.frames(spec)[self.name].size
        self.register_buffer("middle", torch.tensor([width - 1, height - 1]) / 2, persistent=False)
        shapes = [(span, config.view_size) for span in config.spans] * config.hands or [(1.0, config.whole_size)]
        self.views = nn.ModuleList(
            self.view(max(height, width), *each, config.channels, config.keypoints) for each in shapes
        )
        self.size = 2 * config.keypoints * len(shapes)
        self.overview = None
        if config.overview_size and config.hands:
            span = 1 + OVERVIEW_MARGIN * config.overview_follows
            self.overview = self.view(max(height, width), span, config.overview_size, config.channels, config.keypoints)
            self.size += 2 * config.keypoints * (1 + config.hands)
        self.size *= config.steps
        self.landmarks = BumpEstimator(self.frame_size, config.bump_landmarks) if config.bump_landmarks else None
        self.follower = None
        if config.landmarks:
            self.follower = Follower(self.frame_size, config.landmarks, self.features.state_size, config.hands)

    def transforms(self, data: Demonstrations) -> list[Transform]:
        config = self.config
        rooms = other_rooms(data, self.name, config.room_changes, config.other_rooms) if config.hands else None
        return [ChangeRooms(self.name, rooms)] if rooms else []

    def frames(self, raw: Tensor) -> Tensor:
        """Preprocess the observed frames (batch, height, width, ...) into the images that the crops are cut from."""
        return resize(raw, self.frame_size)

    def in_demonstrated_view(self, episode: Tensors) -> Tensor:
        """Return one episode's frames, warped to the demonstrations' view if the first frame shows a moved camera."""
        frames = episode[self.name].flatten(0, 1)
        steps = episode[self.name].shape[1]
        known = (
            frames,
            *self.follower_inputs(frames, [episode[name][:, -steps:].flatten(0, 1) for name in self.vectors]),
        )
        if not (self.follower and self.follower.register(*(each[:1] for each in known)).moved.any()):
            return episode[self.name]
        return self.follower(*known)[0].unflatten(0, (-1, steps))

    def forward(self, seen: Tensors, *, demonstrated: bool = False) -> Tensor:
        """Return the crops' keypoints. Set `demonstrated` for training frames, to skip the moved-camera correction."""
        steps = self.config.steps
        frames = self.frames(seen[self.name][:, -steps:].flatten(0, 1))
        states, hands = self.follower_inputs(frames, [seen[name][:, -steps:].flatten(0, 1) for name in self.vectors])
        centres = hands if self.config.hands else self.middle.expand(frames.shape[0], 1, 2)
        change: Jitter | Bump | None = None
        if self.training:
            change = Jitter.draw(frames, self.config.colour_jitter)
        elif self.follower and not demonstrated:
            frames, pixels = self.follower(frames, states, hands)
            seen[corrected_frames_key(self.name)] = frames.unflatten(0, (-1, steps))[:, -1]
            seen[live_pixels_key(self.name)] = pixels.unflatten(0, (-1, steps))[:, -1]
        elif self.landmarks and not demonstrated:
            change = self.landmarks(frames)
        each = len(self.config.spans)
        points = [view(frames, centres[:, n // each], change) for n, view in enumerate(self.views)]
        if self.overview:
            middle = self.middle + self.config.overview_follows * (centres.mean(1) - self.middle)
            whole = self.overview(frames, middle, change)
            hands = (centres - middle[:, None]) * (2 * KEYPOINT_GAIN / max(self.frame_size))
            points += [whole, OVERVIEW_OFFSET_GAIN * (whole.unflatten(1, (1, -1, 2)) - hands[:, :, None]).flatten(1)]
        return torch.cat(points, -1).float().reshape(-1, self.size)

    def picture(self, data: Demonstrations) -> np.ndarray | None:
        if not self.config.hands:
            return None
        rows = pictured_rows(data.segments)
        states = data.joined(self.vectors)[rows]
        span_px = min(self.config.spans) * max(self.frame_size)
        return draw_hands(self.config.pictures(data, rows).numpy(), self.locate(states).numpy(), span_px)
