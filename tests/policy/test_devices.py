from unittest.mock import Mock

import pytest
import torch

from diffusion_policy.errors import SettingsError
from diffusion_policy.policy.devices import has_bfloat16, move, pick_device


@pytest.fixture
def hardware(monkeypatch):
    def hardware(gpus, mps):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return hardware


@pytest.mark.parametrize(
    ("gpus", "mps", "name", "expected"),
    [
        (2, True, "auto", "cuda"),
        (0, True, "auto", "mps"),
        (0, False, "auto", "cpu"),
        (2, False, "cuda:1", "cuda:1"),
        (2, False, "cpu", "cpu"),
    ],
)
def test_the_best_device_is_picked_unless_one_is_named(hardware, gpus, mps, name, expected):
    hardware(gpus, mps)
    assert pick_device(name) == torch.device(expected)


@pytest.mark.parametrize("name", ["mps", "cuda:1", "cuda:x", "cuda:-1", "gpu", "", "cuda:", "cuda:00"])
def test_a_device_that_is_not_there_is_refused(hardware, name):
    hardware(1, False)
    with pytest.raises(SettingsError, match="auto or cuda or cpu"):
        pick_device(name)


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_used_only_where_the_hardware_has_it(monkeypatch, native):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0) if native else (7, 5))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert [has_bfloat16(torch.device(kind)) for kind in ("cuda", "cpu", "mps")] == [native, native, False]


@pytest.mark.parametrize("kind", ["cuda", "mps", "cpu"])
def test_copies_are_non_blocking_on_cuda_only(kind):
    tensor = Mock()
    move(tensor, torch.device(kind))
    tensor.to.assert_called_once_with(torch.device(kind), non_blocking=kind == "cuda")
