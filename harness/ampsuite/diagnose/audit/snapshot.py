"""Undoes the side effects of a pass, so that every pass starts alike and the user loses nothing.

This matters to the verdict too: a table that the fp32 reference leaves in a cache would be reused
by the 16-bit pass, which then never computes it, and never overflows.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ampsuite.compat.dispatch import KernelCall, late_gradient_hooks, storage_of
from ampsuite.compat.state import switches_restored
from ampsuite.compat.tensors import tensors_held_by, tensors_in
from ampsuite.diagnose import sites

_CONTAINERS = (dict, list, set, collections.deque)
_MOST_ITEMS = 10_000  # that are looked into. A longer container is a data set or a vocabulary.
_MOST_DEPTH = 8


class ModelSnapshot:
    """The state of a model, and of whatever else its loss turns out to touch.

    What a module holds is restored whole, through containers and the user's own objects. Closures,
    globals and class attributes are restored only where a pass has put a tensor in them, which
    resets caches and leaves the user's logs and counters alone.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._undo = contextlib.ExitStack()
        self._saved: dict[int, object] = {}  # by id; held, so that no id is reused
        # Weights and batches are large, so they are copied only once a kernel writes to them.
        # Both tables are by storage.
        self._guarded: dict[int, torch.Tensor] = {}
        self._written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._generators: dict[torch.Generator, torch.Tensor] = {}

    @contextlib.contextmanager
    def restored(self, loss: Callable[[], Any]) -> Iterator[None]:
        """Inside, no weight has a gradient."""
        with switches_restored(), _random_state_restored(), contextlib.ExitStack() as self._undo:
            self._undo.callback(self._rewind)
            self._save_modules(self._model)
            self._save(loss, owned=False)
            self._undo.enter_context(register_module_forward_pre_hook(self._save_modules))
            self._undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks on modules")  # of this very hook
            yield

    def set_gradients_aside(self, leaves: Iterable[torch.Tensor]) -> None:
        """Also their hooks, in which an optimizer may step."""
        for leaf in filter(self._is_new, leaves):
            self._undo.callback(_put_back, leaf, leaf.data, leaf.grad)
            leaf.grad = None
            hooks = late_gradient_hooks(leaf)
            self._undo.callback(hooks.update, dict(hooks))
            hooks.clear()

    def before(self, call: KernelCall) -> None:
        """Saves what this kernel is about to change."""
        for tensor in tensors_in([call.given.get(name) for name in call.kernel.written]):
            storage = storage_of(tensor)
            if storage in self._guarded and storage not in self._written:
                values = self._guarded[storage]
                self._written[storage] = values, values.clone()
        if (generator := call.given.get("generator")) is not None:
            self._generators.setdefault(generator, generator.get_state())

    def _is_new(self, thing: object) -> bool:
        is_new = id(thing) not in self._saved
        self._saved[id(thing)] = thing
        return is_new

    def _save_modules(self, outermost: nn.Module, *_: Any) -> None:
        if id(outermost) in self._saved:
            return
        modules = list(filter(self._is_new, outermost.modules()))
        for module in modules:
            weights = list(module.parameters(recurse=False))
            self.set_gradients_aside(weights)
            self._guarded.update({storage_of(each): each.data for each in weights})
            # Batch norm's kernels write to buffers without saying so.
            plain = [each for each in vars(module).values() if isinstance(each, torch.Tensor)]
            for tensor in (*module.buffers(recurse=False), *plain):
                if tensor.grad_fn is None and not tensor.is_inference():
                    self._undo.callback(_reset, tensor, tensor.data, tensor.data.clone())
        for module in modules:
            self._save(vars(module), owned=True)
        for module in modules:
            self._save(type(module), owned=False)

    def _save(self, value: Any, owned: bool, depth: int = _MOST_DEPTH) -> None:
        """Saves a value with all that it leads to. `owned` says that a module holds it."""
        if isinstance(value, torch.Tensor):
            if type(value) in (torch.Tensor, nn.Parameter) and _is_plain_memory(value):
                self._guarded.setdefault(storage_of(value), value.data)
        elif isinstance(value, nn.Module):
            self._save_modules(value)
        elif depth and not isinstance(value, str | int | float) and self._is_new(value):
            if isinstance(value, _CONTAINERS):
                self._undo.callback(_refill, value, _contents(value), owned)
            elif isinstance(value, functools._lru_cache_wrapper):
                self._undo.callback(_clear_if_used, value, value.cache_info().misses)
            for get, put in _variables(value):
                self._undo.callback(_unbind_new_tensor, get, put, get())
                self._save(get(), False, depth - 1)
            for part in itertools.islice(_parts(value), _MOST_ITEMS):
                self._save(part, owned, depth - 1)

    def _rewind(self) -> None:
        for values, saved in self._written.values():
            values.copy_(saved)
        for generator, state in self._generators.items():
            generator.set_state(state)
        self._saved.clear()
        self._guarded.clear()


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_inference() and 0 not in tensor.stride()


