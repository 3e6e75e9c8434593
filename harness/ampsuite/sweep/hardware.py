"""The kind of hardware, as far as it decides which 16-bit kernels torch runs."""

import os
import platform
from pathlib import Path

import torch

# From the newest. A processor with one of them has those after it, or kernels to match.
_FEATURES = ("amx_fp16", "amx_bf16", "avx512_bf16", "avx512f", "avx2", "bf16")
# The newest feature that oneDNN still uses under each value of ONEDNN_MAX_CPU_ISA.
_LIMITS = {
    "AVX2": "avx2",
    "AVX512_CORE": "avx512f",
    "AVX512_CORE_VNNI": "avx512f",
    "AVX512_CORE_BF16": "avx512_bf16",
    "AVX512_CORE_AMX": "amx_bf16",
}


def kind_of_hardware(device: str) -> str:
    if device == "cuda" and torch.version.hip:
        return f"rocm-{torch.cuda.get_device_properties(0).gcnArchName.partition(':')[0]}"
    if device == "cuda":
        return "cuda-sm{}{}".format(*torch.cuda.get_device_capability())
    listing = Path("/proc/cpuinfo")
    flags = set(listing.read_text().split()) if listing.exists() else set()
    return f"cpu-{newest_feature(flags, os.environ.get('ONEDNN_MAX_CPU_ISA', ''))}"


def newest_feature(flags: set[str], limit: str) -> str:
    allowed = _FEATURES[_FEATURES.index(_LIMITS.get(limit.upper(), _FEATURES[0])) :]
    return next((name for name in allowed if name in flags), platform.machine())
