"""Watches the forward pass: each torch call, each module call, and where parameters come from."""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ampsuite.compat import compiler, frameworks, watchpoints
from ampsuite.compat.patching import erase_hidden_frames, hidden
from ampsuite.compat.tensors import SIXTEEN_BIT, autocast_dtype, tensors_in
from ampsuite.compat.watchpoints import is_compiling, swap_compiler
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.events import Call, Forward
from ampsuite.diagnose.doctor.observe.op_log import Op
from ampsuite.diagnose.doctor.observe.run import ParameterOrigin, WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying

_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow")}
_SYNONYMS = {"truediv": "div", "rtruediv": "rdiv", "true_divide": "div", "clip": "clamp"}
# These give no tensor, but are where a value leaves torch.
EXITS = {"item", "bool", "float", "tolist", "numpy", "array"}
_NO_KWARGS: dict[str, Any] = {}
_MOST_CALLS_IN_A_ROW = 20_000

# In eval mode these take a fused path, which they leave if they notice a function mode.
_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MOST_PARAMETERS = 100_000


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
    """Records each torch call that the script makes, for as long as the budget allows.

    A function mode sits above autocast and autograd and passes each call on unchanged, so results
    are bit-identical. A dispatch mode would not do: some kernels take another path under one.
    """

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
        """Takes the mode off the stack. Returns whether it was on."""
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
            run.op_log.add(op)
            for listener in run.events.op_listeners.get(name, ()):
                run.guard.call(listener.on_op, op)
        except Exception as fault:
            run.guard.note(fault)


# On one line, so that its first line is the line of the call.
_call = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


_callers: dict[tuple[int, int], tuple[types.CodeType, Any]] = {}


def _call_as(frame: types.FrameType, func: Any) -> Any:
    """`_call` with the caller's file and line, so that torch's warnings name that line."""
    while frame.f_back is not None and _is_handing_over(frame, func):
        frame = frame.f_back
    key = (id(frame.f_code), frame.f_lasti)
    known = _callers.get(key)
    if known is None or known[1].__globals__ is not frame.f_globals:
        if len(_callers) > 20_000:
            _callers.clear()
        code = _call.replace(
            co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno or 1
        )
        known = _callers[key] = (frame.f_code, types.FunctionType(code, frame.f_globals))
    return known[1]


def _is_handing_over(frame: types.FrameType, func: Any) -> bool:
    code = frame.f_code
    return code.co_name == "handle_torch_function" or code is getattr(func, "__code__", None)


def forget_callers() -> None:
    _callers.clear()


