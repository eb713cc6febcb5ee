"""Our simulators' steps a second on a recorded workload. Prints JSON."""

import json
import sys

import numpy as np

from pusht_sim import PushTEnv, PushTImageEnv, PushTVectorEnv
from timing import seconds

REFERENCE_EPISODES = 40


def compiled(obs: str, count: int, starts: np.ndarray, actions: np.ndarray) -> float:
    rows = np.arange(count) % len(starts)
    envs, steps = PushTVectorEnv(count, obs=obs), np.ascontiguousarray(actions[rows].swapaxes(0, 1))

    def play() -> None:
        envs.reset(options={"state": starts[rows]})
        for step in steps:
            envs.step(step)

    return count * len(steps) / seconds(play, 7)


def reference(env: PushTEnv | PushTImageEnv, starts: np.ndarray, actions: np.ndarray) -> float:
    def play() -> None:
        for start, episode in zip(starts[:REFERENCE_EPISODES], actions, strict=False):
            env.reset(options={"state": start})
            for action in episode:
                env.step(action)

    return REFERENCE_EPISODES * actions.shape[1] / seconds(play, 1, warm_ups=0)


if __name__ == "__main__":
    workload = tuple(np.load(sys.argv[1])[key] for key in ("starts", "actions"))
    figures = {
        "compiled": {"state": compiled("state", 4096, *workload), "image": compiled("image", 256, *workload)},
        "reference": {"state": reference(PushTEnv(), *workload), "image": reference(PushTImageEnv(), *workload)},
    }
    print(json.dumps(figures))
