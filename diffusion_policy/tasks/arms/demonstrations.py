"""Scripted demonstrations, and the cache in which a dataset is made once."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from diffusion_policy import kinds
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.errors import DataError
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.storage import CACHE_VARIABLE, cache_folder
from diffusion_policy.tasks.arms.room import room_of_demonstration
from diffusion_policy.tasks.arms.world import ScriptedWorld
from diffusion_policy.tasks.task import INTERVENTION
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)


CACHE_FOLDER = "arms-1"
"""Numbered, so that a change to a script or a camera never meets old files."""
ATTEMPTS_PER_EPISODE = 50


def made_once(
    name: str, episodes: Iterable[Arrays], count: int, attributes: Mapping[str, Any], *, moved: bool = False
) -> Path:
    """The dataset `name` in the cache. `episodes` is read only if it is missing, and by one process only."""
    name += "-moved" * moved
    path = cache_folder() / CACHE_FOLDER / f"{name}.zarr.zip"

    def counted() -> Iterator[Arrays]:
        log.info("Making %s in %s. This happens once.", name, path.parent)
        with progress_bar("Drawing", count) as bar:
            for done, episode in enumerate(episodes, 1):
                yield episode
                bar(done, f"{done} of {count} episodes")

    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    write_episodes(path, counted(), attributes)
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache {path.parent}: {error.strerror or error}. "
            f"Set {CACHE_VARIABLE} to another folder."
        ) from error
    return path


def scripted_episodes(
    world: ScriptedWorld, count: int, max_steps: int, keys: Sequence[str], *, moved: bool = False
) -> Iterator[Arrays]:
    """The first `count` episodes, of seeds from 0, in which the script succeeds. Failures are never drawn."""
    kept = 0
    for seed in range(count * ATTEMPTS_PER_EPISODE):
        world.reset(seed)
        if not (actions := successful_actions(world, max_steps)):
            continue
        world.room = room_of_demonstration(kept, moved)
        yield drawn_episode(world, seed, actions, keys)
        if (kept := kept + 1) == count:
            return
    raise DataError(f"The script succeeded only {kept} times. Install the versions that constraints.txt gives.")


def drawn_episode(world: ScriptedWorld, seed: int, actions: Sequence[np.ndarray], keys: Sequence[str]) -> Arrays:
    world.reset(seed)
    steps = []
    for action in actions:
        steps.append(world.observe(keys) | {"action": action})
        world.step(action)
    return {key: np.stack([step[key] for step in steps]) for key in steps[0]}


def successful_actions(world: ScriptedWorld, max_steps: int) -> list[np.ndarray]:
    """The script's, from where the world stands. Empty if it fails."""
    actions: list[np.ndarray] = []
    script, end, succeeded = world.script(), max_steps, False
    while len(actions) < end:
        actions.append(script().astype(np.float32))
        if world.step(actions[-1])[1] and not succeeded:
            end, succeeded = min(len(actions) + world.steps_after_success, max_steps), True
    return actions if succeeded else []


# MERGED A script that watches a policy, and takes over as a person would who has just seen it fail from the same start.


TOLERANCE = 0.2
"""The most by which an entry of the action may differ from the script's, in actions that go from -1 to 1."""
PATIENCE = 3
"""Steps in a row. Waiting longer would teach how to recover, and not how to avoid the mistake."""
LATEST_SHARE = 0.6
"""Of the step limit. By then it takes over in any case."""


def corrected(
    world: ScriptedWorld, seed: int, played: np.ndarray, max_steps: int, keys: Sequence[str]
) -> Arrays | None:
    """The episode in which a policy `played` these actions, up to the takeover, and then the script's.

    None if the script cannot finish it either.
    """
    world.reset(seed)
    script, wrong_for = world.script(), 0
    for step, action in enumerate(played):
        wrong_for = wrong_for + 1 if np.abs(script() - action).max() > TOLERANCE else 0
        if wrong_for >= PATIENCE or step >= LATEST_SHARE * max_steps:
            if not (taught := successful_actions(world, max_steps)):
                return None
            episode = drawn_episode(world, seed, [*played[:step], *taught], keys)
            return episode | {INTERVENTION: np.arange(step + len(taught))[:, None] >= step}
        world.step(action)
    return None


# MERGED `moved:DATA`: simulated demonstrations of which every second one is recorded with the camera moved.


PREFIX = "moved:"


def moved_data(name: str) -> Path | list[Path]:
    """The states and the actions are those of DATA. Only the frames differ."""
    make = kinds.lookup("datasets", inner := name.removeprefix(PREFIX))
    if make is None or "moved" not in inspect.signature(make).parameters:
        raise DataError(
            f"The camera of {inner!r} cannot be moved, because its frames are not drawn here. After {PREFIX} give "
            "a simulated arm's demonstrations, such as metaworld/push, replayed:DATA or drawn:FILE."
        )
    return make(inner, moved=True)
