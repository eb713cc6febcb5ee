from unittest.mock import Mock

import pytest
import torch

import diffusion_policy
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.devices import has_bfloat16, move, pick_device, suited_device
from diffusion_policy.models.layers.images import FrozenBatchNorm, SharedBatchNorm
from diffusion_policy.training.parallel import ProcessGroup


@pytest.fixture
def hardware(monkeypatch):
    ones = torch.ones

    def hardware(gpus, mps, fault=None):
        def ones_anywhere(*size, device=None, **options):
            if fault and str(device).startswith("cuda"):
                raise RuntimeError(fault)
            return ones(*size, **options)

        monkeypatch.setattr(torch, "ones", ones_anywhere)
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


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_each_process_of_a_launch_touches_only_its_own_gpu(hardware, monkeypatch, name):
    pytest.importorskip("accelerate")
    hardware(4, False)
    monkeypatch.setattr(torch, "ones", probe := Mock())
    state = Mock(device=torch.device("cuda:2"), process_index=6, num_processes=8)
    monkeypatch.setattr("accelerate.PartialState", lambda cpu: state)
    monkeypatch.setattr(torch.distributed, "new_group", Mock())
    for variable, value in {"WORLD_SIZE": "8", "RANK": "6", "LOCAL_RANK": "2"}.items():
        monkeypatch.setenv(variable, value)
    assert ProcessGroup.join(name).device == state.device
    probe.assert_called_once_with(1, device=state.device)


@pytest.mark.parametrize("name", ["mps", "cuda:1", "cuda:x", "cuda:-1", "gpu", "", "cuda:", "cuda:00"])
def test_a_device_that_is_not_there_is_refused(hardware, name):
    hardware(1, False)
    with pytest.raises(SettingsError, match="auto or cuda or cpu"):
        pick_device(name)


def test_a_gpu_that_is_counted_but_cannot_start_gives_way_to_the_cpu_unless_it_was_named(hardware, caplog):
    hardware(1, False, fault="The NVIDIA driver on your system is too old\nMany more lines")
    assert pick_device("auto") == torch.device("cpu")
    assert caplog.messages == ["cuda cannot start (The NVIDIA driver on your system is too old). Using the CPU."]
    with pytest.raises(SettingsError, match=r"cuda:0 cannot start .*too old.*--device cpu"):
        pick_device("cuda:0")


@pytest.mark.parametrize(
    ("picked", "name", "width", "expected"),
    [
        ("mps", "auto", 500, "cpu"),
        ("mps", "auto", 3300, "mps"),
        ("mps", "mps", 500, "mps"),
        ("cuda", "auto", 5, "cuda"),
    ],
)
def test_mps_is_for_large_networks_and_those_who_name_it(picked, name, width, expected):
    network = torch.nn.Linear(width, width, device="meta")
    assert suited_device(torch.device(picked), name, network) == torch.device(expected)


def test_on_a_mac_a_compact_policy_trains_practises_and_loads_on_the_cpu(
    hardware, train_tiny, pusht_zarr, tmp_path, blank_plots
):
    hardware(0, True)
    run = train_tiny(pusht_zarr, preset="state", device="auto")
    brief = {"steps": 1, "rollouts": 0, "round_episodes": 2, "batch_size": 8, "progress": False}
    practice = diffusion_policy.practise(run.out, out=tmp_path, **brief)
    assert {each.device.type for each in (run.policy, practice.policy, diffusion_policy.load(run.out))} == {"cpu"}


class OnMps(torch.Tensor):
    is_mps = True


@pytest.mark.parametrize("norm", [FrozenBatchNorm, SharedBatchNorm])
def test_batch_norm_leaves_channels_last_on_mps_only(norm):
    maps = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    on_cpu, on_mps = norm(3).train()(maps), norm(3).train()(maps.as_subclass(OnMps))
    assert on_mps.is_contiguous() and not on_cpu.is_contiguous()
    torch.testing.assert_close(on_mps.as_subclass(torch.Tensor), on_cpu)
    weights = torch.randn(maps.shape)
    torch.testing.assert_close(*(torch.autograd.grad(each, maps, weights) for each in (on_mps, on_cpu)))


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
