"""Choosing the device, and the precision that it is fast at."""

import torch

from diffusion_policy.errors import SettingsError


def pick_device(name: str = "auto") -> torch.device:
    """ "auto" is CUDA, else MPS, else the CPU."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    if name == "auto":
        return torch.device(present[0])
    if name not in present + [f"{kind}:{index}" for kind in present for index in range(counts[kind])]:
        raise SettingsError(f"There is no device {name!r} here. Use auto or {' or '.join(present)}.")
    return torch.device(name)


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
