"""The kind of hardware, as far as it decides which 16-bit kernels torch runs."""

import platform
from pathlib import Path

import torch

# From the newest. A processor with one of them has those after it, or kernels to match.
_FEATURES = ("amx_fp16", "amx_bf16", "avx512_bf16", "avx512f", "avx2", "bf16")


def kind_of_hardware(device: str) -> str:
    if device == "cuda":
        return "cuda-sm{}{}".format(*torch.cuda.get_device_capability())
    listing = Path("/proc/cpuinfo")
    flags = set(listing.read_text().split()) if listing.exists() else set()
    return f"cpu-{next((name for name in _FEATURES if name in flags), platform.machine())}"
