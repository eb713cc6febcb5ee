"""One camera, seen from each hand that was found in it, or else as a whole."""

import logging
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.configs import Count, Share, Width
from diffusion_policy.encoders.base import DEMONSTRATED, Demonstrations, Encoder, EncoderConfig, Frames
from diffusion_policy.encoders.hand.finding import Hand, StateFeatures, find_hands
from diffusion_policy.encoders.hand.landmarks import Bump, Landmarks
from diffusion_policy.encoders.hand.picture import draw_hands, pictured_rows
from diffusion_policy.encoders.hand.tracks import track_corners
from diffusion_policy.encoders.hand.views import KEYPOINT_GAIN, Jitter, View
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.images import resize, shrunk_size
from diffusion_policy.layers.precision import full_precision
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

RELATIVE_GAIN = 1.5
OVERVIEW_MARGIN = 0.125
"""An overview that follows the hands is wider than the frame by this, so that it still shows most of it."""
Pixels = Annotated[int, Meta(ge=8, le=512, multiple_of=4)]
Span = Annotated[float, Meta(ge=0.05, le=4)]


def bump_of(camera: str) -> str:
    """The name under which later encoders find how a camera was bumped: the maps of a `Bump`."""
    return f"the bump to {camera}"


@dataclass(frozen=True, kw_only=True)
class HandConfig(EncoderConfig):
    traces = storable = True
    kind: str = "hand"
    features: tuple[str, ...]
    """The camera, and then the vectors that say where the hands are."""
    hands: Annotated[int, Meta(ge=0, le=2)] = 2
    """At most this many are looked for. A checkpoint has the number that was found."""
    spans: Annotated[tuple[Span, ...], Meta(min_length=1, max_length=4)] = (1.125, 0.4)
    """Of each hand's views, as shares of the frame's longer side."""
    view_size: Pixels = 32
    overview_size: Pixels | None = None
    """Of a further view, of the whole frame, whose keypoints are also given as seen from each hand."""
    overview_follows: Share = 0.0
    """The overview's centre lies this far along from the middle of the frame to the middle of the hands."""
    whole_size: Pixels = 64
    """Of the one view of a camera that shows no hand."""
    landmarks: Annotated[int, Meta(ge=0, le=4096)] = 0
    """Still edges by which a bump to the camera is measured. A checkpoint has 0 if too few were found."""
    channels: Width = 32
    keypoints: Annotated[int, Meta(ge=1, le=512)] = 16
    image_size: Annotated[int, Meta(ge=8, le=4096)] | None = 160
    colour_jitter: Share = 0.25
    steps: Count = 1
    """How many of the latest frames it reads."""

    @classmethod
    def groups(cls, spec: Spec) -> list[tuple[str, ...]]:
        return [(name, *spec.vectors) for name in spec.images]

    def encoded_features(self) -> tuple[str, ...]:
        return self.features[:1]

    def frames(self, spec: Spec) -> dict[str, Frames]:
        return {
            self.features[0]: Frames(
                self.steps, shrunk_size(spec.observations[self.features[0]].shape, self.image_size)
            )
        }

    def pictures(self, data: Demonstrations, rows: Tensor) -> Tensor:
        """RGB bytes, in which to look for hands and landmarks."""
        return data.take(self.features[0], rows)

    def surveyed(self, data: Demonstrations) -> Self:
        camera, *vectors = self.features
        hands = data.findings[camera] = _find(self, data)[: self.hands] if vectors and self.hands else []
        if hands:
            log.info(
                f"Found {('a hand', 'two hands')[len(hands) - 1]} in {camera}, so the views are centred there: "
                f"{' and '.join(f'{hand.agreement:.0%}' for hand in hands)} of the moving corners agree."
            )
        elif self.hands:
            log.info("Nothing in %s moves with the robot's state, as on a wrist, so it is viewed whole.", camera)
        frames = self.pictures(data, data.spread_rows())
        steady = hands and self.landmarks and Landmarks(frames.shape[1:3], self.landmarks).fit(frames)
        if hands and self.landmarks and not steady:
            log.info("Too little stays still in %s to tell by it when the camera has been bumped.", camera)
        return replace(self, hands=len(hands), landmarks=self.landmarks if steady else 0)

    def build(self, spec: Spec) -> Encoder:
        return HandCamera(self, spec)


