"""One scene and two tasks, which only the words tell apart: Meta-World's faucet, turned on or off."""

import tempfile
from pathlib import Path

import numpy as np

import diffusion_policy
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.tasks.arms.demonstrations import scripted_episodes
from diffusion_policy.tasks.metaworld.names import INSTRUCTIONS, REWORDINGS
from diffusion_policy.tasks.metaworld.world import MetaWorld

TASKS, KEYS = ("faucet-open", "faucet-close"), ("image", "hand")
DEMONSTRATIONS, UPDATES, EPISODES, STEPS = 9, 1500, 25, 200


def same_scene() -> list[MetaWorld]:
    """Meta-World draws each goal, and places the faucet a little differently. Either would give the task away."""
    worlds = [MetaWorld(task) for task in TASKS]
    for world in worlds:
        world.model.site_rgba[:, 3] = 0
        world._env._random_reset_space = worlds[0]._env._random_reset_space
        world.reset(0)
    first, second = (world.observe(KEYS) for world in worlds)
    assert all(np.array_equal(first[key], second[key]) for key in KEYS)
    return worlds


def succeeds(policy: diffusion_policy.Policy, world: MetaWorld, instruction: str, seed: int) -> bool:
    controller = policy.controller(seed)
    world.reset(seed)
    return any(world.step(controller.act({**world.observe(KEYS), "task": instruction}))[1] for _ in range(STEPS))


def main() -> None:
    worlds = same_scene()
    with tempfile.TemporaryDirectory() as name:
        data = [Path(name, f"{task}.zarr") for task in TASKS]
        for path, world in zip(data, worlds, strict=True):
            write_episodes(path, scripted_episodes(world, DEMONSTRATIONS, STEPS, KEYS), {})
        told = [INSTRUCTIONS[task] for task in TASKS]
        run = diffusion_policy.train(data, instructions=told, steps=UPDATES, out=Path(name, "run"), progress=False)
    for wordings in (INSTRUCTIONS, REWORDINGS):
        for task, world in zip(TASKS, worlds, strict=True):
            count = sum(succeeds(run.policy, world, wordings[task], seed) for seed in REPORTING_SEEDS[:EPISODES])
            print(f"{wordings[task]!r}: {count} of {EPISODES}", flush=True)


if __name__ == "__main__":
    main()
