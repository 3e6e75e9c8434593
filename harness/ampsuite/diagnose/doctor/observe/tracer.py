"""Sees each torch call that the script makes, for as long as that is cheap.

A function mode sits above autocast and autograd and passes each call on as it came, so results
are bit-identical. A dispatch mode would not do: some kernels take another path under one.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.patching import erase_hidden_frames, hidden
from ampsuite.compat.watchpoints import is_compiling
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.lineage import Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun

_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow")}
_SYNONYMS = {"truediv": "div", "rtruediv": "rdiv", "true_divide": "div", "clip": "clamp"}
# These give no tensor, but are where a value leaves torch.
EXITS = {"item", "float", "tolist", "numpy", "array"}
_NO_KWARGS: dict[str, Any] = {}
_MOST_CALLS_IN_A_ROW = 20_000


@functools.lru_cache(maxsize=4096)
def _identify(function: Any) -> tuple[str, bool]:
    """A plain name for the function, and whether it writes to its first argument."""
    name = getattr(function, "__name__", "op")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "property"), False
    in_place = name in _IN_PLACE_OPERATORS or name == "__setitem__"
    plain = (name[3:] if name in _IN_PLACE_OPERATORS else name).strip("_").removeprefix("foreach_")
    in_place = in_place or (name.endswith("_") and not name.endswith("__"))
    return _SYNONYMS.get(plain, plain), in_place and plain != "requires_grad"


class Tracer(watchpoints.FunctionMode):
    def __init__(self, run: WatchedRun, before_write: Callable[..., None]) -> None:
        super().__init__()
        self.allowed = watchpoints.CAN_TRACE
        self._run = run
        self._before_write = before_write
        self._no_grad_at: sites.Site | None = None
        self._in_a_row = 0

    def resume(self) -> None:
        """Goes on this thread's stack, but never inside a mode that someone will pop."""
        self._in_a_row = 0
        modes = watchpoints.function_modes() if watchpoints.CAN_TRACE else []
        if not (self.allowed and self._run.budget.traces_ops):
            self.pause()
        elif all(map(watchpoints.is_default_device_mode, modes)):
            watchpoints.push_mode(self)
            self._run.tracing = True

    def pause(self) -> bool:
        self._run.tracing = False
        return watchpoints.CAN_TRACE and watchpoints.remove_mode(self)

    @hidden
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or _NO_KWARGS
        if is_compiling():
            return func(*args, **kwargs)
        run = self._run
        run.budget.op_calls += 1
        self._in_a_row += 1
        watching = self._in_a_row < _MOST_CALLS_IN_A_ROW and run.guard.active
        name, in_place = _identify(func) if watching and func.__hash__ else ("", False)
        if in_place and args:
            run.guard.call(self._before_write, name, args[0])
        try:
            result = _call_as(sys._getframe(1), func)(func, args, kwargs)
        except BaseException as error:
            traceback = error.__traceback__
            if traceback is not None and traceback.tb_next is not None:
                traceback.tb_next = traceback.tb_next.tb_next
            run.guard.call(self._failed, error, name, in_place, func, args, kwargs)
            erase_hidden_frames(error)
            raise
        if not name or watchpoints.is_symbolic():
            return result
        if in_place or isinstance(result, (torch.Tensor, tuple, list)) or name in EXITS:
            if type(result) is not torch.Size:
                self._record(name, in_place, func, args, kwargs, result)
        elif name == "set_grad_enabled":
            self._no_grad_at = None if args[0] else self._no_grad_at or sites.here()
        return result

    def _failed(
        self, error: BaseException, name: str, in_place: bool, func: Any, args: Any, kwargs: Any
    ) -> None:
        op = Op(name, func, args, kwargs, None, sites.here(), in_place=in_place)
        op.module = next(reversed(self._run.thread.modules), None)
        self._run.failed(error, op if name else None)

    def _record(
        self, name: str, in_place: bool, func: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        run = self._run
        try:
            in_place = bool(args) and (in_place or kwargs.get("inplace") is True)
            if in_place:
                result = args[0]
            elif args and result is args[0]:
                return
            modules = run.thread.modules
            op = Op(name, func, args, kwargs, result, sites.here(), in_place=in_place)
            if modules:
                op.module, op.forward = modules[-1], run.forwards[-1]
            if not torch.is_grad_enabled():
                op.no_grad_at = self._no_grad_at or op.site
            run.trail.add(op)
            for listener in run.tell.op_listeners.get(name, ()):
                run.guard.call(listener.on_op, op)
        except Exception as fault:
            run.guard.note(fault)


# On one line, so that its first line is the line of the call.
_call = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


_stand_ins: dict[tuple[int, int], tuple[types.CodeType, Any]] = {}


def _call_as(frame: types.FrameType, func: Any) -> Any:
    """`_call` with the caller's file and line, so that torch's warnings name that line."""
    while frame.f_back is not None and _is_handing_over(frame, func):
        frame = frame.f_back
    key = (id(frame.f_code), frame.f_lasti)
    known = _stand_ins.get(key)
    if known is None or known[1].__globals__ is not frame.f_globals:
        if len(_stand_ins) > 20_000:
            _stand_ins.clear()
        code = _call.replace(
            co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno or 1
        )
        known = _stand_ins[key] = (frame.f_code, types.FunctionType(code, frame.f_globals))
    return known[1]


def _is_handing_over(frame: types.FrameType, func: Any) -> bool:
    code = frame.f_code
    return code.co_name == "handle_torch_function" or code is getattr(func, "__code__", None)


def forget_callers() -> None:
    _stand_ins.clear()
