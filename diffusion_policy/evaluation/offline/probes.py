"""Measuring action errors on recorded windows: for the policy, the policy with an input ablated, and the baselines."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from diffusion_policy.errors import DataError
from diffusion_policy.evaluation.offline.replay import Replay
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.rotations import aligned
from diffusion_policy.terminal import progress_bar

MOST_WINDOWS, MOST_INPUTS = 3000, 128
FOLDS = 4
RIDGES = (1e-4, 1e-2, 1.0, 100.0)
BLOCK_WINDOWS = 32


@dataclass(frozen=True)
class Errors:
    """Mean absolute errors over a chunk, each (windows, action size).

    `now` and `episodes` give each window's dataset row and episode index. `repeat` is the error of repeating the last
    action, `baseline` that of a linear fit, and `shuffled` the policy's with one sensor's frames from another window.
    """

    now: np.ndarray
    episodes: np.ndarray
    policy: np.ndarray
    by_step: dict[str, np.ndarray]
    """The policy's error at each timestep of the chunk, (windows, action_horizon), for "joints" and for "gripper"."""
    repeat: np.ndarray
    baseline: np.ndarray
    fair: np.ndarray
    """The policy's error minus half the distance between two of its samples. This is a proper scoring rule, so it does
    not penalise a policy for having several valid ways to act."""
    frozen: np.ndarray | None
    """The policy's error with the latest observation in place of the earlier ones. None if that changes nothing."""
    shuffled: dict[str, np.ndarray]
    seen: np.ndarray
    """The policy's error on a separate set of windows, which it was trained on. The array may be empty."""
    seen_episodes: np.ndarray


