"""Autocast's cache of cast weights, and code that runs outside the autocast it should be in."""

import weakref
from typing import Any

import torch
from torch import nn

from ampsuite.compat import watchpoints
from ampsuite.compat.tensors import autocast_dtype, dtype_name, leaves_behind
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import Backward, Forward, StepAttempt
from ampsuite.diagnose.doctor.observe.lineage import Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun, headline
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


class Autocast(Check):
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
            )

    def on_iteration_begins(self) -> None:
        self._to_recompute.clear()
