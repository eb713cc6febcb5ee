"""Are ten corrected rollouts worth more than ten further demonstrations? Both fine-tune the same policy, equally long.

python benchmarks/corrections.py runs/bench-metaworld --out runs/corrections
"""

from contextlib import closing
from pathlib import Path
from typing import cast

import tyro

import diffusion_policy
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.evaluation.record import record_corrections
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.evaluation.statistics import wilson_interval
from diffusion_policy.models.config import Environment
from diffusion_policy.tasks.arms.demonstrations import scripted_episodes
from diffusion_policy.tasks.metaworld.names import TUNING
from diffusion_policy.tasks.metaworld.task import MetaWorldTask


def demonstrate(name: str, count: int, out: Path) -> None:
    """The first ten are the task's usual ones."""
    task = MetaWorldTask(Environment(name))
    with closing(task.blueprint(None)()) as world:
        write_episodes(out, scripted_episodes(world, count, task.max_steps, ("image", "hand")), {"env": name})


def main(
    bench: tyro.conf.Positional[Path],
    out: Path,
    tasks: tuple[str, ...] = TUNING,
    steps: int = 1000,
    episodes: int = 50,
    seed: int = REPORTING_SEEDS.start,
) -> None:
    """`bench` is the folder of `bench metaworld --tasks tuning`."""
    successes = {"demonstrations": 0, "corrections": 0}
    for task in tasks:
        name, start, folder = f"metaworld/{task}", str(bench / task), out / task
        demonstrate(name, 20, folder / "twenty.zarr")
        record_corrections(start, folder / "corrected.zarr", episodes=10, seed=1000, env_kwargs={})
        sets = {"demonstrations": [folder / "twenty.zarr"], "corrections": [name, folder / "corrected.zarr"]}
        for kind, data in sets.items():
            run = diffusion_policy.train(
                cast(list, data), init=start, steps=steps, holdout=0, out=folder / kind, progress=False
            )
            result = diffusion_policy.evaluate(run.policy, episodes, seed=seed, progress=False)
            successes[kind] += sum(bool(episode.success) for episode in result.episodes)
            print(f"{task}, {kind}: {result.success_rate:.0%}", flush=True)
    for kind, count in successes.items():
        low, high = wilson_interval(count, total := episodes * len(tasks))
        print(f"With ten more {kind}: {count / total:.1%} ({low:.1%} to {high:.1%}) of {total} episodes")


if __name__ == "__main__":
    tyro.cli(main)
