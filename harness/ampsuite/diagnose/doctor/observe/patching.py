"""Wraps torch's functions so that the script cannot tell, and puts them back."""

import ctypes
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

from ampsuite.compat import watchpoints
from ampsuite.compat.watchpoints import is_compiling, is_symbolic, swap_compiler, untraced

F = TypeVar("F", bound=Callable[..., Any])

# `warnings` steps over frames whose file name has these two words, as it does for imports. So a
# warning that torch raises inside a wrapper still names the user's line.
_UNSEEN = "<ampsuite doctor, unseen like importlib._bootstrap>"
_MOST_FAULTS = 50
# torch itself, and the large packages that it brings in. Most of a process's modules are these.
_NO_USERS_OF_TORCH = {"torch", "torchgen", "sympy", "mpmath", "numpy", "networkx"}


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None


# A spy gets the call's arguments, runs up to its `yield` before the call, and is sent the outcome.
Spying = Generator[None, Outcome, None]


class _Depth(threading.local):
    busy = False


class Guard:
    """Runs the doctor's own code: unobserved, uncompiled, and never at the script's expense."""

    def __init__(self) -> None:
        self.active = True
        self.thread = _Depth()
        self.faults: list[str] = []

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        thread = self.thread
        if thread.busy or not self.active:
            return None
        thread.busy = True
        compiler = swap_compiler(None)
        try:
            with untraced():
                return None if is_symbolic() else function(*args)
        except Exception as fault:
            self.note(fault)
            return None
        finally:
            swap_compiler(compiler)
            thread.busy = False

    def note(self, fault: Exception) -> None:
        last = fault.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        where = f" in {last.tb_frame.f_code.co_name}, line {last.tb_lineno}" if last else ""
        self.faults.append(f"{type(fault).__name__}: {str(fault)[:200]}{where}")
        self.active = len(self.faults) < _MOST_FAULTS


def unseen(function: F) -> F:
    """Hides a function's frames from warnings, from torch.compile and from `erase_frames`."""
    function.__code__ = function.__code__.replace(co_filename=_UNSEEN)
    watchpoints.never_compile(function.__code__)
    return function


unseen(Guard.call)


def erase_frames(error: BaseException) -> None:
    """Makes the error's traceback what it would have been unwatched."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if code.co_name == "handle_torch_function" and _leads_to_tracer(entry):
            del kept[-1:]  # the function that handed over; the tracer calls it again
        elif code.co_filename != _UNSEEN:
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    error.__traceback__ = kept[0] if kept else None


def _leads_to_tracer(entry: TracebackType) -> bool:
    return getattr(entry.tb_frame.f_locals.get("mode"), "is_doctors", False)


def forget_frames(error: BaseException) -> None:
    """For an `except` block that ends in a bare `raise`, which adds no frame of its own."""
    erase_frames(error)
    if sys.version_info < (3, 11):  # where `raise` uses the interpreter's copy of the traceback
        stolen = [ctypes.py_object(part) for part in (type(error), error)]
        if error.__traceback__ is not None:
            stolen.append(ctypes.py_object(error.__traceback__))
        for part in stolen:
            ctypes.pythonapi.Py_IncRef(part)
        ctypes.pythonapi.PyErr_SetExcInfo(*[*stolen, None][:3])


def _begin(spy: Callable[..., Spying], args: Any, kwargs: Any) -> Spying | None:
    try:
        spying = spy(*args, **kwargs)
    except TypeError:  # a malformed call: torch says so in its own words
        return None
    return spying if next(spying, "over") is None else None


def _finish(spying: Spying, outcome: Outcome) -> None:
    try:
        spying.send(outcome)
    except StopIteration:
        return


class Patches:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._undo: list[Callable[[], Any]] = []
        self._wrappers: set[Any] = set()
        self._functions: dict[int, Any] = {}  # id of a module-level original -> its wrapper

    def spy(
        self,
        owner: Any,
        name: str,
        spy: Callable[..., Spying],
        unless: Callable[[], bool] = bool,
        while_compiling: bool = False,
    ) -> None:
        """`unless` is a quick way past the spy, for a function that is called in bulk."""
        original = getattr(owner, name, None)
        if original is None or original in self._wrappers:
            return
        if id(original) in self._functions:  # pickle wants one object under all of its names
            self.replace(owner, name, self._functions[id(original)])
            return
        guard = self._guard

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (is_compiling() and not while_compiling) or unless():
                return original(*args, **kwargs)
            spying = None
            try:
                spying = guard.call(_begin, spy, args, kwargs)
                result = original(*args, **kwargs)
            except BaseException as error:
                compiler = swap_compiler(None)
                if spying is not None:
                    guard.call(_finish, spying, Outcome(error=error))
                forget_frames(error)
                swap_compiler(compiler)
                raise
            if spying is not None:
                guard.call(_finish, spying, tuple.__new__(Outcome, (result, None)))
            return result

        self.replace(owner, name, functools.wraps(original)(unseen(wrapper)))
        if inspect.ismodule(owner) and inspect.isfunction(original):
            self._functions[id(original)] = wrapper

    def replace(self, owner: Any, name: str, wrapper: Any) -> None:
        before = vars(owner).get(name)
        installed = staticmethod(wrapper) if isinstance(before, staticmethod) else wrapper
        setattr(owner, name, installed)
        self._wrappers.add(wrapper)

        def undo() -> None:
            if vars(owner).get(name) is not installed:
                return  # someone has wrapped it since; under them ours now only passes calls on
            if before is None:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self._undo.append(undo)

    def follow_imports(self) -> None:
        """Reaches functions that a module has already imported by name."""
        _rebind(self._functions)
        originals = {id(wrapper): wrapper.__wrapped__ for wrapper in self._functions.values()}
        self.on_restore(lambda: _rebind(originals))

    def on_restore(self, undo: Callable[[], Any]) -> None:
        self._undo.append(undo)

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()


def _rebind(replacements: dict[int, Any]) -> None:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _NO_USERS_OF_TORCH or not issubclass(type(module), type(sys)):
            continue
        # Not vars(): that would make a lazy module load itself.
        namespace = object.__getattribute__(module, "__dict__")
        if replacements.keys().isdisjoint(map(id, namespace.values())):
            continue
        for key in [key for key, value in namespace.items() if id(value) in replacements]:
            namespace[key] = replacements[id(namespace[key])]


def family(kind: Any) -> Iterator[Any]:
    yield kind
    for child in kind.__subclasses__():
        yield from family(child)
