"""What a failing call was given, and which casts make it work."""

import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.tensors import (
    SIXTEEN_BIT,
    autocast_dtype,
    nodes_behind,
    tensors_in,
)
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks import replay
from ampsuite.diagnose.doctor.observe.lineage import Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun, headline

_DOTTED_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*")
_MOST_LINES_A_CALL = 24
_MOST_BACKWARD_REPLAYS = 64


@dataclass
class FailedCall:
    site: sites.Site
    operands: list[torch.Tensor]
    names: dict[int, str]  # by a tensor's id, as the code spells them
    op: Op | None = None  # None if the call was not traced
    in_backward: bool = False
    # The dtypes in which the call works, if all operands have it. None if it cannot be replayed.
    works_in: list[torch.dtype] | None = None
    is_autocasts_doing: bool = False  # it works in fp32, but only with autocast off

    @property
    def dtypes(self) -> list[torch.dtype]:
        return list(dict.fromkeys(each.dtype for each in self.operands if each.is_floating_point()))


def examine(run: WatchedRun, error: Exception, op: Op | None) -> FailedCall:
    frames = sites.frames_of(error)
    named = (dict(_tensors_named(*frames[0])) or _arguments(frames[0][0])) if frames else {}
    own = next((each for each in frames if sites.is_users(each[0].f_code.co_filename)), None)
    spelt = {**named, **dict(_tensors_named(*own) if own else ())}
    names = {id(tensor): f"`{name}`" for name, tensor in spelt.items()}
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
                call.is_autocasts_doing = attempt(torch.float32) is None
    return call


def _is_same(again: Exception | None, error: Exception) -> bool:
    return again is not None and headline(again) == headline(error)


def _op_whose_backward_fails(run: WatchedRun, error: Exception) -> Op | None:
    """Autograd does not say which node raised, so each line's op is differentiated alone."""
    graph = set(nodes_behind(run.backwards[-1].roots))
    suspects = {
        (op.site, op.name): op
        for op in reversed(run.trail.ops)
        if any(each.grad_fn in graph for each in tensors_in(op.output))
        and any(each.dtype in (*SIXTEEN_BIT, torch.float64) for each in op.operands)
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
    for number in range(line, line + _MOST_LINES_A_CALL):
        source += linecache.getline(frame.f_code.co_filename, number).partition("#")[0]
        if source.count("(") <= source.count(")"):
            break
    return source


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, torch.nn.Module):
        return watchpoints.members(owner).get(name)
    return getattr(owner, "__dict__", {}).get(name)
