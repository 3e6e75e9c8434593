"""Explains a call that failed on its dtypes: where each came from, and which cast fixes it.

A complex tensor counts as the dtype of its parts, so complex32 is treated like fp16.
"""

import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from ampsuite.causes import CAUSES
from ampsuite.compat import frameworks, watchpoints
from ampsuite.compat.tensors import (
    SIXTEEN_BIT,
    autocast_dtype,
    dtype_at,
    dtype_name,
    nodes_behind,
    precision_of,
    tensors_in,
)
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.advice import in_fp32
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.checks.replay import CASTS
from ampsuite.diagnose.doctor.observe.events import Optimizer
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import Fault, WatchedRun, headline

_DOTTED_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*")
_MOST_LINES_PER_CALL = 24
_MOST_BACKWARD_REPLAYS = 64

_MOST_LINKS = 3

_AUTOCAST_OFF = ', and turn autocast off around it with `torch.autocast("cuda", enabled=False)`'
_PRODUCT_WORDS = ("linear", "matmul", "mm", "conv", "einsum", "attention")


@dataclass
class FailedCall:
    """What a failing call was given, and in which dtypes it works."""

    site: sites.Site
    operands: list[torch.Tensor]
    names: dict[int, str]  # by a tensor's id, as the code spells them
    op: Op | None = None  # None if the call was not traced
    in_backward: bool = False
    # The dtypes in which the call works, if all operands have it. None if it cannot be replayed.
    works_in: list[torch.dtype] | None = None
    needs_autocast_off: bool = False  # it works in fp32, but only with autocast off

    @property
    def dtypes(self) -> list[torch.dtype]:
        return list(dict.fromkeys(filter(None, map(precision_of, self.operands))))


def examine(run: WatchedRun, error: Exception, op: Op | None) -> FailedCall:
    """Finds the call's operands and, if it was traced, replays it in each of their dtypes."""
    frames = sites.frames_of(error)
    named = (dict(_tensors_named(*frames[0])) or _arguments(frames[0][0])) if frames else {}
    own = next((each for each in frames if sites.is_users(each[0].f_code.co_filename)), None)
    spelled = {**named, **dict(_tensors_named(*own) if own else ())}
    names = {id(tensor): f"`{name}`" for name, tensor in spelled.items()}
    in_backward = op is None and bool(run.backwards) and run.backwards[-1].failed
    if in_backward and not run.thread.modules:
        op = _op_whose_backward_fails(run, error)
    if op is None:
        return FailedCall(sites.of_error(error), [*named.values()], names, None, in_backward)
    call = FailedCall(op.site, op.operands, names, op, in_backward)
    attempt = functools.partial(replay.error_of, op, backward=in_backward)
    if _is_same(attempt(None), error):
        candidates = dict.fromkeys([*call.dtypes, torch.float32])
        call.works_in = [each for each in candidates if attempt(each) is None]
        if not call.works_in and autocast_dtype():
            with watchpoints.without_autocast():
                call.needs_autocast_off = attempt(torch.float32) is None
    return call


def _is_same(again: Exception | None, error: Exception) -> bool:
    return again is not None and headline(again) == headline(error)


def _op_whose_backward_fails(run: WatchedRun, error: Exception) -> Op | None:
    """Autograd does not say which node raised, so each line's op is differentiated alone."""
    graph = set(nodes_behind(run.backwards[-1].roots))
    suspects = {
        (op.site, op.name): op
        for op in reversed(run.op_log.ops)
        if any(each.grad_fn in graph for each in tensors_in(op.output))
        and any(precision_of(each) in (*SIXTEEN_BIT, torch.float64) for each in op.operands)
    }
    for op in list(suspects.values())[:_MOST_BACKWARD_REPLAYS]:
        if _is_same(replay.error_of(op, None, backward=True), error):
            return op
    return None


