"""Does the verdict of `eval --data` agree with success? It judges good and bad policies, and then they play.

    python benchmarks/verdict.py runs/verdict [--tuning]

A fault of the recording spoils the held-out episodes as it does the others, since they come from the same robot. The
verdict gets the recording alone. Policies and scores are kept in the folder, so a second run only judges again.
"""

import json
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import diffusion_policy
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS, SELECTION_SEEDS
from diffusion_policy.evaluation.statistics import wilson_interval
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.arms.demonstrations import scripted_episodes
from diffusion_policy.tasks.metaworld.task import MetaWorldTask

TRAINED, RECORDED = 10, 14
"""Each task has this many demonstrations to train on, and this many with those that can be held out."""
LATE_STEPS = 20
BAD_BELOW, GOOD_ABOVE = 0.3, 0.8


def from_next_episode(key: str) -> Callable[[list[Arrays]], list[Arrays]]:
    """Each episode gets this column of the next one, as when files are paired wrongly."""

    def spoil(episodes: list[Arrays]) -> list[Arrays]:
        pairs = zip(episodes, episodes[1:] + episodes[:1], strict=True)
        return [own | {key: other[key][np.arange(len(own[key])).clip(max=len(other[key]) - 1)]} for own, other in pairs]

    return spoil


def late_frames(episodes: list[Arrays]) -> list[Arrays]:
    return [each | {"image": each["image"][(np.arange(len(each["image"])) - LATE_STEPS).clip(0)]} for each in episodes]


@dataclass(frozen=True)
class Treatment:
    settings: dict[str, Any]
    spoil: Callable[[list[Arrays]], list[Arrays]] | None = None
    demonstrations: int = TRAINED


TREATMENTS = {
    "sound": Treatment({"steps": 1200}),
    "sound-and-brief": Treatment({"steps": 400}),
    "few-updates": Treatment({"steps": 80}),
    "few-demonstrations": Treatment({"steps": 700}, demonstrations=2),
    "blind": Treatment({"steps": 700, "observe": ["hand"]}),
    "shuffled-frames": Treatment({"steps": 700}, from_next_episode("image")),
    "late-frames": Treatment({"steps": 700}, late_frames),
    "mixed-up-actions": Treatment({"steps": 700}, from_next_episode("action")),
}
TUNING = {
    "push": "sound few-updates blind shuffled-frames",
    "peg-insert-side": "sound few-demonstrations mixed-up-actions late-frames",
    "pick-place": "sound few-updates",
    "coffee-pull": "sound blind",
    "sweep": "sound",
    "door-open": "sound blind",
    "assembly": "sound",
    "stick-pull": "blind",
}
"""The verdict's thresholds were chosen on these."""
OTHERS = {
    "shelf-place": "sound few-demonstrations shuffled-frames blind",
    "hand-insert": "few-updates late-frames blind",
    "disassemble": "blind mixed-up-actions few-updates",
    "lever-pull": "shuffled-frames few-demonstrations mixed-up-actions",
    "peg-unplug-side": "sound blind late-frames",
    "hammer": "sound",
    "handle-pull-side": "sound",
    "door-lock": "sound-and-brief",
    "button-press": "sound-and-brief",
    "button-press-wall": "sound-and-brief",
    "button-press-topdown-wall": "sound-and-brief",
    "drawer-close": "sound-and-brief",
    "handle-press-side": "sound-and-brief",
    "plate-slide-back-side": "sound-and-brief",
}
"""Nothing in the verdict was chosen or changed on these."""


@cache
def recording(folder: Path, task: str, treatment: str) -> Path:
    spoil, attributes = TREATMENTS[treatment].spoil, {"env": f"metaworld/{task}", "fps": MetaWorldTask.control_hz}
    path = folder / task / f"{treatment if spoil else 'sound'}.zarr"
    if path.exists():
        return path
    if spoil:
        with diffusion_policy.open_data(recording(folder, task, "sound")) as source:
            spans = episode_spans(source.episode_ends).tolist()
            episodes = [{key: source.read(key, *span) for key in ("image", "hand", "action")} for span in spans]
        write_episodes(path, spoil(episodes), attributes)
    else:
        with closing(MetaWorldTask(Environment(f"metaworld/{task}")).blueprint(None)()) as world:
            demonstrations = scripted_episodes(world, RECORDED, MetaWorldTask.max_steps, ("image", "hand"))
            write_episodes(path, demonstrations, attributes)
    return path


def success_rate(folder: Path, task: str, name: str, episodes: int, seed: int) -> float:
    run, treatment, data = folder / task / name, TREATMENTS[name], recording(folder, task, name)
    if not (score := run / "success.json").exists():
        if not (run / "README.md").exists():
            settings = {"episodes": range(treatment.demonstrations), "holdout": 0, "threads": 1, **treatment.settings}
            diffusion_policy.train(data, out=run, resume=True, progress=False, **settings)
        score.write_text(json.dumps(diffusion_policy.evaluate(run, episodes, seed=seed, progress=False).success_rate))
    return json.loads(score.read_text())


def problems(folder: Path, task: str, name: str, held_out: int) -> list[str]:
    unused = [*range(TREATMENTS[name].demonstrations, TRAINED), *range(TRAINED + held_out, RECORDED)]
    data = recording(folder, task, name)
    result = diffusion_policy.evaluate_on_data(folder / task / name, data, skip_episodes=unused, progress=False)
    return [each.topic for each in result.findings if each.status == "problem"]


def main(
    folder: tyro.conf.Positional[Path], tuning: bool = False, episodes: int = 20, held_out: tuple[int, ...] = (2,)
) -> None:
    """`held_out` are the numbers of unseen episodes to judge from, each from 0 to 4."""
    logging.disable(logging.WARNING)
    plan, seed = (TUNING, SELECTION_SEEDS.start) if tuning else (OTHERS, REPORTING_SEEDS.start)
    rates, flagged = [], []
    print("| Task | Policy | Success, % |", *(f"Problems, from {count} held out |" for count in held_out))
    print("|---" * (3 + len(held_out)) + "|")
    for task, names in plan.items():
        for name in names.split():
            rates.append(success_rate(folder, task, name, episodes, seed))
            found = [problems(folder, task, name, count) for count in held_out]
            flagged.append([bool(each) for each in found])
            print(
                f"| {task} | {name} | {100 * rates[-1]:.0f} |", *(f"{'; '.join(each)} |" for each in found), flush=True
            )
    groups = {
        f"under {BAD_BELOW:.0%}": np.less(rates, BAD_BELOW),
        f"over {GOOD_ABOVE:.0%}": np.greater(rates, GOOD_ABOVE),
    }
    for count, column in zip(held_out, np.array(flagged).T, strict=True):
        for title, group in groups.items():
            low, high = wilson_interval(hits := int(column[group].sum()), total := int(group.sum()))
            print(f"From {count} held out, a problem in {hits} of {total} policies {title} ({low:.0%} to {high:.0%})")


if __name__ == "__main__":
    tyro.cli(main)