def _is_users(kind: type) -> bool:
    """A library's objects are not entered: they lead to threads, files and the whole process."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return sites.is_users(file) if file else kind.__module__ not in sys.stdlib_module_names


def _parts(value: Any) -> Iterable[Any]:
    """What a container, a wrapped function or one of the user's objects holds."""
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, (*_CONTAINERS, tuple)):
        return list(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, types.FunctionType):
        return value.__defaults__, value.__kwdefaults__, vars(value).get("__wrapped__")
    if isinstance(value, type):
        return value.__bases__
    if isinstance(value, types.SimpleNamespace) or _is_users(type(value)):
        return getattr(value, "__dict__", None), type(value)
    return ()


def _variables(value: Any) -> Iterator[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """A getter and a setter for each global and closure variable of one of the user's functions,
    and for each attribute of one of the user's classes."""
    if isinstance(value, type) and _is_users(value):
        for name in [name for name in vars(value) if not name.startswith("__")]:
            yield functools.partial(vars(value).get, name), functools.partial(setattr, value, name)
    elif inspect.isfunction(value) and sites.is_users(value.__code__.co_filename):
        names = value.__globals__
        for name in names.keys() & value.__code__.co_names:
            yield functools.partial(names.get, name), functools.partial(names.__setitem__, name)
        for cell in value.__closure__ or ():
            yield (
                functools.partial(_in_cell, cell),
                functools.partial(setattr, cell, "cell_contents"),
            )


def _in_cell(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # not assigned yet
        return cell.cell_contents


def _holds_a_tensor(value: Any) -> bool:
    return next(tensors_held_by(value), None) is not None


def _unbind_new_tensor(get: Callable[[], Any], put: Callable[[Any], None], before: Any) -> None:
    if get() is not before and _holds_a_tensor(get()):
        put(before)


def _clear_if_used(cached: Any, misses: int) -> None:
    if cached.cache_info().misses != misses:
        cached.cache_clear()


def _contents(container: Any) -> list[Any]:
    # Not `container.items()`: a library's lazy mapping would load everything that it names.
    return list(dict.items(container) if isinstance(container, dict) else container)


def _members(container: Any, contents: list[Any]) -> list[Any]:
    return [each for pair in contents for each in pair] if isinstance(container, dict) else contents


def _refill(container: Any, saved: list[Any], always: bool) -> None:
    """Puts back a container's contents: `always`, or else if it has gained a tensor."""
    now, before = _members(container, _contents(container)), _members(container, saved)
    if list(map(id, now)) == list(map(id, before)):
        return
    known = set(map(id, before))
    if not (always or any(_holds_a_tensor(each) for each in now if id(each) not in known)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in saved:  # `update` would count the pairs, in a Counter
            container[key] = item
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def _put_back(leaf: torch.Tensor, values: torch.Tensor, gradient: torch.Tensor | None) -> None:
    leaf.grad = None
    leaf.data = values
    leaf.grad = gradient


def _reset(tensor: torch.Tensor, values: torch.Tensor, saved: torch.Tensor) -> None:
    is_expanded = values.layout is torch.strided and 0 in values.stride()
    tensor.data = values if is_expanded else values.copy_(saved)


@contextlib.contextmanager
def _random_state_restored() -> Iterator[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=gpus), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
