"""A policy's parts as one module: raw observations and noise in, raw actions out."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.actions.base import Codec
from diffusion_policy.encoders.base import Demonstrations, Encoder, Precomputing, precomputed
from diffusion_policy.models.chooser import Chooser, Scorer, best, pick
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.continuation import Continuation
from diffusion_policy.models.denoisers.unet import CompactUnet
from diffusion_policy.models.layers import QuietEntries, Tensors
from diffusion_policy.models.objectives import Denoiser, Sampler
from diffusion_policy.spec import COMMITTED

JITTER_RAMP = (0.3, 1.5)
"""The factors on a proposal's random shift at the first and last executed step. Starting small avoids a jump."""
STILL = 1e-3
"""An observed value v counts as at rest if it changes by less than STILL * (1 + |v|) over the history."""


def output_of(number: int) -> str:
    """The batch key of the cached output of encoder `number`. If a batch has that key, the encoder is not run."""
    return precomputed(f"encoder/{number}")


class Conditioner(nn.Sequential):
    def outer_layers(self) -> list[nn.Module]:
        return list(self)[:1]


class Denoised(NamedTuple):
    losses: Tensor
    """The loss for each row of the noise, (draws * batch,)."""
    condition: Tensor
    clean: Tensor
    """The actions after all codecs have encoded them, (batch, pred_horizon, sample size)."""


