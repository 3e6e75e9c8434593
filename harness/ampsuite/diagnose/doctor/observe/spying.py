"""Runs the doctor's code before and after torch's functions, without the script noticing."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from ampsuite.compat.patching import Patches, erase_hidden_frames, hidden
from ampsuite.compat.watchpoints import is_compiling, is_symbolic, swap_compiler, untraced

_MOST_FAULTS = 50


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None


# A spy is a generator. It gets the call's arguments, runs up to its `yield` before the call, and is
# sent the outcome. One that returns without yielding skips the outcome.
Spying = Generator[None, Outcome, None]


class _ThreadState(threading.local):
    busy = False


class Guard:
    """Runs the doctor's own code untraced and uncompiled, and keeps its errors from the script."""

    def __init__(self) -> None:
        self.active = True
        self.thread = _ThreadState()
        self.faults: list[str] = []

    @hidden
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
        """Records an error of the doctor's own. After too many, the doctor stops watching."""
        last = fault.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        where = f" in {last.tb_frame.f_code.co_name}, line {last.tb_lineno}" if last else ""
        self.faults.append(f"{type(fault).__name__}: {str(fault)[:200]}{where}")
        self.active = len(self.faults) < _MOST_FAULTS


class Spies(Patches):
    """Patches that only observe: arguments, results and errors pass through unchanged."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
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
        """`unless` is a fast path around the spy, for a function that is called in bulk."""
        original = getattr(owner, name, None)
        if original is None or original in self._wrappers:
            return
        if id(original) in self._functions:  # pickle wants one object under all of its names
            self.replace(owner, name, self._functions[id(original)], keep_if_wrapped=True)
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
                erase_hidden_frames(error)
                swap_compiler(compiler)
                raise
            if spying is not None:
                guard.call(_finish, spying, tuple.__new__(Outcome, (result, None)))
            return result

        self.replace(owner, name, functools.wraps(original)(hidden(wrapper)), keep_if_wrapped=True)
        self._wrappers.add(wrapper)
        if inspect.ismodule(owner) and inspect.isfunction(original):
            self._functions[id(original)] = wrapper

    def follow_imports(self) -> None:
        """Also spies on functions that the script imported by name before the watch began."""
        self.rebind_imports(list(self._functions.values()))


def _begin(spy: Callable[..., Spying], args: Any, kwargs: Any) -> Spying | None:
    try:
        spying = spy(*args, **kwargs)
    except TypeError:  # a malformed call, which torch will report itself
        return None
    return spying if next(spying, "over") is None else None


def _finish(spying: Spying, outcome: Outcome) -> None:
    try:
        spying.send(outcome)
    except StopIteration:
        return
