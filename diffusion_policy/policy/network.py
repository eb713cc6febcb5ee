"""The whole policy as one module: raw observations and noise in, raw actions out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.diffusion.flow import EulerSampler, FlowMatching
from diffusion_policy.diffusion.interface import Objective, Sampler
from diffusion_policy.features.planar import frame_of
from diffusion_policy.features.precision import full_precision
from diffusion_policy.models.compact_unet import CompactUnet
from diffusion_policy.models.transformer import DiffusionTransformer
from diffusion_policy.models.unet import ConditionalUnet1D
from diffusion_policy.policy.actions import ActionScaler
from diffusion_policy.policy.body import GOAL, POSE, BodyObserver, Locator
from diffusion_policy.policy.config import PolicyConfig, SamplerName
from diffusion_policy.policy.observers import PlainObserver, PlanarObserver, Tensors, input_size


class Conditioner(nn.Sequential):
    def outer_layers(self) -> list[nn.Module]:
        """The layer that reads raw input, which Muon leaves to AdamW."""
        return list(self)[:1]


class PolicyNetwork(nn.Module):
    action_low: Tensor | None
    action_high: Tensor | None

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

    def fit_scaling(self, rows: Mapping[str, np.ndarray], history: Tensors, actions: Tensor) -> None:
        """From the observation vectors of the training rows, each (rows, size), and from windows that cover those."""
        self.action_scaler.fit_windows(history, actions)
        if isinstance(self.observer, PlainObserver):
            self.observer.fit({name: torch.from_numpy(values) for name, values in rows.items()}, history)

    def _effector(self, history: Tensors) -> Tensor:
        return history[self.config.spec.vectors[0]][:, -1:, :2]

    def _observe(self, history: Tensors) -> tuple[Tensor, Tensor | None]:
        """The condition and, if the plan is made in the body's frame, that frame's axes (batch, 2, 2)."""
        if not isinstance(self.observer, BodyObserver):
            return self.conditioner(self.observer(history)), None
        spec = self.config.spec
        vector = history[spec.vectors[0]]
        with full_precision(vector):
            if POSE in history:
                frame = frame_of(history[POSE])
            else:
                frame = self.locator(history[spec.images[0]][:, -1]) if self.locator else frame_of(vector[:, -1, 2:])
            features = self.observer(vector[..., :2], frame, history.get(GOAL))
        return self.conditioner(features), frame[:, :2]

    def loss(self, history: Tensors, actions: Tensor, noise: Tensor, level: Tensor) -> Tensor:
        """The denoising error on raw `actions` (batch, pred_horizon, size).

        `noise` (draws * batch, pred_horizon, size) and `level` (draws * batch,) may hold several draws for each row,
        which then share one pass through the encoder.
        """
        condition, axes = self._observe(history)
        clean = (
            (actions - self._effector(history)) / self.reach
            if self.reach
            else self.action_scaler.encode(history, actions)
        )
        if axes is not None:
            clean = (clean[:, :, None] * axes[:, None]).sum(-1)  # Not a matrix product, which autocast would round.
        draws = len(noise) // len(clean)
        sample, time, target = self.objective.corrupt(clean.repeat(draws, 1, 1), noise, level)
        return functional.mse_loss(self.denoiser(sample, time, condition.repeat(draws, 1)).float(), target)

    def forward(self, history: Tensors, noise: Tensor, sampler: Sampler) -> Tensor:
        """Raw actions (batch, pred_horizon, size) from `noise` (batch, sampler.draws, pred_horizon, size)."""
        condition, axes = self._observe(history)
        sample = sampler(self.denoiser, condition, noise)
        if axes is not None:
            sample = sample @ axes
        actions = (
            sample * self.reach + self._effector(history) if self.reach else self.action_scaler.decode(history, sample)
        )
        if self.action_low is None:
            return actions
        # The product keeps an infinity from being clamped into a plausible action: it becomes NaN and is caught.
        return actions.clamp(self.action_low, self.action_high) + 0 * actions
