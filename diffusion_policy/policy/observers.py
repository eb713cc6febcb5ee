"""Observers turn a raw history, name -> (batch, obs_horizon, ...), into one feature vector a row."""

import torch
from torch import Tensor, nn

from diffusion_policy.errors import SettingsError
from diffusion_policy.features.images import ImageInput
from diffusion_policy.features.planar import frame_of, homogeneous
from diffusion_policy.features.precision import full_precision
from diffusion_policy.features.scaling import MinMax
from diffusion_policy.features.scene import PlanarScene
from diffusion_policy.models.keypoints import CompactEncoder
from diffusion_policy.models.resnet import ResNet18
from diffusion_policy.policy.config import PolicyConfig

Tensors = dict[str, Tensor]
SMALLEST_SIDE = 4
RELATIVE_GAIN = 3.0
"""Points that matter lie near the effector, so their offsets are magnified."""


class Camera(nn.Module):
    """uint8 (batch, frames, height, width, 3) to (batch, frames that are read, size)."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        model = config.model
        for name in config.spec.images:
            height, width, _ = config.spec.observations[name].shape
            if round(min(height, width) * model.crop_ratio) < SMALLEST_SIDE:
                raise SettingsError(
                    f"{name!r} is {width} x {height} pixels, which at a crop ratio of {model.crop_ratio:g} leaves a "
                    f"side under {SMALLEST_SIDE}. Use larger frames, or raise --crop-ratio."
                )
        self.frames = 1 if model.latest_frame_only else config.spec.obs_horizon
        inverted = config.scene is not None and config.scene.white_background
        self.input = ImageInput(
            model.crop_ratio, "signed" if model.signed_images else "inverted" if inverted else "unit"
        )
        self.encoder = CompactEncoder(model.keypoints) if model.encoder == "compact" else ResNet18(model.keypoints)
        self.size = self.encoder.size

    def forward(self, frames: Tensor) -> Tensor:
        images = self.input(frames[:, -self.frames :].flatten(0, 1))
        return self.encoder(images).float().unflatten(0, (-1, self.frames))


class PlainObserver(nn.Module):
    """For any spec: the features of each camera and the min-max scaled vectors, side by side."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        spec = self.spec = config.spec
        # Lists, not dicts: a feature's name may hold dots, which a module's name may not.
        cameras = [Camera(config) for _ in spec.images]
        sizes = [spec.observations[name].shape[0] for name in spec.vectors]
        self.cameras = nn.ModuleList(cameras)
        self.scalers = nn.ModuleList(MinMax(size) for size in sizes)
        self.by_step = not config.model.latest_frame_only
        self.size = sum(camera.frames * camera.size for camera in cameras) + spec.obs_horizon * sum(sizes)

    def forward(self, history: Tensors) -> Tensor:
        readers = zip(self.spec.images + self.spec.vectors, [*self.cameras, *self.scalers], strict=True)
        parts = [read(history[name]) for name, read in readers]
        if self.by_step:  # The order that the tutorial's weights expect.
            return torch.cat(parts, -1).flatten(1)
        return torch.cat([part.flatten(1) for part in parts], -1)


class PlanarObserver(nn.Module):
    """For a planar scene: points, the same points from the effector, and the effector's position and motion.

    The points are the camera's keypoints or, without a camera, points of the body.
    """

    body_points: Tensor

    def __init__(self, config: PolicyConfig, scene: PlanarScene) -> None:
        super().__init__()
        self.scene, self.spec = scene, config.spec
        self.register_buffer("body_points", homogeneous(scene.body_points), persistent=False)
        self.camera = Camera(config) if config.spec.images else None
        coordinates = self.camera.frames * self.camera.size if self.camera else 2 * len(self.body_points)
        self.size = 2 * coordinates + 2 * config.spec.obs_horizon

    def forward(self, history: Tensors) -> Tensor:
        vector, half = history[self.spec.vectors[0]], self.scene.size / 2
        if self.camera:
            points = self.camera(history[self.spec.images[0]]).reshape(len(vector), -1, 2)
        else:
            with full_precision(vector):
                points = self.body_points @ frame_of(vector[:, -1, 2:]) / half - 1
        effector = vector[:, -1:, :2] / half - 1
        motion = (vector[:, 1:, :2] - vector[:, :-1, :2]) / self.scene.stride
        return torch.cat([points, RELATIVE_GAIN * (points - effector), effector, motion], 1).flatten(1)
