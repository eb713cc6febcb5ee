"""Does the policy react to where the objects are? This needs no labels, and asks the policy only for chunks.

Early in two episodes a and b the robot stands in about the same place, and the objects do not. Where the robot goes
later tells where they lay. So for many such pairs, let

    z = (where the robot goes later in a) - (the same in b),
    x = (the demonstrator's motion over the next chunk in a) - (the same in b),
    y = (the policy's motion, given the robot of b and the scene of a) - (its motion, given all of b).

The gain is sum(y . z) / sum(x . z): 1 if the policy turns towards the objects as far as the demonstrator did, and 0 if
it is blind. Projecting on z drops a person's tremor and haste, which are in x and which no policy could foresee.
"""

from dataclasses import dataclass

import numpy as np

from diffusion_policy.evaluation.on_data.paths import Paths, answers, arm_entries, by_task
from diffusion_policy.evaluation.on_data.replay import Replay
from diffusion_policy.runtime.observations import Arrays

MOST_PARTNERS, MOMENTS = 10, 3
STILL_TOGETHER = 0.15
"""Scenes are swapped only until the robots have parted by this fraction of z. Later, a frame's arm gives z away."""
LEAST_SPREAD = 0.04
"""If the paths meet to within this fraction of their extent, the objects are taken to lie in one place."""
LEAST_CORRELATION, ENTRY_CORRELATION = 0.3, 0.7
"""If x and z correlate less than the first, only the entries count that on their own correlate more than the second."""
OWN_FIT = 0.8
"""An observed entry is the robot's own if those that answer the action explain this share of its variance."""


@dataclass(frozen=True)
class Reaction:
    gain: float
    episodes: int
    """The number whose scenes were shown."""
    unseen: bool
    """Whether training saw none of those."""


def measure_reaction(replay: Replay, most_episodes: int) -> Reaction | None:
    """Show the scenes of some episodes, unseen ones if there are any, to the robots of others of their task.

    Returns None if the data cannot tell.
    """
    tasks = [episodes for episodes in by_task(replay) if len(episodes) > 2]
    if not (tasks and arm_entries(replay) and (replay.spec.sensors or any(replay.spec.action.responses or ()))):
        return None
    usable = np.concatenate(tasks)
    unseen = usable[~replay.trained[usable]] if replay.held_out else usable[:0]
    starts = np.sort(replay.active[unseen if len(unseen) else usable, 0])
    shown, sums = replay.episode_of[replay.spread(starts, most_episodes)], []
    for episodes in tasks:
        if len(own := np.intersect1d(episodes, shown)):
            partners = np.random.default_rng(0).permutation(np.setdiff1d(episodes, shown))[:MOST_PARTNERS]
            paths = Paths(replay, np.concatenate([own, partners]), warped=True)
            # A short reach is over before the usual part of the episode. Then a grasp or a stop marks the object.
            stages = filter(None, [paths.at_the_objects, paths.first_grasp(), paths.first_stop()])
            tried = (_swap_scenes(replay, paths, len(own), at) for at in stages)
            sums += next(filter(None, tried), [])
    policy, demonstrator = np.reshape(sums, (-1, 2)).sum(0)
    return Reaction(float(policy / demonstrator), len(sums), bool(len(unseen))) if demonstrator > 0 else None


def _swap_scenes(replay: Replay, paths: Paths, shown: int, at_the_objects: slice) -> list[np.ndarray]:
    """The sums of y . z and x . z for each of the first `shown` episodes. There are none if they would tell nothing."""
    places = paths.places - paths.places.mean(1, keepdims=True)
    later = places[at_the_objects]
    z = later.mean(0)
    parted = (places * z).sum((1, 2)) > STILL_TOGETHER * np.square(z).sum()
    x = paths.motion(max(1, int(parted.argmax())))
    x -= x.mean(1, keepdims=True)
    if (turning := (x * z).sum((1, 2))).max() <= 0:
        return []
    telling = np.flatnonzero(turning >= turning.max() / 2)
    stages = np.unique(telling[np.linspace(0, len(telling) - 1, MOMENTS).round().astype(int)])
    if _correlation(x[stages], z, axis=None) < LEAST_CORRELATION:  # One erratic entry may hide the others.
        kept = _correlation(x[stages], z, axis=(0, 1)) > ENTRY_CORRELATION
        z, later = z * kept, later * kept
    in_one_place = np.sqrt(np.square(later).sum(2).mean(1).min()) <= LEAST_SPREAD * paths.extent
    scattered = np.square(places[stages]).sum() > len(stages) * np.square(z).sum()  # More than the objects are.
    if in_one_place or scattered:
        return []

    scene, sums = _scene_inputs(replay, paths.rows[: at_the_objects.start].ravel()), np.zeros((shown, 2))
    for stage in stages:
        now, history = replay.history(paths.rows[stage])
        if len(now) < len(z):  # A depth frame or a cloud is empty.
            continue
        seeds = np.full(len(now), stage)  # With one noise for all, only the scene differs between two chunks.
        plain = replay.policy.predict(history, seed=seeds, full=True)
        for a in range(shown):
            swapped = {name: np.where(which, history[name][a], history[name]) for name, which in scene.items()}
            y = paths.mean_place(replay.policy.predict(history | swapped, seed=seeds, full=True) - plain)
            sums[a] += (y * (z[a] - z)).sum(), ((x[stage, a] - x[stage]) * (z[a] - z)).sum()
    return list(sums)


def _correlation(x: np.ndarray, z: np.ndarray, axis: tuple[int, ...] | None) -> np.ndarray:
    """Correlate `x` (stages, episodes, entries) with `z` (episodes, entries). Both are centred over the episodes."""
    z = np.broadcast_to(z, x.shape)
    return (x * z).sum(axis) / (np.sqrt(np.square(x).sum(axis) * np.square(z).sum(axis)) + 1e-30)


def _scene_inputs(replay: Replay, rows: np.ndarray) -> Arrays:
    """For each input, which of it shows the scene and not the robot. `rows` are from before the objects move."""
    scene = {name: np.array(True) for name in replay.spec.sensors}
    if answering := answers(replay, range(replay.spec.action_size)):
        robot = np.hstack([each[rows] - each[rows].mean(0, dtype=float) for each in answering])
        for name, values in replay.vectors.items():
            centred = values[rows] - values[rows].mean(0, dtype=float)
            unexplained = centred - robot @ np.linalg.lstsq(robot, centred, rcond=None)[0]
            scene[name] = np.square(unexplained).sum(0) > (1 - OWN_FIT) * np.square(centred).sum(0)
    return scene
