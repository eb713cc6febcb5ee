"""Matching a policy's features to the observations of an environment that may have other names for them."""

import json
import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.instructions import listed
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.selection import Selection, Shapes, listing, select
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.simulator import SceneLayout, Simulator, Step

log = logging.getLogger(__name__)

Matches = tuple[dict[str, Selection], set[str]]
"""The result of `match_keys`: where each policy feature comes from in the environment's observation, and the names of
the features whose source was guessed from its shape."""
OWNER = "The environment's observation"


def match_keys(spec: Spec, offered: Shapes, keys: Mapping[str, str]) -> Matches:
    """Match each of the policy's features to one of the environment's observations, whose shapes are `offered`.

    A feature is matched as `keys` says, else by its name, else by its kind of shape (such as image or vector) if the
    policy and the environment each have exactly one array of that kind.
    """
    if unknown := sorted(keys.keys() - spec.observations.keys()):
        raise SettingsError(f"--env-keys names {unknown[0]!r}, but the policy observes {', '.join(spec.observations)}.")
    wanted = {name: feature.shape for name, feature in spec.observations.items()}
    matches = {name: select(text, offered, OWNER) for name, text in keys.items()}
    for name in wanted.keys() - keys.keys():
        with suppress(SettingsError):
            matches[name] = select(name, offered, OWNER)
    guessed = wanted.keys() - matches.keys()
    for name in guessed:
        # Two images, or two vectors, are never matched by a guess: they are too easily swapped, whatever their shapes.
        kind = _shape_kind(wanted[name])
        ours, theirs = ([key for key in side if _shape_kind(side[key]) == kind] for side in (wanted, offered))
        if len(ours) == len(theirs) == 1:
            matches[name] = select(theirs[0], offered, OWNER)
    features = spec.observations
    if lacking := [name for name in wanted if name not in matches or not features[name].takes(matches[name].shape)]:
        if features[lacking[0]].kind == "text":
            raise SettingsError(
                "The policy takes an instruction, and the environment gives none. Add a Text observation to it; or "
                f"give eval an --instruction, or train --rollouts 0. It knows {listed(spec.instructions)}."
            )
        fitting = {name: [key for key in offered if features[name].takes(offered[key])] for name in lacking}
        draft = {**keys, **{name: found[0] if len(found) == 1 else "KEY" for name, found in fitting.items()}}
        raise SettingsError(
            f"The policy observes {', '.join(f'{name!r} {wanted[name]}' for name in lacking)}, and the environment "
            f"offers {listing(offered)}. Say what comes from where, in the same shape, as in --env-keys "
            f"{shlex.quote(json.dumps(draft))}."
        )
    return {name: matches[name] for name in wanted}, guessed


def _shape_kind(shape: tuple[int, ...]) -> tuple[int, bool]:
    """Classify a shape by its number of axes, and by whether it could be a point cloud's."""
    return len(shape), shape[1:] in ((3,), (6,))


class MappedSimulator:
    """Wraps a simulator, renaming and slicing its observations into the features that the policy expects."""

    def __init__(self, simulator: Simulator, matches: Matches, agents: int = 1) -> None:
        self.agents = agents
        self.ends_at_success = False
        self._simulator, (self._matches, self._guessed) = simulator, matches
        self.keys = {name: str(selection) for name, selection in self._matches.items()}

    def announce(self) -> None:
        """Log each feature whose source was guessed from its shape, rather than found by name or given by the user."""
        for name, key in self.keys.items():
            if name in self._guessed:
                log.info("Reading %s from %s, the only array of its kind.", name, key)

    def reset(self, seeds: Sequence[int]) -> None:
        self._simulator.reset(seeds)

    def observe(self, rows: np.ndarray) -> Arrays:
        offered = self._offered(rows)
        return {name: selection.take(offered.__getitem__) for name, selection in self._matches.items()}

    def _offered(self, rows: np.ndarray) -> Arrays:
        return self._simulator.observe(rows)

    def observe_without_drawing(self, rows: np.ndarray) -> Arrays:
        """Observe for a step whose frames the policy does not read. A simulator may then return older frames."""
        return self.observe(rows)

    def full_state(self, rows: np.ndarray) -> np.ndarray:
        """Concatenate the snapshot and all vector observations, even those the policy does not use, to (rows, size)."""
        known = [self.snapshot(rows), *self._offered(rows).values()]
        return np.hstack([each for each in known if each.ndim == 2], dtype=np.float32)

    def scene_layout(self) -> SceneLayout | None:
        """Return which bodies and sites `scene` reports, or None if the simulator is not MuJoCo. Call after a reset."""
        return self._scene_layout

    def scene(self, rows: np.ndarray) -> np.ndarray:
        """Return the world positions of the points in `scene_layout`, flattened to (rows, 3 * points), in metres."""
        assert self._scene_layout is not None
        return np.stack([self._scene_layout.read(self._mujoco(row).data) for row in rows])

    def scenes_of_states(self, states: np.ndarray) -> np.ndarray | None:
        assert self._scene_layout is not None
        return self._scene_layout.of_states(self._mujoco(0).model, states)

    @cached_property
    def _scene_layout(self) -> SceneLayout | None:
        model = getattr(self._mujoco(0), "model", None)
        return SceneLayout.of(model) if type(model).__name__ == "MjModel" else None

    def _mujoco(self, row: int) -> Any:
        """Return the object that holds an episode's `model` and `data` if MuJoCo simulates it."""
        return self._simulator.world(row) if hasattr(self._simulator, "world") else None

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        step = self._simulator.step(rows, actions)
        if self.ends_at_success:
            return step._replace(ended=step.ended | step.succeeded, terminated=step.terminated | step.succeeded)
        return step

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return self._simulator.snapshot(rows)

    def close(self) -> None:
        self._simulator.close()
