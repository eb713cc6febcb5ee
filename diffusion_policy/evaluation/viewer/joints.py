"""Pairing each entry of the action with the entry of the state that responds to it, to plot them together."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from diffusion_policy.datasets.identity import episode_spans, segments_within
from diffusion_policy.datasets.layout import ColumnView, default_action, view_of
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.spec import Response, Spec

log = logging.getLogger(__name__)

PROFILED_STEPS = 5000
MAX_ENTRIES = 128
"""Wider vectors, such as embeddings, are not plotted."""
SAME_UNITS = (0.8, 1.25)
"""A state entry is plotted without rescaling if its scale relative to its action entry lies in this range."""


@dataclass(frozen=True)
class Joint:
    name: str
    response: Response | None
    rest: float | None
    """The action value that commands no motion if this entry is a delta or a velocity, and otherwise None."""
    state_name: str

    def state(self, vectors: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Return the joint's measured position or motion, (steps,), in action units. None if no state tracks it."""
        if (response := self.response) is None or response.feature not in vectors:
            return None
        values = vectors[response.feature][:, response.index]
        if self.rest is not None:
            return np.append(np.diff(values), np.nan) / response.scale + self.rest
        return values if _same_units(response) else (values - response.offset) / response.scale


@dataclass(frozen=True)
class Robot:
    action: ColumnView | None
    states: dict[str, ColumnView]
    joints: list[Joint]


def plotted_vectors(source: EpisodeSource) -> list[str]:
    return [key for key, column in source.columns.items() if column.kind == "vector" and column.shape[0] <= MAX_ENTRIES]


def read_numbers(source: EpisodeSource, view: ColumnView, start: int, stop: int) -> np.ndarray:
    """Read rows `start` to `stop` of `view` as (steps, size). NaN is kept, so that faulty episodes can be viewed."""

    def read(key: str) -> np.ndarray:
        return source.read_stored(key, start, stop).reshape(stop - start, -1).astype(np.float64)

    return view.wrap(view.selection.take(read))


def robot_of(source: EpisodeSource) -> Robot:
    """Find the action and state columns, and pair their entries by a robot profile fitted to the first timesteps."""
    try:
        action = view_of(source, default_action(source))
    except DataError:
        log.warning("It is unclear which column is the action, so each is plotted by itself. inspect says why.")
        return Robot(None, {}, [])
    keys = [key for key in plotted_vectors(source) if key not in {*source.action_keys, *source.bookkeeping}]
    states, stop = {key: view_of(source, key) for key in keys}, min(source.steps, PROFILED_STEPS)
    spec = Spec(observations={key: each.feature for key, each in states.items()}, action=action.feature)
    with suppress(DataError):  # Names can still pair the entries, and each episode reports what cannot be read.
        vectors = {key: read_numbers(source, each, 0, stop).astype(np.float32) for key, each in states.items()}
        actions = read_numbers(source, action, 0, stop).astype(np.float32)
        finite = np.zeros(source.steps, bool)
        finite[:stop] = np.isfinite(np.hstack([actions, *vectors.values()])).all(1)
        if finite.any() and spec.action_size <= MAX_ENTRIES:
            spec = fit_profile(spec, vectors, actions, segments_within(episode_spans(source.episode_ends), finite))
    return Robot(action, states, joints_of(spec))


def joints_of(spec: Spec) -> list[Joint]:
    action, joints = spec.action, []
    for entry, response in enumerate((action.responses or [None] * spec.action_size)[:MAX_ENTRIES]):
        rest = action.at_rest[entry] if action.moves[entry] else None
        if response is None or response.index is None or response.frame:
            response = _response_by_name(spec, action.names[entry]) if action.names and rest is None else None
        name = action.names[entry] if action.names else f"action[{entry}]"
        state_name = _state_name(response, rest) if response else ""
        joints.append(Joint(name, response, rest, state_name))
    return joints


def _response_by_name(spec: Spec, name: str) -> Response | None:
    """Find the state entry called `name`. This pairs a joint that never moved, for which no response can be fitted."""
    named = ((key, spec.observations[key].names or ()) for key in spec.vectors)
    return next((Response(key, names.index(name)) for key, names in named if name in names), None)


def _same_units(response: Response) -> bool:
    return SAME_UNITS[0] <= response.scale <= SAME_UNITS[1]


def _state_name(response: Response, rest: float | None) -> str:
    name = f"{response.feature}[{response.index}]"
    if rest is not None:
        return f"change of {name}, rescaled"
    return name if _same_units(response) else f"{name}, rescaled"
