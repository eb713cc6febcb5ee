"""Making datasets of simulated arms: scripted demonstrations, scripted corrections, and the cache that keeps them."""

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
from diffusion_policy.tasks.arms.world import ScriptedWorld, World
from diffusion_policy.tasks.task import INTERVENTION
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)


CACHE_FOLDER = "arms-1"
"""The folder is numbered, so that files made before a change to a script or a camera are never reused."""
ATTEMPTS_PER_EPISODE = 50
MOVED = "moved:"
STATES = "full_state"
"""The column of MuJoCo's (time, qpos, qvel), for a teacher in practice. A policy with cameras does not observe it."""
TOLERANCE = 0.2
"""The script counts a policy's action as wrong if an entry, in [-1, 1], differs from its own by more than this."""
PATIENCE_STEPS = 3
"""The script takes over after this many wrong steps in a row. More would teach recovery, not avoiding the mistake."""
LATEST_TAKEOVER = 0.6
"""The script takes over at this fraction of the step limit at the latest, even if no action was wrong."""


def cached_dataset(
    name: str, episodes: Iterable[Arrays], count: int, attributes: Mapping[str, Any], *, moved: bool = False
) -> Path:
    """Return the path of the cached dataset `name`. If it is missing, one process writes `episodes` to it."""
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
    """Yield the first `count` episodes in which the script succeeds, trying seeds from 0. Failures are not rendered."""
    kept = 0
    for seed in range(count * ATTEMPTS_PER_EPISODE):
        world.reset(seed)
        if not (actions := _successful_actions(world, max_steps)):
            continue
        world.room = room_of_demonstration(kept, moved)
        world.reset(seed)
        yield record_episode(world, actions, keys)
        if (kept := kept + 1) == count:
            return
    raise DataError(f"The script succeeded only {kept} times. Install the versions that constraints.txt gives.")


def record_episode(world: World, actions: Iterable[np.ndarray], keys: Sequence[str]) -> Arrays:
    """Play `actions` from the world's current state. Returns them and the columns `keys`, each (steps, ...).

    `keys` names observations, and may include `STATES`.
    """
    steps, data = [], world.data
    for action in actions:
        states = {STATES: np.concatenate([[data.time], data.qpos, data.qvel])} if STATES in keys else {}
        steps.append(world.observe([key for key in keys if key != STATES]) | states | {"action": action})
        world.step(action)
    return {key: np.stack([step[key] for step in steps]) for key in steps[0]}


def _successful_actions(world: ScriptedWorld, max_steps: int) -> list[np.ndarray]:
    """Run the script from the world's current state, and return its actions. The list is empty if it fails."""
    actions: list[np.ndarray] = []
    script, end, succeeded = world.script(), max_steps, False
    while len(actions) < end:
        actions.append(script().astype(np.float32))
        if world.step(actions[-1])[1] and not succeeded:
            end, succeeded = min(len(actions) + world.steps_after_success, max_steps), True
    return actions if succeeded else []


def corrected_episode(
    world: ScriptedWorld, seed: int, played: np.ndarray, max_steps: int, keys: Sequence[str]
) -> Arrays | None:
    """Replay a policy's failed episode, and let the script take over, as a person would who had just seen it fail.

    `played` holds the policy's actions. Returns None if the script cannot finish the episode either.
    """
    world.reset(seed)
    script, wrong_steps = world.script(), 0
    for step, action in enumerate(played):
        wrong_steps = wrong_steps + 1 if np.abs(script() - action).max() > TOLERANCE else 0
        if wrong_steps >= PATIENCE_STEPS or step >= LATEST_TAKEOVER * max_steps:
            if not (scripted := _successful_actions(world, max_steps)):
                return None
            world.reset(seed)
            episode = record_episode(world, [*played[:step], *scripted], keys)
            return episode | {INTERVENTION: np.arange(step + len(scripted))[:, None] >= step}
        world.step(action)
    return None


def moved_data(name: str) -> Path | list[Path]:
    """Make `moved:DATA`, which is DATA with the camera moved in every second episode. Only the frames differ."""
    make = kinds.lookup("datasets", inner := name.removeprefix(MOVED))
    if make is None or "moved" not in inspect.signature(make).parameters:
        raise DataError(
            f"The camera of {inner!r} cannot be moved, because its frames are not drawn here. After {MOVED} give "
            "a simulated arm's demonstrations, such as metaworld/push, replayed:DATA or drawn:FILE."
        )
    return make(inner, moved=True)
