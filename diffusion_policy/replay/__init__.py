"""Uniform and prioritized experience replay, and n-step returns. NumPy and numba only: nothing here imports torch."""

from diffusion_policy.replay.buffer import Buffer, Sample, UniformBuffer
from diffusion_policy.replay.prioritized import ProportionalBuffer, RankBuffer
from diffusion_policy.replay.returns import NStep, n_step
from diffusion_policy.replay.sum_tree import SumTree

__all__ = ["Buffer", "NStep", "ProportionalBuffer", "RankBuffer", "Sample", "SumTree", "UniformBuffer", "n_step"]
