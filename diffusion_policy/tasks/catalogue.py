"""Finding a task by its name or from a dataset, and matching a dataset's columns to a policy's features."""

import json
import logging
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from diffusion_policy import kinds
from diffusion_policy.datasets.columns import TASK_NUMBER, arms, units_by_arm
from diffusion_policy.datasets.layout import Layout, default_action, view_of
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError, SettingsError
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.clouds import CLOUD_POINTS
from diffusion_policy.spec import FRAMES, Feature, Spec
from diffusion_policy.tasks.gym_task import GymTask
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)


def task_class(env: str) -> type[Task]:
    """Return the class of the task named `env`. A name that is not registered in `kinds` is taken as a Gymnasium id."""
    return kinds.lookup("tasks", env) or GymTask


def make_task(env: str, kwargs: dict[str, Any], keys: dict[str, str] | None = None) -> Task:
    try:
        plain = json.dumps(kwargs, allow_nan=False, default=lambda value: np.asarray(value, float).tolist())
    except (TypeError, ValueError) as error:
        raise SettingsError(
            f"--env-kwargs cannot be stored ({error}). Use plain, finite values, such as 1e30."
        ) from error
    if env == "none":
        raise SettingsError("Rollouts need an environment. Name one with --env, or evaluate with --data.")
    return task_class(env)(Environment(env, json.loads(plain), keys or {}))


def same_environment(one: str, other: str) -> bool:
    """Whether two environments are the same or of one family, so that the arguments of one suit the other."""
    return one == other or task_class(one).family == task_class(other).family is not None


def task_for_data(
    source: EpisodeSource, env: str | None, kwargs: dict[str, Any], keys: dict[str, str] | None = None
) -> Task | None:
    """Make the task that `env` names or, if `env` is None, the task that recognises the data, if any does."""
    named, env = env, env or _recognised(source)
    if env is None or env == "none":
        if kwargs or keys:
            raise SettingsError(
                "--env-kwargs and --env-keys need an environment, and there is none. Add --env, or leave them out."
            )
        log.info("This run has no simulator, so it plays no rollouts. Judge it by the held-out action error.")
        return None
    task = make_task(env, task_class(env).recorded_kwargs(source) | kwargs, keys)
    if not named:
        log.info("Recognised %s in the data. To train without an environment, pass --env none.", task.name)
    return task


def _recognised(source: EpisodeSource) -> str | None:
    return next(filter(None, (task.recognise(source) for task in kinds.every("tasks"))), None)


def make_spec(layout: Layout, task: Task | None, horizons: tuple[int, int, int], fps: float | None = None) -> Spec:
    """Build a policy's spec. `horizons` are the numbers of steps that are observed, predicted and executed."""
    limited = task and task.action_low and len(task.action_low) == layout.action.feature.shape[0]
    return Spec(
        observations={name: _with_point_limit(view.feature) for name, view in layout.observations.items()},
        action=layout.action.feature,
        obs_horizon=horizons[0],
        pred_horizon=horizons[1],
        action_horizon=horizons[2],
        control_hz=fps or (task.control_hz if task else None),
        action_low=task.action_low if task and limited else None,
        action_high=task.action_high if task and limited else None,
    )


def _with_point_limit(feature: Feature) -> Feature:
    if feature.kind != "points":
        return feature
    return replace(feature, shape=(min(feature.shape[0], CLOUD_POINTS), feature.shape[1]))


def task_texts(source: EpisodeSource, layout: Layout) -> dict[str, str]:
    """Map each task number in the dataset to its instruction. The result is empty unless `layout` observes it."""
    observed = any(part.key == TASK_NUMBER for view in layout.observations.values() for part in view.selection.parts)
    texts = source.attributes.get("tasks")
    return {str(number): str(text) for number, text in texts.items()} if observed and isinstance(texts, dict) else {}


class TrainedPolicy(Protocol):
    """The fields of a `PolicyConfig` that describe the data that it was trained on."""

    @property
    def spec(self) -> Spec: ...
    @property
    def columns(self) -> dict[str, str]: ...
    @property
    def action_columns(self) -> str | None: ...
    @property
    def layout_task(self) -> str | None: ...
    @property
    def task_texts(self) -> dict[str, str]: ...


def layout_for_policy(config: TrainedPolicy, source: EpisodeSource, *, told: bool = False) -> Layout:
    """Find a trained policy's features in a dataset, and raise `DataError` if they differ from its training data.

    `told` means that the caller supplies the instruction, so the dataset need not have one.
    """
    spec = config.spec
    if told:
        observations = {name: each for name, each in spec.observations.items() if each.kind != "text"}
        spec = replace(spec, observations=observations)
    if config.layout_task:
        layout = make_task(config.layout_task, {}).layout(source, images=bool(spec.images))
    else:
        views = {name: view_of(source, config.columns.get(name, name)) for name in spec.observations}
        layout = Layout(views, view_of(source, config.action_columns or default_action(source)))
    pairs: dict[str, tuple[object, object]] = {}
    for feature, view in zip(
        [*spec.observations.values(), spec.action], [*layout.observations.values(), layout.action], strict=True
    ):
        pairs[f"the kind of {view.selection}"] = view.feature.kind, feature.kind
        if feature.kind == view.feature.kind in FRAMES and not feature.takes(view.feature.shape):
            raise DataError(
                f"In {source.path} the shape of {view.selection} is {view.feature.shape}, and the policy was trained "
                f"on {feature.shape}. Use frames of those proportions, at any size."
            )
        if not feature.takes(view.feature.shape):
            pairs[f"the shape of {view.selection}"] = view.feature.shape, feature.shape
        if feature.kind == "vector":
            pairs[f"the order of {view.selection}"] = view.feature.names, feature.names
        names = feature.names if view.feature.names == feature.names and view is not layout.action else None
        if names and arms(names) and feature.low:
            before = units_by_arm(names, np.array([feature.low, feature.high]))
            for side, units in units_by_arm(names, view.read(source)).items():
                pairs[f"the unit of the {side}joints in {view.selection}"] = units, before.get(side)
    for number, text in task_texts(source, layout).items():
        pairs[f"{TASK_NUMBER} {number}"] = repr(text), number in config.task_texts and repr(config.task_texts[number])
    pairs["the frame rate"] = source.fps and round(source.fps, 1), spec.control_hz and round(spec.control_hz, 1)
    for what, (found, trained) in pairs.items():
        if found and trained and found != trained:
            raise DataError(
                f"In {source.path} {what} is {found}, and the policy was trained on {trained}. "
                "Use data that was recorded like its training data."
            )
    return layout
