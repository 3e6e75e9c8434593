"""Gradients that are not finite although the loss is."""

import math
from collections.abc import Sequence

import torch

from ampsuite.compat import tensors, watchpoints
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.checks.origin import ROUTINE, Origin, Tracing
from ampsuite.diagnose.doctor.observe.events import Backward, StepAttempt
from ampsuite.diagnose.doctor.observe.evidence import may_have_singular_gradient
from ampsuite.diagnose.doctor.observe.lineage import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun

_MOST_SEARCHES = 24
_SAMPLE_VALUES = 2**17


class BackwardRange(Check):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._searches = 0
        self._last_applied: StepAttempt | None = None

    def on_step_begins(self, step: StepAttempt) -> None:
        """With no scaler to check them, a sample of the gradients is checked here."""
        if step.scaler is not None:
            return
        sample, room = [], _SAMPLE_VALUES
        for slot in step.optimizer.slots[:64]:
            grad = slot.param.grad
            if slot.history.fresh and tensors.measurable(grad) and grad.numel() <= room:
                sample.append(grad)
                room -= max(grad.numel(), _SAMPLE_VALUES // 16)
        if sample:
            run = self.run
            # Taken now: by the time that a GPU answers, the run has let go of them.
            lineage, roots = run.trail.lineage(), run.backwards[-1].roots if run.backwards else ()
            total = watchpoints.norms(sample).sum()
            run.readback.read(total, lambda norm: self._applied(norm, step, lineage, roots))

    def _applied(
        self, norm: float, step: StepAttempt, lineage: Lineage, roots: Sequence[torch.Tensor]
    ) -> None:
        backward = _finite_pass(step)
        if math.isfinite(norm) or backward is None or any(each.scale for each in step.histories):
            return
        if not self._search(step, backward, lineage, roots):
            self.run.report(
                "nonfinite-gradient",
                backward.site,
                f"The loss was {backward.loss:.4g}, but its gradients were not finite, and no "
                "scaler was there to skip the step.",
                step=step.number,
            )

    def on_step_settled(self, step: StepAttempt) -> None:
        if not step.skipped:
            self._last_applied = step
        if step.skipped and not self.run.readback.late and (backward := _finite_pass(step)):
            self._search(step, backward, self.run.trail.lineage(), backward.roots)

    def _search(
        self, step: StepAttempt, backward: Backward, lineage: Lineage, roots: Sequence[torch.Tensor]
    ) -> bool:
        """Looks for an op that is singular on the very values it had, whatever the scale."""
        run = self.run
        self._searches += 1
        if self._searches > _MOST_SEARCHES and self._searches % 64:
            return False
        tracing = Tracing(run, lineage, weights_moved=run.readback.late)
        graph = set(tensors.nodes_behind(roots))
        ops = [op for op in tracing.lineage.ops if getattr(op.output, "grad_fn", None) in graph]
        for judge in (_singular, _hidden_poison):
            for op in reversed(ops):
                if origin := judge(tracing, op):
                    evidence = f"The loss was {backward.loss:.4g}, but {origin.evidence}"
                    run.report(origin.cause, origin.site, evidence, step=step.number)
                    return True
        return False

    def on_weights_ruined(self, evidence: str) -> None:
        """Finite weights went into a step, and non-finite ones came out."""
        run, step = self.run, self._last_applied
        if step is None or any(f.cause != "scheduler-on-skipped-step" for f in run.findings()):
            return
        halves = [param for param in step.optimizer.params if param.dtype is torch.float16]
        if halves:
            run.tell.on_fp16_update_failed(step, halves)
        elif step.scaler is None and (backward := _finite_pass(step)):
            evidence = f"The loss was finite, and after the step {evidence}"
            run.report("nonfinite-gradient", backward.site, evidence, step=step.number)


def _singular(tracing: Tracing, op: Op) -> Origin | None:
    if not may_have_singular_gradient(op):
        return None
    if not replay.has_nonfinite_gradient(tracing.lineage, op, wide=False):
        return None
    what = f"the gradient of {tracing.told(op)} is not finite"
    if not replay.has_nonfinite_gradient(tracing.lineage, op, wide=True):
        lost = tracing.underflow_before(op)
        return lost and Origin("underflow", lost[0], f"{what}, and in fp32 it is. {lost[1]}")
    if any(map(tensors.nonfinite, op.inputs)):
        return _hidden_poison(tracing, op)
    operand = op.inputs[-1].detach()
    if zeros := int((operand == 0).sum()):
        where = f"{zeros} of its {operand.numel()} inputs are exactly 0"
    else:
        where = f"its inputs run from {float(operand.min()):.4g} to {float(operand.max()):.4g}"
    return Origin("nonfinite-gradient", op.site, f"{what} at any scale: {where}.")


def _hidden_poison(tracing: Tracing, op: Op) -> Origin | None:
    """NaN that a mask keeps out of the loss still reaches the gradient: 0 times NaN is NaN."""
    if not tensors.is_poison(op.output):
        return None
    if not replay.has_nonfinite_gradient(tracing.lineage, op, wide=False):
        return None
    origin = tracing.origin_of(op.output)
    if origin is None or origin is ROUTINE:
        return None
    cause = "nonfinite-gradient" if origin.cause == "infeasible-target" else origin.cause
    leak = f"masking after {tracing.told(op)} at {op.site} is too late for its gradient."
    return Origin(cause, origin.site, f"{leak} {origin.evidence}")


def _finite_pass(step: StepAttempt) -> Backward | None:
    """The step's last backward pass, if its loss is known to have been finite."""
    passes = [each.last for each in step.histories if each.fresh and each.last]
    last = max(passes, key=lambda each: each.serial, default=None)
    return last if last and last.loss is not None and math.isfinite(last.loss) else None
