"""Ops and cards that torch refuses, each confirmed by the state in which it happened."""

import re
from typing import Any

import torch

from ampsuite import gpus
from ampsuite.causes import CAUSES
from ampsuite.doctor import sites
from ampsuite.doctor.checks.base import Check
from ampsuite.doctor.observe.events import Forward
from ampsuite.doctor.observe.lineage import Op
from ampsuite.doctor.observe.modules import autocast_dtype
from ampsuite.doctor.observe.patching import family
from ampsuite.doctor.observe.run import headline
from ampsuite.doctor.observe.tensors import SIXTEEN_BIT, tensors_in


class Refusals(Check):
    OPS = frozenset({"binary_cross_entropy"})

    _card_checked: tuple[Any, ...] = ()

    def on_op(self, op: Op) -> None:
        if autocast_dtype() is not None and op.args[0].device.type == "cpu":
            note = (
                f"`binary_cross_entropy` at {op.site} runs under CPU autocast; CUDA's refuses it."
            )
            self.run.notes[note] = None

    def on_error(self, error: Exception) -> None:
        text = str(error)
        proofs = (each for each in CAUSES.values() if each.proven_by)
        if cause := next((each for each in proofs if re.search(each.proven_by, text)), None):
            evidence = f"{cause.summary} The error: {headline(error)}"
            self.run.report(cause.id, sites.of_error(error), evidence, explains=error)
        elif _names_two_dtypes(text):
            self._check_custom_function(error)
        elif "returned nan values" in text and self.run.scalers:
            self.run.notes[
                "Anomaly mode stops at the first overflow, which a scaler causes on purpose and "
                "would have skipped. Turn it off while a scaler is enabled."
            ] = None

    def _check_custom_function(self, error: Exception) -> None:
        """A clash of dtypes inside an `autograd.Function` that autocast fed."""
        frames = [*reversed(sites.every_frame()), *sites.of_traceback(error.__traceback__)]
        own = [site for site in frames if site.function in ("forward", "backward")]
        methods = [(kind.forward, kind.backward) for kind in family(torch.autograd.Function)]
        inside = [site for site in own if any(sites.lies_in(site, *pair) for pair in methods)]
        if not inside or not self.run.seen.precisions:
            return
        later = frames[frames.index(inside[-1]) :]
        site = next((each for each in later if sites.is_users(each.file)), sites.of_error(error))
        self.run.report(
            "custom-function-dtype",
            site,
            f"A custom function's `{site.function}` gets 16-bit tensors from autocast, and mixes "
            f"them with fp32 ones outside it. torch said: {headline(error)}",
            explains=error,
        )

    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None:
        if forward.autocast in self._card_checked:
            return
        self._card_checked += (forward.autocast,)
        tensor = next(module.parameters(), next(tensors_in(inputs), None))
        if tensor is not None and is_on_nvidia(tensor):
            self._check_card(forward, tensor.device)

    def _check_card(self, forward: Forward, device: torch.device) -> None:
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


def _names_two_dtypes(text: str) -> bool:
    is_narrow = any(dtype in text for dtype in ("Half", "BFloat16", "float16"))
    return is_narrow and "float" in text.lower().replace("bfloat", "")


def is_on_nvidia(tensor: torch.Tensor) -> bool:
    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_real and tensor.device.type == "cuda" and torch.version.hip is None
