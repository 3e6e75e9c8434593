"""Values that stay in range, but for which 16 bits are too coarse: positions, angles and sums."""

import itertools
import math
from collections import Counter

import torch

from ampsuite.compat.tensors import (
    SIXTEEN_BIT,
    autocast_dtype,
    dtype_name,
    measurable,
)
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.sites import Site

_PRODUCTS = {"matmul", "einsum", "outer", "mm", "bmm", "linear", "mul"}
_COUNTING = {"arange", "cumsum"}
_ANGLES = {"sin", "cos", "polar"}
_WHOLE_NUMBERS_UP_TO = {torch.float16: 2048, torch.bfloat16: 256}
_LOOKS_A_LINE = 3
_LONG_SUM = 64
_OPS_BEFORE_ANGLES = 10


class PrecisionLoss(Check):
    OPS = frozenset({*replay.CASTS, *_PRODUCTS, *_COUNTING, *_ANGLES, "long", "int", "add", "sub"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._looks: Counter[tuple[Site, str]] = Counter()
        self._sums: dict[Site, tuple[int, int, int]] = {}  # last result's id, length, stalls

    def on_op(self, op: Op) -> None:
        output = op.output[0] if isinstance(op.output, (list, tuple)) and op.output else op.output
        dtype = getattr(output, "dtype", None)
        is_narrow = dtype in SIXTEEN_BIT and measurable(output)
        if op.name == "add":
            if is_narrow:
                self._check_sum(op, output)
            return
        key = (op.site, op.name)
        is_index = dtype in (torch.int64, torch.int32) and op.name in (*replay.CASTS, "long", "int")
        if not (is_narrow or is_index or op.name in _ANGLES) or self._looks[key] >= _LOOKS_A_LINE:
            return
        self._looks[key] += 1
        if op.name in _ANGLES:
            self._check_angles(op)
        elif is_index:
            self._check_indices(op)
        elif op.name == "sub":
            self._check_difference(op, output)
        else:
            self._check_positions(op, output)

    def _report(self, site: Site, evidence: str) -> None:
        """The general advice is to turn autocast off, which fits only where it is on."""
        remedy = "Keep these values in fp32, and cast only what is computed from them."
        self.run.report("precision-loss", site, evidence, remedy="" if autocast_dtype() else remedy)

    def _check_positions(self, op: Op, output: torch.Tensor) -> None:
        exact = _WHOLE_NUMBERS_UP_TO[output.dtype]
        if op.name in _COUNTING:
            counts = op.name == "cumsum" or all(float(c).is_integer() for c in op.constants)
            wide = replay.in_fp32(Lineage([op]), op) if counts else None
            sequences = [] if wide is None else [wide]
        else:
            sequences = [t for t in op.inputs if t.dtype not in SIXTEEN_BIT and not t.requires_grad]
        for sequence in sequences:
            if (
                type(sequence) is not torch.Tensor
                or sequence.dim() == 0
                or sequence.dtype is torch.bool
            ):
                continue
            axis = max(range(sequence.dim()), key=sequence.size)
            row = sequence.detach().movedim(axis, -1)[(0,) * (sequence.dim() - 1)].float()
            if len(row) < 16 or sequence.numel() == 0:
                continue
            rounded = row.to(output.dtype)
            merged = (rounded.diff() == 0).float().mean()
            # Far from zero and close together, as timestamps or map coordinates are.
            blur = (rounded.float() - row).std() / row.std() * (row.abs().min() > exact)
            facts = torch.stack([(row.diff() == 1).all().float(), merged, row[-1], blur])
            self.run.readback.read(facts, lambda found: self._judge_positions(op, exact, *found))

    def _judge_positions(
        self, op: Op, exact: int, counts: float, merged: float, last: float, blur: float
    ) -> None:
        if counts and merged > 0.05:
            self._report(
                op.site,
                f"`{op.name}` holds positions to {last:g} in {dtype_name(op.output.dtype)}, which "
                f"counts exactly only to {exact}: {merged:.0%} of them equal their neighbour.",
            )
        elif blur > 0.1:
            self._report(
                op.site,
                f"`{op.name}` rounds values near {last:g} to {dtype_name(op.output.dtype)}, with "
                f"an error of {blur:.0%} of what sets them apart.",
            )

    def _check_indices(self, op: Op) -> None:
        source = op.args[0]
        if measurable(source) and source.dtype in SIXTEEN_BIT:
            self._check_peak(op, source, source, op, "whole numbers")

    def _check_angles(self, op: Op) -> None:
        """Angles that are in 16 bits, or whose positions or frequencies have been."""
        lineage, angles = self.run.op_log.lineage(), op.operands[-1]
        nearby = [op, *itertools.islice(lineage.ancestors([angles], op), _OPS_BEFORE_ANGLES)]
        used = ((user, tensor) for user in nearby for tensor in _values_of(user))
        user, rounded = next((each for each in used if each[1].dtype in SIXTEEN_BIT), (op, None))
        # An activation's rounding is noise that the model lives with; a position's is not.
        if rounded is not None and measurable(angles) and (user is op or not rounded.grad_fn):
            self._check_peak(op, angles, rounded, user, "angles")

    def _check_peak(
        self, op: Op, values: torch.Tensor, rounded: torch.Tensor, user: Op, what: str
    ) -> None:
        """The op needs its values to within 1, and they come from what `user` got in 16 bits."""
        exact = _WHOLE_NUMBERS_UP_TO[rounded.dtype]
        lineage = self.run.op_log.lineage()
        maker = lineage.maker(rounded, user)
        while maker and maker.name in replay.VIEWS:
            maker = lineage.maker(maker.args[0], maker)
        rounded_there = maker and any(each.dtype not in SIXTEEN_BIT for each in maker.inputs)
        site = maker.site if maker and rounded_there else user.site

        def judge(peak: float) -> None:
            if exact * 1.1 < peak < math.inf and not self.run.has_found("precision-loss"):
                self._report(
                    site,
                    f"`{op.name}` at {op.site} takes {what} up to {peak:g} from values in "
                    f"{dtype_name(rounded.dtype)}, which beyond {exact} is off by 1 or more.",
                )

        self.run.readback.read(values.detach().abs().max().float(), judge)

    def _check_difference(self, op: Op, output: torch.Tensor) -> None:
        """A variance or a distance, as the difference of two squares that nearly cancel."""
        if op.forward is None or not self.run.readback.is_free(output, may_wait=True):
            return
        size = op.operands[0].detach().float().abs().mean()
        if not output.detach().float().abs().mean() < 8 * torch.finfo(output.dtype).eps * size:
            return
        lineage = self.run.op_log.lineage()
        if not any(map(_is_square, replay.chain(lineage, op, 3))):
            return
        wide = replay.in_fp32(lineage, op, depth=3)
        error = 0.0 if wide is None else float((output.detach() - wide).norm() / wide.norm())
        if 0.25 < error < math.inf:
            self._report(
                op.site,
                f"`sub` takes one {dtype_name(output.dtype)} square from another, both near "
                f"{float(size):.4g}. They cancel, and the result is off by {error:.0%}.",
            )

    def _check_sum(self, op: Op, output: torch.Tensor) -> None:
        """A running total that one line keeps adding to, until its terms no longer register."""
        if len(op.args) != 2:
            return
        last, length, stalls = self._sums.get(op.site, (0, 0, 0))
        total, term = op.args if id(op.args[0]) == last else reversed(op.args)
        length = length + 1 if id(total) == last else 0
        self._sums[op.site] = (id(output), length, stalls if length else 0)
        if length < _LONG_SUM or length % 16 or op.kwargs or self._looks[op.site, "sum"] > 256:
            return
        self._looks[op.site, "sum"] += 1
        wanted = torch.as_tensor(term, device=output.device).detach().float()
        before = (output if op.in_place else total).detach()
        got = (before.float() + wanted).to(output.dtype).float() - before.float()
        sizes = torch.stack(
            [
                (got - wanted).abs().sum(),
                wanted.abs().expand_as(got).sum(),
                before.abs().max().float(),
            ]
        )
        self.run.readback.read(sizes, lambda found: self._judge_sum(op, length, *found))

    def _judge_sum(self, op: Op, length: int, error: float, size: float, total: float) -> None:
        last, now, stalls = self._sums[op.site]
        stalls = stalls + 1 if size > 0 and error > 0.5 * size else 0
        self._sums[op.site] = (last, now, stalls)
        if stalls == 3:
            self._report(
                op.site,
                f"After {length} terms this {dtype_name(op.output.dtype)} sum is {total:.4g}, "
                f"and rounding gets each new term wrong by {error / size:.0%}.",
            )


def _values_of(op: Op) -> list[torch.Tensor]:
    """A cast's second operand gives only its dtype or its device."""
    return op.operands[:1] if op.name in replay.CASTS else op.operands


def _is_square(op: Op) -> bool:
    return op.name in ("pow", "square") or (op.name == "mul" and op.args[0] is op.args[-1])
