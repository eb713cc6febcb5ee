"""The demonstrations as a critic's first experience. Each is taken to succeed at its end."""

import numpy as np
import torch

from diffusion_policy.improve.experience import Experience
from diffusion_policy.policy.choosing import ChoosingNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.policy import blocks
from diffusion_policy.training.batches.data import TrainingData

MOST_DECISIONS = 20_000


@torch.no_grad()
def demonstrated(network: ChoosingNetwork, data: TrainingData, reward: float) -> Experience:
    """The demonstrated chunk is the first choice at each decision, and the policy proposes the others."""
    policy, spec, episodes = TorchPolicy(network), data.spec, list[np.ndarray]()
    for start, stop in data.split.training[data.reaches_the_end()].tolist():
        if sum(map(len, episodes)) < MOST_DECISIONS:
            rows = np.arange(start, stop, spec.action_horizon)[:, None] + np.arange(spec.pred_horizon)
            episodes.append((rows - spec.executed.start).clip(start, stop - 1))
    windows, features, chunks = torch.from_numpy(np.concatenate(episodes)), [], []
    for block in blocks(spec, len(windows)):
        batch = data.batch(windows[block], spec.observations)
        data.complete(batch)
        noise = torch.randn(len(batch.actions), *network.noise_shape(policy.sample), device=policy.device)
        proposals = network.propose(batch.history, noise, policy.sample)
        proposals.samples[:, 0] = network.proposer.encode(batch.actions, proposals.seen)
        features.append(proposals.features.cpu())
        chunks.append(network.executed(proposals.samples).cpu())
    lengths, rewards = np.array([len(each) for each in episodes]), np.zeros(len(windows), np.float32)
    rewards[lengths.cumsum() - 1] = reward
    columns = {"features": torch.cat(features).numpy(), "chunks": torch.cat(chunks).numpy(), "reward": rewards}
    columns["choice"] = np.zeros(len(windows), np.int64)
    if network.chooser.nudger:
        columns["offset"] = np.zeros_like(columns["chunks"][:, 0])
    return Experience(columns, lengths, np.ones(len(lengths), bool))
