"""The encoder of where the objects in a fixed camera's latest frame lie relative to each hand."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import Count, Fraction
from diffusion_policy.encoders.base import Demonstrations, Encoder, Frames, Survey, SurveyedConfig, precomputed
from diffusion_policy.encoders.hand.camera import HandMap, corrected_frames_key, hands_in, other_rooms, state_feature
from diffusion_policy.encoders.hand.views import draw_objects, pictured_rows
from diffusion_policy.encoders.objects.detector import Detector, learn_objects
from diffusion_policy.encoders.objects.finding import redundant_points
from diffusion_policy.models.augmentation.backgrounds import RoomChanges
from diffusion_policy.models.augmentation.state import carried
from diffusion_policy.models.layers import Tensors, full_precision, uniform
from diffusion_policy.models.layers.images import resize
from diffusion_policy.runtime.frame_sizes import shrunk_size
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

WIDE_GAIN, CLOSE_GAIN = 5.0, 25.0
"""An offset d, as a fraction of the frame's longer side, is given as WIDE_GAIN d and as tanh(CLOSE_GAIN d)."""
DETECTIONS_PER_EPISODE = 150
"""Training detects the objects in about this many frames of an episode, and interpolates between them."""
BLOCK_ROWS = 16


def detections_key(camera: str) -> str:
    """The key under which a training batch holds the precomputed detections in a camera's frames."""
    return precomputed(f"objects/{camera}")


def main_task_episodes(data: Demonstrations) -> np.ndarray:
    """The row spans (episodes, 2) of the majority task's whole episodes. Empty if no task has more than half."""
    by_task = [whole for whole, _ in data.segments_by_task()]
    episodes = max(by_task, key=len)
    return episodes if 2 * len(episodes) > sum(map(len, by_task)) else episodes[:0]


