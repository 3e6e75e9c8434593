"""Non-finite values that reach no loss: in validation, and in runs that only infer."""

import functools
import itertools
import math
from typing import Any

import torch

from ampsuite.compat import tensors
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.checks.origin import ROUTINE, Origin, Tracing
from ampsuite.diagnose.doctor.observe.events import Backward, Forward
from ampsuite.diagnose.doctor.observe.evidence import loose_ends
from ampsuite.diagnose.doctor.observe.lineage import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun, headline
from ampsuite.diagnose.doctor.observe.tracer import EXITS

_OF_SIXTEEN_BITS = ("forward-overflow", "underflow", "mask-overflow")
_OPS_A_LOOK = 64
_FULL_LOOKS = 4
_MOST_ENDS = 16
_MOST_TRACINGS = 6
_LOOKS_A_DIVISION = 2


class Inference(Check):
    """Looks at what is left over of each pass that no backward pass follows."""

    OPS = frozenset({"rsqrt", "div", "rdiv", "reciprocal"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._seen = 0  # how many of the trail's ops have been looked at, or passed over
        self._forward: Forward | None = None
        self._looks = self._bad = 0
        self._divisions: dict[tuple[object, int], int] = {}

    def _trains(self, forward: Forward | None) -> bool:
        return forward is not None and forward.with_grad and bool(self.run.optimizers)

    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None:
        is_transform = torch.utils.data.get_worker_info() is not None
        if self._forward is not None and not self._trains(self._forward) and not is_transform:
            # A teacher's output goes on into a loss, which is judged there.
            self._look(only_read=self._trains(forward))
        self._forward, self._seen = forward, self.run.trail.added

    def on_backward_begins(self, backward: Backward) -> None:
        self._forward = None

    def on_error(self, error: Exception, op: Op | None) -> None:
        is_open = headline(error) not in self.run.explained_errors
        if is_open and "out of memory" not in str(error) and self._is_inferring():
            self.run.readback.eager = True
            self._look(error=error)

    def on_finish(self) -> None:
        self.run.readback.eager = True
        if self._is_inferring():
            self._look()

    def _is_inferring(self) -> bool:
        if self._forward is None:
            return not self.run.seen.backward_passes
        module = self._forward.module()
        return not self._trains(self._forward) or (module is not None and not module.training)

    def _unseen_ops(self, most: int | None) -> list[Op]:
        trail = self.run.trail
        count, self._seen = trail.added - self._seen, trail.added
        latest = itertools.islice(reversed(trail.ops), min(count, most or count))
        # The code between modules is not recorded with them, and may mend an inner one's output.
        return [
            op
            for op in latest
            if op.function is not None or op.forward is None or op.module is op.forward.module()
        ][::-1]

    def _look(self, only_read: bool = False, error: Exception | None = None) -> None:
        run = self.run
        is_full = self._looks < _FULL_LOOKS or run.readback.eager
        ops = self._unseen_ops(None if is_full else _OPS_A_LOOK)
        ends = [each for op in ops if op.name in EXITS for each in op.operands]
        ends += () if only_read else loose_ends(ops)
        ends = list(filter(tensors.measurable, ends))[-_MOST_ENDS:]
        if ends:
            self._looks += 1
            peaks = [each.detach().amax().to(ends[0].device, torch.float32) for each in ends]
            judge = functools.partial(self._judge, ends, run.trail.lineage(), error)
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
        if self._bad > _MOST_TRACINGS and error is None:
            return
        tracing = Tracing(self.run, lineage, weights_moved=False)
        for end in reversed(bad):
            origin = tracing.origin_of(end)
            if origin is None or origin is ROUTINE:
                self.run.seen.nonfinite_results += origin is None and bool(lineage.forward_of(end))
                continue
            # Code may use inf and NaN as placeholders, but a model does not return them.
            from_model = any(op.forward for op in lineage.ancestors([end])) and end.isnan().any()
            if origin.cause in (*_OF_SIXTEEN_BITS, "nonfinite-weights") or from_model:
                self._report(origin, error)
                return

    def _report(self, origin: Origin, error: Exception | None) -> None:
        run = self.run
        if run.seen.backward_passes and run.has_found(*_OF_SIXTEEN_BITS, "norm-stats-poisoned"):
            return  # training has shown it already

        def holds() -> bool:
            """A rare bad batch is the data's doing, and the script may leave it out."""
            is_rare = 2 * self._bad <= self._looks and not run.ended_badly
            return origin.cause != "nonfinite-input" or not is_rare

        situation = "inference" * (origin.cause == "forward-overflow")
        run.report(*origin[:3], situation, holds=holds, explains=error)

    def on_op(self, op: Op) -> None:
        """Dividing by an overflow gives 0, so a norm layer returns finite values that are wrong."""
        key = (op.site, id(op.module))
        divisor = op.args[1 if op.name == "div" and len(op.args) > 1 else 0]
        looks = self._divisions.get(key, 0)
        if looks >= _LOOKS_A_DIVISION or not tensors.measurable(divisor):
            return
        if len(self._divisions) < 4096 and (op.forward or not self.run.seen.backward_passes):
            self._divisions[key] = looks + 1
            judge = functools.partial(self._judge_division, op, divisor, self.run.trail.lineage())
            self.run.readback.read(divisor.detach().amax(), judge)

    def _judge_division(self, op: Op, divisor: torch.Tensor, lineage: Lineage, peak: float) -> None:
        if peak != math.inf or tensors.nonfinite(op.output):
            return
        tracing = Tracing(self.run, lineage, weights_moved=False)
        origin = tracing.origin_of(divisor)
        # In a sigmoid written by hand, `exp` overflows and 0 is the right answer.
        by_exp = any(each.name == "exp" for each in lineage.ancestors([divisor]) if _is_inf(each))
        if origin and origin.cause == "forward-overflow" and not by_exp:
            hidden = f"{tracing.told(op)} at {op.site} divides by that, and gives 0 in silence."
            self.run.report(origin.cause, origin.site, f"{origin.evidence} {hidden}")


def _is_inf(op: Op) -> bool:
    return any(map(tensors.is_poison, tensors.tensors_in(op.output)))
