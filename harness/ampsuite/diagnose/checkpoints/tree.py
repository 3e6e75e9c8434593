"""Turns stand-ins into plain dicts and tensors, and walks the result."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ampsuite.compat import saved_names
from ampsuite.diagnose.checkpoints.inert import TOO_DEEP, StandIn
from ampsuite.diagnose.checkpoints.model import Unreadable
from ampsuite.diagnose.checkpoints.tensors import Storage, Tensor


class Node(dict[str, Any]):
    """A dict, a sequence (keyed "0", "1", ...) or an object's attributes."""

    kind = ""  # the class of an object, such as "argparse.Namespace"

    def add(self, key: str, value: Any) -> None:
        """A key that is taken gets a number after a "#"."""
        self[f"{key}#{len(self)}" if key in self else key] = value


@dataclass(frozen=True)
class Entry:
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
