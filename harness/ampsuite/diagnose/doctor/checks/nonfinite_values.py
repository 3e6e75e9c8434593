"""Losses, outputs and running statistics that are not finite."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from ampsuite.compat import tensors
from ampsuite.diagnose.doctor.checks.nonfinite_origin import SCALING_OVERFLOW, Origin, OriginSearch
from ampsuite.diagnose.doctor.observe.events import Backward, Forward, StepAttempt
from ampsuite.diagnose.doctor.observe.forward import EXITS
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op, final_outputs
from ampsuite.diagnose.doctor.observe.overhead import Sampler
from ampsuite.diagnose.doctor.observe.run import Check, PendingFinding, WatchedRun
from ampsuite.diagnose.sites import Site

_MOST_SEARCHES = 6

_OF_SIXTEEN_BITS = ("forward-overflow", "underflow", "mask-overflow")
_OPS_PER_CHECK = 64
_FULL_CHECKS = 4
_MOST_ENDS = 16


class NonFiniteLoss(Check):
    """Traces a non-finite loss, and tells a batch that was dropped from one that did harm."""

    OPS = frozenset({"isfinite", "isnan", "isinf", "item", "float"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._losses: dict[int, torch.Tensor] = {}  # a scaled loss's id -> the loss
        self._passes = 0
        self._bad = 0
        self._origin: Origin | None = None
        self._searches = 0
        self._last_bad: Backward | None = None
        self._exact: tuple[str, Site] | None = None
        self._poisoned: PendingFinding | None = None
        self._examined_at = -1  # the clock of the forward pass that was last found bad
        self._dropped = self._dropped_in_a_row = 0
        self._buffers: list[torch.Tensor] = []
        self._restored = False

    def on_loss_scaled(self, loss: torch.Tensor, scaled: torch.Tensor) -> None:
        if len(self._losses) > 16:
            self._losses.clear()
        self._losses[id(scaled)] = loss

    def on_backward_begins(self, backward: Backward) -> None:
        run = self.run
        self._check_dropped_after_backward()
        scaled, self._losses = self._losses, {}
        # The scaled loss may itself overflow fp16, which the scaler handles by skipping.
        losses = list(scaled.values()) if backward.scale and scaled else backward.roots
        for loss in losses:
            if tensors.measurable(loss) and loss.numel() == 1:
                judge = functools.partial(self._judge, loss, run.op_log.lineage(), backward)
                run.readback.read(loss.detach().reshape(()), judge)

    def _judge(
        self, loss: torch.Tensor, lineage: Lineage, backward: Backward, value: float
    ) -> None:
        run = self.run
        backward.loss = value
        if math.isfinite(value):
            self._passes, self._dropped_in_a_row = self._passes + 1, 0
            self._check_restored()
            if value == 0:
                run.events.on_zero_loss(loss, lineage)
            return
        # A scaler would have skipped this step; without one, it has reached the weights by now.
        origin = self._trace(loss, lineage, weights_moved=run.readback.late and not backward.scale)
        if origin is SCALING_OVERFLOW:
            return
        self._bad, self._last_bad = self._bad + 1, backward
        if origin is not None:
            self._report(origin, backward.step, backward.traced)

    def _check_dropped_after_backward(self) -> None:
        """The script may have seen the bad gradients, and cleared them with no step."""
        run, bad, self._last_bad = self.run, self._last_bad, None
        slots = run.ledger.slots.values()
        if bad is None or run.last_step_at > bad.serial or not slots:
            return
        if not any(slot.history.fresh for slot in slots):
            self._bad -= 1
            self._dropped += 1
            self._dropped_in_a_row += 1

    def _trace(
        self, loss: torch.Tensor, lineage: Lineage, weights_moved: bool = False
    ) -> Origin | None:
        run = self.run
        if self._searches < _MOST_SEARCHES or self._bad % 256 == 0:
            self._origin = OriginSearch(run, lineage, weights_moved).origin_of(loss)
            if self._origin is None and not weights_moved:
                self._origin = self._bad_weights()
            self._searches += self._origin is not SCALING_OVERFLOW
            run.suspect("loss")
        return self._origin

    def _bad_weights(self) -> Origin | None:
        run = self.run
        for model in run.models():
            for param in filter(tensors.nonfinite, model.parameters()):
                evidence = f"{run.name_of(param)} held {tensors.describe(param)}."
                return Origin("nonfinite-weights", run.forwards[-1].site, evidence)
        return None

    def _report(self, origin: Origin, step: int, traced: bool) -> None:
        run = self.run
        cause, site, evidence, remedy, is_placed = origin
        if cause == "nonfinite-weights":
            loaded = run.weights_loaded
            if run.seen.steps_applied and not (loaded and loaded.step >= step):
                run.events.on_weights_nonfinite(evidence)
            if loaded and (loaded.step >= step or not run.seen.steps_applied):
                site = loaded.site
                evidence += " The weights came that way from this load."
            elif not (remedy or run.seen.steps_applied):
                remedy = "Initialize that parameter with finite values."
        is_exact = traced and is_placed
        if is_exact and cause != "nonfinite-weights":
            self._exact = self._exact or (cause, site)
        run.report(
            cause,
            site,
            evidence,
            remedy=remedy,
            step=step,
            # A finding on a whole module gives way to one on its op, if the fault comes again.
            holds=lambda: self._is_harmful() and (is_exact or self._exact in (None, (cause, site))),
        )
        self._restored = False
        if cause != "nonfinite-weights":
            self._check_statistics(origin, step)

    def on_op(self, op: Op) -> None:
        """A script that tests its loss may drop the batch before any backward pass."""
        loss = op.args[0]
        if not (tensors.measurable(loss) and loss.requires_grad and loss.dim() == 0):
            return
        run = self.run
        moment = run.forwards[-1].serial if run.forwards else 0
        went_backward = bool(run.backwards) and run.backwards[-1].serial > moment
        is_known = isinstance(op.output, float)  # the script has waited for the GPU itself
        if went_backward or (is_known and math.isfinite(op.output)):
            return
        judge = functools.partial(self._judge_tested, loss, run.op_log.lineage(), moment, run.step)
        if is_known:
            judge(op.output)
        else:
            run.readback.read(loss.detach(), judge)

    def _judge_tested(
        self, loss: torch.Tensor, lineage: Lineage, moment: int, step: int, value: float
    ) -> None:
        run = self.run
        if math.isfinite(value) or moment == self._examined_at:
            return
        self._examined_at = moment
        self._dropped += 1
        self._dropped_in_a_row += 1
        origin = self._trace(
            loss, lineage, weights_moved=run.readback.late and run.step > step and not run.scalers
        )
        if origin is not None and origin is not SCALING_OVERFLOW:
            self._report(origin, step, run.tracing)

    def on_error(self, error: Exception, op: Op | None) -> None:
        """NaN can raise before there is a loss: in a distribution, BCE or the script's check."""
        run = self.run
        if not run.is_unexplained(error):
            return
        outputs = tensors.tensors_in([each.output for each in list(run.op_log.ops)[:-33:-1]])
        bad = next(
            (each for each in outputs if each.requires_grad and tensors.is_poison(each)), None
        )
        origin = None if bad is None else self._trace(bad, run.op_log.lineage())
        if origin is not None and origin is not SCALING_OVERFLOW:
            run.explain(error)
            self._bad += 1
            self._report(origin, run.step, run.tracing)

    def _is_harmful(self) -> bool:
        """A script that drops a rare bad batch is doing the right thing."""
        if self._bad:
            return not self._restored
        gave_up = self.run.ended_badly and not self.run.explained_errors
        ends_the_run = self._dropped_in_a_row >= (1 if gave_up else 5)
        return ends_the_run or self._dropped > self._passes

    def _statistics(self) -> Iterator[torch.Tensor]:
        return filter(tensors.nonfinite, self.run.running_statistics())

    def _check_statistics(self, origin: Origin, step: int) -> None:
        if self._searches >= _MOST_SEARCHES and self._poisoned is None:
            return
        self._buffers = list(self._statistics())
        if not self._buffers or self._poisoned is not None:
            return
        run = self.run
        self._poisoned = run.report(
            "norm-stats-poisoned",
            origin.site,
            f"{len(self._buffers)} running statistics, first {run.name_of(self._buffers[0])}, took "
            "in non-finite values. Skipping the step protects only the weights: training goes on "
            f"with batch statistics, and eval mode gives NaN. {origin.evidence}",
            step=step,
            holds=lambda: not self._restored,
        )

    def _check_restored(self) -> None:
        """Training has recovered. Has the script put the statistics right as well?"""
        if not self._buffers or self._poisoned is None:
            return
        self._buffers = []
        self._restored = not any(True for _ in self._statistics())
        if not self._restored:
            # Non-finite statistics matter more than the one bad batch, so they come first.
            first = min(each.order for each in self.run.pending.values() if _is_range(each))
            self._poisoned.order = first - 0.5

    def on_step_settled(self, step: StepAttempt) -> None:
        if not step.skipped and self._poisoned is not None and self._buffers:
            self._check_restored()

    def on_finish(self) -> None:
        run = self.run
        run.readback.eager = True
        self._check_dropped_after_backward()
        if self._poisoned is not None and run.models():
            self._restored = not any(True for _ in self._statistics())
        elif not self._bad and (buffer := next(self._statistics(), None)) is not None:
            evidence = f"{run.name_of(buffer)} holds {tensors.describe(buffer)}, so eval gives NaN."
            site = run.weights_loaded.site if run.weights_loaded else run.forwards[-1].site
            run.report(
                "nonfinite-weights" if run.weights_loaded else "norm-stats-poisoned", site, evidence
            )
        if self._dropped and not self._bad and self._origin is not None:
            run.note(
                f"The script dropped {self._dropped} batches with a non-finite loss. The last "
                f"that was traced: {self._origin.cause} at {self._origin.site}."
            )
        if self._bad and not run.pending:
            run.seen.nonfinite_results += self._bad


