"""The dtypes of a failed call's operands, where they came from, and the cast that mends it."""

from typing import NamedTuple

import torch

from ampsuite.causes import CAUSES
from ampsuite.compat import watchpoints
from ampsuite.compat.tensors import SIXTEEN_BIT, autocast_dtype, dtype_name
from ampsuite.diagnose.doctor.checks.dtype_source import DtypeSource, dtype_source
from ampsuite.diagnose.doctor.checks.failure import FailedCall
from ampsuite.diagnose.doctor.observe.events import Optimizer
from ampsuite.diagnose.doctor.observe.run import Ruling, WatchedRun

_WITHOUT_AUTOCAST = "Run this call on fp32 operands with autocast off, where it works."
_PRODUCTS = ("linear", "matmul", "mm", "conv", "einsum", "attention")


class ToldOperand(NamedTuple):
    tensor: torch.Tensor
    name: str
    source: DtypeSource

    def __str__(self) -> str:
        name = self.name[0].upper() + self.name[1:]
        return f"{name} is {dtype_name(self.tensor.dtype)}: {self.source.story}."


def operands_of(run: WatchedRun, call: FailedCall) -> list[ToldOperand]:
    """One operand for each floating dtype."""
    lineage, op = run.trail.lineage(), call.op
    operands: dict[torch.dtype, ToldOperand] = {}
    for number, tensor in enumerate(call.operands, 1):
        if tensor.is_floating_point() and tensor.dtype not in operands:
            source = dtype_source(run, lineage, tensor, op if call.in_backward else None)
            name = run.name_of(tensor)
            if not name.startswith("`"):
                name = call.names.get(id(tensor), f"operand {number}")
            if holder := _plain_holder(run, tensor):
                story = f"{source.story}; `.to()` skips it, as a plain attribute of {holder}"
                source = DtypeSource("made", story)
            operands[tensor.dtype] = ToldOperand(tensor, name, source)
    return list(operands.values())


def _plain_holder(run: WatchedRun, tensor: torch.Tensor) -> str | None:
    modules = (module for model in run.models() for module in model.modules())
    holders = (each for each in modules if any(value is tensor for value in vars(each).values()))
    holder = next(holders, None) if tensor.dtype not in SIXTEEN_BIT else None
    return None if holder is None else run.name_of(holder)


def mismatch(run: WatchedRun, call: FailedCall) -> Ruling:
    operands = operands_of(run, call)
    facts = " ".join([*map(str, operands), _why_autocast_did_not_help(run, call)]).strip()
    if call.is_autocasts_doing:
        return Ruling("dtype-mismatch", call.site, facts, remedy=_WITHOUT_AUTOCAST)
    if len(operands) < 2:
        remedy = "Cast the operands to the dtype that the error asks for, just before this call."
        facts = facts if operands else f"{CAUSES['dtype-mismatch'].summary} They were not seen."
        return Ruling("dtype-mismatch", call.site, facts, remedy=remedy)
    kept = _to_keep(call, operands)
    return Ruling(
        "dtype-mismatch",
        call.site,
        facts,
        _situation(call, operands),
        _remedy(call, operands, kept),
    )


def no_kernel(run: WatchedRun, call: FailedCall, releases: str) -> Ruling:
    narrow = [each for each in operands_of(run, call) if each.tensor.dtype in SIXTEEN_BIT]
    is_numpy = call.op is not None and call.op.name in ("numpy", "array")
    facts = [*map(str, narrow)]
    if call.op is not None and narrow:
        what = f"{'the backward pass of ' * call.in_backward}`{call.op.name}`"
        what = "NumPy" if is_numpy else f"On {narrow[0].tensor.device.type}, {what}"
        proof = ", and the same call works in fp32" * bool(call.works_in)
        facts.append(f"{what} lacks that dtype{proof}.")
    else:
        facts.append(CAUSES["no-16-bit-kernel"].summary)
    remedy = _WITHOUT_AUTOCAST * call.is_autocasts_doing
    if narrow and not is_numpy:
        off = ", with autocast off around it" * bool(autocast_dtype())
        remedy = f"Cast {narrow[0].name} with `.float()` for this call{off}."
    evidence = " ".join([*facts, releases]).strip()
    return Ruling("no-16-bit-kernel", call.site, evidence, "numpy" * is_numpy, remedy)


def _writes(call: FailedCall) -> bool:
    return call.op is not None and (call.op.in_place or "out" in call.op.kwargs)


