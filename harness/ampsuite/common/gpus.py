"""What can be known about a GPU from its compute capability, and about the CPU from its flags."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ampsuite.errors import UserError


@dataclass(frozen=True)
class GpuType:
    name: str
    capability: tuple[int, int]


PROFILES = {
    "k80": GpuType("Tesla K80", (3, 7)),
    "p100": GpuType("Tesla P100", (6, 0)),
    "v100": GpuType("Tesla V100", (7, 0)),
    "t4": GpuType("Tesla T4", (7, 5)),
    "a100": GpuType("NVIDIA A100", (8, 0)),
    "l4": GpuType("NVIDIA L4", (8, 9)),
    "h100": GpuType("NVIDIA H100", (9, 0)),
    "b200": GpuType("NVIDIA B200", (10, 0)),
}
PRECISIONS = ("fp16", "bf16", "fp32")
NO_NATIVE_BF16 = "this GPU has no native bf16"
# Not a GPU: under this profile every case runs on the CPU by CUDA's rules.
CUDA_RULES = "cuda-rules"
FIRST_EMULATED_RELEASE = "2.4"
EMULATED_GPU = GpuType("Emulated CUDA device", (8, 0))
ANY_PROFILE = {**PROFILES, CUDA_RULES: EMULATED_GPU}


def parse_profiles(text: str) -> list[str]:
    """Profile names from a comma-separated list, in which "all" stands for every GPU."""
    names = list(dict.fromkeys(part.strip().lower() for part in text.split(",") if part.strip()))
    if "all" in names:
        names = [*PROFILES, *(name for name in names if name not in (*PROFILES, "all"))]
    if not names or any(name not in ANY_PROFILE for name in names):
        choices = ", ".join([*PROFILES, "all", CUDA_RULES])
        raise UserError(f"unknown GPU profile in {text!r}; choose from {choices}")
    return names


def native_precisions(capability: tuple[int, int]) -> list[str]:
    first_native = {"fp32": (0, 0), "fp16": (5, 3), "bf16": (8, 0), "tf32": (8, 0)}
    return [name for name, first in first_native.items() if capability >= first]


def cpu_precisions(flags: Iterable[str]) -> list[str]:
    """What a processor with these flags computes in hardware. F16C only converts."""
    needed = {
        "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
        "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    }
    return ["fp32", *(name for name, any_of in needed.items() if any_of & set(flags))]


def cpu_info(key: str) -> str | None:
    with contextlib.suppress(OSError):
        if line := re.search(rf"^(?:{key})\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return line[1]
    return None


def native_on_the_cpu() -> list[str] | None:
    flags = cpu_info("flags|Features")
    return None if flags is None else cpu_precisions(flags.split())


def holds_kernels(arch_flags: Iterable[str], capability: tuple[int, int]) -> bool:
    """Whether a build for these architectures ("sm_86", "compute_90") runs on the GPU."""
    for flag in arch_flags:
        parts = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", flag)
        if parts is None:
            continue
        built_for = (int(parts[2]), int(parts[3]))
        if parts[4] == "a":  # architecture-specific code runs on that one architecture
            runs = built_for == capability
        elif parts[1] == "compute" and not parts[4]:  # the driver compiles PTX for any later GPU
            runs = built_for <= capability
        else:
            runs = built_for[0] == capability[0] and built_for <= capability
        if runs:
            return True
    return False
