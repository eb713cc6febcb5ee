"""The whole policy as one module: raw observations and noise in, raw actions out."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.diffusion.flow import EulerSampler, FlowMatching
from diffusion_policy.diffusion.interface import Objective, Sampler
from diffusion_policy.features.planar import frame_of
from diffusion_policy.features.precision import full_precision
from diffusion_policy.models.chooser import Chooser, Scorer, best, pick
from diffusion_policy.models.compact_unet import CompactUnet
from diffusion_policy.models.transformer import DiffusionTransformer
from diffusion_policy.models.unet import ConditionalUnet1D
from diffusion_policy.policy.actions import ActionScaler
from diffusion_policy.policy.body import GOAL, POSE, BodyObserver, Locator
from diffusion_policy.policy.config import Choosing, PolicyConfig, SamplerName
from diffusion_policy.policy.observers import PlainObserver, PlanarObserver, Tensors, input_size
from diffusion_policy.policy.partners import PartnerObserver

JITTER_RAMP = (0.3, 1.5)
"""A proposal's shift grows along the executed steps, so that its first action stays near the last one."""


class Proposals(NamedTuple):
    features: Tensor
    """(batch, size): what a chooser knows of the observation."""
    samples: Tensor
    """(batch, choices, pred_horizon, sample size), in the denoiser's units."""
    frame: Tensor | None
    available: Tensor | None
    """(batch, choices), or None if all are."""


class Conditioner(nn.Sequential):
    def outer_layers(self) -> list[nn.Module]:
        """The layer that reads raw input, which Muon leaves to AdamW."""
        return list(self)[:1]


