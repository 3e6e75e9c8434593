"""Values that stay in range, but for which 16 bits are too coarse: positions, angles and sums."""

import functools
import itertools
import math
from collections import Counter

import torch

from ampsuite.compat.tensors import SIXTEEN_BIT, dtype_name, measurable
from ampsuite.diagnose.doctor.advice import in_fp32
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op
from ampsuite.diagnose.doctor.observe.overhead import Sampler
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.sites import Site

_PRODUCTS = {"matmul", "einsum", "outer", "mm", "bmm", "linear", "mul"}
_COUNTING = {"arange", "cumsum"}
_ANGLES = {"sin", "cos", "polar"}
_WHOLE_NUMBERS_UP_TO = {torch.float16: 2048, torch.bfloat16: 256}
_ROUNDED_EARLIER = (
    "These values were rounded before this line, so converting them here does not help. Keep them "
    "in fp32 from where they are made, and out of any cast of the model or the batch."
)
_LONG_SUM = 64
_OPS_TO_GO_BACK = 10


class PrecisionLoss(Check):
    """Samples the ops whose results must be exact to about 1, or that cancel."""

    OPS = frozenset({*replay.CASTS, *_PRODUCTS, *_COUNTING, *_ANGLES, "long", "int", "add", "sub"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._sampler = Sampler()
        self._sum_checks: Counter[Site] = Counter()
        self._sums: dict[Site, tuple[int, int, int]] = {}  # last result's id, length, stalls

    def on_op(self, op: Op) -> None:
        output = op.output[0] if isinstance(op.output, (list, tuple)) and op.output else op.output
        dtype = getattr(output, "dtype", None)
        is_narrow = dtype in SIXTEEN_BIT and measurable(output)
        if op.name == "add":
            if is_narrow:
                self._check_sum(op, output)
            return
        is_index = dtype in (torch.int64, torch.int32) and op.name in (*replay.CASTS, "long", "int")
        if not (is_narrow or is_index or op.name in _ANGLES):
            return
        if not self._sampler.is_due((op.site, op.name), self.run.step, output.numel()):
            return
        if op.name in _ANGLES:
            self._check_angles(op)
        elif is_index:
            self._check_indices(op)
        elif op.name == "sub":
            self._check_difference(op, output)
        else:
            self._check_positions(op, output)

    def _report(self, site: Site, evidence: str, remedy: str) -> None:
        self.run.report("precision-loss", site, evidence, remedy=remedy)

    def _in_fp32(self, what: str) -> str:
        return in_fp32(what, under_autocast=bool(self.run.setup.autocast_device))

    def _remedy_at(self, op: Op) -> str:
        """The fix for the op that did the rounding."""
        if op.name in replay.CASTS:
            return (
                "Remove this cast, and keep these values in fp32. Converting them back later does "
                "not restore them."
            )
        if not op.inputs:
            return "Make these values with `dtype=torch.float32`, and keep them in fp32."
        return self._in_fp32("this line")

    def _check_positions(self, op: Op, output: torch.Tensor) -> None:
        """Consecutive positions, or values far from zero, that the op's 16-bit result merges."""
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
                self._remedy_at(op),
            )
        elif blur > 0.1:
            self._report(
                op.site,
                f"`{op.name}` rounds values near {last:g} to {dtype_name(op.output.dtype)}, with "
                f"an error of {blur:.0%} of what sets them apart.",
                self._remedy_at(op),
            )

    def _check_indices(self, op: Op) -> None:
        """Indices that are in 16 bits, or have been. An upcast does not undo the rounding."""
        values = source = op.args[0]
        if not measurable(source):
            return
        lineage, user = self.run.op_log.lineage(), op
        for _ in range(_OPS_TO_GO_BACK):
            if source.dtype in SIXTEEN_BIT:
                # Large values elsewhere in the source do not count, nor small ones scaled up.
                peak = torch.minimum(_peak(values), _peak(source).to(values.device))
                self._check_peak(op, peak, source, user, "whole numbers")
                return
            maker = lineage.maker(source, user)
            source = next(filter(measurable, maker.operands), None) if maker else None
            if maker is None or source is None:
                return
            user = maker
            if maker.name in ("add", "sub"):  # an offset hides how large they were when rounded
                values = source

    def _check_angles(self, op: Op) -> None:
        """Angles that are in 16 bits, or whose positions or frequencies have been."""
        lineage, angles = self.run.op_log.lineage(), op.operands[-1]
        nearby = [op, *itertools.islice(lineage.ancestors([angles], op), _OPS_TO_GO_BACK)]
        used = ((user, tensor) for user in nearby for tensor in _values_of(user))
        user, rounded = next((each for each in used if each[1].dtype in SIXTEEN_BIT), (op, None))
        # An activation's rounding is noise that the model lives with; a position's is not.
        if rounded is not None and measurable(angles) and (user is op or not rounded.grad_fn):
            self._check_peak(op, _peak(angles), rounded, user, "angles")

    def _check_peak(
        self, op: Op, largest: torch.Tensor, rounded: torch.Tensor, user: Op, what: str
    ) -> None:
        """The op needs its values to within 1, and they come from what `user` got in 16 bits."""
        exact = _WHOLE_NUMBERS_UP_TO[rounded.dtype]
        lineage = self.run.op_log.lineage()
        maker = lineage.maker(rounded, user)
        while maker and maker.name in replay.VIEWS:
            maker = lineage.maker(maker.args[0], maker)
        if maker and not (maker.inputs and all(t.dtype in SIXTEEN_BIT for t in maker.inputs)):
            site, remedy = maker.site, self._remedy_at(maker)
        else:
            site, remedy = user.site, _ROUNDED_EARLIER

        def judge(peak: float) -> None:
            if exact * 1.1 < peak < math.inf and not self.run.has_found("precision-loss"):
                self._report(
                    site,
                    f"`{op.name}` at {op.site} takes {what} up to {peak:g} from values in "
                    f"{dtype_name(rounded.dtype)}, which beyond {exact} is off by 1 or more.",
                    remedy,
                )

        self.run.readback.read(largest, judge)

    def _check_difference(self, op: Op, output: torch.Tensor) -> None:
        """A variance or a distance, as the difference of two squares that nearly cancel."""
        if op.forward is not None:
            sizes = [each.detach().float().abs().mean() for each in (op.operands[0], output)]
            judge = functools.partial(self._judge_difference, op, output, self.run.op_log.lineage())
            self.run.readback.read(torch.stack([size.to(output.device) for size in sizes]), judge)

    def _judge_difference(
        self, op: Op, output: torch.Tensor, lineage: Lineage, sizes: list[float]
    ) -> None:
        size, difference = sizes
        if not difference < 8 * torch.finfo(output.dtype).eps * size:
            return
        if not any(map(_is_square, replay.chain(lineage, op, 3))):
            return
        wide = replay.in_fp32(lineage, op, depth=3)
        error = 0.0 if wide is None else float((output.detach() - wide).norm() / wide.norm())
        if 0.25 < error < math.inf:
            self._report(
                op.site,
                f"`sub` takes one {dtype_name(output.dtype)} square from another, both near "
                f"{size:.4g}. They cancel, and the result is off by {error:.0%}.",
                self._in_fp32("the squares and their difference"),
            )

    def _check_sum(self, op: Op, output: torch.Tensor) -> None:
        """A running total that one line keeps adding to, until its terms no longer register."""
        if len(op.args) != 2:
            return
        last, length, stalls = self._sums.get(op.site, (0, 0, 0))
        total, term = op.args if id(op.args[0]) == last else reversed(op.args)
        length = length + 1 if id(total) == last else 0
        self._sums[op.site] = (id(output), length, stalls if length else 0)
        if length < _LONG_SUM or length % 16 or op.kwargs or self._sum_checks[op.site] > 256:
            return
        self._sum_checks[op.site] += 1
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
                "Keep the running total in fp32: call `.float()` on each term before adding it.",
            )


def _peak(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().abs().max().float()


def _values_of(op: Op) -> list[torch.Tensor]:
    """A cast's second operand gives only its dtype or its device."""
    return op.operands[:1] if op.name in replay.CASTS else op.operands


def _is_square(op: Op) -> bool:
    return op.name in ("pow", "square") or (op.name == "mul" and op.args[0] is op.args[-1])
