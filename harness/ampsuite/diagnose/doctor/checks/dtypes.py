"""Trained parameters in 16 bits, which a scaler or an optimizer's epsilon cannot work with."""

import torch

from ampsuite.causes.numbers import FP16_SMALLEST
from ampsuite.compat import tensors
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import Optimizer, StepAttempt


class Dtypes(Check):
    def on_unscale_begins(self, optimizer: Optimizer) -> None:
        if optimizer.steps < 4 or optimizer.steps % 8 == 0:
            self._check_dtypes(optimizer)

    def _check_dtypes(self, optimizer: Optimizer) -> None:
        trained = [slot.param for slot in optimizer.slots if slot.mark is not None]
        dtypes = {param.dtype for param in trained}
        for dtype, cause, why in (
            (torch.float16, "fp16-params", "unscaled gradients would underflow in it"),
            (torch.bfloat16, "bf16-with-scaler", "CUDA's unscale kernel refuses it"),
        ):
            if dtype in dtypes:
                narrow = [param for param in trained if param.dtype is dtype]
                self.run.report(
                    cause,
                    self.run.cast_at(narrow, optimizer),
                    f"{len(narrow)} of {optimizer.name}'s {len(trained)} trained parameters, first "
                    f"{self.run.name_of(narrow[0])}, are {tensors.dtype_name(dtype)}. A scaler "
                    f"cannot work with that dtype: {why}.",
                )

    def on_scaler_refused(self, method: str, step: StepAttempt, error: Exception) -> None:
        dtypes = {param.dtype for param in step.optimizer.params}
        if dtypes & set(tensors.SIXTEEN_BIT) and ("FP16" in str(error) or "BFloat16" in str(error)):
            if not self.run.has_found("fp16-params", "bf16-with-scaler"):
                self._check_dtypes(step.optimizer)
            self.run.explain(error)

    def on_fp16_update_failed(self, step: StepAttempt, halves: list[torch.Tensor]) -> None:
        optimizer = step.optimizer
        epsilon = min((group.get("eps") or 1 for group in optimizer.groups), default=1)
        self.run.report(
            "fp16-params",
            self.run.cast_at(halves, optimizer),
            f"{len(halves)} trained parameters are fp16, and {optimizer.name}'s step made them "
            "non-finite from a finite loss.",
            step=step.number,
        )
        if epsilon < FP16_SMALLEST:
            self.run.report(
                "underflow",
                optimizer.made_at or step.site,
                f"{optimizer.name}'s epsilon of {epsilon:g} is 0 in fp16, the dtype of "
                f"{len(halves)} parameters and their state, so the step divided by zero.",
                step=step.number,
            )