def detected_rows(data: Demonstrations, camera: str, detect: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `detect`'s output (rows, ...) for the training rows, and zeros for the other rows before the last one.

    Long episodes are subsampled to about `DETECTIONS_PER_EPISODE` frames, and the output is interpolated between those.
    """
    stride, pieces = max(1, round(np.median(np.diff(data.segments)) / DETECTIONS_PER_EPISODE)), []
    for start, stop in data.segments.tolist():
        rows = torch.arange(start, stop + stride - 1, stride).clamp(max=stop - 1)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=data.mixed):
            sampled = torch.cat([detect(data.take(camera, each)) for each in rows.split(BLOCK_ROWS)])
        columns = [np.interp(np.arange(start, stop), rows, each) for each in sampled.flatten(1).T]
        pieces.append(torch.from_numpy(np.stack(columns, 1)).float().view(-1, *sampled.shape[1:]))
    found = torch.zeros(int(data.segments.max()), *pieces[0].shape[1:])
    return found.index_copy_(0, data.training_rows, torch.cat(pieces))


@dataclass(frozen=True, kw_only=True)
class DetectionConfig(SurveyedConfig):
    """The base config of encoders that run a detector on a camera's latest frame. Training precomputes its output."""

    traces, selectable = True, False
    features: tuple[str, ...]
    """The camera's name, followed by the names of the state vectors from which the hands' pixels are predicted."""
    image_size: Annotated[int, Meta(ge=8, le=4096)] | None = 160

    def training_features(self) -> tuple[str, ...]:
        return self.features[1:]

    def frames(self, spec: Spec) -> dict[str, Frames]:
        return {self.features[0]: Frames(1, shrunk_size(spec.observations[self.features[0]].shape, self.image_size))}


@dataclass(frozen=True, kw_only=True)
class ObjectsConfig(DetectionConfig):
    kind: str = "objects"
    count: Annotated[int, Meta(ge=0, le=16)] = 3
    """The maximum number of objects to look for. In a checkpoint, the number of keypoints that were kept."""
    hands: Annotated[int, Meta(ge=0, le=2)] = 0
    """The number of hands that were found in the camera."""
    reads_rotations: bool = False
    """Whether the state's rotations are read in a continuous form, as in `HandConfig`."""
    updates: Count = 800
    """The detector's training steps."""
    other_rooms: Fraction = 0.75
    """The fraction of the detector's training frames that get a random background, distractors and lighting."""
    room_changes: RoomChanges = field(default_factory=RoomChanges)
    dropout: Fraction = 0.2
    """The probability in training of lowering the confidence of a keypoint whose position follows from another's."""
    mistaken: Fraction = 0.25
    """The probability in training that an occluded keypoint (confidence under 0.5) gets a random position."""
    place_gain: Fraction = 1.0
    """The factor on each keypoint's absolute position in the frame, which a policy could use to memorise episodes."""

    def survey(self, data: Demonstrations, earlier: Sequence[Survey]) -> Survey | None:
        camera, *vectors = self.features
        if not (self.count and (hand_map := hands_in(camera, earlier))):
            return None
        if not len(episodes := main_task_episodes(data)):
            log.info("No task has most of the episodes, so no objects are looked for in %s.", camera)
            return None
        learnt = learn_objects(
            lambda rows: data.take(camera, torch.from_numpy(rows)).numpy(),
            hand_map.locate(data.joined(vectors)).numpy(),
            data.motion(vectors),
            episodes,
            most=self.count,
            updates=self.updates,
            mixed=data.mixed,
            rooms=other_rooms(data, camera, self.room_changes, self.other_rooms),
        )
        if learnt is None:
            log.info("No object in %s lies where a hand goes later and can be recognised in other episodes.", camera)
            return None
        log.info(
            f"Found {len(learnt.points)} point{'s' * (len(learnt.points) > 1)} on the objects in {camera}."
            + f" {learnt.dropped} more could not be detected in held-out episodes." * bool(learnt.dropped)
        )
        weights = hand_map.state_dict() | learnt.detector.state_dict(prefix="detector.")
        weights["offsets"] = torch.from_numpy(np.stack([each.offset for each in learnt.points]))
        weights["redundant"] = torch.tensor(redundant_points(learnt.points))[:, None]
        return Survey(replace(self, count=len(learnt.points), hands=hand_map.hands, reads_rotations=True), weights)

    def build(self, spec: Spec) -> Encoder:
        return Objects(self, spec)


class Objects(HandMap, Encoder):
    """Gives each point's offset from each hand, its position in the frame, and the detector's confidence in it."""

    offsets: Tensor
    """(points, 2): each point's offset in pixels from a hand that has reached the point's object."""
    redundant: Tensor
    """bool (points, 1): whether a point keeps a fixed offset from another. Dropout applies only to these points,
    because hiding one that is not redundant would teach the policy to guess."""

    def __init__(self, config: ObjectsConfig, spec: Spec) -> None:
        camera, *vectors = config.features
        super().__init__(state_feature(spec, vectors, rotations=config.reads_rotations), config.hands)
        self.config, self.name, self.vectors = config, camera, vectors
        self.frame_size = config.frames(spec)[camera].size
        self.detector = Detector(max(config.count, 1)).requires_grad_(False)
        self.register_buffer("offsets", torch.zeros(config.count, 2))
        self.register_buffer("redundant", torch.zeros(config.count, 1, dtype=torch.bool))
        self.size = config.count * (4 * config.hands + 3)

    def precompute(self, data: Demonstrations) -> Tensors:
        """Detect each point's x, y and confidence, and which hand carries it: (rows, points, 3 + hands).

        A carried point's position is relative to that hand, so that it moves along when the robot is displaced.
        """
        hands = self.locate(data.joined(self.vectors))
        found = detected_rows(data, self.name, self.detector)
        holders = carried(found[..., :2], hands, data.segments).float()
        return {detections_key(self.name): torch.cat([found[..., :2] - holders @ hands, found[..., 2:], holders], -1)}

    def forward(self, seen: Tensors) -> Tensor:
        hands = self.locate(torch.cat([seen[name][:, -1] for name in self.vectors], -1))
        with full_precision(hands):
            if detections_key(self.name) in seen:
                positions, confidence, holders = seen[detections_key(self.name)].split([2, 1, self.config.hands], -1)
                positions = positions + (holders[..., None] * hands[:, None]).sum(2)
                if self.training:
                    positions, confidence = self._with_false_detections(positions, confidence)
            else:
                if (frames := seen.get(corrected_frames_key(self.name))) is None:
                    frames = resize(seen[self.name][:, -1], self.frame_size)
                with torch.no_grad():
                    positions, confidence = self.detector(frames).split([2, 1], -1)
            if self.training and self.config.dropout:  # Half of the lowered confidences become zero.
                draws = uniform(*confidence.shape, like=confidence)
                doubted = confidence * (2 * draws / self.config.dropout - 1).clamp(0, 1)
                confidence = torch.where(self.redundant, doubted, confidence)
            side = max(self.frame_size)
            gaps = ((positions - self.offsets)[:, :, None] - hands[:, None]).flatten(2) / side
            within = WIDE_GAIN * self.config.place_gain * (positions / side - 0.5)
            # An occluded point's detected position is arbitrary, so low confidence fades its features to zero.
            described = confidence * torch.cat([WIDE_GAIN * gaps, (CLOSE_GAIN * gaps).tanh(), within], -1)
            return torch.cat([described, 1 - confidence], -1).flatten(1)

    def _with_false_detections(self, positions: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        """Give some of the hidden points a random position and confidence.

        While a hand covers an object, the detector settles on whatever else looks most like it. The demonstrations have
        no such false detections, so the policy would follow them.
        """
        chance, anywhere, belief = uniform(*confidence.shape[:2], 4, like=confidence).split([1, 2, 1], -1)
        mistaken = (confidence < 0.5) & (chance < self.config.mistaken)
        positions = torch.where(mistaken, anywhere * max(self.frame_size), positions)
        return positions, torch.where(mistaken, (3 * belief - 1).clamp(0, 1), confidence)

    def picture(self, data: Demonstrations) -> np.ndarray:
        frames = data.take(self.name, pictured_rows(data.segments))
        found = self.detector(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        return draw_objects(frames.numpy(), found.numpy())
