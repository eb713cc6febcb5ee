"""gym-pusht's steps a second on a recorded workload. Runs in gym-pusht's own environment, and prints JSON."""

import json
import sys
import time
from importlib.metadata import version

import numpy as np
from gym_pusht.envs import PushTEnv

SECONDS = 5.0


def steps_a_second(obs_type: str, starts: np.ndarray, actions: np.ndarray) -> float:
    env, steps, spent = PushTEnv(obs_type=obs_type), 0, 0.0
    for start, episode in zip(starts, actions, strict=True):
        # gym-pusht turns the block about its centre of gravity after placing it. This undoes the shift.
        shift = 45 * np.array([0, 0, np.sin(start[4]), 1 - np.cos(start[4]), 0])
        env.reset(options={"reset_to_state": start - shift})
        began = time.perf_counter()
        for action in episode:
            env.step(action)
        steps, spent = steps + len(episode), spent + time.perf_counter() - began
        if spent > SECONDS:
            break
    return steps / spent


if __name__ == "__main__":
    workload = np.load(sys.argv[1])
    kinds = {"state": "state", "image": "pixels_agent_pos"}
    rates = {name: steps_a_second(kind, workload["starts"], workload["actions"]) for name, kind in kinds.items()}
    print(json.dumps({"version": version("gym-pusht"), **rates}))
