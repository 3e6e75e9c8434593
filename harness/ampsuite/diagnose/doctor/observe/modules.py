"""Watches modules and parameters: calls, births, freezing, casts and loads."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from ampsuite.compat import compiler, frameworks, watchpoints
from ampsuite.compat.patching import erase_hidden_frames, hidden
from ampsuite.compat.tensors import autocast_dtype, tensors_in
from ampsuite.compat.watchpoints import is_compiling, swap_compiler
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.events import Call, Forward
from ampsuite.diagnose.doctor.observe.lineage import Op
from ampsuite.diagnose.doctor.observe.run import Provenance, WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying
from ampsuite.diagnose.doctor.observe.tracer import Tracer

# In eval mode these take a fused path, which they leave if they notice a function mode.
_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MOST_PARAMETERS = 100_000


class Modules:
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
        run = self._run
        if not run.thread.modules and not run.in_backward:
            self._begin_forward(module, args, kwargs)
        run.tell.on_module(module)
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
        run.tell.on_work_begins()
        run.forwards.append(forward)
        run.seen.forward_passes += 1
        data = tuple(each for each in tensors_in((args, kwargs)) if each.is_leaf)
        name = type(module).__name__
        run.trail.add_call(Op(name, None, data, {}, None, forward.site, module, forward))
        run.tell.on_forward(forward, module, (args, kwargs))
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
        run.trail.add(op)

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
        self._run.tell.on_compile(sites.here())

    def _frame_to_be_compiled(self, *_: Any, **__: Any) -> Spying:
        self._stop_tracing()
        yield

    def _stop_tracing(self) -> None:
        """The compiler would trace the tracer."""
        self._run.compiled = True
        self._tracer.allowed = False
        self._tracer.pause()

    def _provenance(self, param: torch.Tensor) -> Provenance:
        return self._run.provenance.setdefault(id(param), Provenance((), 0))

    def _new_parameter(self, *_: Any, **__: Any) -> Spying:
        param, error = yield
        if error is None:
            known = self._run.provenance
            if len(known) > _MOST_PARAMETERS:
                del known[next(iter(known))]
            born = sites.stack()
            known[id(param)] = Provenance(born, self._run.tick())
            if param.dtype is torch.get_default_dtype() is not torch.float32:
                known[id(param)].cast_at = self._default_dtype_at
            elif frameworks.local(param) is not param:  # FSDP2's shard of an older parameter
                known[id(param)].cast_at = self._last_cast.get(param.dtype)
            if not param.requires_grad:
                known[id(param)].frozen_at = born[0]

    def _set_default_dtype(self, *_: Any, **__: Any) -> Spying:
        self._default_dtype_at = sites.here()
        yield

    def _requires_grad(self, param: torch.Tensor, requires_grad: bool = True) -> Spying:
        if param.requires_grad and not requires_grad:
            self._provenance(param).frozen_at = sites.here()
        yield

    def _set_attribute(self, param: torch.Tensor, name: str, value: Any) -> Spying:
        if name == "requires_grad":
            yield from self._requires_grad(param, value)
        elif name == "data" and getattr(value, "dtype", param.dtype) != param.dtype:
            self._provenance(param).cast_at = sites.here()
        elif name == "grad":
            self._run.tell.on_gradient_to_be_assigned(param, value)
            yield
            self._run.tell.on_gradient_assigned(param, value)

    def _convert(self, module: nn.Module, *_: Any, **__: Any) -> Spying:
        before = [param.dtype for param in watchpoints.own_parameters(module)]
        yield
        for dtype, param in zip(before, watchpoints.own_parameters(module), strict=False):
            if dtype != param.dtype:
                self._provenance(param).cast_at = self._last_cast[param.dtype] = sites.here()

    def _load(self, *_: Any, **__: Any) -> Spying:
        yield
        run = self._run
        run.weights_loaded = Call(sites.here(), run.tick(), run.steps_done + 1)
