"""Puts back what a pass changes, so that each starts alike and the user loses nothing."""

import contextlib
import random
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ampsuite.compat.dispatch import KernelCall, late_gradient_hooks, storage_of, tables_of
from ampsuite.compat.state import switches_restored
from ampsuite.compat.tensors import tensors_in


class Keepsake:
    """The state of a model, and of whatever else its loss turns out to touch."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._undo = contextlib.ExitStack()
        self._adopted: set[int] = set()
        self._weights: dict[int, torch.Tensor] = {}  # by storage
        # Weights are copied only once a kernel is seen to write to them.
        self._written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._generators: dict[torch.Generator, torch.Tensor] = {}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, no weight has a gradient."""
        with switches_restored(), _random_state_restored(), contextlib.ExitStack() as self._undo:
            self._adopted.clear()
            self._undo.callback(self._rewind)
            self._adopt(self._model)
            self._undo.enter_context(register_module_forward_pre_hook(self._adopt))
            self._undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks on modules")  # of this very hook
            yield

    def set_gradients_aside(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            if self._is_new(leaf):
                self._undo.callback(_put_back, leaf, leaf.data, leaf.grad)
                leaf.grad = None
                hooks = late_gradient_hooks(leaf)
                self._undo.callback(hooks.update, dict(hooks))
                hooks.clear()

    def is_weight(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._weights

    def before(self, call: KernelCall) -> None:
        for tensor in tensors_in([call.given.get(name) for name in call.kernel.written]):
            storage = storage_of(tensor)
            if storage in self._weights and storage not in self._written:
                values = self._weights[storage]
                self._written[storage] = values, values.clone()
        if (generator := call.given.get("generator")) is not None:
            self._generators.setdefault(generator, generator.get_state())

    def _is_new(self, thing: object) -> bool:
        known = id(thing) in self._adopted
        self._adopted.add(id(thing))
        self._undo.callback(id, thing)  # holds it, so that nothing else gets its id
        return not known

    def _adopt(self, outermost: nn.Module, *_: Any) -> None:
        if id(outermost) in self._adopted:
            return
        for module in filter(self._is_new, outermost.modules()):
            for table in tables_of(module):
                self._undo.callback(_refill, table, dict(table))
            for value in vars(module).values():
                if type(value) is list:  # a cache or a log that the module appends to
                    self._undo.callback(value.__setitem__, slice(None), list(value))
            weights = list(module.parameters(recurse=False))
            self.set_gradients_aside(weights)
            self._weights.update({storage_of(each): each.data for each in weights})
            # Batch norm's kernels write to buffers without saying so.
            plain = [each for each in vars(module).values() if isinstance(each, torch.Tensor)]
            for tensor in (*module.buffers(recurse=False), *plain):
                if tensor.grad_fn is None and not tensor.is_inference():
                    self._undo.callback(_reset, tensor, tensor.data, tensor.data.clone())

    def _rewind(self) -> None:
        for values, saved in self._written.values():
            values.copy_(saved)
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)


def _put_back(leaf: torch.Tensor, values: torch.Tensor, gradient: torch.Tensor | None) -> None:
    leaf.grad = None
    leaf.data = values
    leaf.grad = gradient


def _reset(tensor: torch.Tensor, values: torch.Tensor, saved: torch.Tensor) -> None:
    is_expanded = values.layout is torch.strided and 0 in values.stride()
    tensor.data = values if is_expanded else values.copy_(saved)


def _refill(table: dict[str, Any], saved: dict[str, Any]) -> None:
    table.clear()
    table.update(saved)


@contextlib.contextmanager
def _random_state_restored() -> Iterator[None]:
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=cards), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