def _tensors_named(frame: FrameType, line: int) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that a line's source names. None of the script's code is run to find them."""
    scope = {**frame.f_globals, **frame.f_locals}
    for dotted in _DOTTED_NAME.findall(_call_at(frame, line)):
        name, *rest = dotted.split(".")
        value = scope.get(name)
        while rest and not isinstance(value, torch.Tensor):
            name, value = f"{name}.{rest[0]}", _attribute(value, rest.pop(0))
        if isinstance(value, torch.Tensor):
            yield name, value


def _arguments(frame: FrameType) -> dict[str, torch.Tensor]:
    """For a line that only raises, or that passes `*args` on: what its function was given."""
    given = inspect.getargvalues(frame)
    found = {name: given.locals.get(name) for name in given.args}
    found.update(
        (f"{given.varargs}[{index}]", value)
        for index, value in enumerate(given.locals.get(given.varargs or "", ()))
    )
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}


def _call_at(frame: FrameType, line: int) -> str:
    source = ""
    for number in range(line, line + _MOST_LINES_PER_CALL):
        source += linecache.getline(frame.f_code.co_filename, number).partition("#")[0]
        if source.count("(") <= source.count(")"):
            break
    return source


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, torch.nn.Module):
        return watchpoints.members(owner).get(name)
    return getattr(owner, "__dict__", {}).get(name)


class DtypeSource(NamedTuple):
    kind: Literal["weight", "autocast", "cast", "made", "unseen"]
    story: str  # completes "`x` is fp16: ..."


def dtype_source(
    run: WatchedRun, lineage: Lineage, tensor: torch.Tensor, user: Op | None = None
) -> DtypeSource:
    """Follows the tensor back through the ops that only passed its dtype on."""
    links: list[str] = []
    start = tensor
    while not isinstance(tensor, torch.nn.Parameter) and (op := lineage.maker(tensor, user)):
        floats = [each for each in op.inputs if precision_of(each)]
        donor = next((each for each in floats if precision_of(each) is precision_of(tensor)), None)
        if decided := _decided_by(op, tensor, floats, donor):
            return decided._replace(story=_chain(links, decided.story))
        assert donor is not None
        if not op.in_place and any(_bits(each) < _bits(donor) for each in floats):
            links.append(f"{_op_at(op)} promoted it, to match an operand")
        elif op.name.endswith("_like") or op.name.startswith("new_"):
            links.append(f"{_op_at(op)} copied the dtype of a tensor")
        tensor, user = donor, op
    kind, story = _at_rest(run, tensor)
    if tensor is not start and (name := run.name_in_model(tensor)):
        story = f"the dtype comes from {name}, and {story}"
    return DtypeSource(kind, _chain(links, story))


def _bits(tensor: torch.Tensor) -> int:
    return 8 * tensor.element_size() // (2 if tensor.dtype.is_complex else 1)


def _chain(links: list[str], last: str) -> str:
    return "; before that, ".join([*list(dict.fromkeys(links))[:_MOST_LINKS], last])


def _op_at(op: Op) -> str:
    return f"`{op.name}` at {op.site}"


def _decided_by(
    op: Op, tensor: torch.Tensor, floats: list[torch.Tensor], donor: torch.Tensor | None
) -> DtypeSource | None:
    """How the op chose its result's dtype, or None if it only passed an operand's on."""
    if op.in_place and donor is not None:
        return None
    dtype = dtype_name(tensor.dtype)
    is_named = any(isinstance(each, torch.dtype) for each in (*op.args, *op.kwargs.values()))
    if op.name in CASTS and op.operands[0].dtype is not tensor.dtype:
        return DtypeSource("cast", f"{_op_at(op)} cast it from {dtype_name(op.operands[0].dtype)}")
    if op.name not in CASTS and (is_named or not floats):
        how = "as asked" if is_named else "the default, as no `dtype` was given"
        return DtypeSource("made", f"{_op_at(op)} made it in {dtype}, {how}")
    is_narrowed = tensor.dtype in SIXTEEN_BIT and any(
        each.dtype is not tensor.dtype and each.dim() for each in floats
    )
    if op.function is None and (donor is None or is_narrowed):
        return DtypeSource("autocast", f"{_op_at(op)} returned {dtype}")
    if donor is None or (is_narrowed and op.name not in CASTS):
        return DtypeSource("autocast", f"autocast ran {_op_at(op)} in {dtype}")
    return None


def _at_rest(run: WatchedRun, tensor: torch.Tensor) -> DtypeSource:
    """For a tensor that no recorded op has made."""
    known = run.origins.get(id(tensor)) if isinstance(tensor, torch.nn.Parameter) else None
    if known and known.cast_at:
        return DtypeSource("weight", f"it was cast at {known.cast_at}")
    is_weight = isinstance(tensor, torch.nn.Parameter) or bool(run.name_in_model(tensor))
    policies = (each for model in run.models() for each in frameworks.policies(model))
    if is_weight and (library := next((k for k, v in policies if v is tensor.dtype), None)):
        return DtypeSource("weight", f"{library}'s mixed-precision policy cast it")
    if known and known.made_at:
        return DtypeSource(
            "weight", f"it was created with that dtype at {known.made_at[0]}, and never cast"
        )
    if is_weight:
        is_left = tensor.dtype not in SIXTEEN_BIT and not tensor.requires_grad
        return DtypeSource("made" if is_left else "weight", "the model holds it in that dtype")
    return DtypeSource("unseen", "it was made before the ops that were kept, or unseen")


class Operand(NamedTuple):
    """An operand of the failed call, under the name that the user knows."""

    tensor: torch.Tensor
    name: str
    source: DtypeSource

    @property
    def precision(self) -> torch.dtype | None:
        return precision_of(self.tensor)

    def cast_to(self, precision: torch.dtype) -> str:
        dtype = dtype_at(precision, self.tensor)
        method = "`.float()`" if dtype is torch.float32 else f"`.to({dtype})`"
        return f"Cast {self.name} with {method}"

    def __str__(self) -> str:
        name = self.name[0].upper() + self.name[1:]
        return f"{name} is {dtype_name(self.tensor.dtype)}: {self.source.story}."


def operands_of(run: WatchedRun, call: FailedCall) -> list[Operand]:
    """One operand for each floating dtype."""
    lineage, op = run.op_log.lineage(), call.op
    operands: dict[torch.dtype, Operand] = {}
    for number, tensor in enumerate(call.operands, 1):
        if (precision := precision_of(tensor)) and precision not in operands:
            source = dtype_source(run, lineage, tensor, op if call.in_backward else None)
            name = run.name_in_model(tensor) or call.names.get(id(tensor), f"operand {number}")
            if holder := _plain_holder(run, tensor):
                story = f"{source.story}; `.to()` skips it, as a plain attribute of {holder}"
                source = DtypeSource("made", story)
            operands[precision] = Operand(tensor, name, source)
    return list(operands.values())


def _plain_holder(run: WatchedRun, tensor: torch.Tensor) -> str | None:
    """The module that holds the tensor as neither a parameter nor a buffer, if any."""
    modules = (module for model in run.models() for module in model.modules())
    holders = (each for each in modules if any(value is tensor for value in vars(each).values()))
    holder = next(holders, None) if tensor.dtype not in SIXTEEN_BIT else None
    return None if holder is None else run.name_of(holder)


def mismatch(run: WatchedRun, call: FailedCall) -> Fault:
    """For a call whose operands differ in dtype."""
    operands = operands_of(run, call)
    facts = " ".join([*map(str, operands), _why_autocast_did_not_help(run, call)]).strip()
    if call.needs_autocast_off:
        return Fault("dtype-mismatch", call.site, facts, remedy=in_fp32("this call", True))
    if len(operands) < 2:
        remedy = "Cast the operands to the dtype that the error asks for, just before this call."
        facts = facts if operands else f"{CAUSES['dtype-mismatch'].summary} They were not seen."
        return Fault("dtype-mismatch", call.site, facts, remedy=remedy)
    kept = _to_keep(call, operands)
    return Fault(
        "dtype-mismatch",
        call.site,
        facts,
        _situation(call, operands),
        _remedy(call, operands, kept),
    )


def no_kernel(run: WatchedRun, call: FailedCall, releases: str) -> Fault:
    """For a call that lacks a 16-bit kernel. `releases` says which release of torch has one."""
    narrow = [each for each in operands_of(run, call) if each.precision in SIXTEEN_BIT]
    is_numpy = call.op is not None and call.op.name in ("numpy", "array")
    facts = [*map(str, narrow)]
    if call.op is not None and narrow:
        what = f"{'the backward pass of ' * call.in_backward}`{call.op.name}`"
        what = "NumPy" if is_numpy else f"On {narrow[0].tensor.device.type}, {what}"
        proof = ", and the same call works in fp32" * bool(call.works_in)
        facts.append(f"{what} lacks that dtype{proof}.")
    else:
        facts.append(CAUSES["no-16-bit-kernel"].summary)
    remedy = in_fp32("this call", True) if call.needs_autocast_off else ""
    if narrow and not is_numpy:
        off = _AUTOCAST_OFF if autocast_dtype() else ""
        remedy = f"{narrow[0].cast_to(torch.float32)} for this call{off}."
    evidence = " ".join([*facts, releases]).strip()
    return Fault("no-16-bit-kernel", call.site, evidence, "numpy" * is_numpy, remedy)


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
    if any(each.is_complex() for each in call.operands):
        return "Autocast never casts a complex tensor."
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


def _to_keep(call: FailedCall, operands: list[Operand]) -> Operand | None:
    """The operand whose dtype the others should take. None if the call works only in fp32."""
    if _writes(call) and call.op is not None:
        target = call.op.kwargs.get("out", call.operands[0])
        operands = [each for each in operands if each.precision is precision_of(target)]
    # A loss needs the range, and few ops take complex32.
    prefers_fp32 = call.op is not None and bool(re.search("loss|entropy|complex", call.op.name))
    works = call.works_in or call.dtypes
    return max(
        (each for each in operands if each.precision in works),
        key=lambda each: (
            isinstance(each.tensor, torch.nn.Parameter),
            prefers_fp32 and each.precision is torch.float32,
            each.source.kind not in ("made", "unseen"),
            each.precision is torch.float32,
        ),
        default=None,
    )


def _remedy(call: FailedCall, operands: list[Operand], kept: Operand | None) -> str:
    dtype = (kept and kept.precision) or torch.float32
    odd = next(each for each in operands if each.precision is not dtype)
    module = call.op.module if call.op else None
    where = f"where it enters this {type(module).__name__}" if _is_torchs(module) else "here"
    remedy = f"{odd.cast_to(dtype)} {where}"
    if odd.tensor.is_complex() and autocast_dtype():  # or it casts the real ops inside this one
        remedy += _AUTOCAST_OFF
    if call.works_in and dtype in call.works_in:
        remedy += "; with that cast, the call works"
    is_product = call.op is not None and any(word in call.op.name for word in _PRODUCT_WORDS)
    is_castable = is_product and not _writes(call) and torch.float64 not in call.dtypes
    is_castable &= not odd.tensor.is_complex()
    if is_castable and not call.in_backward and not watchpoints.autocast_depth():
        remedy += ". Or run this line under autocast"
    return f"{remedy}."


def _is_torchs(module: torch.nn.Module | None) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _situation(call: FailedCall, operands: list[Operand]) -> str:
    kinds = {each.precision in SIXTEEN_BIT: each.source.kind for each in operands}
    if _writes(call):
        return "assignment"
    if kinds.get(True) == "autocast":
        return "left-autocast"
    meets_a_weight = any(isinstance(each.tensor, torch.nn.Parameter) for each in operands)
    return "buffer" if kinds.get(False) == "made" and not meets_a_weight else "cast-model"


def in_optimizer(run: WatchedRun, call: FailedCall, optimizer: Optimizer) -> Fault | None:
    """A parameter whose gradient or state has another dtype than it has itself."""
    states = getattr(optimizer.ref(), "state", {})
    for param in optimizer.params:
        held = {"gradient": param.grad}
        held.update({f"`{key}`": value for key, value in states.get(param, {}).items()})
        for name, tensor in held.items():
            is_like = isinstance(tensor, torch.Tensor) and tensor.shape == param.shape
            if tensor is None or not is_like or not param.dim() or tensor.dtype is param.dtype:
                continue
            source = dtype_source(run, run.op_log.lineage(), param)
            weight = Operand(param, run.name_of(param), source)
            return Fault(
                "dtype-mismatch",
                call.site,
                f"{weight} Its {name} in {optimizer.name} is "
                f"{dtype_name(tensor.dtype)}, and autocast does not cast an optimizer's update.",
                "cast-model",
                f"Cast each {name} to its parameter's dtype before the step, or cast the model "
                "before the optimizer is made or loaded, and not after.",
            )
    return None
