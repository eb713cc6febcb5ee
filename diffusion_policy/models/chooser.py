"""The small networks that practice trains on top of a frozen policy."""

import torch
from torch import Tensor, nn

from diffusion_policy.features.contacts import ContactFeatures
from diffusion_policy.features.scene import Contacts


def head(width: int, layers: int, outputs: int) -> nn.Sequential:
    """What follows a first linear layer of `width`, in an MLP with `layers` hidden layers. It starts near zero."""
    sizes = [width] * (layers - 1) + [outputs]
    parts = [part for size in sizes for part in (nn.LayerNorm(width), nn.ReLU(inplace=True), nn.Linear(width, size))]
    with torch.no_grad():
        for parameter in parts[-1].parameters():
            parameter.mul_(0.1)
    return nn.Sequential(*parts)


class Scorer(nn.Module):
    """Features (..., size) and chunks (..., count, steps, action size) to `outputs` numbers a chunk.

    With `contacts`, chunks are offsets from the effector in units of `reach`, along the body's axes, and the last two
    features are the effector's place in those units.
    """

    def __init__(
        self,
        feature_size: int,
        chunk_shape: tuple[int, int],
        width: int,
        layers: int,
        outputs: int = 1,
        contacts: Contacts | None = None,
        reach: float = 1.0,
    ) -> None:
        super().__init__()
        steps, size = chunk_shape
        self.contacts, self.reach = ContactFeatures(contacts) if contacts else None, reach
        # One first layer in two parts, so that the features go through it once for all chunks.
        self.features = nn.Linear(feature_size, width)
        self.chunks = nn.Linear(steps * (size + (ContactFeatures.size if contacts else 0)), width, bias=False)
        self.head = head(width, layers, outputs)

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        described = chunks.flatten(-2)
        if self.contacts:
            waypoints = (chunks + features[..., None, None, -2:]) * self.reach
            described = torch.cat([described, self.contacts(waypoints)], -1)
        return self.head(self.chunks(described) + self.features(features).unsqueeze(-2))


class Chooser(nn.Module):
    """Scores chunks. With a `nudger`, it may first move each number of a chunk by up to `offset`."""

    def __init__(self, scorer: Scorer, nudger: Scorer | None = None, offset: float = 0.0) -> None:
        super().__init__()
        self.scorer, self.nudger, self.offset = scorer, nudger, offset

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        """(..., count): a value or a logit, as the learner had it. The highest is carried out."""
        return self.scorer(features, chunks).squeeze(-1)

    def offsets(self, features: Tensor, chunks: Tensor) -> Tensor:
        """To be added to `chunks`."""
        if self.nudger is None:
            return torch.zeros_like(chunks)
        return self.offset * self.nudger(features, chunks).tanh().reshape(chunks.shape)


def pick(values: Tensor, choices: Tensor) -> Tensor:
    """From (*rows, count, ...), the entry that `choices` (*rows,) names in each row."""
    axis = choices.ndim
    index = choices.reshape(*choices.shape, *[1] * (values.ndim - axis))
    return values.gather(axis, index.expand(*choices.shape, 1, *values.shape[axis + 1 :])).squeeze(axis)
