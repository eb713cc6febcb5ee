"""What a policy adds to an episode: its crops, the hands and objects that it finds, its plans and its alarms."""

import logging
from collections.abc import Mapping

import numpy as np

from diffusion_policy.datasets.instructed import read_instructions
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.zarr.trials import Plans
from diffusion_policy.evaluation.on_data.origin import origin_of
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.tasks.catalogue import layout_for_policy, make_task
from diffusion_policy.tasks.task import ActsInPixels
from diffusion_policy.viewing.joints import Robot, joints_of, read_numbers
from diffusion_policy.viewing.paths import planned_states
from diffusion_policy.viewing.perception import Perception
from diffusion_policy.viewing.planning import Planning
from diffusion_policy.viewing.recording import Recording

log = logging.getLogger(__name__)

HAND_COLOUR, OBJECT_COLOURS, PATH_COLOUR = (0, 255, 255), ((255, 0, 255), (255, 255, 0), (255, 128, 0)), (60, 220, 60)
BATCH_STEPS = 16


class Overlay:
    """A policy, and where its observations lie in a dataset."""

    def __init__(self, policy: Policy, source: EpisodeSource, instruction: str | None) -> None:
        self.policy, self.source, self.instruction = policy, source, instruction
        spec, origin = policy.spec, origin_of(policy, source)
        self.layout = layout_for_policy(origin, source, told=instruction is not None)
        views = self.layout.observations
        self.robot = Robot(self.layout.action, {name: views[name] for name in spec.vectors}, joints_of(spec))
        self.column_of = {name: views[name].selection.parts[0].key for name in spec.sensors}
        texts = spec.of_kind("text") if instruction is None else []
        self.told = {name: read_instructions(source, str(views[name].selection)) for name in texts}
        self.task = make_task(origin.layout_task, {}) if origin.layout_task else None
        self.perception: Perception | None = None
        if isinstance(policy, TorchPolicy) and spec.sensors:
            self.perception = Perception(policy)
        elif spec.sensors:
            log.info("An export or a server gives only plans. For crops, hands and objects, give the checkpoint.")
        crops = self.perception.crops if self.perception else []
        self.crops = [(self.column_of[camera], title) for camera, title in crops]


class EpisodeOverlay:
    """Call `add` for each block of steps in turn, and then `draw_plans`."""

    def __init__(self, overlay: Overlay, recording: Recording, start: int, stop: int, *, seed: int | None) -> None:
        """`seed` is that of the plans' noise, or None for a trial, which has its own plans."""
        self._overlay, self._recording, self._start = overlay, recording, start
        self._vectors = {
            name: read_numbers(overlay.source, view, start, stop) for name, view in overlay.robot.states.items()
        }
        self._actions = read_numbers(overlay.source, overlay.layout.action, start, stop)
        self._bumps: dict[str, np.ndarray] = {}
        self.planning = None if seed is None else Planning(overlay.policy, seed)

    def add(self, steps: np.ndarray, frames: Mapping[str, np.ndarray]) -> None:
        """`frames` holds each column of a sensor that could be read at these steps."""
        overlay, spec = self._overlay, self._overlay.policy.spec
        if not frames.keys() >= set(overlay.column_of.values()):
            return
        seen = {name: values[steps] for name, values in self._vectors.items()}
        usable = [np.isfinite(values).all(1) for values in seen.values()]
        seen |= {name: frames[key] for name, key in overlay.column_of.items()}
        usable += [seen[name].any((1, 2)) for name in spec.of_kind("depth", "points")]
        for name in spec.of_kind("text"):
            told = overlay.told.get(name)
            texts = [told.distinct[n] for n in told.numbers[self._start + steps]] if told else [overlay.instruction]
            seen[name] = np.broadcast_to(np.array(texts), steps.shape)
        if self.planning:
            self.planning.observe(steps, seen)
        rows = np.flatnonzero(np.all([np.ones(len(steps), bool), *usable], axis=0))
        for first in range(0, len(rows), BATCH_STEPS):
            batch = rows[first : first + BATCH_STEPS]
            self._perceive(steps[batch], {name: values[batch] for name, values in seen.items()})

    def draw_plans(self, plans: Plans) -> None:
        overlay, spec = self._overlay, self._overlay.policy.spec
        if not len(plans.steps):
            return
        if overlay.perception and self._bumps:
            states = planned_states(spec, self._vectors, self._actions, plans)
            for camera, bumps in self._bumps.items():
                places = overlay.perception.hands(camera, states, bumps[plans.steps]).swapaxes(1, 2)
                self._draw_path(overlay.column_of[camera], plans.steps, places)
        elif isinstance(overlay.task, ActsInPixels):
            for key in (key for key, column in overlay.source.columns.items() if column.kind == "image"):
                self._draw_path(key, plans.steps, overlay.task.places(plans.actions).swapaxes(1, 2))

    def _perceive(self, steps: np.ndarray, seen: Mapping[str, np.ndarray]) -> None:
        if (perception := self._overlay.perception) is None:
            return
        found, column_of = perception(seen), self._overlay.column_of
        for (camera, title), crops in found.crops.items():
            self._recording.pictures(("crops", column_of[camera], title), steps, crops)
        for camera, places in found.objects.items():
            key = column_of[camera]
            self._recording.marks(("cameras", key, "objects"), steps, self._pixels(key, places), OBJECT_COLOURS)
        for camera, bumps in found.bumps.items():
            self._bumps.setdefault(camera, np.full((len(self._actions), *bumps.shape[1:]), np.nan))[steps] = bumps
            states, key = {name: values[steps, None] for name, values in self._vectors.items()}, column_of[camera]
            pixels = self._pixels(key, perception.hands(camera, states, bumps)[:, 0])
            self._recording.marks(("cameras", key, "hands"), steps, pixels, [HAND_COLOUR])

    def _draw_path(self, key: str, steps: np.ndarray, places: np.ndarray) -> None:
        self._recording.paths(("cameras", key, "plan"), steps, self._pixels(key, places), PATH_COLOUR)

    def _pixels(self, key: str, places: np.ndarray) -> np.ndarray:
        return places * self._overlay.source.columns[key].shape[1::-1]
