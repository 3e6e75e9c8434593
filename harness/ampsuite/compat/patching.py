"""Replaces attributes of torch for a while, and hides the replacements from tracebacks."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, TracebackType
from typing import Any, TypeVar

from ampsuite.compat.watchpoints import never_compile

F = TypeVar("F", bound=Callable[..., Any])

_MISSING = object()
# `warnings` skips frames whose file name has "importlib" and "_bootstrap" in it. So a warning that
# torch raises inside a wrapper still names the user's line.
HIDDEN_FILE = "<ampsuite, hidden like importlib._bootstrap>"
# torch and the large packages that it imports. Most modules of a process belong to these.
_NOT_USERS_OF_TORCH = {"torch", "torchgen", "sympy", "mpmath", "numpy", "networkx"}


class Patches(contextlib.ExitStack):
    """A set of replaced attributes. Closing it restores them, the latest first."""

    def replace(self, owner: Any, name: str, value: Any, *, keep_if_wrapped: bool = False) -> None:
        """Sets `owner.name`. Does nothing where this release of torch lacks the name.

        With `keep_if_wrapped`, the attribute is not restored if someone else has replaced it since,
        which would remove their wrapper too. `value` must then be harmless once the stack closes.
        """
        if not hasattr(owner, name):
            return
        before = vars(owner).get(name, _MISSING)
        if isinstance(before, staticmethod) and inspect.isfunction(value):
            value = staticmethod(value)
        setattr(owner, name, value)

        @self.callback
        def restore() -> None:
            if keep_if_wrapped and vars(owner).get(name) is not value:
                return
            if before is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
        """Makes `owner.name(...)` call `wrapper(original, ...)`, which is never compiled.

        Returns the new function, whose `__wrapped__` is the original, or None if there is none.
        """
        original = getattr(owner, name, None)
        if original is None:
            return None

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        patched.__module__ = getattr(original, "__module__", None) or "torch"
        for function in (patched, wrapper):
            never_compile(function.__code__)
        self.replace(owner, name, patched)
        return patched

    def rebind_imports(self, wrappers: list[Any]) -> None:
        """Gives each wrapper to the modules that have already imported its original by name."""
        _rebind({id(each.__wrapped__): each for each in wrappers})
        self.callback(_rebind, {id(each): each.__wrapped__ for each in wrappers})


def _rebind(replacements: dict[int, Any]) -> None:
    for name, module in list(sys.modules.items()):
        is_module = issubclass(type(module), ModuleType)
        if not is_module or name.partition(".")[0] in _NOT_USERS_OF_TORCH:
            continue
        # Not vars(): that would make a lazy module load itself.
        namespace = object.__getattribute__(module, "__dict__")
        if replacements.keys().isdisjoint(map(id, namespace.values())):
            continue
        for key in [key for key, value in namespace.items() if id(value) in replacements]:
            namespace[key] = replacements[id(namespace[key])]


def with_subclasses(kind: Any) -> Iterator[Any]:
    """The class, and every class that derives from it."""
    yield kind
    for child in kind.__subclasses__():
        yield from with_subclasses(child)


def hidden(function: F) -> F:
    """Hides a function's frames from warnings and torch.compile, and marks them for erasing."""
    function.__code__ = function.__code__.replace(co_filename=HIDDEN_FILE)
    never_compile(function.__code__)
    return function


def erase_hidden_frames(error: BaseException) -> None:
    """Makes the error's traceback what it would have been without the `hidden` functions.

    From Python 3.11 a bare `raise` keeps the result. Python 3.10 puts the catching frame back.
    """
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        if _calls_a_hidden_mode(entry):
            del kept[-1:]  # the function that handed over to the mode, which calls it again
        elif entry.tb_frame.f_code.co_filename != HIDDEN_FILE:
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    error.__traceback__ = kept[0] if kept else None


def _calls_a_hidden_mode(entry: TracebackType) -> bool:
    frame = entry.tb_frame
    if frame.f_code.co_name != "handle_torch_function":
        return False
    handler = getattr(frame.f_locals.get("mode"), "__torch_function__", None)
    return getattr(getattr(handler, "__code__", None), "co_filename", None) == HIDDEN_FILE
