"""What a CUDA build can tell about CUDA with no GPU in the machine."""

import contextlib
import os
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ampsuite.compat.api import at_least, autocast_state, set_autocast_state


def arch_flags() -> list[str] | None:
    """The architectures in this wheel, or None in a build that has no CUDA."""
    if torch.version.cuda is None:
        return None
    return str(torch._C._cuda_getArchFlags() or "").split()


def cuda_autocast_ops() -> list[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def on_fake_cuda(function: Callable[..., Any], *tensors: torch.Tensor) -> torch.dtype:
    """Calls `function` under CUDA's fp16 autocast on valueless copies; gives the result's dtype."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    before = autocast_state("cuda")
    # torch.autocast would turn itself off on finding no GPU.
    set_autocast_state("cuda", True, torch.float16)
    try:
        with FakeTensorMode():
            fakes = [torch.empty(each.shape, dtype=each.dtype, device="cuda") for each in tensors]
            return function(*fakes).dtype
    finally:
        set_autocast_state("cuda", *before)


@contextlib.contextmanager
def answering_as(name: str, capability: tuple[int, int]) -> Iterator[None]:
    """Answers torch.cuda's questions about the GPU from a profile. No kernel can run inside."""
    properties = types.SimpleNamespace(name=name, major=capability[0], minor=capability[1])
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=lambda device=None: properties,
    ):
        yield


def startup_complaint() -> str | None:
    """What torch warns of when it first meets a GPU that it has no kernels for."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda._check_cubins()  # by major version only, so it takes sm_75 for a V100's
        torch.cuda._check_capability()
    return str(caught[0].message).strip().splitlines()[0] if caught else None


def has_native_bf16() -> bool:
    """From torch 2.3 the plain question also counts slow emulation as support."""
    try:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    except TypeError:
        return bool(torch.cuda.is_bf16_supported())


def nvidia_capability() -> tuple[int, int] | None:
    """None under ROCm, whose numbers are not NVIDIA's."""
    return None if torch.version.hip else torch.cuda.get_device_capability()


def kernel_switches() -> dict[str, bool]:
    """The settings that decide which kernels the GPU runs. With TF32, fp32 has 10 bits."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    has_tf32 = (nvidia_capability() or (0, 0)) >= (8, 0)
    has_tf32 &= os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    if at_least("2.9"):  # where reading the old switches raises once the new ones were set
        allowed = [each.fp32_precision == "tf32" for each in (matmul, cudnn.conv)]
    else:
        allowed = [matmul.allow_tf32, cudnn.allow_tf32]
    return {
        "tf32_matmul": has_tf32 and allowed[0],
        "tf32_convolution": has_tf32 and allowed[1],
        "cudnn_enabled": cudnn.enabled,
        "cudnn_benchmark": cudnn.benchmark,
        "cudnn_deterministic": cudnn.deterministic,
    }


def allocations_on_the_gpu() -> int:
    """How many tensors this process has ever put there."""
    return int(torch.cuda.memory_stats().get("allocation.all.allocated", 0))
