"""Train a visuomotor diffusion policy from demonstrations, evaluate it, and run it.

Each name is imported when it is first used, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffusion_policy.datasets.episode_writer import EpisodeWriter
    from diffusion_policy.datasets.statistics import get_data_stats, normalize_data, unnormalize_data
    from diffusion_policy.datasets.tutorial import PushTImageDataset
    from diffusion_policy.datasets.windows import create_sample_indices, sample_sequence
    from diffusion_policy.deploy.export import export
    from diffusion_policy.deploy.server import PolicyServer
    from diffusion_policy.errors import DataError, OutputError, UserError
    from diffusion_policy.evaluation.evaluate import evaluate
    from diffusion_policy.evaluation.offline.evaluate import evaluate_on_data
    from diffusion_policy.evaluation.viewer.view import view
    from diffusion_policy.models.denoisers.unet import ConditionalUnet1D
    from diffusion_policy.rl.practise import practise
    from diffusion_policy.runtime.clouds import points_from_depth
    from diffusion_policy.runtime.controller import Controller
    from diffusion_policy.runtime.policy import LoadedPolicy, Policy
    from diffusion_policy.runtime.trials.marks import mark_trial
    from diffusion_policy.spec import Feature, Spec
    from diffusion_policy.tasks.loading import load
    from diffusion_policy.tasks.named_data import open_data
    from diffusion_policy.training.train import train

_MODULES = {
    "datasets.episode_writer": ("EpisodeWriter",),
    "datasets.statistics": ("get_data_stats", "normalize_data", "unnormalize_data"),
    "datasets.tutorial": ("PushTImageDataset",),
    "datasets.windows": ("create_sample_indices", "sample_sequence"),
    "deploy.export": ("export",),
    "deploy.server": ("PolicyServer",),
    "errors": ("DataError", "OutputError", "UserError"),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.offline.evaluate": ("evaluate_on_data",),
    "rl.practise": ("practise",),
    "models.denoisers.unet": ("ConditionalUnet1D",),
    "runtime.clouds": ("points_from_depth",),
    "runtime.controller": ("Controller",),
    "runtime.policy": ("LoadedPolicy", "Policy"),
    "runtime.trials.marks": ("mark_trial",),
    "spec": ("Feature", "Spec"),
    "tasks.loading": ("load",),
    "tasks.named_data": ("open_data",),
    "training.train": ("train",),
    "evaluation.viewer.view": ("view",),
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
