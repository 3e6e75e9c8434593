"""Gradients, losses and moving averages that round to zero in 16 bits."""

from collections import Counter
from typing import Any

import torch

from ampsuite.causes.numbers import FP16_SMALLEST
from ampsuite.compat import tensors
from ampsuite.compat.tensors import SIXTEEN_BIT, dtype_name, measurable, tensors_in
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.observe.events import Backward
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.sites import Site

_GRADIENT_SAMPLE = 2**16
_MOST_NODES = 256

_STEPS_PER_LINE = 24
_UPDATE_SAMPLE = 4096


class GradientUnderflow(Check):
    """fp16 gradients that underflow because nothing scales the loss.

    It measures a few backward passes, ever more rarely while they are sound.
    """

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._passes = 0
        self._next = 1
        self._rows: list[torch.Tensor] = []
        self._in_a_row = 0
        self._worst = 0

    def on_backward_begins(self, backward: Backward) -> None:
        run = self.run
        if backward.scale is not None or not backward.unscaled:
            return
        if backward.returns_gradients and run.scalers:
            return
        self._passes += 1
        slots = run.ledger.slots.values()
        if self._passes < self._next or run.compiled:
            return
        self._next = self._passes + min(self._passes, 256)
        is_cast = "fp16" in run.seen.precisions or run.policy_dtype is torch.float16
        if is_cast or any(slot.param.dtype is torch.float16 for slot in slots):
            nodes = [n for n in tensors.nodes_behind(backward.roots) if not hasattr(n, "variable")]
            for node in nodes[:16] + nodes[16 :: len(nodes) // _MOST_NODES + 1]:
                run.hook_node(node, self._measure)

    def _measure(self, outputs: Any, inputs: Any) -> None:
        source = next(filter(tensors.measurable, inputs), None)
        for grad in filter(tensors.measurable, outputs):
            if grad.dtype is not torch.float16 or grad.numel() < 8 or source is None:
                continue
            size = _sample(grad)
            is_cast = source.dtype is torch.float32 and source.shape == grad.shape
            exact = _sample(source) if is_cast else size
            row = [
                (size == 0).float().mean(),
                size.mean(),
                (exact - size).abs().mean(),
                exact.mean(),
            ]
            self._rows.append(torch.stack(row))

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        rows, self._rows = self._rows, []
        if rows and error is None:
            table = torch.stack([row.to(rows[0].device) for row in rows])
            self.run.readback.read(table, lambda values: self._judge(backward, values))

    def _judge(self, backward: Backward, rows: list[list[float]]) -> None:
        sparse = [
            z for z, mean, _, _ in rows if 0.2 <= z < 1 and mean / (1 - z) < 6 * FP16_SMALLEST
        ]
        lost = [
            (error / exact, z) for z, _, error, exact in rows if exact > 0 and error > 0.05 * exact
        ]
        lost = [(share, zeros) for share, zeros in lost if share <= 1]
        all_zero = sum(zeros == 1 for zeros, *_ in rows)
        faintest = min(
            (mean for _, mean, *_ in rows if mean), default=abs(backward.loss or 1) / 100
        )
        if lost:
            share, zeros = max(lost)
            found = f"on entering fp16, {zeros:.0%} become 0 and {share:.0%} of their size is lost"
        elif all_zero >= len(rows) / 2 and faintest < 1e-4:
            found = f"they fade until {all_zero} of {len(rows)} fp16 tensors hold nothing but 0"
        elif sparse and len(sparse) + all_zero >= len(rows) / 4:
            where = f"{len(sparse) + all_zero} of {len(rows)} fp16 tensors"
            found = f"{min(sparse):.0%} or more are 0 in {where}"
        else:
            self._in_a_row = 0
            return
        self._in_a_row += 1
        if self._in_a_row < 3:
            self._next = 0
        disabled = self.run.disabled_scaler_at
        why = "This scaler is disabled" if disabled else "No scaler multiplies this loss"
        self.run.report(
            "fp16-without-scaler",
            disabled or backward.site,
            f"{why}, and the gradients underflow: {found}.",
            step=backward.step,
            # Beside a scaler, an unscaled pass may only serve to perturb an input.
            holds=lambda: self._persists() and (backward.consumed or not self.run.scalers),
        )
        self._worst = max(self._worst, self._in_a_row)

    def _persists(self) -> bool:
        return self._worst >= min(3, self._passes) and not self.run.has_found("loss-not-scaled")


def _sample(grad: torch.Tensor) -> torch.Tensor:
    return grad.detach().flatten()[:_GRADIENT_SAMPLE].float().abs()


class RoundsToZero(Check):
    """A loss, or a moving average's update, that rounds to zero."""

    OPS = frozenset({"add", "sub", "lerp"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._checks: Counter[Site] = Counter()
        self._checked_in: dict[Site, int] = {}
        self._stalls: Counter[Site] = Counter()
        self._zero_losses = 0

    def on_op(self, op: Op) -> None:
        """Between passes, an update of a 16-bit tensor: would the next one like it register?"""
        if op.forward is not None or len(op.args) < 2 or self._checks[op.site] >= _STEPS_PER_LINE:
            return
        result, other = (next(tensors_in(each), None) for each in (op.output, op.args[1]))
        if not (measurable(result) and result.dtype in SIXTEEN_BIT and measurable(other)):
            return
        moment = self.run.seen.backward_passes
        is_update = result.shape == other.shape and result.numel() >= 16 and not result.grad_fn
        if not is_update or self._checked_in.get(op.site, 0) == moment:
            return
        if (op.name == "sub" and not op.in_place) or not sites.called_from_outside_torch():
            return
        self._checked_in[op.site] = moment
        self._checks[op.site] += 1
        values, term = (
            each.detach().flatten()[:_UPDATE_SAMPLE].float() for each in (result, other)
        )
        if op.name == "lerp":
            term = (term - values) * (op.constants[0] if op.constants else 1)
        term = term * op.kwargs.get("alpha", 1)
        lost = ((values + term).to(result.dtype) == values) & (term != 0)
        counts = torch.stack([lost.sum(), (term != 0).sum()])
        self.run.readback.read(counts, lambda both: self._judge(op, result.dtype, *both))

    def _judge(self, op: Op, dtype: torch.dtype, lost: int, wanted: int) -> None:
        if not wanted:
            return
        self._stalls[op.site] = self._stalls[op.site] + 1 if lost > 0.95 * wanted else 0
        if self._stalls[op.site] == 3:
            self.run.report(
                "underflow",
                op.site,
                f"This line updates a tensor in {dtype_name(dtype)}, and {lost / wanted:.0%} "
                "of what is added to it rounds away, step after step.",
                "average",
                holds=lambda: self._stalls[op.site] >= 3,
            )

    def on_zero_loss(self, loss: torch.Tensor, lineage: Lineage) -> None:
        self._zero_losses += 1
        last = lineage.maker(loss) if self._zero_losses <= 8 else None
        wide = replay.in_fp32(lineage, last, depth=6) if last else None
        if last is None or wide is None or not tensors.largest(wide) > 0:
            return
        vanished = [
            op
            for op in replay.chain(lineage, last, 6)
            if measurable(op.output) and op.output.dtype in SIXTEEN_BIT and not op.output.any()
        ]
        op = min(vanished, key=lineage.ops.index, default=None)
        # A difference of equal numbers is a fit as good as the dtype allows, and no underflow.
        if op is not None and op.name not in ("add", "sub", "rsub", "relu", "clamp", "log"):
            self.run.report(
                "underflow",
                op.site,
                f"The loss is exactly 0 where fp32 gives {tensors.largest(wide):.3g}: every value "
                f"of `{op.name}` is too small for {dtype_name(op.output.dtype)}.",
            )
