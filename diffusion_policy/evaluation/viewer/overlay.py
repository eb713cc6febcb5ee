"""Overlaying an episode with a policy's image crops, detected hands and objects, predicted action chunks and alarms."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.datasets.formats.zarr.trials import Plans, TrialEvent
from diffusion_policy.datasets.layout import read_instructions
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import NonFiniteError, ObservationError
from diffusion_policy.evaluation.offline.replay import origin_of
from diffusion_policy.evaluation.viewer.joints import Robot, joints_of, read_numbers
from diffusion_policy.evaluation.viewer.perception import Perception
from diffusion_policy.evaluation.viewer.recording import Recording
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime import predictor as served
from diffusion_policy.runtime.controller import Controller
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.runtime.predictor import Seed
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.catalogue import layout_for_policy, make_task
from diffusion_policy.tasks.task import ActsInPixels

log = logging.getLogger(__name__)

HAND_COLOUR, OBJECT_COLOURS, PATH_COLOUR = (0, 255, 255), ((255, 0, 255), (255, 255, 0), (255, 128, 0)), (60, 220, 60)
BATCH_STEPS = 16
NEVER_STALE_S = 1e9
RIDGE = 1e-2


class Overlay:
    """A policy to overlay on a dataset, with the mapping from its observations to the dataset's columns."""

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
    """Draws a policy's overlay on one episode. Call `add` for each block of timesteps in order, then `draw_plans`."""

    def __init__(self, overlay: Overlay, recording: Recording, start: int, stop: int, *, seed: int | None) -> None:
        """`seed` fixes the sampling noise. It is None for a robot trial, whose recorded chunks are shown instead."""
        self._overlay, self._recording, self._start = overlay, recording, start
        self._vectors = {
            name: read_numbers(overlay.source, view, start, stop) for name, view in overlay.robot.states.items()
        }
        self._actions = read_numbers(overlay.source, overlay.layout.action, start, stop)
        self._shifts: dict[str, np.ndarray] = {}
        self.planner = None if seed is None else _OfflinePlanner(overlay.policy, seed)

    def add(self, steps: np.ndarray, frames: Mapping[str, np.ndarray]) -> None:
        """Run the policy at `steps` and draw its detections. `frames` maps each readable sensor column to its data."""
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
        if self.planner:
            self.planner.observe(steps, seen)
        rows = np.flatnonzero(np.all([np.ones(len(steps), bool), *usable], axis=0))
        for first in range(0, len(rows), BATCH_STEPS):
            batch = rows[first : first + BATCH_STEPS]
            self._perceive(steps[batch], {name: values[batch] for name, values in seen.items()})

    def draw_plans(self, plans: Plans) -> None:
        overlay, spec = self._overlay, self._overlay.policy.spec
        if not len(plans.steps):
            return
        if overlay.perception and self._shifts:
            states = planned_states(spec, self._vectors, self._actions, plans)
            for camera, shifts in self._shifts.items():
                places = overlay.perception.hands(camera, states, shifts[plans.steps]).swapaxes(1, 2)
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
            self._recording.dots(("cameras", key, "objects"), steps, self._pixels(key, places), OBJECT_COLOURS)
        for camera, shifts in found.shifts.items():
            self._shifts.setdefault(camera, np.full((len(self._actions), *shifts.shape[1:]), np.nan))[steps] = shifts
            states, key = {name: values[steps, None] for name, values in self._vectors.items()}, column_of[camera]
            pixels = self._pixels(key, perception.hands(camera, states, shifts)[:, 0])
            self._recording.dots(("cameras", key, "hands"), steps, pixels, [HAND_COLOUR])

    def _draw_path(self, key: str, steps: np.ndarray, places: np.ndarray) -> None:
        self._recording.paths(("cameras", key, "plan"), steps, self._pixels(key, places), PATH_COLOUR)

    def _pixels(self, key: str, places: np.ndarray) -> np.ndarray:
        return places * self._overlay.source.columns[key].shape[1::-1]


