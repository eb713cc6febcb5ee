"""LeRobot's side of an import: train for a few steps, save, and plan. As a program, it runs under an older LeRobot."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy

STATE, SCENE = "observation.state", "observation.environment_state"
SMALL = {"horizon": 8, "n_action_steps": 4, "down_dims": (16, 32), "diffusion_step_embed_dim": 16, "device": "cpu"}
SMALL |= {"pretrained_backbone_weights": None, "spatial_softmax_num_keypoints": 8}
ROWS, SEED = 2, 3


def made_up(config, rows=ROWS, seed=0):
    """Raw observations and actions, as we take them. No two entries or colours have the same range."""
    random, steps, arrays = np.random.default_rng(seed), (rows, config.n_obs_steps), {}
    for name, feature in (config.input_features | config.output_features).items():
        if feature.type == FeatureType.VISUAL:
            arrays[name] = random.integers(0, (256, 200, 99 + len(name)), (*steps, *feature.shape[1:], 3), np.uint8)
        else:
            shape = (rows, config.horizon) if name == "action" else steps
            arrays[name] = (random.random((*shape, *feature.shape)) * np.arange(1, feature.shape[0] + 1) - 0.7).astype(
                "f"
            )
    return arrays


def as_batch(arrays):
    tensors = {name: torch.tensor(values) for name, values in arrays.items()}
    return {name: each.movedim(-1, 2) / 255 if each.ndim == 5 else each for name, each in tensors.items()}


def configured(cameras=("front",), shape=(72, 96), scene=False, modes=None, **changes):
    inputs = {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, *shape)) for name in cameras}
    inputs |= {SCENE: PolicyFeature(FeatureType.ENV, (4,))} if scene else {}
    inputs |= {STATE: PolicyFeature(FeatureType.STATE, (5,))}
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (3,))}
    config = DiffusionConfig(input_features=inputs, output_features=outputs, **SMALL | changes)
    config.normalization_mapping |= {kind: NormalizationMode(mode) for kind, mode in (modes or {}).items()}
    return config


def statistics(arrays):
    def of(values):
        camera = values.ndim == 5
        rows = (values.movedim(2, -1) if camera else values).flatten(0, -2)
        found = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.amin(0), "max": rows.amax(0)}
        found |= {f"q{share:02}": rows.quantile(share / 100, 0) for share in (1, 10, 90, 99)}
        return {name: each[:, None, None] if camera else each for name, each in found.items()}

    return {name: of(values) for name, values in as_batch(arrays).items()}


def train(policy, arrays, prepare=dict):
    optimiser = torch.optim.Adam(policy.parameters(), 1e-3)
    for _ in range(3):
        batch = prepare(as_batch(arrays)) | {"action_is_pad": torch.zeros(arrays["action"].shape[:2], dtype=torch.bool)}
        optimiser.zero_grad()
        policy.train()(batch)[0].backward()
        optimiser.step()


def chunk(policy, arrays, prepare=dict, finish=torch.clone):
    """What `select_action` gives from the latest step of a history on, with the noise that we draw for `SEED`."""
    config, batch = policy.config, as_batch(arrays)
    draws = policy.diffusion.num_inference_steps if config.noise_scheduler_type == "DDPM" else 1
    shape = (len(batch[STATE]), draws, config.horizon, *config.action_feature.shape)
    noise = torch.tensor(np.random.default_rng(SEED).standard_normal(shape, dtype=np.float32))

    def act(step):
        return finish(policy.select_action(prepare({name: batch[name][:, step] for name in config.input_features})))

    policy.eval().reset()
    for step in range(config.n_obs_steps - 1):
        policy._queues["action"].append(noise[:, 0, 0])  # So that it only remembers this step.
        act(step)
    with mock.patch("torch.randn", side_effect=list(noise.unbind(1))):
        return torch.stack([act(-1) for _ in range(config.n_action_steps)], 1).numpy()


if __name__ == "__main__":
    torch.manual_seed(0)
    old = configured(("wrist", "front"), scene=True, crop_shape=(65, 84))
    learner = DiffusionPolicy(old, statistics(made_up(old)))
    train(learner, made_up(old))
    learner.save_pretrained(Path(sys.argv[1], "theirs"))
    np.savez(Path(sys.argv[1], "expected"), chunk=chunk(learner, shown := made_up(old, seed=1)), **shown)
