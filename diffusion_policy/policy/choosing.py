"""A policy that has practised: a frozen network proposes chunks, and a chooser around it picks one."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffusion_policy.denoisers.compact_unet import CompactUnet
from diffusion_policy.diffusion.base import Sampler
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.chooser import Chooser, Scorer, best, pick
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.policy.network import PolicyNetwork

JITTER_RAMP = (0.3, 1.5)
"""A proposal's shift grows along the executed steps, so that its first action stays near the last one."""
STILL = 1e-3
"""A number that changes by less than this share of its size plus 1 is at rest."""


class Proposals(NamedTuple):
    features: Tensor
    """(batch, size): what a chooser knows of the observation."""
    samples: Tensor
    """(batch, choices, pred_horizon, sample size), in the denoiser's units."""
    seen: Tensors
    available: Tensor | None
    """(batch, choices), or None if all are."""


class ChoosingNetwork(nn.Module):
    jitter_ramp: Tensor

    def __init__(self, proposer: PolicyNetwork, config: PolicyConfig) -> None:
        super().__init__()
        assert config.chooser is not None
        self.proposer, self.config, self.choosing = proposer, config, config.chooser
        spec, choosing, team = config.outer_spec, config.chooser, config.chooser.team
        partners = [each.build(spec) for each in (team.encoders if team else ())]
        details = [each.build(spec) for each in choosing.encoders]
        self.partners, self.details = nn.ModuleList(partners), nn.ModuleList(details)
        memory = team.memory if team else 0
        size = memory + proposer.feature_size + sum(encoder.size for encoder in partners + details)
        shape = (spec.action_horizon, config.sample_size)
        scorer = partial(Scorer, size, shape, choosing.width, choosing.layers, describer=choosing.describer)
        nudger = scorer(shape[0] * shape[1]) if choosing.offset else None
        self.chooser = Chooser(scorer(), nudger, choosing.offset, memory)
        rows = (torch.arange(spec.pred_horizon) - spec.executed.start) / max(spec.action_horizon - 1, 1)
        ramp = JITTER_RAMP[0] + (JITTER_RAMP[1] - JITTER_RAMP[0]) * rows.clamp(0, 1)
        self.register_buffer("jitter_ramp", ramp[:, None], persistent=False)

    def noise_shape(self, sampler: Sampler) -> tuple[int, int, int]:
        """A proposal takes one more array than its sample does, for its shift."""
        draws, steps, size = self.proposer.noise_shape(sampler)
        return self.choosing.proposals * (draws + 1), steps, size

    def condition(self, history: Tensors) -> Tensor:
        return self.proposer.condition(history)

    def forward(
        self, history: Tensors, noise: Tensor, sampler: Sampler, memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The raw actions that were picked, and the next memory of a recurrent chooser."""
        chooser, (features, samples, seen, available) = self.chooser, self.propose(history, noise, sampler)
        features = chooser.recall(features, memory)
        if chooser.nudger:
            samples = self.shifted(samples, chooser.offsets(features, self.executed(samples)))
        sample = pick(samples, best(chooser(features, self.executed(samples)), available))
        memory = chooser.remember(features, self.executed(sample)) if chooser.cell else None
        return self.proposer.decode(sample, seen), memory

    def propose(self, history: Tensors, noise: Tensor, sampler: Sampler) -> Proposals:
        choosing, denoiser, count = self.choosing, self.proposer.denoiser, self.choosing.proposals
        features, seen = self.proposer.observe(history)
        condition, noise = self.proposer.conditioner(features), noise.unflatten(1, (count, -1))
        prefix = self.proposer.prefix(seen)
        if isinstance(denoiser, CompactUnet) and prefix is None:
            samples = sampler(partial(denoiser, repeats=count), condition, noise[:, :, :-1].flatten(0, 1))
        else:
            condition = condition.repeat_interleave(count, 0)
            each = None if prefix is None else prefix.repeat_interleave(count, 0)
            samples = sampler(self.proposer.continuing(each, condition), condition, noise[:, :, :-1].flatten(0, 1))
        samples = samples.unflatten(0, (-1, count)) + choosing.jitter * self.jitter_ramp * noise[:, :, -1, :1]
        partners, details = ([encoder(seen) for encoder in encoders] for encoders in (self.partners, self.details))
        features, available = torch.cat([*partners, features, *details], -1), None
        if choosing.team and choosing.team.hold:
            may_hold = self._sees_motion(history)  # Otherwise all agents could wait for each other for good.
            available = torch.cat([torch.ones_like(may_hold).expand(-1, count), may_hold], 1)
            still = torch.zeros_like(samples[:, 0])
            for codec in self.proposer.codecs[1:]:  # The first has made these offsets.
                still = codec.encode(still, seen)
            samples = torch.cat([samples, still[:, None]], 1)
        if prefix is not None:
            samples = torch.where(prefix[:, None].isnan(), samples, prefix[:, None])
        return Proposals(features, samples, seen, available)

    def _sees_motion(self, history: Tensors) -> Tensor:
        """(batch, 1): whether any vector has changed within the history. One step cannot tell, and counts as yes."""
        values = torch.cat([history[name] for name in self.config.outer_spec.vectors], -1)
        moved = ((values[:, -1] - values[:, 0]).abs() / (1 + values[:, -1].abs())).amax(-1, keepdim=True) > STILL
        return moved if values.shape[1] > 1 else torch.ones_like(moved)

    def executed(self, samples: Tensor) -> Tensor:
        """The rows that will be carried out, which are all that a chooser sees."""
        return samples[..., self.config.spec.executed, :]

    def shifted(self, samples: Tensor, offsets: Tensor) -> Tensor:
        """`offsets` belong to the executed rows. The rows before and after take the nearest one."""
        spec = self.config.spec
        rows = torch.arange(spec.pred_horizon, device=samples.device) - spec.executed.start
        return samples + offsets.index_select(-2, rows.clamp(0, spec.action_horizon - 1))


Network = PolicyNetwork | ChoosingNetwork


def build_network(config: PolicyConfig) -> Network:
    with torch.random.fork_rng(devices=[]):  # Initialising weights must not move the caller's random numbers.
        return ChoosingNetwork(PolicyNetwork(config), config) if config.chooser else PolicyNetwork(config)


def proposer_of(network: Network) -> PolicyNetwork:
    return network.proposer if isinstance(network, ChoosingNetwork) else network
