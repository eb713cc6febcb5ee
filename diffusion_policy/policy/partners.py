"""What a team's chooser observes beyond what the single-agent policy does."""

import torch
from torch import Tensor, nn

from diffusion_policy.features.scaling import MinMax
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.policy.observers import Tensors

PLACE_FEATURES = 6
STILL = 1e-3
"""A number that changes by less than this share of its size plus 1 is at rest."""


class PartnerObserver(nn.Module):
    """Vectors are min-max scaled. A place is given as the body sees it: from itself, from the effector, and moving."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        assert config.chooser is not None and config.chooser.team is not None
        team, self.scene = config.chooser.team, config.scene
        self.places, self.vectors = team.places, [name for name in team.extras if name not in team.places]
        self.scalers = nn.ModuleList(MinMax(team.extras[name]) for name in self.vectors)
        self.watched, steps = config.outer_spec.vectors, config.spec.obs_horizon
        self.size = PLACE_FEATURES * len(self.places) + steps * sum(team.extras[name] for name in self.vectors)

    def forward(self, history: Tensors, effector: Tensor | None, frame: Tensor | None) -> list[Tensor]:
        # The scale comes from starts alone, which a velocity soon leaves far behind. Beyond it, this is a logarithm.
        parts = [scale(history[name]).asinh() for name, scale in zip(self.vectors, self.scalers, strict=True)]
        for name in self.places:
            assert self.scene is not None and effector is not None and frame is not None
            now, reach = history[name][:, -1:], self.scene.reach
            offsets = [(now - frame[:, 2:]) / reach, (now - effector) / reach, (now - history[name][:, :1]) / reach * 4]
            seen = torch.cat(offsets, 1) @ frame[:, :2].mT
            parts.append(2 * (seen / 2).tanh())
        return [part.flatten(1) for part in parts]

    def sees_motion(self, history: Tensors) -> Tensor:
        """(batch, 1): whether any vector has changed within the history. One step cannot tell, and counts as yes."""
        values = torch.cat([history[name] for name in self.watched], -1)
        moved = ((values[:, -1] - values[:, 0]).abs() / (1 + values[:, -1].abs())).amax(-1, keepdim=True) > STILL
        return moved if values.shape[1] > 1 else torch.ones_like(moved)
