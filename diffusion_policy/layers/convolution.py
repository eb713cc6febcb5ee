"""A convolution that trains correctly on maps of any size."""

from torch import Tensor, nn
from torch.nn import functional


class Convolution(nn.Conv2d):
    """`nn.Conv2d` with the same keys and outputs, which never strides over a map that is one pixel wide.

    On such a map, torch 2.13 gives wrong weight gradients in bfloat16 on a CPU, and often NaN. One more column of zeros
    avoids that. It takes the place of padding, and the stride steps over it, so the output keeps its single column.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if self.stride[1] > 1 and int(maps.shape[3]) == 1:
            maps = functional.pad(maps, (0, 1))
        return super().forward(maps)
