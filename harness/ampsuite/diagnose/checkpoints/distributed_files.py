"""torch.distributed.checkpoint, which FSDP saves with: a pickled table of contents, and data
files that each hold many `torch.save` archives end to end."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from ampsuite.diagnose.checkpoints.inert import unpickle
from ampsuite.diagnose.checkpoints.model import Unreadable
from ampsuite.diagnose.checkpoints.torch_files import read_zip
from ampsuite.diagnose.checkpoints.tree import Node

METADATA = ".metadata"
DATA = ".distcp"


class _Window(io.RawIOBase):
    """A part of a file. It holds nothing open, since a checkpoint may have thousands of files."""

    def __init__(self, path: Path, start: int, size: int) -> None:
        self._path, self._start, self._size, self._position = path, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb") as file:
            file.seek(self._start + self._position)
            count = file.readinto(memoryview(buffer)[: max(0, self._size - self._position)])
        self._position += count
        return count


def read_distributed(table: IO[bytes], folder: Path, complain: Callable[[str], None]) -> Node:
    """The saved state dict. A data file that is missing or cut short goes to `complain`."""
    root, lost = Node(), {}
    try:
        metadata = unpickle(table).state
        for index, place in metadata["storage_data"].items():
            name, stored = index.state["fqn"], place.state
            file = folder / Path(stored["relative_path"]).name
            if stored.get("transform_descriptors"):
                raise Unreadable("its data is compressed")
            if not file.is_file():
                lost[file] = "No such file"
            elif file.stat().st_size < stored["offset"] + stored["length"]:
                lost[file] = "truncated"
            else:
                window = io.BufferedReader(_Window(file, stored["offset"], stored["length"]), 512)
                keys = (metadata["planner_data"] or {}).get(name, [name])
                _insert(root, list(map(str, keys)), read_zip(window))
    except (AttributeError, TypeError, LookupError, ValueError):
        raise Unreadable("not a distributed checkpoint's table of contents") from None
    for file, cause in lost.items():
        complain(f"{file}: {cause}")
    return root


def _insert(node: Node, keys: list[str], value: object) -> None:
    for key in keys[:-1]:
        node = node.setdefault(key, Node())
    node.add(keys[-1], value)  # each rank's shard of a tensor has the same key
