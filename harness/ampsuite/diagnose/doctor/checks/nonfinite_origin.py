"""Traces a non-finite loss back to the first op, module, weight or input at fault."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ampsuite.causes.numbers import FP16_MAX, FP16_SMALLEST
from ampsuite.compat import tensors
from ampsuite.compat.tensors import SIXTEEN_BIT, is_poison, nonfinite
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op, gap_of
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.sites import UNKNOWN, Site

_SINGULAR = {"log", "log2", "log10", "log1p", "div", "rdiv", "rsqrt", "sqrt", "reciprocal", "logit"}
_HAS_EPSILON = {"normalize", "cosine_similarity", "pairwise_distance"}
_BEYOND_FP32 = "fp32 has no more range than this. Clamp or normalize the inputs of this operation."
_OVERFLOW_REMEDIES = {
    torch.float16: "",  # the general fix
    # `.float()` would drop the imaginary part.
    torch.complex32: "Cast this operation's complex inputs with `.to(torch.complex64)`.",
}
_OUT_OF_DOMAIN = "Keep the input in this operation's domain with a clamp, or drop those samples."
_DROP_TARGETS = "Repair or drop the samples or batches whose targets this loss cannot score."


class Origin(NamedTuple):
    """Where a non-finite value began, and why."""

    cause: str
    site: Site
    evidence: str
    remedy: str = ""
    is_placed: bool = True  # false where the op at fault is no longer in the op log


# Loss scaling's own overflow, in a gradient penalty or a loss scaled by hand: the step is skipped.
SCALING_OVERFLOW = Origin("", UNKNOWN, "")


class OriginSearch:
    """Walks the recorded ops backwards from a non-finite tensor."""

    def __init__(self, run: WatchedRun, lineage: Lineage, weights_moved: bool) -> None:
        self.run = run
        self.lineage = lineage
        self._weights_moved = weights_moved  # if so, what they hold now says nothing

    def origin_of(self, loss: torch.Tensor) -> Origin | None:
        """Follows bad inputs until an op has none, or the value comes from outside the ops."""
        path: list[Op] = []
        tensor, op = loss, self._bad_maker(loss, None) or self._first_bad_module()
        while op is not None:
            path.append(op)
            if op.in_place and (written := self._written_in_place(op, path)):
                return written
            bad = self._worst_input(op)
            if bad is None:
                return self._made_by(op, path)
            tensor, op = bad, self._source_of(bad, op)
        return self._came_from_outside(tensor, path)

    def _source_of(self, tensor: torch.Tensor, user: Op) -> Op | None:
        if isinstance(tensor, torch.nn.Parameter) or id(tensor) in self.lineage.returned:
            return None
        return self._bad_maker(tensor, user) or self._module_before(tensor, user)

    def _bad_maker(self, tensor: torch.Tensor, user: Op | None) -> Op | None:
        """The op that made a bad tensor or, if that was dropped, the nearest bad one behind it."""
        if maker := self.lineage.maker(tensor, user):
            return maker
        kept = self.lineage.across_gap(tensor, user)
        is_bad = is_poison if is_poison(tensor) else nonfinite
        return next((op for op in kept if any(map(is_bad, _outputs(op)))), None)

    def _first_bad_module(self) -> Op | None:
        """Code between modules is not recorded with them, so their order has to link them."""
        modules = (op for op in self.lineage.ops if op.function is None)
        return next((op for op in modules if any(map(is_poison, _outputs(op)))), None)

    def _module_before(self, tensor: torch.Tensor, user: Op) -> Op | None:
        if tensor.is_leaf:
            return None
        first = self._first_bad_module()
        return first if first in self.lineage.up_to(user) else None

    def _worst_input(self, op: Op) -> torch.Tensor | None:
        """The input to blame for the op's bad output, or None if the op itself is to blame."""
        inputs = op.inputs
        # If fp16 may have overflowed here, weights that are bad by now may be its result.
        if self._weights_moved and any(each.dtype is torch.float16 for each in _outputs(op)):
            inputs = [each for each in inputs if not isinstance(each, torch.nn.Parameter)]
        if "batch_norm" in op.name and op.kwargs.get("training", op.args[5:6] == (True,)):
            inputs = [each for each in inputs if each is op.args[0] or each.requires_grad]
        bad = [each for each in inputs if nonfinite(each)]
        if self._weights_moved and not all(isinstance(each, torch.nn.Parameter) for each in bad):
            bad = [each for each in bad if not isinstance(each, torch.nn.Parameter)]
        poison = next(filter(is_poison, bad), None)
        if poison is not None or not bad:
            return poison
        # Only -inf went in: a mask, which is to blame only if fp32 would have fared no better.
        wide = replay.in_fp32(self.lineage, op)
        return bad[0] if wide is None or nonfinite(wide) else None

    def _written_in_place(self, op: Op, path: list[Op]) -> Origin | None:
        """An in-place op has overwritten its input, so a replay shows whether that was finite."""
        if any(math.isnan(value) or value == math.inf for value in op.constants):
            return self._bad_input(op.output, op.site, "is given")
        target = op.args[0]
        others = [each for each in op.inputs if each is not target]
        if any(map(nonfinite, others)):
            return None
        maker = self.lineage.maker(target, op) if isinstance(target, torch.Tensor) else None
        before = replay.in_fp32(self.lineage, maker) if maker else None
        limit = torch.finfo(target.dtype).max if before is not None else 0
        if before is not None and not nonfinite(before) and tensors.largest(before) <= limit:
            return self._made_by(op, path)
        return None

    def _made_by(self, op: Op, path: list[Op]) -> Origin:
        """This op turned finite numbers into non-finite ones."""
        output = next((each for each in _outputs(op) if nonfinite(each)), None)
        if output is None:  # a module whose own code lies between its children
            output = next(_outputs(op))
        if len(path) == 1 and _is_loss_scaling(op):
            return SCALING_OVERFLOW
        what = self.name_of(op)
        gave = f"{what} gave {tensors.describe(output)}"
        is_deliberate = -math.inf in op.constants or op.name in ("tensor", "as_tensor")
        if is_deliberate and (masked := self._masked_out(output, path)):
            return masked
        if mask := self._mask_in(op, output):
            return Origin("mask-overflow", op.site, f"{gave}. {mask}")
        if "ctc" in op.name.lower():
            return Origin("infeasible-target", op.site, f"{gave}. {_ctc_lengths(op)}")
        if op.name in _SINGULAR | _HAS_EPSILON and (lost := self.underflow_before(op)):
            return Origin("underflow", lost[0], f"{gave}, and in fp32 it is finite. {lost[1]}")
        is_repeatable = not any(map(is_poison, op.inputs))
        wide = replay.in_fp32(self.lineage, op) if is_repeatable else None
        fits_fp32 = op.name in replay.CASTS or (wide is not None and not nonfinite(wide))
        if not fits_fp32 and not self._involves_weights(op, output):
            return self._bad_input(output, op.site, "has")
        size = max(map(tensors.largest, filter(_has_values, op.inputs)), default=0.0)
        is_loss = op.forward is None or "loss" in op.name.lower()
        undefined = wide is not None and nonfinite(wide) and size < 1e15 and op.name != "exp"
        if undefined or (op.function is None and is_loss and "Loss" in op.name):
            evidence = f"{gave} from finite inputs, and would in any precision."
            remedy = _OUT_OF_DOMAIN if op.name in _SINGULAR else _DROP_TARGETS
            return Origin("infeasible-target", op.site, evidence, remedy)
        limit = torch.finfo(output.dtype).max
        reach = tensors.largest(wide) if wide is not None and not nonfinite(wide) else 0
        detail = (
            f"In fp32 it reaches {reach:.4g}" if reach > limit else f"Its inputs reach {size:.4g}"
        )
        return Origin(
            "forward-overflow",
            op.site,
            f"{gave} from finite inputs. {detail}, and {tensors.dtype_name(output.dtype)} ends at "
            f"{limit:.5g}.",
            _OVERFLOW_REMEDIES.get(output.dtype, _BEYOND_FP32),
        )

    def _mask_in(self, op: Op, output: torch.Tensor) -> str | None:
        """A sentence on the op's mask constant, if that is what does not fit."""
        if -math.inf in op.constants:
            return (
                "Its mask constant is -inf, and arithmetic on that gives NaN."
                if op.forward
                else None
            )
        if output.dtype is not torch.float16:
            return None
        masks = [each.detach() for each in op.inputs if tensors.measurable(each)]
        lowest = [float(m.min()) for m in masks if not m.requires_grad and float(m.max()) <= 1]
        constant = min([*op.constants, *lowest], default=0)
        # As in `mask * 1e9`. An activation times a large constant is an ordinary overflow.
        is_of_mask = op.name != "mul" or all(bool((m.abs() == (m != 0)).all()) for m in masks)
        if op.name in ("mul", "sub", "rsub") and is_of_mask and not output.requires_grad:
            constant = min([constant, *(-abs(value) for value in op.constants)])
        if constant > -0.99 * FP16_MAX:
            return None
        return f"Its mask constant is {constant:.4g}, and fp16 ends at -{FP16_MAX:g}."

    def underflow_before(self, op: Op) -> tuple[Site, str] | None:
        """If the op is singular only because of what 16 bits rounded away: where, and what."""
        ops = replay.chain(self.lineage, op, 5)
        narrow = [
            each for each in ops if any(tensors.precision_of(t) in SIXTEEN_BIT for t in each.inputs)
        ]
        wide = replay.in_fp32(self.lineage, op, depth=5) if narrow else None
        if wide is None or nonfinite(wide):
            return None
        for each in narrow:
            if tiny := [value for value in each.constants if 0 < value < FP16_SMALLEST]:
                return each.site, f"The epsilon {tiny[0]:g} is 0 in fp16."
        if op.name in _HAS_EPSILON:
            return op.site, "Its epsilon is 0 in fp16."
        operand = op.inputs[-1] if op.name == "div" else op.inputs[0]
        if bool((operand == 0).any()):
            return op.site, "Its input was rounded to exactly 0."
        return None

    def _involves_weights(self, op: Op, output: torch.Tensor) -> bool:
        behind = (op, *self.lineage.ancestors([output]))
        return output.requires_grad or any(
            each.forward or any(self.lineage.forward_of(t, each) for t in each.operands)
            for each in behind
        )

    def _came_from_outside(self, tensor: torch.Tensor, path: list[Op]) -> Origin | None:
        lineage = self.lineage
        is_computed = not tensor.is_leaf or lineage.forward_of(tensor)
        if id(tensor) in lineage.returned:
            return self._returned(tensor)
        if is_computed and (lineage.lost_unread or gap_of(lineage.gaps, tensor)):
            return self._among_dropped_ops(tensor)
        return self._entered_at(tensor, path) if path else None

    def _among_dropped_ops(self, tensor: torch.Tensor) -> Origin | None:
        """With the ops gone, the model's inputs and weights still tell which cause it is."""
        lineage = self.lineage
        for gradient, _ in lineage.returned.values():
            if nonfinite(gradient):
                return self._returned(gradient)
        for call in lineage.calls:
            data = [each for each in call.operands if not lineage.forward_of(each)]
            # In any argument but the first, -inf is taken for a mask.
            bad = [*filter(nonfinite, data[:1]), *filter(is_poison, data[1:])]
            if not self._weights_moved:
                bad += filter(nonfinite, call.inputs[len(call.operands) :])
            if bad and (origin := self._entered_at(bad[0], [call])):
                return origin._replace(is_placed=False)
        forward = lineage.forward_of(tensor)
        made_in = next((op for op in lineage.calls[::-1] if forward in (None, op.forward)), None)
        if made_in is None:
            return None
        evidence = (
            f"{self.name_of(made_in)} turned finite inputs into {tensors.describe(tensor)}. The "
            "pass was too large to keep whole, so the op is named only if this happens again soon."
        )
        return Origin("forward-overflow", made_in.site, evidence, is_placed=False)

    def _returned(self, gradient: torch.Tensor) -> Origin:
        _, backward = self.lineage.returned[id(gradient)]
        if backward.scale is not None:
            return SCALING_OVERFLOW
        evidence = (
            f"`autograd.grad` returned {tensors.describe(gradient)}, and they enter the loss."
        )
        return Origin("nonfinite-gradient", backward.site, evidence)

    def _entered_at(self, tensor: torch.Tensor, path: list[Op]) -> Origin | None:
        """For a bad tensor that no op made: a mask, a weight, a statistic or the data."""
        first = path[-1]
        if masked := self._masked_out(tensor, path):
            return masked
        if not tensor.is_leaf:  # made between two modules, by code that was not traced
            where = f"The input of {self.name_of(first)} already held {tensors.describe(tensor)}"
            return Origin("forward-overflow", first.site, f"{where}; the modules before gave none.")
        name = self.run.name_of(tensor)
        if self.run.name_in_model(tensor) or isinstance(tensor, torch.nn.Parameter):
            is_statistic = any(tensor is each for each in self.run.running_statistics())
            cause = "norm-stats-poisoned" if is_statistic else "nonfinite-weights"
            known = self.run.origins.get(id(tensor)) if cause == "nonfinite-weights" else None
            is_half = tensor.dtype is torch.float16 and not self.run.seen.steps_applied
            evidence = f"{name} held {tensors.describe(tensor)} before it was used."
            if known and known.cast_at and is_half:
                remedy = "Values over 65504 do not survive this cast. Use bf16 or fp32 weights."
                return Origin(cause, known.cast_at, evidence, remedy)
            return Origin(cause, (first.forward or first).site, evidence)
        entry = next((op for op in reversed(path) if op.forward or _trains(op)), first)
        used = next(filter(nonfinite, entry.inputs), tensor)
        return self._bad_input(used, entry.forward.site if entry.forward else entry.site, "has")

    def _masked_out(self, mask: torch.Tensor, path: list[Op]) -> Origin | None:
        """A deliberate -inf does no harm until it covers a target, or a whole row."""
        turned = next((op for op in reversed(path) if any(map(is_poison, _outputs(op)))), None)
        if turned is None or is_poison(mask) or isinstance(mask, torch.nn.Parameter):
            return None
        name = turned.name.lower()
        poison = next(filter(is_poison, _outputs(turned)))
        gave = f"{self.name_of(turned)} gave {tensors.describe(poison)}"
        if "softmax" in name or "attention" in name or "transformer" in name:
            evidence = f"{gave}: a mask of -inf covers a whole row. A finite minimum would not."
            remedy = "Mask with `torch.finfo(dtype).min`, or leave each row one unmasked position."
            return Origin("mask-overflow", path[-1].site, evidence, remedy)
        if turned.forward is None and any(each.requires_grad for each in turned.inputs):
            evidence = f"{gave}: a target's score is masked to -inf, in any precision."
            return Origin("infeasible-target", turned.site, evidence, _DROP_TARGETS)
        return None

    def _bad_input(self, tensor: torch.Tensor, site: Site, verb: str) -> Origin:
        return Origin(
            "nonfinite-input",
            site,
            f"Before any weight touches it, an input of shape {list(tensor.shape)} {verb} "
            f"{tensors.describe(tensor)}.",
        )

    def name_of(self, op: Op) -> str:
        if op.function is None:
            return self.run.name_of(op.module)
        return f"`{op.name}`" + (
            f" in {self.run.name_of(op.module)}" if op.module is not None else ""
        )


def _outputs(op: Op) -> Iterator[torch.Tensor]:
    return filter(_has_values, tensors.tensors_in(op.output))


def _has_values(tensor: torch.Tensor) -> bool:
    return tensors.measurable(tensors.as_real(tensor))


def _is_loss_scaling(op: Op) -> bool:
    factor = op.constants[0] if op.name == "mul" and op.constants else 0
    return factor >= 256 and math.log2(factor).is_integer()


def _trains(op: Op) -> bool:
    return any(each.requires_grad for each in _outputs(op))


def _ctc_lengths(op: Op) -> str:
    general = "A transcript needs more frames than it has, counting a blank between repeats"
    if len(op.args) < 4:
        return f"{general}."
    frames, labels = (torch.as_tensor(each).flatten().cpu() for each in op.args[2:4])
    worst = int((labels - frames).argmax())
    sample = f"sample {worst} has {int(labels[worst])} labels for {int(frames[worst])} frames"
    return f"{general}: {sample}."
