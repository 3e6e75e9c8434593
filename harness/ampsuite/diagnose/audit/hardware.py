"""What the model runs on, and what that can do in 16 bits."""

import contextlib
import platform
import warnings
from dataclasses import dataclass

import torch

from ampsuite.common import gpus
from ampsuite.compat.api import autocast_state

_FIRST_TENSOR_CORES = {"fp16": (7, 0), "bf16": (8, 0)}


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # as torch.autocast takes it
    name: str
    native: list[str] | None  # None if it is not known
    capability: tuple[int, int] | None = None  # of an NVIDIA GPU

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    def computes_in(self, precision: str) -> bool | None:
        return None if self.native is None else precision in self.native

    def lacks(self, precision: str) -> bool:
        """Whether this is a CPU that would take many times as long as in fp32."""
        return not self.is_gpu and not self.computes_in(precision)

    def has_tensor_cores(self, precision: str) -> bool | None:
        return self.capability and self.capability >= _FIRST_TENSOR_CORES[precision]

    def autocasts_to(self, dtype: torch.dtype) -> bool:
        """Where it cannot, some releases raise, and others warn and turn autocast off."""
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.simplefilter("ignore")
            with torch.autocast(self.kind, dtype=dtype):
                return autocast_state(self.kind) == (True, dtype)
        return False


def device_info(device: torch.device) -> DeviceInfo:
    if device.type == "cuda" and torch.version.hip:  # whose numbers are not NVIDIA's
        return DeviceInfo("cuda", torch.cuda.get_device_name(device), None)
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        return DeviceInfo("cuda", name, gpus.native_precisions(capability), capability)
    name = gpus.cpu_info("model name") or platform.machine()
    return DeviceInfo("cpu", name, gpus.native_on_the_cpu())
