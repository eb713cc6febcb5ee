"""Choosing the device, and the precision that it is fast at."""

import logging

import torch

from diffusion_policy.errors import SettingsError

log = logging.getLogger(__name__)

MIN_MPS_WEIGHTS = 5_000_000
""""auto" prefers the CPU to MPS below this many parameters, where an operation takes about as long as its dispatch."""


def pick_device(name: str = "auto", local_rank: int | None = None) -> torch.device:
    """The device `name`, where "auto" is CUDA if it starts, else MPS, else the CPU. See `suited_device` too.

    A process with a `local_rank` is one of several on this machine. It gets its own GPU, and touches no other.
    """
    if name == "cpu":
        return torch.device("cpu")
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    if name not in ["auto", *present, *(f"{kind}:{index}" for kind in present for index in range(counts[kind]))]:
        raise SettingsError(f"There is no device {name!r} here. Use auto or {' or '.join(present)}.")
    device = torch.device(present[0] if name == "auto" else name)
    if device.type == "cuda" and local_rank is not None:
        device = torch.device("cuda", local_rank % counts["cuda"])
    try:
        # A GPU is counted even if it is taken, or its driver or its age does not suit this torch.
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"{device} cannot start ({cause})."
        if name != "auto":
            raise SettingsError(f"{problem} Check the driver and torch's build, or use --device cpu.") from error
        log.warning("%s Using the CPU.", problem)
        return torch.device("cpu")
    return device


def suited_device(picked: torch.device, name: str, network: torch.nn.Module) -> torch.device:
    """The device that `pick_device(name)` picked, except that "auto" moves a small network from MPS to the CPU."""
    small = sum(weights.numel() for weights in network.parameters()) < MIN_MPS_WEIGHTS
    return torch.device("cpu") if name == "auto" and picked.type == "mps" and small else picked


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Where it is only emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        # torch's own "is bfloat16 supported" also says yes to AVX-512 CPUs that emulate it.
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
        return bool(native and native())
    return False


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # A non-blocking copy to MPS can be read before it has finished.
    return tensor.to(device, non_blocking=device.type == "cuda")
