"""Seconds an update and a chunk of a LeRobot policy. Runs in LeRobot's own environment, and prints JSON.

Without arguments it times the published diffusion policy for Push-T. Otherwise they are `act` or `diffusion` and the
shapes of the data as JSON, and it times that policy with LeRobot's defaults.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy

PUSHT: dict = {"frame": (96, 96), "state": 2, "action": 2, "batch": 64}


def seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    kind, shapes = (sys.argv[1], json.loads(sys.argv[2])) if sys.argv[1:] else ("diffusion", PUSHT)
    frame, state, action, rows = (shapes[name] for name in PUSHT)
    options: dict = {
        "input_features": {
            "observation.images.top": PolicyFeature(FeatureType.VISUAL, (3, *frame)),
            "observation.state": PolicyFeature(FeatureType.STATE, (state,)),
        },
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (action,))},
        "pretrained_backbone_weights": None,
        "device": "cpu",
    }
    if shapes is PUSHT:  # The shape of its published policy, whatever its defaults have become.
        options |= {"crop_shape": (84, 84), "down_dims": (512, 1024, 2048), "horizon": 16, "n_action_steps": 8}
    policy = ACTPolicy(ACTConfig(**options)) if kind == "act" else DiffusionPolicy(DiffusionConfig(**options))
    config, observed = policy.config, () if kind == "act" else (2,)
    optimizer, steps = config.get_optimizer_preset().build(policy.parameters()), len(config.action_delta_indices)
    batch = {
        "observation.images.top": torch.rand(rows, *observed, 3, *frame),
        "observation.state": torch.rand(rows, *observed, state),
        "action": torch.rand(rows, steps, action),
        "action_is_pad": torch.zeros(rows, steps, dtype=torch.bool),
    }

    def update() -> None:
        policy(batch)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    def chunk() -> None:
        policy.reset()
        policy.select_action({key: batch[key][:1, 0] if observed else batch[key][:1] for key in config.input_features})

    figures = {"version": version("lerobot"), "parameters": sum(weights.numel() for weights in policy.parameters())}
    figures["update_s"] = seconds(update, 2)
    policy.eval()
    print(json.dumps({**figures, "chunk_s": seconds(chunk, 1)}))


if __name__ == "__main__":
    main()
