"""How well the alarm tells set-up mistakes and failing rollouts from good ones, and what it costs.

python benchmarks/alarm.py runs/bench-metaworld/*/
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import tyro

import diffusion_policy
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.evaluation.statistics import wilson_interval
from diffusion_policy.runtime.controller import ALARM_STEPS, Controller
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.keys import MappedSimulator

ROW = np.zeros(1, np.int64)
FIRST_STEPS = 10


def mistakes(spec: Spec, random: np.random.Generator) -> dict[str, Callable[[Arrays], Arrays]]:
    found: dict[str, Callable[[Arrays], Arrays]] = {
        "degrees for radians": lambda seen: {name: np.degrees(seen[name]) for name in spec.vectors},
        "radians for degrees": lambda seen: {name: np.radians(seen[name]) for name in spec.vectors},
    }
    if spec.images:
        camera, angle = str(random.choice(spec.images)), random.uniform(0, math.tau)
        height, width, _ = shape = spec.observations[camera].shape

        def moved(share: float) -> Callable[[Arrays], Arrays]:
            move = np.array([[1, 0, share * width * math.cos(angle)], [0, 1, share * width * math.sin(angle)]])
            return lambda seen: {
                camera: cv2.warpAffine(seen[camera], move, (width, height), borderMode=cv2.BORDER_REPLICATE)
            }

        cover = np.clip(random.uniform(5, 120, 3) + random.normal(0, 3, shape), 0, 255).astype(np.uint8)
        found |= {"covered": lambda _: {camera: cover}, "BGR": lambda seen: {camera: seen[camera][..., ::-1]}}
        found |= {f"moved by {share:.0%}": moved(share) for share in (0.03, 0.05, 0.1)}
    if len(spec.images) > 1:
        one, other = spec.images[:2]
        found["swapped"] = lambda seen: {one: seen[other], other: seen[one]}
    return found


def play(controller: Controller, simulator: MappedSimulator, seed: int, max_steps: int) -> tuple[bool, list[Arrays]]:
    """Whether it succeeded, and what it saw. Only the frames that the policy or the alarm reads are drawn."""
    glance, seen = simulator.observe_without_drawing, list[Arrays]()
    every = math.gcd(ALARM_STEPS, controller.policy.spec.action_horizon)
    simulator.reset([seed])
    controller.reset(seed)
    for step in range(max_steps):
        seen.append({name: rows[0] for name, rows in (glance if step % every else simulator.observe)(ROW).items()})
        if (outcome := simulator.step(ROW, controller.act(seen[-1])[None])).ended[0]:
            break
    return bool(outcome.succeeded[0]), seen


def slowdown(policy: Policy, seen: list[Arrays]) -> float:
    seconds = defaultdict(list)
    for on_alarm in ("log", None) * 5:
        controller, began = policy.controller(0, on_alarm=on_alarm, check_observations=False), time.process_time()
        for observation in seen:
            controller.act(observation)
        seconds[on_alarm].append(time.process_time() - began)
    return median(seconds["log"]) / median(seconds[None])


def share(outcomes: list[bool]) -> str:
    low, high = wilson_interval(sum(outcomes), len(outcomes))
    return f"{np.mean(outcomes):.1%} ({low:.1%} to {high:.1%}) of {len(outcomes)}"


def main(policies: tyro.conf.Positional[list[Path]], episodes: int = 30, seed: int = REPORTING_SEEDS.start) -> None:
    flagged, firsts, causes, slowdowns = defaultdict(list), [], Counter[str](), []
    for path in policies:
        policy = diffusion_policy.load(path, threads=1)
        task, controller = task_for_policy(policy, None, None), policy.controller(check_observations=False)
        with closing(task.simulator(policy.spec, "reference")) as simulator:
            for episode in range(seed, seed + episodes):
                succeeded, seen = play(controller, simulator, episode, task.max_steps)
                kind, alarms = "successful rollouts" if succeeded else "failing rollouts", controller.alarms
                flagged[kind].append(bool(alarms))
                flagged[f"{kind}, not counting overdue"].append(any(each.cause != "overdue" for each in alarms))
                if alarms and not succeeded:
                    firsts.append(alarms[0].step / len(seen))
                    causes[alarms[0].cause] += 1
                for name, change in mistakes(policy.spec, np.random.default_rng(episode)).items():
                    controller.reset(episode)
                    for observation in seen[:FIRST_STEPS]:
                        controller.act(observation | change(observation))
                        if controller.alarms:
                            break
                    flagged[name].append(bool(controller.alarms))
        slowdowns.append(slowdown(policy, seen))
    for name, outcomes in sorted(flagged.items()):
        print(f"{name}: {share(outcomes)}")
    print(f"A failure's first alarm comes after a median of {median(firsts or [math.nan]):.0%} of it: {dict(causes)}")
    print(f"The controller takes {median(slowdowns):.2f} times as long with the alarm, at most {max(slowdowns):.2f}.")


if __name__ == "__main__":
    tyro.cli(main)
