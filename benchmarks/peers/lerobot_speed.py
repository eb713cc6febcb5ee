"""Seconds an update and a chunk of LeRobot's diffusion policy. Runs in LeRobot's own environment, and prints JSON."""

import json
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy

BATCH = 64


def seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    # The shape of its published Push-T policy, whatever its defaults have become.
    config = DiffusionConfig(
        input_features={
            "observation.image": PolicyFeature(FeatureType.VISUAL, (3, 96, 96)),
            "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        crop_shape=(84, 84),
        down_dims=(512, 1024, 2048),
        pretrained_backbone_weights=None,
        device="cpu",
    )
    policy = DiffusionPolicy(config)
    optimizer = config.get_optimizer_preset().build(policy.parameters())
    batch = {
        "observation.image": torch.rand(BATCH, 2, 3, 96, 96),
        "observation.state": torch.rand(BATCH, 2, 2),
        "action": torch.rand(BATCH, 16, 2),
        "action_is_pad": torch.zeros(BATCH, 16, dtype=torch.bool),
    }

    def update() -> None:
        policy(batch)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    def chunk() -> None:
        policy.reset()
        policy.select_action({key: batch[key][:1, 0] for key in config.input_features})

    figures = {"version": version("lerobot"), "parameters": sum(weights.numel() for weights in policy.parameters())}
    figures["update_s"] = seconds(update, 2)
    policy.eval()
    print(json.dumps({**figures, "chunk_s": seconds(chunk, 1)}))


if __name__ == "__main__":
    main()