class PolicyNetwork(nn.Module):
    encoders: list[Encoder]
    codecs: list[Codec]
    action_low: Tensor | None
    action_high: Tensor | None

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config, spec, condition = config, config.spec, config.condition
        self.add_module("encoders", nn.ModuleList(each.build(spec) for each in config.encoders))
        self.take_ranges()
        # An encoder sets `stepwise` if its output is one equal part for each observed step.
        self.by_step = [condition.by_step and getattr(encoder, "stepwise", False) for encoder in self.encoders]
        self.feature_size = size = sum(encoder.size for encoder in self.encoders)
        layers = []
        for _ in range(condition.layers):
            layers += [nn.Linear(size, condition.width), nn.SiLU()]
            size = condition.width
        self.conditioner = Conditioner(*layers[:-1])
        steps = spec.obs_horizon if all(self.by_step) and not layers else 1
        self.denoiser = config.denoiser.build(config.sample_size, spec.pred_horizon, size, steps)
        self.continuation = None
        if config.continuation:
            with torch.random.fork_rng(devices=[]):  # Keeps the other weights' initial values unchanged.
                self.continuation = Continuation(config.continuation, spec, config.objective, config.sample_size, size)
        codecs, size = nn.ModuleList(), spec.action_size
        for codec in config.codecs:
            codecs.append(codec.build(spec, size))
            size += codec.added_size(spec)
        self.add_module("codecs", codecs)
        for name, limit in [("action_low", spec.action_low), ("action_high", spec.action_high)]:
            self.register_buffer(name, None if limit is None else torch.tensor(limit).float(), persistent=False)

    def take_ranges(self) -> None:
        """Rebuild the clamps on nearly constant entries from the spec's ranges. Call it when those ranges change."""
        self.quiet_entries = QuietEntries(self.config.spec)

    def fit(self, data: Demonstrations) -> None:
        for encoder in self.encoders:
            encoder.fit(data)
        actions = data.actions
        for codec in self.codecs:
            codec.fit(actions)
            if codec is not self.codecs[-1]:  # The last one alone may need the encoders' outputs.
                actions = codec.encode(actions, data.history)

    def precompute(self, data: Demonstrations) -> Tensors:
        """The columns (rows, ...) that the encoders compute once for each row, to be added to training batches."""
        encoders = (each for each in self.encoders if isinstance(each, Precomputing))
        return {name: column for each in encoders for name, column in each.precompute(data).items()}

    def noise_shape(self, sampler: Sampler) -> tuple[int, int, int]:
        """The shape of the noise for one row of a batch: (draws, pred_horizon, sample size)."""
        return sampler.draws, self.config.spec.pred_horizon, self.config.sample_size

    def observe(self, history: Tensors) -> tuple[Tensor, Tensors]:
        """Return the encoders' concatenated outputs (batch, size), and `history` extended by their named outputs."""
        seen, steps = history | (clamped := self.quiet_entries(history)), self.config.spec.obs_horizon
        stored = [seen.get(output_of(number)) for number in range(len(self.encoders))]
        encoded = [encoder(seen) if each is None else each for encoder, each in zip(self.encoders, stored, strict=True)]
        seen |= {name: history[name] for name in clamped}  # The codecs need to know where the robot really is.
        outputs = list(zip(encoded, self.by_step, strict=True))
        stepwise = [output.unflatten(1, (steps, -1)) for output, by_step in outputs if by_step]
        first = [torch.cat(stepwise, -1).flatten(1)] if stepwise else []
        return torch.cat(first + [output for output, by_step in outputs if not by_step], -1), seen

    def condition(self, history: Tensors) -> Tensor:
        """Return the denoiser's conditioning vector (batch, size) for the observation `history`."""
        return self.conditioner(self.observe(history)[0])

    def denoise(self, history: Tensors, actions: Tensor, noise: Tensor, level: Tensor) -> Denoised:
        """The denoising error on raw `actions` (batch, pred_horizon, size), for each row of `noise`.

        `noise` (draws * batch, pred_horizon, size) and `level` (draws * batch,) may hold several draws for each row,
        which then share one pass through the encoders.
        """
        features, seen = self.observe(history)
        actions, condition = self.encode(actions, seen), self.conditioner(features)
        draws, objective, learnt = len(noise) // len(actions), self.config.objective, self.config.learnt_steps
        clean = actions[:, learnt] if len(learnt) < actions.shape[1] else actions
        sample, time, target = objective.corrupt(clean.repeat(draws, 1, 1), noise[:, : len(learnt)], level)
        output = self.denoiser(sample, time, condition.repeat(draws, 1)).float()
        return Denoised(objective.errors(output, target).mean((1, 2)), condition.detach(), actions.detach())

    def forward(
        self, history: Tensors, noise: Tensor, sampler: Sampler, memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Sample raw actions (batch, pred_horizon, size) from `noise` (batch, *noise_shape). The memory is None."""
        features, seen = self.observe(history)
        condition = self.conditioner(features)
        return self.decode(sampler(self.continuing(self.prefix(seen), condition), condition, noise), seen), None

    def prefix(self, seen: Tensors) -> Tensor | None:
        """Encode any committed actions as a chunk (batch, pred_horizon, size), with NaN at the uncommitted steps."""
        return self.encode(self._committed(seen), seen) if COMMITTED in seen else None

    def continuing(self, prefix: Tensor | None, condition: Tensor) -> Denoiser:
        if prefix is None or self.continuation is None:
            return self.denoiser
        return self.continuation.around(self.denoiser, prefix, condition)

    def _committed(self, seen: Tensors) -> Tensor:
        spec, actions = self.config.spec, seen[COMMITTED]
        rows = (spec.executed.start, spec.full_horizon - actions.shape[1])
        return functional.pad(actions, (0, 0, *rows), value=torch.nan)

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        for codec in self.codecs:
            actions = codec.encode(actions, seen)
        return actions

    def decode(self, sample: Tensor, seen: Tensors) -> Tensor:
        """Turn a sample (batch, pred_horizon, sample size) into raw actions, within the environment's limits."""
        for codec in reversed(self.codecs):
            sample = codec.decode(sample, seen)
        if COMMITTED in seen:
            committed = self._committed(seen)
            sample = torch.where(committed.isnan(), sample, committed)
        if self.action_low is None:
            return sample
        # The product keeps an infinity from being clamped into a plausible action: it becomes NaN and is caught.
        return sample.clamp(self.action_low, self.action_high) + 0 * sample


class Proposals(NamedTuple):
    features: Tensor
    """(batch, size): the encoded observation that the chooser reads."""
    samples: Tensor
    """(batch, choices, pred_horizon, sample size), in the denoiser's units."""
    seen: Tensors
    available: Tensor | None
    """bool (batch, choices): the choices that may be picked, or None if all may."""


class ChoosingNetwork(nn.Module):
    """A policy after practice (RL): a frozen network samples several chunks, and a learnt chooser picks one."""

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
        """The shape of the noise for one batch element. Each proposal takes one extra draw, for its random shift."""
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
            for codec in self.proposer.codecs[1:]:  # Zeros are already the output of the first codec, `offsets`.
                still = codec.encode(still, seen)
            samples = torch.cat([samples, still[:, None]], 1)
        if prefix is not None:
            samples = torch.where(prefix[:, None].isnan(), samples, prefix[:, None])
        return Proposals(features, samples, seen, available)

    def _sees_motion(self, history: Tensors) -> Tensor:
        """Return bool (batch, 1): whether any observed vector changed over the history. True for a one-step history."""
        values = torch.cat([history[name] for name in self.config.outer_spec.vectors], -1)
        moved = ((values[:, -1] - values[:, 0]).abs() / (1 + values[:, -1].abs())).amax(-1, keepdim=True) > STILL
        return moved if values.shape[1] > 1 else torch.ones_like(moved)

    def executed(self, samples: Tensor) -> Tensor:
        """Select the timesteps of `samples` that will be executed, which are the only ones that the chooser sees."""
        return samples[..., self.config.spec.executed, :]

    def shifted(self, samples: Tensor, offsets: Tensor) -> Tensor:
        """Add `offsets` to the executed timesteps of `samples`. Earlier and later timesteps take the nearest offset."""
        spec = self.config.spec
        rows = torch.arange(spec.pred_horizon, device=samples.device) - spec.executed.start
        return samples + offsets.index_select(-2, rows.clamp(0, spec.action_horizon - 1))


Network = PolicyNetwork | ChoosingNetwork


def build_network(config: PolicyConfig) -> Network:
    with torch.random.fork_rng(devices=[]):  # Initialising weights must not move the caller's random numbers.
        return ChoosingNetwork(PolicyNetwork(config), config) if config.chooser else PolicyNetwork(config)


def proposer_of(network: Network) -> PolicyNetwork:
    return network.proposer if isinstance(network, ChoosingNetwork) else network