def _is_range(pending: PendingFinding) -> bool:
    causes = ("nonfinite-input", "forward-overflow", "norm-stats-poisoned", "mask-overflow")
    return pending.finding.cause in causes


class NonFiniteOutputs(Check):
    """Checks the results of each pass that no backward follows: validation and inference."""

    OPS = frozenset({"rsqrt", "div", "rdiv", "reciprocal"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._seen = 0  # how many of the op log's ops have been checked or skipped
        self._forward: Forward | None = None
        self._checks = self._bad = 0
        self._divisions = Sampler()

    def _trains(self, forward: Forward | None) -> bool:
        return forward is not None and forward.with_grad and bool(self.run.optimizers)

    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None:
        is_transform = torch.utils.data.get_worker_info() is not None
        if self._forward is not None and not self._trains(self._forward) and not is_transform:
            # A teacher's output goes on into a loss, which is judged there.
            self._check(only_read=self._trains(forward))
        self._forward, self._seen = forward, self.run.op_log.added

    def on_backward_begins(self, backward: Backward) -> None:
        self._forward = None

    def on_error(self, error: Exception, op: Op | None) -> None:
        if self.run.is_unexplained(error) and self._is_inferring():
            self.run.readback.eager = True
            self._check(error=error)

    def on_finish(self) -> None:
        self.run.readback.eager = True
        if self._is_inferring():
            self._check()

    def _is_inferring(self) -> bool:
        if self._forward is None:
            return not self.run.seen.backward_passes
        module = self._forward.module()
        return not self._trains(self._forward) or (module is not None and not module.training)

    def _unseen_ops(self, most: int | None) -> list[Op]:
        op_log = self.run.op_log
        count, self._seen = op_log.added - self._seen, op_log.added
        latest = itertools.islice(reversed(op_log.ops), min(count, most or count))
        # The code between modules is not recorded with them, and may repair an inner one's output.
        return [
            op
            for op in latest
            if op.function is not None or op.forward is None or op.module is op.forward.module()
        ][::-1]

    def _check(self, only_read: bool = False, error: Exception | None = None) -> None:
        """Reads the latest pass's results. `only_read` takes just those that left torch."""
        run = self.run
        is_full = self._checks < _FULL_CHECKS or run.readback.eager
        ops = self._unseen_ops(None if is_full else _OPS_PER_CHECK)
        ends = [each for op in ops if op.name in EXITS for each in op.operands]
        ends += () if only_read else final_outputs(ops)
        ends = [end for end in ends if tensors.measurable(tensors.as_real(end))][-_MOST_ENDS:]
        if ends:
            self._checks += 1
            peaks = [
                tensors.as_real(end).detach().amax().to(ends[0].device, torch.float32)
                for end in ends
            ]
            judge = functools.partial(self._judge, ends, run.op_log.lineage(), error)
            run.readback.read(torch.stack(peaks), judge)

    def _judge(
        self,
        ends: list[torch.Tensor],
        lineage: Lineage,
        error: Exception | None,
        peaks: list[float],
    ) -> None:
        bad = [end for end, peak in zip(ends, peaks, strict=True) if not math.isfinite(peak)]
        self._bad += bool(bad)
        if self._bad > _MOST_SEARCHES and error is None:
            return
        search = OriginSearch(self.run, lineage, weights_moved=False)
        for end in reversed(bad):
            origin = search.origin_of(end)
            if origin is None or origin is SCALING_OVERFLOW:
                self.run.seen.nonfinite_results += origin is None and bool(lineage.forward_of(end))
                continue
            # Code may use inf and NaN as placeholders, but a model does not return them.
            from_model = (
                any(op.forward for op in lineage.ancestors([end]))
                and tensors.as_real(end).isnan().any()
            )
            if origin.cause in (*_OF_SIXTEEN_BITS, "nonfinite-weights") or from_model:
                self._report(origin, error)
                return

    def _report(self, origin: Origin, error: Exception | None) -> None:
        run = self.run
        if run.seen.backward_passes and run.has_found(*_OF_SIXTEEN_BITS, "norm-stats-poisoned"):
            return  # training has shown it already

        def holds() -> bool:
            """A rare bad batch is the data's doing, and the script may leave it out."""
            is_rare = 2 * self._bad <= self._checks and not run.ended_badly
            return origin.cause != "nonfinite-input" or not is_rare

        situation = "inference" * (origin.cause == "forward-overflow")
        run.report(*origin[:3], situation, origin.remedy, holds=holds, explains=error)

    def on_op(self, op: Op) -> None:
        """Dividing by an overflow gives 0, so a norm layer returns finite values that are wrong."""
        key = (op.site, id(op.module))
        divisor = op.args[1 if op.name == "div" and len(op.args) > 1 else 0]
        if not tensors.measurable(divisor) or (self.run.seen.backward_passes and not op.forward):
            return
        if self._divisions.is_due(key, self.run.step, divisor.numel()):
            judge = functools.partial(self._judge_division, op, divisor, self.run.op_log.lineage())
            self.run.readback.read(divisor.detach().amax(), judge)

    def _judge_division(self, op: Op, divisor: torch.Tensor, lineage: Lineage, peak: float) -> None:
        if peak != math.inf or tensors.nonfinite(op.output):
            return
        search = OriginSearch(self.run, lineage, weights_moved=False)
        origin = search.origin_of(divisor)
        # In a sigmoid written by hand, `exp` overflows and 0 is the right answer.
        by_exp = any(each.name == "exp" for each in lineage.ancestors([divisor]) if _is_inf(each))
        if origin and origin.cause == "forward-overflow" and not by_exp:
            hidden = f"{search.name_of(op)} at {op.site} divides by that, and silently gives 0."
            self.run.report(
                origin.cause, origin.site, f"{origin.evidence} {hidden}", remedy=origin.remedy
            )


def _is_inf(op: Op) -> bool:
    return any(map(tensors.is_poison, tensors.tensors_in(op.output)))
