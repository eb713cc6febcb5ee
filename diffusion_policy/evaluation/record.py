"""Recording a dataset: a person's demonstrations, a policy's rollouts, or corrections to a policy."""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.episode_writer import append_episode, appendable_episodes
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.errors import SettingsError, require_range
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.rollout import roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.kinds import DEFAULT_TASK
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.storage import require_writable
from diffusion_policy.tasks.catalogue import make_task
from diffusion_policy.tasks.loading import load
from diffusion_policy.tasks.task import INTERVENTION, Corrected, Recorded, Task
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)

ATTEMPTS_PER_EPISODE = 20


def record_demonstrations(out: Path, *, episodes: int, seed: int, env_kwargs: dict[str, Any]) -> tuple[int, int]:
    """Record up to `episodes` demonstrations with the mouse, appending each to the zarr `out` as soon as it ends.

    Returns the number added and the dataset's new total. The n-th episode of the dataset uses the seed `seed + n`, so
    that a later session gets new start states.
    """
    task = make_task(DEFAULT_TASK, env_kwargs)
    assert isinstance(task, Recorded)
    attributes = {"source": "mouse", **_environment_of(task)}
    return _append_episodes(out, episodes, seed, attributes, task.demonstrate, attempts=1)


def record_corrections(
    policy_name: str, out: Path, *, episodes: int, seed: int, env_kwargs: dict[str, Any]
) -> tuple[int, int]:
    """Append to `out` the policy's episodes in which the mouse or a script took over. Returns (added, total)."""
    policy = load(policy_name)
    task = task_for_policy(policy, None, env_kwargs)
    if not isinstance(task, Corrected) or task.agents:
        raise SettingsError(
            f"This policy is for {task.name}, where record has nobody to take over. Use EpisodeWriter, with a column "
            f"{INTERVENTION!r}."
        )
    attributes = {"source": f"policy rollouts, corrected by {task.corrector}", **_environment_of(task)}
    with closing(task.simulator(policy.spec, "reference")) as simulator:

        def failure(seed: int) -> np.ndarray | None:
            rollout = next(roll_out(policy, simulator, [seed], task.max_steps))
            return None if rollout.episode.success else rollout.actions

        play = partial(task.correct, policy, failure=failure)
        return _append_episodes(out, episodes, seed, attributes, play, ATTEMPTS_PER_EPISODE)


def record_rollouts(
    policy_name: str,
    out: Path,
    *,
    episodes: int,
    seed: int,
    only_successes: bool,
    env_kwargs: dict[str, Any] | None = None,
) -> None:
    """Write `episodes` rollouts, with seeds from `seed` on, to a zarr whose attributes name the policy and task."""
    require_range("episodes", episodes, 1, len(RECORDING_SEEDS))
    require_range("seed", seed, RECORDING_SEEDS.start, RECORDING_SEEDS.stop - episodes)
    policy = load(policy_name)
    task = task_for_policy(policy, None, env_kwargs)
    if not isinstance(task, Recorded) or task.agents:
        raise SettingsError(f"This policy is for {task.name}, whose episodes record cannot write. Use EpisodeWriter.")
    seeds = range(seed, min(seed + episodes * (ATTEMPTS_PER_EPISODE if only_successes else 1), RECORDING_SEEDS.stop))

    def demonstrations() -> Iterator[Arrays]:
        kept = 0
        with progress_bar("Recording", episodes) as bar:
            for rollout in roll_out(policy, task.simulator(policy.spec, "reference"), seeds, task.max_steps):
                if rollout.episode.success or not only_successes:
                    yield task.demonstration(rollout.snapshots[:-1], rollout.actions)
                    kept += 1
                    bar(kept, f"{kept} of {episodes} episodes")
                    if kept == episodes:
                        return
        raise SettingsError(
            f"Only {kept} of {len(seeds)} attempts succeeded, short of {episodes}. "
            "Use a better policy, or leave out --only-successes."
        )

    attributes = {
        "source": "policy rollouts",
        "policy": Path(os.path.normpath(policy_name)).name,
        "first_seed": seed,
        "only_successes": only_successes,
    }
    write_episodes(out, demonstrations(), attributes | _environment_of(task))


def _append_episodes(
    out: Path,
    episodes: int,
    seed: int,
    attributes: dict[str, Any],
    play: Callable[[Sequence[int], int], Generator[Arrays, None, None]],
    attempts: int,
) -> tuple[int, int]:
    """Append the episodes that `play` yields, allowing `attempts` seeds per episode. Returns (added, total)."""
    before = total = appendable_episodes(out, attributes)
    require_range("episodes", episodes, 1, len(RECORDING_SEEDS) // attempts - before)
    require_range("seed", seed, RECORDING_SEEDS.start, RECORDING_SEEDS.stop - (before + episodes) * attempts)
    require_writable(out)
    with closing(play(range(seed + before * attempts, seed + (before + episodes) * attempts), before)) as played:
        for episode in islice(played, episodes):
            append_episode(out, episode, attributes)
            total += 1
            log.info("Saved episode %d, of %d steps.", total, len(episode["action"]))
    return total - before, total


def _environment_of(task: Task) -> dict[str, Any]:
    return {"env": task.environment.id, "env_kwargs": task.environment.kwargs}
