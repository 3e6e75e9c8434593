"""Gradients that are not finite although the loss is, and the falling scale that follows."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ampsuite.causes.numbers import has_collapsed
from ampsuite.compat import tensors, watchpoints
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.checks.nonfinite_origin import SCALING_OVERFLOW, Origin, OriginSearch
from ampsuite.diagnose.doctor.observe.events import (
    Backward,
    Optimizer,
    Scale,
    StepAttempt,
    WatchedScaler,
)
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op, may_have_singular_gradient
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.sites import Site

_MOST_SEARCHES = 24
_SAMPLE_VALUES = 2**17

_NOT_A_CAUSE = ("scale-collapse", "scheduler-on-skipped-step")


class NonFiniteGradients(Check):
    """Replays ops to find the one whose gradient is not finite at any scale."""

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
            lineage, roots = run.op_log.lineage(), run.backwards[-1].roots if run.backwards else ()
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
            self._search(step, backward, self.run.op_log.lineage(), backward.roots)

    def _search(
        self, step: StepAttempt, backward: Backward, lineage: Lineage, roots: Sequence[torch.Tensor]
    ) -> bool:
        """Looks for an op that is singular on the very values it had, whatever the scale."""
        run = self.run
        self._searches += 1
        if self._searches > _MOST_SEARCHES and self._searches % 64:
            return False
        search = OriginSearch(run, lineage, weights_moved=run.readback.late)
        graph = set(tensors.nodes_behind(roots))
        ops = [op for op in search.lineage.ops if getattr(op.output, "grad_fn", None) in graph]
        for judge in (_singular, _hidden_poison):
            for op in reversed(ops):
                if origin := judge(search, op):
                    evidence = f"The loss was {backward.loss:.4g}, but {origin.evidence}"
                    run.report(
                        origin.cause, origin.site, evidence, remedy=origin.remedy, step=step.number
                    )
                    return True
        return False

    def on_weights_nonfinite(self, evidence: str) -> None:
        """Finite weights went into a step, and non-finite ones came out."""
        run, step = self.run, self._last_applied
        if step is None or any(f.cause != "scheduler-on-skipped-step" for f in run.findings()):
            return
        halves = [param for param in step.optimizer.params if param.dtype is torch.float16]
        if halves:
            run.events.on_fp16_update_failed(step, halves)
        elif step.scaler is None and (backward := _finite_pass(step)):
            evidence = f"The loss was finite, and after the step {evidence}"
            run.report("nonfinite-gradient", backward.site, evidence, step=step.number)


def _singular(search: OriginSearch, op: Op) -> Origin | None:
    """The origin, if this op's own gradient is not finite on the values that it had."""
    if not may_have_singular_gradient(op):
        return None
    if not replay.has_nonfinite_gradient(search.lineage, op, wide=False):
        return None
    what = f"the gradient of {search.name_of(op)} is not finite"
    if not replay.has_nonfinite_gradient(search.lineage, op, wide=True):
        lost = search.underflow_before(op)
        return lost and Origin("underflow", lost[0], f"{what}, and in fp32 it is. {lost[1]}")
    if any(map(tensors.nonfinite, op.inputs)):
        return _hidden_poison(search, op)
    operand = op.inputs[-1].detach()
    if zeros := int((operand == 0).sum()):
        where = f"{zeros} of its {operand.numel()} inputs are exactly 0"
    else:
        where = f"its inputs run from {float(operand.min()):.4g} to {float(operand.max()):.4g}"
    return Origin("nonfinite-gradient", op.site, f"{what} at any scale: {where}.")


def _hidden_poison(search: OriginSearch, op: Op) -> Origin | None:
    """NaN that a mask keeps out of the loss still reaches the gradient: 0 times NaN is NaN."""
    if not tensors.is_poison(op.output):
        return None
    if not replay.has_nonfinite_gradient(search.lineage, op, wide=False):
        return None
    origin = search.origin_of(op.output)
    if origin is None or origin is SCALING_OVERFLOW:
        return None
    if origin.cause == "infeasible-target":
        origin = origin._replace(cause="nonfinite-gradient", remedy="")
    leak = f"masking after {search.name_of(op)} at {op.site} is too late for its gradient."
    return origin._replace(evidence=f"{leak} {origin.evidence}")