class _OfflinePlanner:
    """Replays a recorded episode through a controller, for the plans and alarms that the policy would have given.

    The controller calls this object in place of the policy, so that each predicted chunk can be stored.
    """

    def __init__(self, policy: Policy, seed: int) -> None:
        # Drop a server's options, such as a reduced speed, which do not apply to recorded data.
        self._policy, self.spec, self.about = policy, policy.spec, about(policy) | {served.KEY: None}
        # No robot executes these actions, so the limits, observation checks and staleness check are turned off.
        self._controller = Controller(self, seed, limits=False, check_observations=False, max_age_s=NEVER_STALE_S)
        self._step = 0
        self._plans: dict[int, np.ndarray] = {}
        self._alarms: list[TrialEvent] = []
        self._errors: dict[str, TrialEvent] = {}

    def predict(
        self, history: Mapping[str, ArrayLike], seed: Seed = None, *, full: bool = False, **options: Any
    ) -> np.ndarray:
        chunks = self._policy.predict(history, seed, full=True, **options)
        self._plans[self._step] = chunks[0].copy()
        return chunks if full else chunks[:, : self.spec.action_horizon]

    def observe(self, steps: np.ndarray, observations: Mapping[str, np.ndarray]) -> None:
        """Give the controller one step after another. Each observation is (steps, ...)."""
        logger = logging.getLogger(Controller.__module__)
        logger.addFilter(_silence)  # It would print each alarm, without saying of which episode.
        try:
            for row, self._step in enumerate(steps.tolist()):
                try:
                    self._controller.act({name: values[row] for name, values in observations.items()})
                except (ObservationError, NonFiniteError) as error:
                    self._errors.setdefault(str(error), TrialEvent(self._step, "error", str(error)))
                new = self._controller.alarms[len(self._alarms) :]
                self._alarms += [TrialEvent(self._step, "alarm", each.message, each.cause) for each in new]
        finally:
            logger.removeFilter(_silence)

    @property
    def plans(self) -> Plans:
        actions = np.reshape(list(self._plans.values()), (-1, self.spec.full_horizon, self.spec.action_size))
        return Plans(np.array(list(self._plans), np.int64), actions)

    @property
    def events(self) -> list[TrialEvent]:
        return [*self._alarms, *self._errors.values()]


def _silence(_: logging.LogRecord) -> bool:
    return False


def planned_states(
    spec: Spec, vectors: Mapping[str, np.ndarray], actions: np.ndarray, plans: Plans
) -> dict[str, np.ndarray]:
    """Predict the states that each plan leads through, so that the hand's path can be drawn on a picture.

    `vectors` and `actions`, each (steps, size), are the episode's. Each result is (plans, 1 + horizon, size), and
    begins with the current state. An entry that responds to the action follows the robot's profile: it goes to `scale *
    target + offset`, or moves by `scale` times the sum of the steps. Any other entry, such as a joint angle under steps
    of the hand, moves by a linear function of the commanded motion, fitted to the episode.
    """
    before = actions[(plans.steps - 1).clip(min=0)]
    motion, weights = _commanded_motion(spec, before, plans.actions), _motion_gains(spec, vectors, actions)
    states = {name: vectors[name][plans.steps, None] + motion @ weights[name] for name in spec.vectors}
    for entry, response in enumerate(spec.action.responses or ()):
        if response is None or response.index is None or response.frame:
            continue
        if spec.action.moves[entry]:
            values = vectors[response.feature][plans.steps, response.index, None] + response.scale * motion[..., entry]
        else:
            values = response.scale * plans.actions[..., entry] + response.offset
        states[response.feature][..., response.index] = values
    return {name: np.concatenate([vectors[name][plans.steps, None], each], 1) for name, each in states.items()}


def _commanded_motion(spec: Spec, before: np.ndarray, chunks: np.ndarray) -> np.ndarray:
    """Return the displacement that `chunks` (count, horizon, size) command after the actions `before` (count, size)."""
    return np.where(spec.action.moves, (chunks - spec.action.at_rest).cumsum(1), chunks - before[:, None])


def _motion_gains(spec: Spec, vectors: Mapping[str, np.ndarray], actions: np.ndarray) -> dict[str, np.ndarray]:
    """Fit, by ridge regression, each state vector's change per unit of commanded motion, (action size, state size)."""
    horizon = min(spec.action_horizon, len(actions) // 2)
    starts = np.arange(1, len(actions) - horizon) if horizon else np.arange(0)
    chunks = actions[starts[:, None] + np.arange(max(horizon, 1))]
    motion, weights = _commanded_motion(spec, actions[starts - 1], chunks)[:, -1], {}
    for name in spec.vectors:
        change = vectors[name][starts + horizon] - vectors[name][starts]
        finite = np.isfinite(motion).all(1) & np.isfinite(change).all(1)
        gram = motion[finite].T @ motion[finite]
        weights[name] = np.linalg.pinv(gram + RIDGE * np.diag(np.diag(gram))) @ motion[finite].T @ change[finite]
    return weights
