"""Losses that are not finite, and the weights and running statistics that they leave behind."""

import functools
import math
from collections.abc import Iterator

import torch

from ampsuite.compat import tensors
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.checks.origin import ROUTINE, Origin, Tracing
from ampsuite.diagnose.doctor.observe.events import Backward, StepAttempt
from ampsuite.diagnose.doctor.observe.lineage import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import PendingFinding, WatchedRun, headline
from ampsuite.diagnose.sites import Site

_MOST_TRACINGS = 6


class NonFinite(Check):
    OPS = frozenset({"isfinite", "isnan", "isinf", "item", "float"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._losses: dict[int, torch.Tensor] = {}  # a scaled loss's id -> the loss
        self._passes = 0
        self._bad = 0
        self._origin: Origin | None = None
        self._tracings = 0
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
                judge = functools.partial(self._judge, loss, run.trail.lineage(), backward)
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
                run.tell.on_zero_loss(loss, lineage)
            return
        # A scaler would have skipped this step; without one, it has reached the weights by now.
        origin = self._trace(loss, lineage, weights_moved=run.readback.late and not backward.scale)
        if origin is ROUTINE:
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
        if self._tracings < _MOST_TRACINGS or self._bad % 256 == 0:
            self._origin = Tracing(run, lineage, weights_moved).origin_of(loss)
            if self._origin is None and not weights_moved:
                self._origin = self._bad_weights()
            self._tracings += self._origin is not ROUTINE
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
        cause, site, evidence, is_placed = origin
        if cause == "nonfinite-weights":
            loaded = run.weights_loaded
            if run.seen.steps_applied and not (loaded and loaded.step >= step):
                run.tell.on_weights_ruined(evidence)
            if loaded and (loaded.step >= step or not run.seen.steps_applied):
                site = loaded.site
                evidence += " The weights came that way from this load."
        is_exact = traced and is_placed
        if is_exact and cause != "nonfinite-weights":
            self._exact = self._exact or (cause, site)
        run.report(
            cause,
            site,
            evidence,
            step=step,
            # A verdict on a whole module gives way to one on its op, if the fault comes again.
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
        judge = functools.partial(self._judge_tested, loss, run.trail.lineage(), moment, run.step)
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
        if origin is not None and origin is not ROUTINE:
            self._report(origin, step, run.tracing)

    def on_error(self, error: Exception, op: Op | None) -> None:
        """NaN can raise before there is a loss: in a distribution, BCE or the script's check."""
        run = self.run
        if headline(error) in run.explained_errors or "out of memory" in str(error):
            return
        outputs = tensors.tensors_in([each.output for each in list(run.trail.ops)[:-33:-1]])
        bad = next(
            (each for each in outputs if each.requires_grad and tensors.is_poison(each)), None
        )
        origin = None if bad is None else self._trace(bad, run.trail.lineage())
        if origin is not None and origin is not ROUTINE:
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
        for model in self.run.models():
            for name, buffer in model.named_buffers():
                if "running_" in name and tensors.nonfinite(buffer):
                    yield buffer

    def _check_statistics(self, origin: Origin, step: int) -> None:
        if self._tracings >= _MOST_TRACINGS and self._poisoned is None:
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
            # Ruined statistics matter more than the one bad batch, so they are told first.
            first = min(each.order for each in self.run.sightings.values() if _is_range(each))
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
            run.notes[
                f"The script dropped {self._dropped} batches with a non-finite loss. The last "
                f"that was traced: {self._origin.cause} at {self._origin.site}."
            ] = None
        if self._bad and not run.sightings:
            run.seen.nonfinite_results += self._bad


def _is_range(sighting: PendingFinding) -> bool:
    causes = ("nonfinite-input", "forward-overflow", "norm-stats-poisoned", "mask-overflow")
    return sighting.finding.cause in causes
