"""Observers turn a raw history, name -> (batch, obs_horizon, ...), into one feature vector a row."""

import torch
from torch import Tensor, nn

from diffusion_policy.errors import SettingsError
from diffusion_policy.features.images import ImageInput, Levels, shrunk_size
from diffusion_policy.features.planar import frame_of, homogeneous
from diffusion_policy.features.precision import full_precision
from diffusion_policy.features.rotations import SixD
from diffusion_policy.features.scaling import MinMax
from diffusion_policy.features.scene import PlanarScene
from diffusion_policy.models.keypoints import CompactEncoder
from diffusion_policy.models.resnet import ResNet18
from diffusion_policy.policy.config import PolicyConfig

Tensors = dict[str, Tensor]
SMALLEST_SIDE = 4
MOTION_SPREAD = 2.0
"""Motion is given in units of this many standard deviations."""
RELATIVE_GAIN = 3.0
"""Points that matter lie near the effector, so their offsets are magnified."""


def input_size(config: PolicyConfig, name: str) -> tuple[int, int]:
    """The height and width that a camera is resized to."""
    height, width = size = shrunk_size(config.spec.observations[name].shape, config.model.image_size)
    if round(min(size) * config.model.crop_ratio) < SMALLEST_SIDE:
        raise SettingsError(
            f"{name!r} is read at {width} x {height} pixels, which at a crop ratio of "
            f"{config.model.crop_ratio:g} leaves "
            f"a side under {SMALLEST_SIDE}. Use larger frames, or raise --crop-ratio or --image-size."
        )
    return size


class Camera(nn.Module):
    """uint8 (batch, frames, height, width, 3) to (batch, frames that are read, size)."""

    def __init__(self, config: PolicyConfig, name: str) -> None:
        super().__init__()
        model, pretrained = config.model, config.model.encoder == "pretrained"
        self.frames = 1 if model.latest_frame_only else config.spec.obs_horizon
        inverted = config.scene is not None and config.scene.white_background
        levels: Levels = "signed" if model.signed_images else "inverted" if inverted else "unit"
        self.input = ImageInput(
            model.crop_ratio, "imagenet" if pretrained else levels, input_size(config, name), model.colour_jitter
        )
        self.encoder = (
            CompactEncoder(model.keypoints, model.encoder_width)
            if model.encoder == "compact"
            else ResNet18(model.keypoints, pretrained=pretrained)
        )
        self.size = self.encoder.size

    def forward(self, frames: Tensor) -> Tensor:
        images = self.input(frames[:, -self.frames :].flatten(0, 1))
        return self.encoder(images).float().unflatten(0, (-1, self.frames))


class PlainObserver(nn.Module):
    """For any spec: the features of each camera and the min-max scaled vectors, side by side.

    Optionally also each vector's motion, and the keypoints relative to where the anchor appears in each camera.
    """

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        spec, model, anchor = config.spec, config.model, config.anchor
        self.spec, self.anchor, self.by_step = spec, anchor, not model.latest_frame_only
        self.six_d = [
            SixD(spec.observations[name].shape[0], [each for each in config.rotations if each.feature == name])
            for name in spec.vectors
        ]
        # Lists, not dicts: a feature's name may hold dots, which a module's name may not.
        cameras, sizes = [Camera(config, name) for name in spec.images], [six_d.size for six_d in self.six_d]
        self.cameras = nn.ModuleList(cameras)
        self.scalers = nn.ModuleList(MinMax(size) for size in sizes)
        self.motion_scaler = MinMax(sum(sizes)) if model.motion and sizes and spec.obs_horizon > 1 else None
        seen = sum(camera.frames * camera.size for camera in cameras)
        self.size = seen + (spec.obs_horizon + (spec.obs_horizon - 1) * bool(self.motion_scaler)) * sum(sizes)
        self.projection: nn.Linear | None = None
        if anchor and cameras and model.relative_points and model.encoder == "compact":
            # It starts as a view from above, and learns each camera's own.
            self.anchor_scaler = MinMax(anchor.stop - anchor.start)
            self.projection = nn.Linear(anchor.stop - anchor.start, 2 * len(cameras))
            self.projection.weight.data.copy_(torch.eye(2, anchor.stop - anchor.start).repeat(len(cameras), 1))
            nn.init.zeros_(self.projection.bias)
            self.size += seen

    def _expanded(self, history: Tensors) -> list[Tensor]:
        return [six_d.expand(history[name]) for name, six_d in zip(self.spec.vectors, self.six_d, strict=True)]

    def fit(self, rows: Tensors, windows: Tensors) -> None:
        """From all training rows, each (rows, size), and from the histories of some windows."""
        for scaler, values in zip(self.scalers, self._expanded(rows), strict=True):
            assert isinstance(scaler, MinMax)
            scaler.fit(values.numpy())
        if self.motion_scaler:
            self.motion_scaler.fit_spread(
                MOTION_SPREAD * torch.cat(self._expanded(windows), -1).diff(dim=1).flatten(0, 1).numpy()
            )
        if self.projection and self.anchor:
            self.anchor_scaler.fit(rows[self.anchor.feature][:, self.anchor.start : self.anchor.stop].numpy())

    def forward(self, history: Tensors) -> Tensor:
        seen = [camera(history[name]) for name, camera in zip(self.spec.images, self.cameras, strict=True)]
        vectors = self._expanded(history)
        parts = seen + [scale(values) for scale, values in zip(self.scalers, vectors, strict=True)]
        if self.by_step:  # The order that the tutorial's weights expect.
            parts = [torch.cat(parts, -1)]
        if self.motion_scaler:
            parts.append(self.motion_scaler(torch.cat(vectors, -1).diff(dim=1)))
        if self.projection and self.anchor:
            effector = self.anchor_scaler(history[self.anchor.feature][:, -1:, self.anchor.start : self.anchor.stop])
            with full_precision(effector):
                places = self.projection(effector).split(2, -1)
            parts += [
                RELATIVE_GAIN * (points.flatten(1).unflatten(1, (-1, 2)) - place)
                for points, place in zip(seen, places, strict=True)
            ]
        return torch.cat([part.flatten(1) for part in parts], -1)

    def outer_layers(self) -> list[nn.Module]:
        return [self.projection] if self.projection else []


class PlanarObserver(nn.Module):
    """For a planar scene: points, the same points from the effector, and the effector's position and motion.

    The points are the camera's keypoints or, without a camera, points of the body.
    """

    body_points: Tensor

    def __init__(self, config: PolicyConfig, scene: PlanarScene) -> None:
        super().__init__()
        self.scene, self.spec = scene, config.spec
        self.register_buffer("body_points", homogeneous(scene.body_points), persistent=False)
        self.camera = Camera(config, config.spec.images[0]) if config.spec.images else None
        coordinates = self.camera.frames * self.camera.size if self.camera else 2 * len(self.body_points)
        self.size = 2 * coordinates + 2 * config.spec.obs_horizon

    def forward(self, history: Tensors) -> Tensor:
        vector, half = history[self.spec.vectors[0]], self.scene.size / 2
        if self.camera:
            points = self.camera(history[self.spec.images[0]]).flatten(1).unflatten(1, (-1, 2))
        else:
            with full_precision(vector):
                points = self.body_points @ frame_of(vector[:, -1, 2:]) / half - 1
        effector = vector[:, -1:, :2] / half - 1
        motion = (vector[:, 1:, :2] - vector[:, :-1, :2]) / self.scene.stride
        return torch.cat([points, RELATIVE_GAIN * (points - effector), effector, motion], 1).flatten(1)