class PolicyNetwork(nn.Module):
    action_low: Tensor | None
    action_high: Tensor | None
    jitter_ramp: Tensor

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config = config
        spec, model, scene = config.spec, config.model, config.scene
        scaler = ActionScaler(config)
        self.sample_size = scaler.six_d.size
        """The width of the noise: the action's, with each rotation as six numbers."""
        self.observer: BodyObserver | PlanarObserver | PlainObserver
        self.locator: Locator | None = None
        if scene and model.body_frame:
            self.observer = BodyObserver(scene, spec.obs_horizon)
            self.locator = (
                Locator(scene, model.locator_width, input_size(config, spec.images[0])) if spec.images else None
            )
        else:
            self.observer = PlanarObserver(config, scene) if scene and model.relative_points else PlainObserver(config)

        size, layers = self.observer.size, []
        for _ in range(model.condition_layers):
            layers += [nn.Linear(size, model.condition_width), nn.SiLU()]
            size = model.condition_width
        self.conditioner = Conditioner(*layers[:-1])
        self.denoiser = self._make_denoiser(size)

        self.reach = scene.reach if scene and model.relative_actions else None
        self.action_scaler = scaler
        for name, limit in [("action_low", spec.action_low), ("action_high", spec.action_high)]:
            self.register_buffer(name, None if limit is None else torch.tensor(limit).float(), persistent=False)
        self.objective = self._make_objective()
        rows = (torch.arange(spec.pred_horizon) - spec.executed.start) / max(spec.action_horizon - 1, 1)
        ramp = JITTER_RAMP[0] + (JITTER_RAMP[1] - JITTER_RAMP[0]) * rows.clamp(0, 1)
        self.register_buffer("jitter_ramp", ramp[:, None], persistent=False)
        self.chooser: Chooser | None = None
        self.partners: PartnerObserver | None = None
        self.set_chooser(config.chooser)

    def set_chooser(self, choosing: Choosing | None) -> None:
        """Put an untrained chooser, or none, in place of the present one."""
        in_body_frame = isinstance(self.observer, BodyObserver)
        if choosing and not (in_body_frame and self.reach):
            choosing = replace(choosing, contacts=None)  # They need chunks in the body's frame.
        self.config, self.chooser, self.partners = replace(self.config, chooser=choosing), None, None
        if choosing is None:
            return
        size = self.observer.size + (self.observer.detail_size if isinstance(self.observer, BodyObserver) else 0)
        memory = choosing.team.memory if choosing.team else 0
        if choosing.team:
            self.partners = PartnerObserver(self.config)
            size += memory + self.partners.size
        shape = (self.config.spec.action_horizon, self.sample_size)
        sizes = (size, shape, choosing.width, choosing.layers)
        scorer = partial(Scorer, *sizes, contacts=choosing.contacts, reach=self.reach or 1.0)
        nudger = scorer(shape[0] * shape[1]) if choosing.offset else None
        self.chooser = Chooser(scorer(), nudger, choosing.offset, memory)

    def _make_denoiser(self, condition_size: int) -> nn.Module:
        spec, model, size = self.config.spec, self.config.model, self.sample_size
        if model.denoiser == "compact":
            return CompactUnet(
                size, condition_size, model.widths, model.kernel_size, model.time_size, model.token_steps
            )
        if model.denoiser == "unet":
            return ConditionalUnet1D(size, condition_size, model.time_size, model.widths, model.kernel_size)
        # A token for each observed step, as in the paper, unless the steps have already been mixed.
        observer = self.observer
        stepwise = (
            isinstance(observer, PlainObserver)
            and observer.by_step
            and not (model.condition_layers or observer.motion_scaler or observer.projection)
        )
        shape = (model.transformer_width, model.transformer_layers, model.transformer_dropout)
        return DiffusionTransformer(
            size, spec.pred_horizon, condition_size, spec.obs_horizon if stepwise else 1, *shape
        )

    def _make_objective(self) -> Objective:
        model = self.config.model
        if model.objective == "flow":
            return FlowMatching()
        from diffusion_policy.diffusion.gaussian import GaussianDiffusion  # diffusers takes a second to import

        return GaussianDiffusion(
            model.diffusion_steps,
            predicts_noise=model.objective == "noise",
            clip=not (self.reach or self.config.anchor),
        )

    def make_sampler(self, name: SamplerName | None = None, steps: int | None = None) -> Sampler:
        name, steps = self.config.model.sampling(name, steps)
        if name == "euler":
            return EulerSampler(steps)
        from diffusion_policy.diffusion.gaussian import GaussianDiffusion, GaussianSampler

        assert isinstance(self.objective, GaussianDiffusion)
        return GaussianSampler(self.objective, steps, stochastic=name == "ddpm")

    def noise_shape(self, sampler: Sampler) -> tuple[int, int, int]:
        """Of the noise that one row takes. A proposal takes one more array than its sample does, for its shift."""
        choosing = self.config.chooser
        draws = choosing.proposals * (sampler.draws + 1) if choosing else sampler.draws
        return draws, self.config.spec.pred_horizon, self.sample_size

    def fit_scaling(self, rows: Mapping[str, np.ndarray], history: Tensors, actions: Tensor) -> None:
        """From the observation vectors of the training rows, each (rows, size), and from windows that cover those."""
        self.action_scaler.fit_windows(history, actions)
        if isinstance(self.observer, PlainObserver):
            self.observer.fit({name: torch.from_numpy(values) for name, values in rows.items()}, history)

    def _effector(self, history: Tensors) -> Tensor:
        return history[self.config.spec.vectors[0]][:, -1:, :2]

    def _observe(self, history: Tensors) -> tuple[Tensor, Tensor | None]:
        """The observer's features and, if the plan is made in the body's frame, that frame (batch, 3, 2)."""
        if not isinstance(self.observer, BodyObserver):
            return self.observer(history), None
        spec = self.config.spec
        vector = history[spec.vectors[0]]
        with full_precision(vector):
            if POSE in history:
                frame = frame_of(history[POSE])
            else:
                frame = self.locator(history[spec.images[0]][:, -1]) if self.locator else frame_of(vector[:, -1, 2:])
            return self.observer(vector[..., :2], frame, history.get(GOAL)), frame

    def loss(self, history: Tensors, actions: Tensor, noise: Tensor, level: Tensor, *, by_row: bool = False) -> Tensor:
        """The denoising error on raw `actions` (batch, pred_horizon, size): its mean, or that of each row of `noise`.

        `noise` (draws * batch, pred_horizon, size) and `level` (draws * batch,) may hold several draws for each row,
        which then share one pass through the encoder.
        """
        features, frame = self._observe(history)
        condition = self.conditioner(features)
        clean = (
            (actions - self._effector(history)) / self.reach
            if self.reach
            else self.action_scaler.encode(history, actions)
        )
        if frame is not None:  # Not a matrix product, which autocast would round.
            clean = (clean[:, :, None] * frame[:, None, :2]).sum(-1)
        draws = len(noise) // len(clean)
        sample, time, target = self.objective.corrupt(clean.repeat(draws, 1, 1), noise, level)
        output = self.denoiser(sample, time, condition.repeat(draws, 1)).float()
        return (output - target).square().mean((1, 2)) if by_row else functional.mse_loss(output, target)

    def forward(self, history: Tensors, noise: Tensor, sampler: Sampler) -> Tensor:
        """Raw actions (batch, pred_horizon, size) from `noise` (batch, *noise_shape(sampler))."""
        return self.act(history, noise, sampler)[0]

    def act(
        self, history: Tensors, noise: Tensor, sampler: Sampler, memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """As `forward`, and the next memory of a recurrent chooser."""
        chooser = self.chooser
        if chooser is None:
            features, frame = self._observe(history)
            return self.decode(history, sampler(self.denoiser, self.conditioner(features), noise), frame), None
        features, samples, frame, available = self.propose(history, noise, sampler)
        features = chooser.recall(features, memory)
        if chooser.nudger:
            samples = self.shifted(samples, chooser.offsets(features, self.executed(samples)))
        sample = pick(samples, best(chooser(features, self.executed(samples)), available))
        memory = chooser.remember(features, self.executed(sample)) if chooser.cell else None
        return self.decode(history, sample, frame), memory

    def propose(self, history: Tensors, noise: Tensor, sampler: Sampler) -> Proposals:
        choosing = self.config.chooser
        assert choosing is not None
        features, frame = self._observe(history)
        condition, count = self.conditioner(features), choosing.proposals
        noise = noise.unflatten(1, (count, -1))
        if isinstance(self.denoiser, CompactUnet):
            samples = sampler(partial(self.denoiser, repeats=count), condition, noise[:, :, :-1].flatten(0, 1))
        else:
            samples = sampler(self.denoiser, condition.repeat_interleave(count, 0), noise[:, :, :-1].flatten(0, 1))
        samples = samples.unflatten(0, (-1, count)) + choosing.jitter * self.jitter_ramp * noise[:, :, -1, :1]
        if isinstance(self.observer, BodyObserver) and frame is not None:
            features = torch.cat([features, self.observer.details(self._effector(history), frame)], -1)
        if self.partners:
            effector = None if frame is None else self._effector(history)
            features = torch.cat([*self.partners(history, effector, frame), features], -1)
        available = None
        if self.partners and choosing.team and choosing.team.hold:
            may_hold = self.partners.sees_motion(history)  # Otherwise all agents could wait for each other for good.
            available = torch.cat([torch.ones_like(may_hold).expand(-1, count), may_hold], 1)
            still = torch.zeros_like(samples[:, :1])
            samples = torch.cat([samples, still if self.reach else self.action_scaler(still)], 1)
        return Proposals(features, samples, frame, available)

    def executed(self, samples: Tensor) -> Tensor:
        """The rows that will be carried out, which are all that a chooser sees."""
        return samples[..., self.config.spec.executed, :]

    def shifted(self, samples: Tensor, offsets: Tensor) -> Tensor:
        """`offsets` belong to the executed rows. The rows before and after take the nearest one."""
        spec = self.config.spec
        rows = torch.arange(spec.pred_horizon, device=samples.device) - spec.executed.start
        return samples + offsets.index_select(-2, rows.clamp(0, spec.action_horizon - 1))

    def decode(self, history: Tensors, sample: Tensor, frame: Tensor | None) -> Tensor:
        """From the denoiser's units to raw actions."""
        if frame is not None:
            sample = sample @ frame[:, :2]
        actions = (
            sample * self.reach + self._effector(history) if self.reach else self.action_scaler.decode(history, sample)
        )
        if self.action_low is None:
            return actions
        # The product keeps an infinity from being clamped into a plausible action: it becomes NaN and is caught.
        return actions.clamp(self.action_low, self.action_high) + 0 * actions