def _find(config: HandConfig, data: Demonstrations) -> list[Hand]:
    def frames_at(rows: np.ndarray) -> np.ndarray:
        return config.pictures(data, torch.from_numpy(rows)).numpy()

    states = data.joined(config.features[1:])
    features = StateFeatures(states.shape[1])
    features.fit(states[data.training_rows])
    tracks = track_corners(frames_at, features.scaled(states).numpy(), data.stretches)
    return find_hands(tracks, features, states, max(frames_at(data.stretches[:1, 0]).shape[1:3]))


class HandMap(nn.Module):
    """From the robot's state to the pixel of each hand."""

    pixel_weights: Tensor

    def __init__(self, state_size: int, hands: int) -> None:
        super().__init__()
        self.features = StateFeatures(state_size)
        self.register_buffer("pixel_weights", torch.zeros(self.features.size, 2 * hands))

    def fit_to(self, states: Tensor, hands: list[Hand]) -> None:
        """`states` are those of the training rows, in which `hands` were found."""
        self.features.fit(states)
        self.pixel_weights.copy_(torch.from_numpy(np.hstack([hand.weights for hand in hands])))

    def locate(self, states: Tensor) -> Tensor:
        """(batch, size) to each hand's x and y, (batch, hands, 2), in pixels of the resized frame."""
        with full_precision(states):
            return (self.features(states) @ self.pixel_weights).unflatten(-1, (-1, 2))


class HandCamera(HandMap, Encoder):
    view = View
    middle: Tensor

    def __init__(self, config: HandConfig, spec: Spec) -> None:
        super().__init__(sum(spec.observations[name].shape[0] for name in config.features[1:]), config.hands)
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
        self.landmarks = Landmarks(self.frame_size, config.landmarks) if config.landmarks else None

    def fit(self, data: Demonstrations) -> None:
        if self.config.hands:
            self.fit_to(data.joined(self.vectors)[data.training_rows], data.findings[self.name])
        if self.landmarks:
            self.landmarks.fit(self.config.pictures(data, data.spread_rows()))

    def refit(self, data: Demonstrations) -> None:
        """Training sees frames as they are, so a bump counts from where the camera stands in the new ones."""
        if self.landmarks and not self.landmarks.fit(self.config.pictures(data, data.spread_rows())):
            log.info("Too little stays still in %s, so a bump to it is no longer corrected.", self.name)

    def frames(self, raw: Tensor) -> Tensor:
        """As the views take them."""
        return resize(raw, self.frame_size)

    def forward(self, seen: Tensors) -> Tensor:
        steps = self.config.steps
        frames = self.frames(seen[self.name][:, -steps:].flatten(0, 1))
        if self.config.hands:
            centres = self.locate(torch.cat([seen[name][:, -steps:].flatten(0, 1) for name in self.vectors], -1))
        else:
            centres = self.middle.expand(frames.shape[0], 1, 2)
        change: Jitter | Bump | None = None
        if self.training:
            change = Jitter.draw(frames, self.config.colour_jitter)
        elif self.landmarks and DEMONSTRATED not in seen:
            change = self.landmarks(frames)
            seen[bump_of(self.name)] = change.maps.unflatten(0, (-1, steps))[:, -1]
        each = len(self.config.spans)
        points = [view(frames, centres[:, n // each], change) for n, view in enumerate(self.views)]
        if self.overview:
            middle = self.middle + self.config.overview_follows * (centres.mean(1) - self.middle)
            whole = self.overview(frames, middle, change)
            hands = (centres - middle[:, None]) * (2 * KEYPOINT_GAIN / max(self.frame_size))
            points += [whole, RELATIVE_GAIN * (whole.unflatten(1, (1, -1, 2)) - hands[:, :, None]).flatten(1)]
        return torch.cat(points, -1).float().reshape(-1, self.size)

    def picture(self, data: Demonstrations) -> np.ndarray | None:
        if not self.config.hands:
            return None
        rows = pictured_rows(data.stretches)
        states = data.joined(self.vectors)[rows]
        span_px = min(self.config.spans) * max(self.frame_size)
        return draw_hands(self.config.pictures(data, rows).numpy(), self.locate(states).numpy(), span_px)
