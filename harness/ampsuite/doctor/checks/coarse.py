"""Values that stay in range, but for which 16 bits are too coarse: positions and long sums."""

from collections import Counter

import torch

from ampsuite.doctor.checks import replay
from ampsuite.doctor.checks.base import Check
from ampsuite.doctor.observe.lineage import Lineage, Op
from ampsuite.doctor.observe.run import WatchedRun
from ampsuite.doctor.observe.tensors import SIXTEEN_BIT, dtype_name, measurable
from ampsuite.doctor.sites import Site

_PRODUCTS = {"matmul", "einsum", "outer", "mm", "bmm", "linear", "mul"}
_COUNTING = {"arange", "cumsum"}
_WHOLE_NUMBERS_UP_TO = {torch.float16: 2048, torch.bfloat16: 256}
_LOOKS_A_LINE = 3
_LONG_SUM = 64


class Coarse(Check):
    OPS = frozenset({*replay.CASTS, *_PRODUCTS, *_COUNTING, "sin", "cos", "add"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._looks: Counter[tuple[Site, str]] = Counter()
        self._sums: dict[Site, tuple[int, int, int]] = {}  # last result's id, length, stalls

    def on_op(self, op: Op) -> None:
        output = op.output[0] if isinstance(op.output, (list, tuple)) and op.output else op.output
        if getattr(output, "dtype", None) not in SIXTEEN_BIT or not measurable(output):
            return
        if op.name == "add":
            self._check_sum(op, output)
            return
        key = (op.site, op.name)
        if self._looks[key] < _LOOKS_A_LINE:
            self._looks[key] += 1
            if op.name in ("sin", "cos"):
                self._check_angles(op, output)
            else:
                self._check_positions(op, output)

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
            merged = (row.to(output.dtype).diff() == 0).float().mean()
            facts = torch.stack([(row.diff() == 1).all().float(), merged, row[-1]])
            self.run.readback.read(facts, lambda found: self._judge_positions(op, exact, *found))

    def _judge_positions(
        self, op: Op, exact: int, counts: float, merged: float, last: float
    ) -> None:
        if counts and merged > 0.05:
            self.run.report(
                "precision-loss",
                op.site,
                f"`{op.name}` holds positions to {last:g} in {dtype_name(op.output.dtype)}, which "
                f"counts exactly only to {exact}: {merged:.0%} of them equal their neighbour.",
            )

    def _check_angles(self, op: Op, output: torch.Tensor) -> None:
        exact = _WHOLE_NUMBERS_UP_TO[output.dtype]
        maker = self.run.trail.lineage().maker(op.args[0], op)
        rounded_there = maker and any(each.dtype not in SIXTEEN_BIT for each in maker.inputs)
        site = maker.site if maker and rounded_there else op.site

        def judge(peak: float) -> None:
            if exact * 1.1 < peak < float("inf") and not self.run.has_found("precision-loss"):
                self.run.report(
                    "precision-loss",
                    site,
                    f"`{op.name}` is given angles up to {peak:g} in {dtype_name(output.dtype)}, "
                    f"which beyond {exact} cannot tell angles a whole radian apart.",
                )

        if op.args[0].dtype in SIXTEEN_BIT:
            self.run.readback.read(op.args[0].detach().abs().max().float(), judge)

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
            self.run.report(
                "precision-loss",
                op.site,
                f"After {length} terms this {dtype_name(op.output.dtype)} sum is {total:.4g}, "
                f"and rounding gets each new term wrong by {error / size:.0%}.",
            )
