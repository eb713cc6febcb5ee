"""Torch's bfloat16 gradient is wrong on some CPUs when a convolution strides over a single column."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from diffusion_policy import ConditionalUnet1D
from diffusion_policy.encoders.keypoints import CompactEncoder
from diffusion_policy.encoders.resnet import ResNet18
from diffusion_policy.models.layers.images import Convolution


@pytest.mark.parametrize("kernel_size", [1, 3, 7])
@pytest.mark.parametrize("size", [(1, 1), (5, 1), (1, 5), (2, 2)])
def test_outputs_and_bfloat16_gradients_are_those_of_a_plain_convolution_in_float32(kernel_size, size):
    torch.manual_seed(0)
    ours, plain = (kind(32, 32, kernel_size, 2, kernel_size // 2) for kind in (Convolution, nn.Conv2d))
    plain.load_state_dict(ours.state_dict())
    maps = torch.randn(4, 32, *size).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(ours(maps), plain(maps))
    plain(maps).sum().backward()
    for _ in range(5):  # The fault reads memory that was never written, so it does not show every time.
        ours.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            ours(maps).sum().backward()
        assert (ours.weight.grad - plain.weight.grad).norm() < 0.02 * plain.weight.grad.norm()


class StridedWidths(TorchFunctionMode):
    """Records the width of the input of every strided convolution."""

    def __init__(self):
        super().__init__()
        self.widths = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (functional.conv1d, functional.conv2d) and arguments[3][-1] > 1:
            self.widths.append(arguments[0].shape[-1])
        return function(*arguments, **options or {})


def test_no_network_strides_over_a_single_column():
    with torch.device("meta"), StridedWidths() as seen:
        for network in (CompactEncoder(2, 8), ResNet18()):
            network(torch.empty(2, 3, 16, 4))
    with StridedWidths() as sequences:
        ConditionalUnet1D(2, 0, 8, (8, 8, 8))(torch.zeros(2, 1, 2), 0)
    assert min(seen.widths) == 2 and sequences.widths == [8, 4]
