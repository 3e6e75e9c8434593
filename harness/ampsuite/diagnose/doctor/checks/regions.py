"""Autocast that misses the model, and autocast that reaches into a compiled backward pass."""

import sys
import weakref
from typing import Any, NamedTuple

import torch

from ampsuite.compat import compiler, watchpoints
from ampsuite.compat.tensors import SIXTEEN_BIT, autocast_dtype, dtype_name
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import Backward, Forward
from ampsuite.diagnose.doctor.observe.lineage import Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying
from ampsuite.diagnose.sites import Site

_PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "addmm", "einsum", "conv1d", "conv2d"})


class AskedRegion(NamedTuple):
    """An autocast object that was made with 16 bits enabled."""

    site: Site
    device: str
    region: "weakref.ref[Any]"


class Outside(NamedTuple):
    """A call of a model with fp32 weights, where autocast was off."""

    site: Site
    name: str
    device: str


class MissedModel(Check):
    OPS = _PRODUCTS

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._request: AskedRegion | None = None
        self._outside: Outside | None = None
        self._entered = self._served = False

    def install(self, spies: Spies) -> None:
        # Not the autocast class itself: TorchScript compiles its methods from their source.
        spies.spy(torch, "is_autocast_cache_enabled", self._asked, unless=lambda: self._served)

    def _asked(self) -> Spying:
        """autocast's constructor calls this before it can disable itself, and so does entering."""
        frame = sys._getframe(4)  # beyond `_begin`, the guard and the wrapper
        region, given = frame.f_locals.get("self"), frame.f_locals
        if not isinstance(region, torch.autocast):
            return
        asks_for_16_bits = given.get("enabled") and given.get("dtype") in (None, *SIXTEEN_BIT)
        if frame.f_code.co_name == "__enter__":
            self._entered |= self._request is not None and region is self._request.region()
            # A region inside a model, or inside another, decides for itself what runs in fp32.
            self._served |= bool(self.run.thread.modules or autocast_dtype())
        elif asks_for_16_bits and not self._entered and sites.called_by_user():
            self._request = AskedRegion(sites.here(), given["device_type"], weakref.ref(region))
        yield

    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None:
        weight = None if self._served else next(module.parameters(), None)
        if weight is None:
            return
        self._served = weight.dtype in SIXTEEN_BIT or bool(autocast_dtype(weight.device.type))
        if self._outside is None or (forward.with_grad and not self.run.seen.backward_passes):
            self._outside = Outside(forward.site, type(module).__name__, weight.device.type)

    def on_op(self, op: Op) -> None:
        self._served |= getattr(op.output, "dtype", None) in SIXTEEN_BIT

    def on_finish(self) -> None:
        run, request, outside = self.run, self._request, self._outside
        if self._served or not request or not outside or run.compiled or run.ended_badly:
            return
        site = request.site
        if not self._entered:
            if request.region() is not None:  # kept, for a setting that is off
                return
            why = "This autocast object is made, and no `with` enters it"
        elif request.device != outside.device:
            if run.seen.scaler_disabled_itself:  # a script for a GPU, on a machine with none
                return
            why = f"Autocast is for {request.device}, and the weights are on {outside.device}"
        elif not run.seen.precisions:
            why = "Autocast disabled itself, as its warning says"
        else:
            site = outside.site
            why = f"This call is outside the region at {request.site}, or in another thread"
        evidence = f"{why}, so `{outside.name}` never ran in 16 bits."
        run.report("autocast-not-applied", site, evidence, step=1)


class CompiledBackward(Check):
    """Reads the graphs that the compiler captures, and none of their values."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._compiled_at: Site | None = None
        self._evidence = ""

    def install(self, spies: Spies) -> None:
        self._spies = spies
        spies.spy(torch.nn.Module, "compile", self._compile_in_place)

    def _compile_in_place(self, *_: Any, **__: Any) -> Spying:
        yield
        self.on_compile(sites.here())

    def on_compile(self, site: Site) -> None:
        if self._compiled_at is None and (hook := compiler.graph_hook()):
            self._spies.spy(*hook, self._captured, while_compiling=True)
        self._compiled_at = site

    def _captured(self, capture: Any, graph: Any, *_: Any, **__: Any) -> Spying:
        dtype = autocast_dtype()
        if dtype and compiler.backward_follows_autocast() and compiler.traces_backward(capture):
            for name, frames in compiler.trained_in_fp32(graph):
                if name in _PRODUCTS or name == "scaled_dot_product_attention":
                    own = [Site(file, int(line)) for file, line in frames if sites.is_users(file)]
                    self._evidence = (
                        f"`{name}`{f' at {own[-1]}' if own else ''} runs in fp32, with autocast "
                        f"disabled. The compiled code is called under {dtype_name(dtype)} "
                        f"autocast, so its gradients are computed in {dtype_name(dtype)}, where "
                        "eager mode keeps fp32."
                    )
                    break
        yield

    def on_backward_begins(self, backward: Backward) -> None:
        # Under autocast, an eager backward pass would be cast as well.
        if self._evidence and self._compiled_at and not watchpoints.autocast_depth():
            remedy = compiler.BACKWARD_SETTING and (
                f'Set `{compiler.BACKWARD_SETTING} = "off"` before compiling, or open the autocast '
                "region inside the compiled function."
            )
            self.run.report(
                "compiled-backward-autocast", self._compiled_at, self._evidence, remedy=remedy
            )
            self._evidence = ""
