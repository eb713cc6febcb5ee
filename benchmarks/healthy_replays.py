"""How often the alarm rings, or the robot is held, in recorded episodes that a policy was not trained on.

python benchmarks/healthy_replays.py DATA --counts 2 5 10 20

Each policy is trained on the first so many episodes, as after one session, and the later ones are replayed to it.
"""

import logging
import tempfile
from collections import Counter
from typing import Any

import numpy as np
import tyro

import diffusion_policy
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.runtime.controller import Controller
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.catalogue import layout_for_policy


def replay(controller: Controller, episode: Arrays, actions: np.ndarray) -> set[str]:
    """The alarms' causes, with "held" if the robot held still and "refused" if there was an error."""
    found = set()
    spec = controller.policy.spec
    told = dict(zip(spec.of_kind("text"), spec.instructions, strict=False))  # Any known one will do.
    controller.reset(0, last_action=actions[0])
    try:
        for step in range(len(actions)):
            controller.act({name: values[step] for name, values in episode.items()} | told)
            found |= {"held"} if controller.holding else set()
    except diffusion_policy.UserError as error:
        print(error)
        found.add("refused")
    return found | {alarm.cause for alarm in controller.alarms}


def main(
    data: tyro.conf.Positional[str], counts: tuple[int, ...] = (2, 5, 10, 20), steps: int = 200, episodes: int = 60
) -> None:
    """`episodes` is how many of the dataset's first episodes are used at all."""
    logging.disable(logging.WARNING)
    with diffusion_policy.open_data(data) as source, tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"steps": steps, "threads": 1, "progress": False, "rollouts": 0}
        policies = {
            count: diffusion_policy.train(
                data, episodes=source.episode_numbers[:count].tolist(), out=f"{folder}/{count}", **options
            ).policy
            for count in counts
        }
        layout = layout_for_policy(policies[counts[0]].config, source)
        actions, found = layout.action.read(source), {count: list[set[str]]() for count in counts}
        spans = episode_spans(source.episode_ends)[:episodes].tolist()
        for number, (start, stop) in enumerate(spans):
            episode = {
                name: view.selection.take(lambda key: source.read(key, start, stop))  # noqa: B023
                for name, view in layout.observations.items()
                if view.feature.kind != "text"
            }
            for count in counts:
                if number >= count or count >= len(spans):  # With nothing left over, its own episodes are replayed.
                    found[count].append(replay(policies[count].controller(), episode, actions[start:stop]))
    for count, each in found.items():
        rung = sum(bool(causes - {"held", "refused"}) for causes in each)
        causes = Counter(cause for causes in each for cause in causes)
        print(
            f"Trained on {count}: an alarm in {rung} of {len(each)} episodes, held in {causes['held']}. {dict(causes)}"
        )


if __name__ == "__main__":
    tyro.cli(main)
