"""Blind Cliffwalk (Schaul et al., 2016): how many Q-learning updates each kind of replay needs.

Of two actions, the right one alternates along a row of states. A wrong one ends the episode, and only the last right
one pays. The buffer holds what every sequence of actions leads to, so one transition of 2 ** (n + 1) - 2 has a reward.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from diffusion_policy.replay import Buffer, ProportionalBuffer, RankBuffer, UniformBuffer

STEP, TOLERANCE = 0.25, 1e-3
BUFFERS: dict[str, tuple[Callable[..., Buffer], bool]] = {
    "uniform": (UniformBuffer, False),
    "proportional": (ProportionalBuffer, False),
    "rank": (RankBuffer, False),
    "proportional, alpha 1": (partial(ProportionalBuffer, alpha=1.0), False),
    "proportional, primed": (ProportionalBuffer, True),
}
"""The first three are as they come. A primed buffer is given each transition's first error, as Ape-X's actors do."""


def transitions(states: int) -> Iterator[tuple[int, int]]:
    """The state and the action of each step that each sequence of actions takes."""
    for actions in itertools.product((0, 1), repeat=states):
        for state, action in enumerate(actions):
            yield state, action
            if action != state % 2:
                break


def updates_needed(make_buffer: Callable[..., Buffer], primed: bool, states: int, seed: int) -> int:
    """One transition an update, on a table that starts at 0. The step is fixed, so importance weights go unused."""
    discount = 1 - 1 / states
    steps = np.random.default_rng(seed).permutation(list(transitions(states)))
    buffer = make_buffer(len(steps), seed=seed)
    rewards = (steps == (states - 1, (states - 1) % 2)).all(1).astype(float)  # And, on a table of zeros, the errors.
    buffer.add({"step": steps}, rewards if primed else None)
    q = [[0.0, 0.0] for _ in range(states)]
    true_q = [
        [discount ** (states - 1 - state) * (action == state % 2) for action in (0, 1)] for state in range(states)
    ]
    squared_error, updates = sum(value**2 for row in true_q for value in row), 0
    while squared_error / (2 * states) >= TOLERANCE:
        sample = buffer.sample(1)
        state, action = sample.items["step"][0].tolist()
        target = 0.0 if action != state % 2 else 1.0 if state == states - 1 else discount * max(q[state + 1])
        error = target - q[state][action]
        squared_error -= (q[state][action] - true_q[state][action]) ** 2
        q[state][action] += STEP * error
        squared_error += (q[state][action] - true_q[state][action]) ** 2
        if not isinstance(buffer, UniformBuffer):
            buffer.update(sample.ids, [error])
        updates += 1
    return updates


def plot(sizes: range, counts: dict[str, list[list[int]]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, rows in counts.items():
        (line,) = axes.plot(sizes, np.median(rows, 1), "o--" if "," in name else "o-", markersize=4, label=name)
        axes.fill_between(sizes, np.min(rows, 1), np.max(rows, 1), color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="States", ylabel="Updates to a mean squared error of 0.001", yscale="log", xticks=sizes)
    axes.set_title(f"Blind Cliffwalk: median and range of {len(counts['uniform'][0])} seeds")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=12, choices=range(2, 21), metavar="N", help="the longest row")
    parser.add_argument("--seeds", type=int, default=9, choices=range(1, 101), metavar="N")
    parser.add_argument("--plot", type=Path, metavar="PATH")
    options = parser.parse_args()
    sizes = range(2, options.states + 1)
    counts: dict[str, list[list[int]]] = {name: [] for name in BUFFERS}
    print("Median updates, and how many times fewer than uniform's")
    print("states", *(f"{name:>22}" for name in BUFFERS))
    for states in sizes:
        for name, setup in BUFFERS.items():
            counts[name].append([updates_needed(*setup, states, seed) for seed in range(options.seeds)])
        medians = [statistics.median(rows[-1]) for rows in counts.values()]
        print(f"{states:6}", *(f"{median:15,.0f} {medians[0] / median:5.1f}x" for median in medians), flush=True)
    if options.plot:
        plot(sizes, counts, options.plot)


if __name__ == "__main__":
    main()