def _why_autocast_did_not_help(run: WatchedRun, call: FailedCall) -> str:
    what = f"`{call.op.name}`" if call.op else "this call"
    if call.in_backward:
        return f"The backward pass of {what} failed, and autocast casts only in the forward pass."
    if _writes(call):
        return "Autocast never casts an assignment, an in-place op or one with `out=`."
    if torch.float64 in call.dtypes:
        return "Autocast never casts fp64."
    device = call.operands[0].device.type if call.operands else None
    if call.op is None and not run.thread.modules:  # by now the error has left any region
        return ""
    if autocast_dtype(device):
        return f"Autocast is on, but does not bring the operands of {what} to one dtype."
    if autocast_dtype():
        return f"Autocast is on for another device type, and these are {device} tensors."
    if watchpoints.autocast_depth():
        return "Autocast is disabled at this line."
    if run.seen.precisions:
        return "This line is outside the autocast region."
    return "No autocast is on."


def _to_keep(call: FailedCall, operands: list[ToldOperand]) -> ToldOperand | None:
    """The operand whose dtype the others should take. None if the call works only in fp32."""
    if _writes(call) and call.op is not None:
        target = call.op.kwargs.get("out", call.operands[0])
        operands = [each for each in operands if each.tensor.dtype is target.dtype]
    is_loss = call.op is not None and any(w in call.op.name for w in ("loss", "entropy"))
    works = call.works_in or call.dtypes
    return max(
        (each for each in operands if each.tensor.dtype in works),
        key=lambda each: (
            isinstance(each.tensor, torch.nn.Parameter),
            is_loss and each.tensor.dtype is torch.float32,
            each.source.kind not in ("made", "unseen"),
            each.tensor.dtype is torch.float32,
        ),
        default=None,
    )


def _remedy(call: FailedCall, operands: list[ToldOperand], kept: ToldOperand | None) -> str:
    dtype = kept.tensor.dtype if kept else torch.float32
    odd = next(each for each in operands if each.tensor.dtype is not dtype)
    cast = "`.float()`" if dtype is torch.float32 else f"`.to({dtype})`"
    module = call.op.module if call.op else None
    where = f"where it enters this {type(module).__name__}" if _is_torchs(module) else "here"
    remedy = f"Cast {odd.name} with {cast} {where}"
    if call.works_in and dtype in call.works_in:
        remedy += "; with that cast, the call works"
    is_product = call.op is not None and any(word in call.op.name for word in _PRODUCTS)
    is_castable = is_product and not _writes(call) and torch.float64 not in call.dtypes
    if is_castable and not call.in_backward and not watchpoints.autocast_depth():
        remedy += ". Or run this line under autocast"
    return f"{remedy}."


def _is_torchs(module: torch.nn.Module | None) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _situation(call: FailedCall, operands: list[ToldOperand]) -> str:
    kinds = {each.tensor.dtype in SIXTEEN_BIT: each.source.kind for each in operands}
    if _writes(call):
        return "assignment"
    if kinds.get(True) == "autocast":
        return "left-autocast"
    meets_a_weight = any(isinstance(each.tensor, torch.nn.Parameter) for each in operands)
    return "buffer" if kinds.get(False) == "made" and not meets_a_weight else "cast-model"


def in_optimizer(run: WatchedRun, call: FailedCall, optimizer: Optimizer) -> Ruling | None:
    """A parameter whose gradient or state has another dtype than it has itself."""
    states = getattr(optimizer.ref(), "state", {})
    for param in optimizer.params:
        held = {"gradient": param.grad}
        held.update({f"`{key}`": value for key, value in states.get(param, {}).items()})
        for name, tensor in held.items():
            is_like = isinstance(tensor, torch.Tensor) and tensor.shape == param.shape
            if tensor is None or not is_like or not param.dim() or tensor.dtype is param.dtype:
                continue
            source = dtype_source(run, run.trail.lineage(), param)
            weight = ToldOperand(param, run.name_of(param), source)
            return Ruling(
                "dtype-mismatch",
                call.site,
                f"{weight} Its {name} in {optimizer.name} is "
                f"{dtype_name(tensor.dtype)}, and autocast does not cast an optimizer's update.",
                "cast-model",
                f"Cast each {name} to its parameter's dtype before the step, or cast the model "
                "before the optimizer is made or loaded, and not after.",
            )
    return None
