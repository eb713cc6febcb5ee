"""Sampling 512 of a million items and then updating their priorities: our buffers against cpprb's, turn by turn."""

import statistics
import time
from collections.abc import Callable
from importlib.metadata import version

import numpy as np
from cpprb import PrioritizedReplayBuffer

from diffusion_policy.replay import Buffer, ProportionalBuffer, RankBuffer

CAPACITY, BATCH = 1_000_000, 512
WIDTHS = {"obs": 8, "action": 2, "reward": 1, "next_obs": 8, "done": 1}
TURNS, ROUNDS_A_TURN = 21, 100
ALPHA, BETA, EPSILON = 0.6, 0.4, 0.01

Round = Callable[[np.ndarray], None]


def ours(buffer: Buffer, items: dict[str, np.ndarray], first_errors: np.ndarray) -> Round:
    buffer.add(items, first_errors)
    return lambda errors: buffer.update(buffer.sample(BATCH).ids, errors)


def theirs(items: dict[str, np.ndarray], first_errors: np.ndarray) -> Round:
    columns = {name: {"shape": width, "dtype": np.float32} for name, width in WIDTHS.items()}
    buffer = PrioritizedReplayBuffer(CAPACITY, columns, alpha=ALPHA, eps=EPSILON)
    buffer.add(**items, priorities=first_errors)
    return lambda errors: buffer.update_priorities(buffer.sample(BATCH, beta=BETA)["indexes"], errors)


def main() -> None:
    generator = np.random.default_rng(0)
    items = {name: generator.random((CAPACITY, width), np.float32) for name, width in WIDTHS.items()}
    first_errors = generator.standard_exponential(CAPACITY, np.float32)
    peer, proportional = (
        f"cpprb {version('cpprb')}",
        ProportionalBuffer(CAPACITY, alpha=ALPHA, beta=BETA, epsilon=EPSILON, seed=0),
    )
    rounds = {
        peer: theirs(items, first_errors),
        "ProportionalBuffer": ours(proportional, items, first_errors),
        "RankBuffer": ours(RankBuffer(CAPACITY, seed=0), items, first_errors),
    }
    times_s: dict[str, list[float]] = {name: [] for name in rounds}
    for _ in range(1 + TURNS):
        batches = generator.standard_exponential((ROUNDS_A_TURN, BATCH), np.float32)
        for name, one_round in rounds.items():
            began = time.thread_time()  # All three work in this thread, and other programs should not count.
            for errors in batches:
                one_round(errors)
            times_s[name].append((time.thread_time() - began) / ROUNDS_A_TURN)
    medians = {name: statistics.median(times[1:]) for name, times in times_s.items()}
    print(f"{'':20}{'microseconds':>14}{'speed over cpprb':>18}")
    for name, median in medians.items():
        print(f"{name:20}{1e6 * median:14.0f}{medians[peer] / median:18.2f}")


if __name__ == "__main__":
    main()
