"""A loss, or a moving average's step, that rounds to zero in 16 bits."""

from collections import Counter

import torch

from ampsuite.compat import tensors
from ampsuite.compat.tensors import SIXTEEN_BIT, dtype_name, measurable, tensors_in
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.lineage import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.sites import Site

_STEPS_A_LINE = 24
_SAMPLE = 4096


class Vanishing(Check):
    OPS = frozenset({"add", "sub", "lerp"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._looks: Counter[Site] = Counter()
        self._looked_in: dict[Site, int] = {}
        self._stalls: Counter[Site] = Counter()
        self._zero_losses = 0

    def on_op(self, op: Op) -> None:
        """Between passes, an update of a 16-bit tensor: would the next one like it register?"""
        if op.forward is not None or len(op.args) < 2 or self._looks[op.site] >= _STEPS_A_LINE:
            return
        result, other = (next(tensors_in(each), None) for each in (op.output, op.args[1]))
        if not (measurable(result) and result.dtype in SIXTEEN_BIT and measurable(other)):
            return
        moment = self.run.seen.backward_passes
        is_update = result.shape == other.shape and result.numel() >= 16 and not result.grad_fn
        if not is_update or self._looked_in.get(op.site, 0) == moment:
            return
        if (op.name == "sub" and not op.in_place) or not sites.called_from_outside_torch():
            return
        self._looked_in[op.site] = moment
        self._looks[op.site] += 1
        values, term = (each.detach().flatten()[:_SAMPLE].float() for each in (result, other))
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
