"""Extracting from a network the image crops that its encoders get, and its estimates of hand and object positions.

Forward hooks capture the crops and objects while the network runs, so they are exactly those that it uses.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.encoders.camera import CameraEncoder
from diffusion_policy.encoders.hand.camera import HandCamera, live_pixels_key
from diffusion_policy.encoders.hand.views import CropEncoder
from diffusion_policy.encoders.objects.encoder import Objects
from diffusion_policy.models.layers.images import ImageInput
from diffusion_policy.models.network import proposer_of
from diffusion_policy.models.torch_policy import TorchPolicy

MIN_CONFIDENCE = 0.5
SHIFT_CELLS = 24


@dataclass
class Perceived:
    """The crops and detections, by camera. Positions are (x, y) in fractions of the frame's size, from the top left."""

    crops: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    """The crops by camera and title, uint8 (steps, height, width, 3)."""
    objects: dict[str, np.ndarray] = field(default_factory=dict)
    """The objects' places (steps, points, 2), with NaN for a point that is not seen."""
    shifts: dict[str, np.ndarray] = field(default_factory=dict)
    """The image shift caused by a camera that has moved since the demonstrations, sampled on a grid over the original
    view: (steps, 2, cells, cells), as (x, y) in fractions of the frame's size."""


class Perception:
    def __init__(self, policy: TorchPolicy) -> None:
        self._policy, self._network = policy, proposer_of(policy.network)
        encoders = list(self._network.encoders)
        self._objects = {each.name: each for each in encoders if isinstance(each, Objects)}
        self._hands = {each.name: each for each in encoders if isinstance(each, HandCamera) and each.config.hands}
        self._croppers: dict[tuple[str, str], nn.Module] = {}
        for encoder in encoders:
            if isinstance(encoder, CameraEncoder):
                self._croppers[encoder.name, "input"] = encoder.input
            elif isinstance(encoder, HandCamera):
                views = [each for each in encoder.modules() if isinstance(each, CropEncoder)]
                self._croppers |= {(encoder.name, _title(encoder, views, each)): each for each in views}
        self.crops = list(self._croppers)
        """The camera and the title of each crop."""

    def __call__(self, observations: Mapping[str, np.ndarray]) -> Perceived:
        """Run the network's encoders on `observations`, each (steps, ...)."""
        horizon, count = self._policy.spec.obs_horizon, len(next(iter(observations.values())))
        history = {
            name: np.broadcast_to(each[:, None], (count, horizon, *each.shape[1:]))
            for name, each in observations.items()
        }
        found = Perceived()

        def latest(values: Tensor) -> np.ndarray:
            return values.unflatten(0, (count, -1))[:, -1].float().cpu().numpy()

        def keep_crop(key: tuple[str, str], levels: Tensor) -> None:
            found.crops[key] = np.rint(255 * latest(levels.permute(0, 2, 3, 1)).clip(0, 1)).astype(np.uint8)

        def on_view(key: tuple[str, str], _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            keep_crop(key, inputs[0][:, :3] + 0.5)

        def on_input(key: tuple[str, str], module: ImageInput, _: object, images: Tensor) -> None:
            images = images * module.std + module.mean if module.standardises else images
            keep_crop(key, (images - module.black) / (module.white - module.black))

        def on_detection(encoder: Objects, _: nn.Module, __: object, points: Tensor) -> None:
            places, seen = np.split(latest(points), [2], -1)
            places = _fractions(places, encoder.frame_size)
            found.objects[encoder.name] = np.where(seen > MIN_CONFIDENCE, places, np.nan)

        with ExitStack() as hooks, torch.inference_mode():
            for key, module in self._croppers.items():
                if isinstance(module, CropEncoder):
                    hooks.enter_context(module.body.register_forward_pre_hook(partial(on_view, key)))
                else:
                    hooks.enter_context(module.register_forward_hook(partial(on_input, key)))
            for encoder in self._objects.values():
                hooks.enter_context(encoder.detector.register_forward_hook(partial(on_detection, encoder)))
            tensors = {name: each.to(self._policy.device) for name, each in self._policy.tensors(history).items()}
            _, seen = self._network.observe(tensors)
        for camera in self._hands:
            found.shifts[camera] = _shift_field(seen.get(live_pixels_key(camera)), count)
            if camera in found.objects:  # They were detected in the corrected frame.
                found.objects[camera] = _moved(found.objects[camera][:, None], found.shifts[camera])[:, 0]
        return found

    def hands(self, camera: str, vectors: Mapping[str, np.ndarray], shifts: np.ndarray) -> np.ndarray:
        """Locate the hands in the frame, (rows, steps, hands, 2), from the state `vectors`, each (rows, steps, size).

        `shifts` (rows, 2, cells, cells) corrects for a moved camera, as in `Perceived.shifts`.
        """
        encoder = self._hands[camera]
        states = torch.from_numpy(np.concatenate([vectors[name] for name in encoder.vectors], -1)).float()
        with torch.inference_mode():
            pixels = encoder.locate(states.flatten(0, 1).to(self._policy.device)).unflatten(0, states.shape[:2])
        return _moved(_fractions(pixels.cpu().numpy(), encoder.frame_size), shifts)


def _shift_field(live_pixels: Tensor | None, count: int) -> np.ndarray:
    if live_pixels is None:
        return np.zeros((count, 2, SHIFT_CELLS, SHIFT_CELLS), np.float32)
    height, width = live_pixels.shape[1:3]
    unmoved = functional.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=True)
    return functional.adaptive_avg_pool2d((live_pixels.cpu() - unmoved).permute(0, 3, 1, 2) / 2, SHIFT_CELLS).numpy()


def _moved(places: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Map image positions (rows, n, m, 2) from the demonstrations' camera view to the moved camera's, by `shifts`."""
    grid = torch.from_numpy(2 * np.nan_to_num(places) - 1).float()
    sampled = functional.grid_sample(torch.from_numpy(shifts).float(), grid, padding_mode="border", align_corners=False)
    return places + sampled.permute(0, 2, 3, 1).numpy()


def _fractions(pixels: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    return (pixels + 0.5) / frame_size[::-1]


def _title(encoder: HandCamera, views: list[CropEncoder], view: CropEncoder) -> str:
    config = encoder.config
    if view is encoder.overview:
        return "overview"
    if not config.hands:
        return "whole frame"
    hand, span = divmod(views.index(view), len(config.spans))
    return f"hand {hand + 1}" + f", view {span + 1}" * (len(config.spans) > 1)
