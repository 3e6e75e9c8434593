"""Trained parameters in 16 bits, which a scaler refuses and whose updates round away."""

import weakref
from dataclasses import dataclass, field

import torch

from ampsuite.causes.numbers import FP16_SMALLEST
from ampsuite.compat import frameworks, tensors
from ampsuite.diagnose.doctor.observe.events import Optimizer, StepAttempt
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun

_SAMPLE = 4096
_MOST_PARAMETERS = 64
_LONG_RUN = 50
_CHECKED_STEPS = (4, 8, 16, 32, _LONG_RUN, *(2**power for power in range(7, 24)))
_NEARLY_ALL = 0.97
_NOISE = 0.05  # of a typical gradient


class WeightDtypes(Check):
    """16-bit parameters under a scaler, and fp16 ones that a step makes non-finite."""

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


@dataclass
class InitialWeights:
    """A sample of an optimizer's 16-bit weights, before its first step."""

    params: list[torch.Tensor]
    heads: list[torch.Tensor]
    steps: int = 0
    rates: list[float] = field(default_factory=list)  # at the last step
    reach: float = 0.0  # the sum of the learning rates so far
    is_stuck: bool = False


class RoundedUpdates(Check):
    """16-bit weights that stay where they began, because their updates round away."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._starts: weakref.WeakKeyDictionary[Optimizer, InitialWeights] = (
            weakref.WeakKeyDictionary()
        )

    def on_step_begins(self, step: StepAttempt) -> None:
        if step.optimizer in self._starts:
            return
        narrow = [each for each in step.optimizer.params if each.dtype in tensors.SIXTEEN_BIT]
        narrow = [each for each in narrow if tensors.measurable(frameworks.local(each))]
        # An odd stride, so that weights and biases, which alternate, are both among them.
        params = narrow[:: len(narrow) // _MOST_PARAMETERS | 1]
        self._starts[step.optimizer] = InitialWeights(
            params, [_head(each).clone() for each in params]
        )

    def on_step_ends(self, step: StepAttempt) -> None:
        start = self._starts.get(step.optimizer)
        if start is None or not start.params or step.skipped:
            return
        given = (group.get("lr") for group in step.optimizer.groups)
        rates = [rate for rate in given if isinstance(rate, (int, float))]
        # A warm-up's first steps are meant to be tiny.
        is_warming_up = start.steps < _LONG_RUN - 1 and rates > start.rates
        start.steps, start.rates = start.steps + 1, rates
        start.reach += max(rates, default=1.0)
        if start.steps in _CHECKED_STEPS and not is_warming_up:
            self._check(step, start)

    def _check(self, step: StepAttempt, start: InitialWeights) -> None:
        kind = type(step.optimizer.ref())
        # Another library's optimizer may carry what was rounded off, until it amounts to a step.
        may_carry = not kind.__module__.startswith("torch.")
        idle = {id(p) for g in step.optimizer.groups if g.get("lr") == 0 for p in g["params"]}
        sample = [
            (param, old, _head(grad).abs())
            for param, old in zip(start.params, start.heads, strict=True)
            if param.dtype is old.dtype and id(param) not in idle
            if (grad := param.grad) is not None and tensors.measurable(frameworks.local(grad))
        ]
        if not sample:
            return
        device, steps = sample[0][1].device, start.steps
        typical = torch.stack([size.float().mean().to(device) for *_, size in sample]).median()
        counts = []
        for param, old, size in sample:
            # A bias before a norm layer gets only rounding noise, and rightly stays.
            wanted = size > _NOISE * typical.to(size.device)
            if may_carry:
                wanted &= old.abs() * torch.finfo(old.dtype).eps * 4 < start.reach
            unmoved = (_head(param) == old) & wanted
            counts.append(torch.stack([unmoved.sum(), wanted.sum()]).to(device))
        params = [param for param, *_ in sample]
        self.run.readback.read(
            torch.stack(counts), lambda rows: self._judge(step, steps, params, rows)
        )

    def _judge(
        self, step: StepAttempt, steps: int, params: list[torch.Tensor], rows: list[list[int]]
    ) -> None:
        run, optimizer, start = self.run, step.optimizer, self._starts[step.optimizer]
        share = sum(unmoved for unmoved, _ in rows) / max(sum(wanted for _, wanted in rows), 1)
        frozen = [
            param
            for param, (unmoved, wanted) in zip(params, rows, strict=True)
            if wanted >= 4 and unmoved >= _NEARLY_ALL * wanted
        ]
        start.is_stuck = share >= 0.9 or (steps >= _LONG_RUN and (share >= 0.5 or bool(frozen)))
        if not start.is_stuck:
            return
        dtype = (frozen or params)[0].dtype
        evidence = (
            f"The weights are {tensors.dtype_name(dtype)}. After {steps} steps of "
            f"{optimizer.name}, {share:.0%} of those sampled that have a gradient are exactly "
            "where they began."
        )
        if frozen and len(frozen) < len(params):
            evidence += (
                f" {len(frozen)} of {len(params)} tensors never moved, first "
                f"{run.name_of(frozen[0])}."
            )
        is_half = dtype is torch.float16
        run.report(
            "fp16-params" if is_half else "precision-loss",
            run.cast_at(frozen or params, optimizer),
            evidence,
            "" if is_half else "updates",
            holds=lambda: start.is_stuck,
            latest=True,
        )


def _head(tensor: torch.Tensor) -> torch.Tensor:
    return frameworks.local(tensor).detach().reshape(-1)[:_SAMPLE]
