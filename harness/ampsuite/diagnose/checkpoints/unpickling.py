"""Turns a pickle into a tree of plain nodes and tensors, without running anything that it names.

There is no list of safe names to get wrong: every name, even `OrderedDict`, becomes a `StandIn`,
which only remembers what was done to it. `simplify` then turns those into the tree.
"""

import dataclasses
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, ClassVar

from ampsuite.compat import saved_names
from ampsuite.diagnose.checkpoints.tensors import Storage, Tensor, Unreadable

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


class Node(dict[str, Any]):
    """A dict, a sequence (keyed "0", "1", ...) or an object's attributes."""

    kind = ""  # the class of an object, such as "argparse.Namespace"

    def add(self, key: str, value: Any) -> None:
        """A key that is taken gets a number after a "#"."""
        self[f"{key}#{len(self)}" if key in self else key] = value


@dataclass(frozen=True)
class Entry:
    """A node or a tensor, with its place in the tree."""

    key: str
    value: Any
    parent: "Entry | None"

    def ancestors(self) -> Iterator["Entry"]:
        """Itself, and then outwards."""
        entry: Entry | None = self
        while entry:
            yield entry
            entry = entry.parent

    @property
    def is_in_optimizer(self) -> bool:
        return any(is_optimizer(each.value) for each in self.ancestors())

    @property
    def path(self) -> str:
        keys = reversed([entry.key for entry in self.ancestors()])
        return "/".join(key for key in keys if key and key not in saved_names.MODULE_CONTAINERS)


def walk(root: Node) -> list[Entry]:
    """Every node and tensor, in the file's order. One that is reached twice is listed once."""
    entries, seen, pending = [], set(), [Entry("", root, None)]
    while pending:
        entry = pending.pop()
        if id(entry.value) in seen:
            continue
        seen.add(id(entry.value))
        entries.append(entry)
        if isinstance(entry.value, Node):
            pending += [
                Entry(key, value, entry)
                for key, value in reversed(entry.value.items())
                if isinstance(value, Node | Tensor)
            ]
    return entries


def simplify(unpickled: Any) -> Any:
    """The same contents, as nodes, tensors and plain values."""
    try:
        return _Simplifier().convert(unpickled)
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    except (TypeError, ValueError, IndexError):
        raise Unreadable("damaged: a tensor is not described as torch describes one") from None


class _Simplifier:
    def __init__(self) -> None:
        # The original is kept beside its conversion, so that its id is not used again.
        self._done: dict[int, tuple[Any, Any]] = {}

    def convert(self, value: Any) -> Any:
        if not isinstance(value, dict | list | tuple | StandIn):
            return value
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, StandIn):
            if value.arguments is None:
                return value.name
            if (tensor := self._tensor(value.name, value.arguments)) is not None:
                self._done[id(value)] = value, tensor
                return tensor
        node = Node()
        node.kind = value.name if isinstance(value, StandIn) else ""
        self._done[id(value)] = value, node  # before its contents, which may lead back to it
        for position, (key, child) in enumerate(_contents(value)):
            # A pickled optimizer keys its state by parameter.
            name = str(key if isinstance(key, str | int | float) else position)
            node.add(name, self.convert(child))
        return node

    def _tensor(self, builder: str, arguments: tuple[Any, ...]) -> Any:
        if builder in saved_names.TENSOR_BUILDERS:
            storage, offset, shape, strides = arguments[:4]
            if not isinstance(storage, Storage):
                raise TypeError
            dtype = storage.dtype
            if builder == saved_names.TENSOR_BUILDER_WITH_DTYPE:
                dtype = str(self.convert(arguments[6])).removeprefix("torch.")
            return Tensor(storage, dtype, offset, tuple(shape), tuple(strides))
        if builder in saved_names.PARAMETER_BUILDERS:
            data = self.convert(arguments[0])
            if isinstance(data, Tensor):
                return dataclasses.replace(data, trainable=arguments[1] is True)
        if builder in saved_names.SUBCLASS_BUILDERS:
            return self._tensor(str(self.convert(arguments[0])), tuple(arguments[2]))
        return None


def _contents(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    else:
        yield from value.entries
        yield from enumerate(value.elements)
        # The attributes of a state dict are version numbers, and no part of what it holds.
        if value.state is not None and value.name != "collections.OrderedDict":
            yield from _attributes(value.state)
        yield from enumerate(value.arguments)


def _attributes(state: Any) -> Iterator[tuple[Any, Any]]:
    # A class with slots saves a pair of dicts.
    for part in state if isinstance(state, tuple) else [state]:
        if isinstance(part, dict):
            yield from part.items()
        elif isinstance(part, StandIn) and part.entries:
            yield from part.entries
        elif part is not None:
            yield None, part


def is_optimizer(value: Any) -> bool:
    return isinstance(value, Node) and "state" in value and "param_groups" in value
