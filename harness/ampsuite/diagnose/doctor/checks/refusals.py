"""Ops that CUDA's autocast would refuse, and GPUs that lack a kernel or a dtype."""

from typing import Any

import torch

from ampsuite.common import gpus
from ampsuite.compat.tensors import SIXTEEN_BIT, autocast_dtype, tensors_in
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import Forward
from ampsuite.diagnose.doctor.observe.lineage import Op


class Refusals(Check):
    OPS = frozenset({"binary_cross_entropy"})

    _gpu_checked: tuple[Any, ...] = ()

    def on_op(self, op: Op) -> None:
        if autocast_dtype() is not None and op.args[0].device.type == "cpu":
            note = (
                f"`binary_cross_entropy` at {op.site} runs under CPU autocast; CUDA's refuses it."
            )
            self.run.notes[note] = None

    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None:
        if forward.autocast in self._gpu_checked:
            return
        self._gpu_checked += (forward.autocast,)
        tensor = next(module.parameters(), next(tensors_in(inputs), None))
        if tensor is not None and is_on_nvidia(tensor):
            self._check_gpu(forward, tensor.device)

    def _check_gpu(self, forward: Forward, device: torch.device) -> None:
        capability = torch.cuda.get_device_capability(device)
        card = f"{torch.cuda.get_device_name(device)} (capability {capability[0]}.{capability[1]})"
        built_for = torch.cuda.get_arch_list()
        if built_for and not gpus.holds_kernels(built_for, capability):
            evidence = (
                f"torch {torch.__version__} is built for {' '.join(built_for)}, not for {card}."
            )
            self.run.report("gpu-unsupported", forward.site, evidence)
        precision = SIXTEEN_BIT.get(forward.autocast or torch.float32)
        if precision and precision not in gpus.native_precisions(capability):
            evidence = (
                f"{card} has no native {precision}: it gets the rounding and none of the speed."
            )
            self.run.report("no-native-precision", forward.site, evidence)


def is_on_nvidia(tensor: torch.Tensor) -> bool:
    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_real and tensor.device.type == "cuda" and torch.version.hip is None