class Modules:
    """Watches module calls, and where each parameter is made, frozen, cast and loaded."""

    def __init__(self, run: WatchedRun, tracer: Tracer) -> None:
        self._run = run
        self._tracer = tracer
        self._default_dtype_at: sites.Site | None = None
        self._last_cast: dict[torch.dtype, sites.Site] = {}

    def install(self, spies: Spies) -> None:
        run, self._spies = self._run, spies
        spies.replace(
            nn.Module, "__call__", self._watched(nn.Module.__call__), keep_if_wrapped=True
        )
        spies.spy(nn.Module, watchpoints.MODULE_CONVERSION, self._convert)
        spies.spy(nn.Module, "load_state_dict", self._load)
        spies.spy(nn.Parameter, "__new__", self._new_parameter)
        spies.spy(nn.Parameter, "requires_grad_", self._requires_grad)
        spies.spy(nn.Parameter, "__setattr__", self._set_attribute, unless=lambda: run.in_zero_grad)
        spies.spy(torch, "compile", self._compile)
        spies.spy(torch, "set_default_dtype", self._set_default_dtype)

    def _watched(self, original: Any) -> Any:
        """The hottest wrapper, so it is written out and does little for an inner module."""
        run, guard, budget = self._run, self._run.guard, self._run.budget

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not guard.active:
                return original(module, *args, **kwargs)
            stack = run.thread.modules
            budget.module_calls += 1
            paused = False
            if not stack or run.in_backward or run.cache_watch or not torch.is_grad_enabled():
                paused = guard.call(self._enter, module, args, kwargs)
            stack.append(module)
            try:
                output = original(module, *args, **kwargs)
            except BaseException as error:
                callback = swap_compiler(None)
                guard.call(run.failed, error)
                erase_hidden_frames(error)
                swap_compiler(callback)
                raise
            finally:
                stack.pop()
                if paused:
                    guard.call(self._tracer.resume)
            if not run.tracing and (budget.traces_modules or not stack) and not run.in_backward:
                guard.call(self._leave, module, args, kwargs, output)
            return output

        return functools.wraps(original)(hidden(__call__))

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Returns whether it paused the tracer for this module."""
        run = self._run
        if not run.thread.modules and not run.in_backward:
            self._begin_forward(module, args, kwargs)
        run.events.on_module(module)
        return isinstance(module, _FAST_PATHS) and not module.training and self._tracer.pause()

    def _begin_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        run = self._run
        if watchpoints.is_compiled(module):
            self._stop_tracing()
        dtype = autocast_dtype()
        forward = Forward(
            weakref.ref(module), sites.here(), run.tick(), torch.is_grad_enabled(), dtype
        )
        run.saw_precision(dtype)
        run.events.on_work_begins()
        run.forwards.append(forward)
        run.seen.forward_passes += 1
        run.seen.expects_steps |= forward.with_grad and module.training and bool(run.optimizers)
        data = tuple(each for each in tensors_in((args, kwargs)) if each.is_leaf)
        run.budget.saw_input(max((n for t in data if not t.is_nested for n in t.shape), default=0))
        name = type(module).__name__
        run.op_log.add_call(Op(name, None, data, {}, None, forward.site, module, forward))
        run.events.on_forward(forward, module, (args, kwargs))
        if run.budget.op_calls < 100_000:
            self._tracer.resume()
        else:  # a long stretch with no step, such as an evaluation
            self._tracer.pause()

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        run = self._run
        site = sites.here()
        op = Op(type(module).__name__, None, args, kwargs, output, site, module)
        op.forward = run.forwards[-1] if run.forwards else None
        op.no_grad_at = None if torch.is_grad_enabled() else site
        run.op_log.add(op)

    def _compile(self, *_: Any, **__: Any) -> Spying:
        # torch compiles parts of itself as it is imported; only the script's own call counts.
        if not sites.called_from_outside_torch():
            return
        yield
        # A library may wrap functions that this run never calls.
        if hook := None if sites.called_by_user() else compiler.frame_hook():
            self._spies.spy(*hook, self._frame_to_be_compiled, while_compiling=True)
        else:
            self._stop_tracing()
        self._run.events.on_compile(sites.here())

    def _frame_to_be_compiled(self, *_: Any, **__: Any) -> Spying:
        self._stop_tracing()
        yield

    def _stop_tracing(self) -> None:
        """The compiler would trace the tracer."""
        self._run.compiled = True
        self._tracer.allowed = False
        self._tracer.pause()

    def _origin(self, param: torch.Tensor) -> ParameterOrigin:
        return self._run.origins.setdefault(id(param), ParameterOrigin((), 0))

    def _new_parameter(self, *_: Any, **__: Any) -> Spying:
        param, error = yield
        if error is None:
            known = self._run.origins
            if len(known) > _MOST_PARAMETERS:
                del known[next(iter(known))]
            made_at = sites.stack()
            known[id(param)] = ParameterOrigin(made_at, self._run.tick())
            if param.dtype is torch.get_default_dtype() is not torch.float32:
                known[id(param)].cast_at = self._default_dtype_at
            elif frameworks.local(param) is not param:  # FSDP2's shard of an older parameter
                known[id(param)].cast_at = self._last_cast.get(param.dtype)
            if not param.requires_grad:
                known[id(param)].frozen_at = made_at[0]

    def _set_default_dtype(self, *_: Any, **__: Any) -> Spying:
        self._default_dtype_at = sites.here()
        yield
        self._note_who_casts(torch.get_default_dtype())

    def _requires_grad(self, param: torch.Tensor, requires_grad: bool = True) -> Spying:
        if param.requires_grad and not requires_grad:
            self._origin(param).frozen_at = sites.here()
        yield

    def _set_attribute(self, param: torch.Tensor, name: str, value: Any) -> Spying:
        if name == "requires_grad":
            yield from self._requires_grad(param, value)
        elif name == "data" and getattr(value, "dtype", param.dtype) != param.dtype:
            self._origin(param).cast_at = sites.here()
        elif name == "grad":
            self._run.events.on_gradient_to_be_assigned(param, value)
            yield
            self._run.events.on_gradient_assigned(param, value)

    def _convert(self, module: nn.Module, *_: Any, **__: Any) -> Spying:
        before = [param.dtype for param in watchpoints.own_parameters(module)]
        yield
        for dtype, param in zip(before, watchpoints.own_parameters(module), strict=False):
            if dtype != param.dtype:
                self._origin(param).cast_at = self._last_cast[param.dtype] = sites.here()
                self._note_who_casts(param.dtype)

    def _note_who_casts(self, dtype: torch.dtype) -> None:
        if dtype in SIXTEEN_BIT and not sites.called_by_user():
            by_setting = frameworks.calling_framework() in ("Lightning", "Fabric")
            self._run.setup.framework_casts_weights |= by_setting

    def _load(self, *_: Any, **__: Any) -> Spying:
        yield
        run = self._run
        run.weights_loaded = Call(sites.here(), run.tick(), run.steps_done + 1)
