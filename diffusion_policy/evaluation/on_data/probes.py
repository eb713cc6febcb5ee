"""Asking the policy about each window: as recorded, and with one thing taken away."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from diffusion_policy.errors import DataError
from diffusion_policy.evaluation.on_data.baseline import baseline_chunks
from diffusion_policy.evaluation.on_data.replay import Replay
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.terminal import progress_bar

BLOCK_WINDOWS = 32


@dataclass(frozen=True)
class Errors:
    """Each is (windows, action size): the mean absolute error over a chunk."""

    now: np.ndarray
    episodes: np.ndarray
    policy: np.ndarray
    by_step: dict[str, np.ndarray]
    """The policy's for each part, (windows, action_horizon)."""
    repeat: np.ndarray
    baseline: np.ndarray
    fair: np.ndarray
    """The policy's, less half the distance between two of its draws. As a proper score, it allows rightful variety."""
    frozen: np.ndarray | None
    """With the latest step in place of the earlier ones. None if that changes nothing."""
    shuffled: dict[str, np.ndarray]
    seen: np.ndarray
    """The policy's on other windows, which it was trained on. There may be none."""
    seen_episodes: np.ndarray


def measure(replay: Replay, most: int, progress: bool) -> Errors:
    judged, seen = replay.spread(replay.judged, most), replay.spread(replay.seen, (most + 1) // 2)
    predict, parts = replay.policy.predict, replay.parts()
    found: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    with progress_bar("Evaluating", len(judged) + len(seen), enabled=progress) as bar:
        for now, history in _blocks(replay, judged):
            recorded, chunks = replay.recorded(now), predict(history, seed=now)
            gaps = replay.gaps(chunks, recorded)
            others = {"repeat": replay.actions[now - 1, None], "frozen": chunks}
            if replay.spec.obs_horizon > 1:
                latest = {name: each[:, -1:].repeat(each.shape[1], 1) for name, each in history.items()}
                others["frozen"] = predict(latest, seed=now)
            order = np.random.default_rng(0).permutation(len(now))
            partners = np.roll(order, 1)[np.argsort(order)]
            for name in replay.spec.sensors:
                others[f"without {name}"] = predict(history | {name: history[name][partners]}, seed=now)
            block = {key: replay.gaps(each, recorded).mean(1) for key, each in others.items()}
            again = predict(history, seed=now + replay.source.steps)
            block["fair"] = (gaps + replay.gaps(again, recorded) - replay.gaps(again, chunks)).mean(1) / 2
            block |= {"now": now, "policy": gaps.mean(1)} | {
                name: gaps[..., own].mean(2) for name, own in parts.items()
            }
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
        baseline=replay.gaps(baseline_chunks(replay, now, motion=motion), replay.recorded(now)).mean(1, dtype=float),
        fair=whole["fair"],
        frozen=whole["frozen"] if motion else None,
        shuffled={name: whole[f"without {name}"] for name in replay.spec.sensors},
        seen=whole["seen"],
        seen_episodes=replay.episode_of[whole["seen now"]],
    )


def _blocks(replay: Replay, moments: np.ndarray) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Each block is drawn from all the moments, so that a camera's frames can be shuffled within it."""
    mixed = np.random.default_rng(0).permutation(moments)
    for block in np.array_split(mixed, -(-len(mixed) // BLOCK_WINDOWS)) if len(mixed) else ():
        now, history = replay.history(np.sort(block))  # Video is quicker to read in order.
        if len(now):
            yield now, history
