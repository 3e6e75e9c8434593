"""Autocast itself: its cache, the code that it misses or leaks into, and the GPU's support."""

import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from ampsuite.common import gpus
from ampsuite.compat import compiler, watchpoints
from ampsuite.compat.tensors import (
    SIXTEEN_BIT,
    autocast_dtype,
    dtype_name,
    leaves_behind,
    tensors_in,
)
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.events import Backward, Forward, StepAttempt
from ampsuite.diagnose.doctor.observe.op_log import Op
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun, headline
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying
from ampsuite.diagnose.sites import Site

_CACHED_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose2d,
    nn.MultiheadAttention,
)

_PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "addmm", "einsum", "conv1d", "conv2d"})


class AutocastCache(Check):
    """Follows autocast's cache of cast weights, and its state across regions and recomputes."""

    OPS = frozenset({"linear", "matmul", "mm", "addmm", "conv1d", "conv2d"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._opened_at: Site | None = None
        self._outer_dtype: torch.dtype | None = None
        self._nested_at: Site | None = None
        # Since the cache was last emptied:
        self._cached: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._stale: weakref.WeakKeyDictionary[nn.Module, StepAttempt] = weakref.WeakKeyDictionary()
        self._bare_weights: dict[int, StepAttempt | None] = {}  # used outside any module's call
        self._without_graph: dict[int, Site] = {}
        # Until the next backward pass:
        self._reused: dict[int, tuple[nn.Module, Site]] = {}
        self._to_recompute: dict[int, torch.dtype] = {}

    def install(self, spies: Spies) -> None:
        # Not the autocast class itself: TorchScript compiles its methods from their source.
        spies.spy(torch, "autocast_increment_nesting", self._entered)
        spies.spy(torch, "clear_autocast_cache", self._emptied)

    def _entered(self) -> Spying:
        depth, _ = yield
        dtype = autocast_dtype()
        self.run.saw_precision(dtype)
        if dtype is not None:  # under the emulation too, CUDA's autocast is reported as on
            self.run.setup.autocast_device = "cuda" if autocast_dtype("cuda") else "cpu"
        if depth == 1:
            self._opened_at, self._outer_dtype, self._nested_at = sites.here(), dtype, None
        elif dtype and self._outer_dtype and dtype is not self._outer_dtype:
            self._nested_at = sites.here()

    def _emptied(self) -> Spying:
        yield
        self._bare_weights.clear()
        if self._cached or self._without_graph:
            self._cached.clear()
            self._stale.clear()
            self._without_graph.clear()
            self.run.cache_watch = False

    def on_forward(self, forward: Forward, module: nn.Module, inputs: Any) -> None:
        if forward.autocast is None or self.run.compiled or not torch.is_autocast_cache_enabled():
            return
        self._check_leak(forward.site)
        self._cached.add(module)
        if step := self._stale.pop(module, None):
            self._report_stale(step, forward.site, forward.autocast)

    def _check_leak(self, site: Site) -> None:
        dtype = autocast_dtype()
        if dtype is not None and self._opened_at and not watchpoints.autocast_depth():
            self.run.report(
                "autocast-state-leak",
                self._opened_at,
                f"Every autocast region has been left, yet {dtype_name(dtype)} autocast is "
                f"still on at {site}.",
            )

    def on_error(self, error: Exception, op: Op | None) -> None:
        """The cache knows a weight, not the dtype that it was cast to."""
        if self._nested_at and "Half" in str(error) and "BFloat16" in str(error):
            self.run.report(
                "stale-autocast-cache",
                self._nested_at,
                "This region lies inside one of the other 16-bit dtype, and is served that one's "
                f"cached copy of a weight. torch said: {headline(error)}",
                remedy="Pass `cache_enabled=False` to this region.",
                explains=error,
            )

    def on_op(self, op: Op) -> None:
        dtype = None if op.forward else autocast_dtype()
        if dtype is None or not torch.is_autocast_cache_enabled():
            return
        for weight in op.inputs:
            is_cached = weight.requires_grad and weight.is_leaf
            if not is_cached or weight.dtype is not torch.float32 or len(self._bare_weights) > 4096:
                continue
            if step := self._bare_weights.setdefault(id(weight), None):
                self._report_stale(step, op.site, dtype)

    def _report_stale(self, step: StepAttempt, site: Site, dtype: torch.dtype) -> None:
        self.run.report(
            "stale-autocast-cache",
            self._opened_at or site,
            f"This autocast region is still open after step {step.number} at {step.site}, so the "
            f"forward pass at {site} runs on {dtype_name(dtype)} copies of the weights from before "
            "that step.",
        )

    def on_step_ends(self, step: StepAttempt) -> None:
        if step.skipped or not (self._cached or self._bare_weights):
            return
        moved = {id(slot.param) for slot in step.optimizer.slots if slot.mark}
        self._bare_weights.update(dict.fromkeys(moved & set(self._bare_weights), step))
        for model in self._cached:
            layers = (each for each in model.modules() if isinstance(each, _CACHED_LAYERS))
            weights = (param for layer in layers for param in watchpoints.own_parameters(layer))
            if any(id(param) in moved and param.dtype is torch.float32 for param in weights):
                self._stale[model] = step

    def on_module(self, module: nn.Module) -> None:
        if not isinstance(module, _CACHED_LAYERS):
            return
        run, dtype = self.run, autocast_dtype()
        if run.in_backward:
            if dtype is None and torch.is_grad_enabled() and id(module) in self._to_recompute:
                self._report_recompute(module)
        elif not torch.is_grad_enabled():
            if dtype is None:
                return
            self._to_recompute[id(module)] = dtype
            if watchpoints.CACHES_WITHOUT_GRAPH and torch.is_autocast_cache_enabled():
                outer = run.forwards[-1]
                self._without_graph.setdefault(
                    id(module), sites.here() if outer.with_grad else outer.site
                )
                run.cache_watch = True
        elif site := self._without_graph.get(id(module)):
            self._reused[id(module)] = (module, site)

    def _report_recompute(self, module: nn.Module) -> None:
        stack = sites.stack()
        self.run.report(
            "custom-function-dtype",
            next((site for site in stack if site.function == "backward"), stack[0]),
            f"{self.run.name_of(module)} ran under {dtype_name(self._to_recompute[id(module)])} "
            "autocast in the forward pass and is recomputed here without it, so the gradients "
            "belong to other activations than the loss does.",
        )
        self._to_recompute.clear()

    def on_backward_begins(self, backward: Backward) -> None:
        """Before backward can fail on it: are the weights that were reused in the graph?"""
        self._check_leak(backward.site)
        reused, self._reused = self._reused, {}
        if not reused:
            return
        reached = {id(leaf) for leaf in leaves_behind(backward.roots)}
        cut = [
            (layer, site)
            for layer, site in reused.values()
            for weight in list(watchpoints.own_parameters(layer))[:1]
            if weight.requires_grad and weight.dtype is torch.float32 and id(weight) not in reached
        ]
        if cut:
            self.run.report(
                "stale-autocast-cache",
                cut[0][1],
                f"This `no_grad` forward pass cached casts with no graph, and a later one in the "
                f"same autocast region reused them: {len(cut)} layers, first "
                f"{self.run.name_of(cut[0][0])}, get no gradient.",
                remedy="Call `torch.clear_autocast_cache()` after this pass.",
            )

    def on_iteration_begins(self) -> None:
        self._to_recompute.clear()


class RequestedRegion(NamedTuple):
    """An autocast object that was made with 16 bits enabled."""

    site: Site
    device: str
    region: "weakref.ref[Any]"


class CallWithoutAutocast(NamedTuple):
    """A call of a model with fp32 weights, where autocast was off."""

    site: Site
    name: str
    device: str


class AutocastNotApplied(Check):
    """Autocast that the script asks for, and that no model ever runs under."""

    OPS = _PRODUCTS

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._request: RequestedRegion | None = None
        self._outside: CallWithoutAutocast | None = None
        self._entered = self._applied = False

    def install(self, spies: Spies) -> None:
        # Not the autocast class itself: TorchScript compiles its methods from their source.
        spies.spy(torch, "is_autocast_cache_enabled", self._asked, unless=lambda: self._applied)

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
            self._applied |= bool(self.run.thread.modules or autocast_dtype())
        elif asks_for_16_bits and not self._entered and sites.called_by_user():
            self._request = RequestedRegion(sites.here(), given["device_type"], weakref.ref(region))
        yield

    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None:
        weight = None if self._applied else next(module.parameters(), None)
        if weight is None:
            return
        self._applied = weight.dtype in SIXTEEN_BIT or bool(autocast_dtype(weight.device.type))
        if self._outside is None or (forward.with_grad and not self.run.seen.backward_passes):
            self._outside = CallWithoutAutocast(
                forward.site, type(module).__name__, weight.device.type
            )

    def on_op(self, op: Op) -> None:
        self._applied |= getattr(op.output, "dtype", None) in SIXTEEN_BIT

    def on_finish(self) -> None:
        run, request, outside = self.run, self._request, self._outside
        if self._applied or not request or not outside or run.compiled or run.ended_badly:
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
    """An fp32 block whose compiled backward runs in 16 bits. Reads only the captured graph."""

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


class GpuSupport(Check):
    """Ops that CUDA's autocast would refuse, and GPUs that lack a kernel or a dtype."""

    OPS = frozenset({"binary_cross_entropy"})

    _gpu_checked: tuple[Any, ...] = ()

    def on_op(self, op: Op) -> None:
        if autocast_dtype() is not None and op.args[0].device.type == "cpu":
            note = (
                f"`binary_cross_entropy` at {op.site} runs under CPU autocast; CUDA's refuses it."
            )
            self.run.note(note)

    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None:
        if forward.autocast in self._gpu_checked:
            return
        self._gpu_checked += (forward.autocast,)
        tensor = next(module.parameters(), next(tensors_in(inputs), None))
        if tensor is not None and is_on_nvidia(tensor):
            self._check_gpu(forward, tensor.device)

    def _check_gpu(self, forward: Forward, device: torch.device) -> None:
        capability = torch.cuda.get_device_capability(device)
        gpu = f"{torch.cuda.get_device_name(device)} (capability {capability[0]}.{capability[1]})"
        built_for = torch.cuda.get_arch_list()
        if built_for and not gpus.holds_kernels(built_for, capability):
            evidence = (
                f"torch {torch.__version__} is built for {' '.join(built_for)}, not for {gpu}."
            )
            self.run.report("gpu-unsupported", forward.site, evidence)
        precision = SIXTEEN_BIT.get(forward.autocast or torch.float32)
        if precision and precision not in gpus.native_precisions(capability):
            evidence = (
                f"{gpu} has no native {precision}: it gets the rounding and none of the speed."
            )
            self.run.report("no-native-precision", forward.site, evidence)


def is_on_nvidia(tensor: torch.Tensor) -> bool:
    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_real and tensor.device.type == "cuda" and torch.version.hip is None
