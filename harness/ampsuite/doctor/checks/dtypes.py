"""Parameters in 16 bits, and updates too small for them."""

import weakref
from collections import Counter

import torch

from ampsuite.causes.numbers import FP16_SMALLEST
from ampsuite.doctor.checks.base import Check
from ampsuite.doctor.observe import tensors
from ampsuite.doctor.observe.events import Optimizer, StepAttempt
from ampsuite.doctor.observe.run import WatchedRun
from ampsuite.doctor.sites import Site

_PROBED_STEPS = range(2, 6)
_SAMPLE = 4096
_NEARLY_ALL = 0.97


class Dtypes(Check):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._before: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self._lost: weakref.WeakKeyDictionary[Optimizer, list[float]] = weakref.WeakKeyDictionary()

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
                    self._cast_at(narrow, optimizer),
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

    def _cast_at(self, params: list[torch.Tensor], optimizer: Optimizer) -> Site:
        known = filter(None, (self.run.provenance.get(id(param)) for param in params))
        places = Counter(each.cast_at or next(iter(each.born), None) for each in known)
        site = places.most_common(1)[0][0] if places else None
        return site or optimizer.made_at or self.run.backwards[-1].site

    def on_step_begins(self, step: StepAttempt) -> None:
        self._before = []
        if step.scaler is not None or step.closure or step.optimizer.steps not in _PROBED_STEPS:
            return
        for slot in step.optimizer.slots:
            param = slot.param
            is_narrow = param.dtype in tensors.SIXTEEN_BIT and param.is_contiguous()
            if (
                is_narrow
                and param.dim() > 1
                and slot.history.fresh
                and tensors.measurable(param.grad)
            ):
                wanted = param.grad.detach().flatten()[:_SAMPLE] != 0
                self._before.append((param, _head(param).clone(), wanted))
        del self._before[16:]

    def on_step_ends(self, step: StepAttempt) -> None:
        before, self._before = self._before, []
        learning = all(
            isinstance(g.get("lr"), torch.Tensor) or g.get("lr") for g in step.optimizer.groups
        )
        if not before or not learning:
            return
        device = before[0][0].device
        counts = [
            torch.stack([((_head(param) == old) & wanted).sum(), wanted.sum()]).to(device)
            for param, old, wanted in before
        ]
        params = [param for param, _, _ in before]
        self.run.readback.read(
            torch.stack(counts).sum(0), lambda both: self._judge(step, params, *both)
        )

    def _judge(
        self, step: StepAttempt, params: list[torch.Tensor], unmoved: int, wanted: int
    ) -> None:
        optimizer = step.optimizer
        shares = self._lost.setdefault(optimizer, [])
        shares.append(unmoved / wanted if wanted else 0.0)
        is_half = params[0].dtype is torch.float16
        if len(shares) < 3 or min(shares) < (0.9 if is_half else _NEARLY_ALL):
            return
        rates = [group["lr"] for group in optimizer.groups]
        self.run.report(
            "fp16-params" if is_half else "underflow",
            self._cast_at(params, optimizer),
            f"The weights are {tensors.dtype_name(params[0].dtype)}, and {min(shares):.0%} of the "
            f"updates that {optimizer.name} made were rounded away, {len(shares)} steps running.",
            # A warm-up's first steps are meant to be tiny.
            holds=lambda: not optimizer.groups or [g["lr"] for g in optimizer.groups] <= rates,
        )

    def on_fp16_update_failed(self, step: StepAttempt, halves: list[torch.Tensor]) -> None:
        optimizer = step.optimizer
        epsilon = min((group.get("eps") or 1 for group in optimizer.groups), default=1)
        self.run.report(
            "fp16-params",
            self._cast_at(halves, optimizer),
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


def _head(param: torch.Tensor) -> torch.Tensor:
    return param.detach().view(-1)[:_SAMPLE]