def _finite_pass(step: StepAttempt) -> Backward | None:
    """The step's last backward pass, if its loss is known to have been finite."""
    passes = [each.last for each in step.histories if each.fresh and each.last]
    last = max(passes, key=lambda each: each.serial, default=None)
    return last if last and last.loss is not None and math.isfinite(last.loss) else None


class BadNode(NamedTuple):
    """The first autograd node of a pass to return a non-finite gradient."""

    name: str
    site: Site | None
    largest_input: float
    at_any_scale: bool


class ScaleCollapse(Check):
    """A scale that keeps falling, and the node of the backward pass that makes it fall."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._streaks: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._streak = 0  # steps skipped in a row
        self._began = 0
        self._began_at: float | None = None
        self._scale = 1.0
        self._first_bad: BadNode | None = None

    def on_step_settled(self, step: StepAttempt) -> None:
        if step.scale is None:
            return
        streak = self._streaks.get(step.optimizer, 0) + 1 if step.skipped else 0
        self._streaks[step.optimizer] = streak
        self._streak = max(self._streaks.values())
        if self._streak == 1:
            self._began, self._began_at = step.number, step.scale.value

    def on_backward_begins(self, backward: Backward) -> None:
        """After several skips in a row, looks at what every node of the graph returns."""
        self._first_bad = None
        if not 4 <= self._streak <= 40 or backward.scale is None or not self.run.budget.suspicious:
            return
        if not math.isfinite(backward.loss or 0) or self._has_known_cause():
            return
        made_at = {getattr(op.output, "grad_fn", None): op.site for op in self.run.op_log.ops}
        for node in tensors.nodes_behind(backward.roots):
            if not hasattr(node, "variable"):
                custom = watchpoints.custom_function(node)
                site = sites.of_function(custom.backward) if custom else made_at.get(node)
                self.run.hook_node(node, self._check_node, node.name(), site)

    def _check_node(self, name: str, site: Site | None, outputs: Any, inputs: Any) -> None:
        bad = [] if self._first_bad else list(filter(tensors.nonfinite, outputs))
        if bad:
            size = max(map(tensors.largest, filter(tensors.measurable, inputs)), default=0.0)
            # An overflow makes inf, and needs large inputs to do so.
            singular = size < 1 or not any(tensors.as_real(each).isinf().any() for each in bad)
            inherited = any(map(tensors.nonfinite, inputs))
            self._first_bad = BadNode(name, site, size, singular and not inherited)

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        node = self._first_bad
        if node is not None and node.at_any_scale:
            self.run.report(
                "nonfinite-gradient",
                node.site or backward.site,
                f"The loss is finite, but `{node.name}` turns gradients no larger than "
                f"{node.largest_input:.2g} into non-finite ones, however far the scale falls.",
                step=self._began,
                holds=lambda: self._streak >= 8 or self._has_collapsed(),
            )

    def _has_collapsed(self) -> bool:
        lowest = self.run.seen.lowest_scale
        has_ever = lowest is not None and has_collapsed(lowest, is_falling=False)
        return has_ever or has_collapsed(self._scale, is_falling=self._streak >= 5)

    def _has_known_cause(self) -> bool:
        recurring = (each for each in self.run.findings() if each.count >= 4)
        return any(each.cause not in _NOT_A_CAUSE for each in recurring)

    def on_scale_updated(self, scaler: WatchedScaler, old: Scale, new: Scale) -> None:
        if new.value is None or old.value is None:
            return
        self._scale = new.value
        if new.value >= old.value or scaler.last_update is None:
            return
        is_consequence = self._streak >= 5 and self._has_known_cause()
        if not (is_consequence or self._has_collapsed()):
            return
        evidence = f"The scale fell from {self._began_at or old.value:g} to {new.value:g}"
        if self._streak > 1:
            evidence += f" as {self._streak} steps in a row were skipped, from step {self._began}"
        pending = self.run.report(
            "scale-collapse",
            scaler.last_update,
            f"{evidence}.",
            remedy="Use bf16, without loss scaling. To stay in fp16, make the loss small enough "
            "for its gradients to fit, and never lower the scale yourself.",
            holds=lambda: is_consequence or self._has_collapsed(),
            latest=True,
        )
        if pending is not None and new.value > 1e-30:  # a cause that is found later still leads
            pending.order = self.run.tick()