def measure_errors(replay: Replay, most: int, progress: bool) -> Errors:
    """Run the policy and the baselines on up to `most` windows, and the policy on half as many training windows."""
    judged, seen = replay.spread(replay.judged, most), replay.spread(replay.seen, (most + 1) // 2)
    predict, parts = replay.policy.predict, replay.parts()
    found: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    reads_history, texts = replay.spec.obs_horizon > 1, replay.spec.of_kind("text")
    with progress_bar("Evaluating", len(judged) + len(seen), enabled=progress) as bar:
        for now, history in _blocks(replay, judged):
            recorded, chunks = replay.recorded(now), predict(history, seed=now)
            gaps = replay.gaps(chunks, recorded)
            others = {"repeat": replay.actions[now - 1, None], "frozen": chunks}
            if reads_history:
                latest = {name: each[:, -1:].repeat(each.shape[1], 1) for name, each in history.items()}
                others["frozen"] = predict(latest, seed=now)
                # Identical chunks from histories that all differ show that the policy reads only the latest step.
                unchanged = any(np.array_equal(latest[name], history[name]) for name in history if name not in texts)
                reads_history = unchanged or not np.array_equal(others["frozen"], chunks)
            order = np.random.default_rng(0).permutation(len(now))
            partners = np.roll(order, 1)[np.argsort(order)]
            for name in replay.spec.sensors:
                others[f"without {name}"] = predict(history | {name: history[name][partners]}, seed=now)
            block = {key: replay.gaps(each, recorded).mean(1) for key, each in others.items()}
            again = predict(history, seed=now + replay.source.steps)
            block["fair"] = (gaps + replay.gaps(again, recorded) - replay.gaps(again, chunks)).mean(1) / 2
            block |= {"now": now, "policy": gaps.mean(1)}
            block |= {name: gaps[..., own].mean(2) for name, own in parts.items()}
            for key, values in block.items():
                found[key].append(values)
            bar(sum(map(len, found["now"])), "")
        if not found:
            raise DataError(f"The depth or the points of {replay.source.path} are empty. inspect names the episodes.")
        found["seen"], found["seen now"] = [gaps[:0, 0]], [now[:0]]
        for now, history in _blocks(replay, seen):
            found["seen"].append(replay.gaps(predict(history, seed=now), replay.recorded(now)).mean(1))
            found["seen now"].append(now)
            bar(len(judged) + sum(map(len, found["seen now"])), "")
    whole = {key: np.concatenate(each, dtype=int if key.endswith("now") else float) for key, each in found.items()}
    now, motion = whole["now"], np.abs(whole["frozen"] - whole["policy"]).sum() > 1e-4 * whole["policy"].sum()
    return Errors(
        now=now,
        episodes=replay.episode_of[now],
        policy=whole["policy"],
        by_step={name: whole[name] for name in parts},
        repeat=whole["repeat"],
        baseline=replay.gaps(_baseline_chunks(replay, now, motion=motion), replay.recorded(now)).mean(1, dtype=float),
        fair=whole["fair"],
        frozen=whole["frozen"] if motion else None,
        shuffled={name: whole[f"without {name}"] for name in replay.spec.sensors},
        seen=whole["seen"],
        seen_episodes=replay.episode_of[whole["seen now"]],
    )


def _blocks(replay: Replay, moments: np.ndarray) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Yield (rows, observation histories) in random batches, so that frames can be shuffled within a batch."""
    mixed = np.random.default_rng(0).permutation(moments)
    for block in np.array_split(mixed, -(-len(mixed) // BLOCK_WINDOWS)) if len(mixed) else ():
        now, history = replay.history(np.sort(block))  # Video is quicker to read in order.
        if len(now):
            yield now, history


def _baseline_chunks(replay: Replay, now: np.ndarray, *, motion: bool) -> np.ndarray:
    """Predict the chunks, (windows, action_horizon, action size), by a linear fit from the policy's observed vectors.

    This baseline has no more information than the policy. Repeating the last action has more: the policy does not
    observe that action, and the state does not reveal it if joints lag their targets or the action is a velocity. With
    `motion`, the fit also gets the state's recent changes. It is fitted on the policy's training windows or, if there
    are none, by cross-validation.
    """
    if len(replay.seen):
        return _predicted(replay, replay.spread(replay.seen, MOST_WINDOWS), now, motion)
    pool, chunks = np.sort(replay.spread(replay.judged, MOST_WINDOWS)), replay.recorded(now)
    folds = _folds(replay, np.concatenate([now, pool]))
    for fold in np.unique(own := folds[: len(now)]):
        others = pool[folds[len(now) :] != fold]
        chunks[own == fold] = _predicted(replay, others if len(others) else pool, now[own == fold], motion)
    return chunks


def _folds(replay: Replay, now: np.ndarray) -> np.ndarray:
    """Assign each window to a cross-validation fold: by episode or, within a single episode, by time."""
    episodes = np.unique(replay.episode_of[now], return_inverse=True)[1]
    return episodes % FOLDS if episodes.any() else (now - now.min()) * FOLDS // (np.ptp(now) + 1)


def _predicted(replay: Replay, learned: np.ndarray, now: np.ndarray, motion: bool) -> np.ndarray:
    both, count = np.concatenate([learned, now]), len(learned)
    rows = replay.observed_rows(both)
    states = np.concatenate([np.zeros((*rows.shape, 1)), *(each[rows] for each in replay.vectors.values())], -1)
    inputs = [states[:, -1], *([np.diff(states, axis=1).reshape(len(both), -1)] if motion else [])]
    if replay.instructions:
        inputs.append(replay.instructions.numbers[both, None] == np.unique(replay.instructions.numbers[learned]))
    x = _standardised(np.hstack(inputs), count)
    recorded = replay.recorded(learned)
    targets = aligned(replay.spec.action, recorded, np.broadcast_to(recorded[0, 0], recorded.shape))

    origins = _tracked_positions(replay, both)[:, None]
    offsets = targets - origins[:count]
    ridge = _best_ridge(x[:count], offsets.reshape(count, -1), _folds(replay, learned) % 2 == 0)
    fits = [x[count:] @ _least_absolute(x[:count], offsets[..., entry], ridge) for entry in range(offsets.shape[2])]
    # The state may lie beyond the targets that were learned, and the prediction then may too.
    low, high = np.minimum(targets.min((0, 1)), origins[count:]), np.maximum(targets.max((0, 1)), origins[count:])
    return (origins[count:] + np.stack(fits, -1)).clip(low, high)


def _tracked_positions(replay: Replay, now: np.ndarray) -> np.ndarray:
    """Return the robot's position in action units, (windows, action size), with 0 where no state entry tracks it.

    The robot profile says which entries are tracked. The baseline fits their targets as offsets from these positions.
    """
    positions = np.zeros((len(now), replay.spec.action_size))
    for entry, (role, each) in enumerate(zip(replay.roles, replay.action.responses or (), strict=False)):
        if role in ("position", "gripper") and each and each.index is not None and not replay.action.rotation_at(entry):
            positions[:, entry] = (replay.vectors[each.feature][now, each.index] - each.offset) / each.scale
    return positions


def _standardised(inputs: np.ndarray, count: int) -> np.ndarray:
    """Standardise `inputs` by their first `count` rows, clip jumps such as an angle's wrap, and append a constant."""
    deviations = inputs[:count].std(0)
    x = ((inputs - inputs[:count].mean(0))[:, deviations > 0] / deviations[deviations > 0]).clip(-6, 6)
    if x.shape[1] > MOST_INPUTS:
        x = x @ np.linalg.svd(x[:count], full_matrices=False)[2][:MOST_INPUTS].T
    return np.hstack([x, np.ones((len(x), 1))])


def _solve(x: np.ndarray, y: np.ndarray, ridge: float, weights: np.ndarray | float = 1.0) -> np.ndarray:
    penalty = np.diag(np.append(np.full(x.shape[1] - 1, ridge * len(x)), 1e-9))
    return np.linalg.solve((weighted := (x * weights).T) @ x + penalty, weighted @ y)


def _best_ridge(x: np.ndarray, y: np.ndarray, half: np.ndarray) -> float:
    def error(ridge: float) -> float:
        return sum(np.abs(x[~each] @ _solve(x[each], y[each], ridge) - y[~each]).sum() for each in (half, ~half))

    return min(RIDGES, key=error)


def _least_absolute(x: np.ndarray, y: np.ndarray, ridge: float) -> np.ndarray:
    """Fit weights for the least absolute error, which is the reported metric. Least squares would blur a gripper."""
    weights = _solve(x, y, ridge)
    for _ in range(4):
        errors = np.abs(x @ weights - y).mean(1, keepdims=True)
        trust = 1 / (errors + 0.2 * errors.mean() + 1e-30)
        weights = _solve(x, y, ridge, trust / trust.mean())
    return weights
