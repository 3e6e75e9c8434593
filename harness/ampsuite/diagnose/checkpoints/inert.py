"""Unpickles without importing or calling anything that the pickle names.

There is no list of safe names to get wrong: every name, even `OrderedDict`, becomes a `StandIn`,
which only remembers what was done to it.
"""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

from ampsuite.diagnose.checkpoints.model import Unreadable

MAX_PICKLE_BYTES = 128 * 2**20  # tensor data lies outside the pickle, and has no limit
TOO_LARGE = f"its pickle, tensor data aside, is over the limit of {MAX_PICKLE_BYTES // 2**20} MB"
TOO_DEEP = "its contents are nested too deeply"
_MAKE_TUPLES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_DEEPEST_TUPLE = 1000  # pickle itself cannot write a deeper one


class StandIn:
    """A class or function, or what came of calling one."""

    name: str
    arguments: tuple[Any, ...] | None  # None: never called
    state: Any
    entries: list[tuple[Any, Any]]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "StandIn":
        # The unpickler makes instances with `kind.__new__(kind, ...)`, where kind is a stand-in.
        if isinstance(cls, StandIn):
            return cls(*arguments)
        return super().__new__(cls)

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.state, self.entries, self.elements = None, [], []

    def __call__(self, *arguments: Any) -> "StandIn":
        return StandIn(self.name, arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    add = append


class _Limited:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = file, MAX_PICKLE_BYTES

    def read(self, size: int) -> bytes:
        if size > self._left:
            raise Unreadable(f"{TOO_LARGE}, or is damaged")
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError
        self._left -= size
        return data

    def readline(self) -> bytes:
        line = self._file.readline(self._left)
        self._left -= len(line)
        return line


class _NestedTuple(tuple[Any, ...]):
    """Hashed by identity. Python hashes a tuple's parts with no limit on depth or repetition."""

    depth = 1
    __hash__ = object.__hash__

    def __setstate__(self, state: Any) -> None:
        raise Unreadable("damaged: its pickle tries to alter a tuple")


def _guarded(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps the unpickler's method for an opcode that makes a tuple."""

    def load_tuple(unpickler: Any) -> None:
        load(unpickler)
        made = unpickler.stack[-1]
        if depths := [getattr(each, "depth", 1) for each in made if isinstance(each, tuple)]:
            if max(depths) >= _DEEPEST_TUPLE:
                raise Unreadable(TOO_DEEP)
            unpickler.stack[-1] = nested = _NestedTuple(made)
            nested.depth = 1 + max(depths)

    return load_tuple


# The Python unpickler, since the C one allocates by whatever index a damaged file gives it.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar = {
        opcode: _guarded(load) if opcode in _MAKE_TUPLES else load
        for opcode, load in pickle._Unpickler.dispatch.items()
    }

    def find_class(self, module: str, name: str) -> StandIn:
        return StandIn(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        raise Unreadable("its pickle uses copyreg's extension codes, which torch never writes")


def unpickle(file: IO[bytes], persistent: Callable[[Any], Any] = lambda reference: None) -> Any:
    """The next pickle in the file. `persistent` resolves its references to data outside it."""
    unpickler = _Unpickler(_Limited(file), encoding="utf-8", errors="replace")
    unpickler.persistent_load = persistent  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except (Unreadable, OSError):
        raise
    except EOFError:
        raise Unreadable("truncated: its pickle ends early") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Unreadable(f"its pickle is damaged ({type(error).__name__}: {error!s:.80})") from None
