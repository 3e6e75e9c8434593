"""Reads each file format, told apart by its content, into a tree of nodes and tensors."""

import contextlib
import io
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ampsuite.common.files import decode_text
from ampsuite.diagnose.checkpoints.tensors import Storage, Tensor, Unreadable
from ampsuite.diagnose.checkpoints.unpickling import (
    MAX_PICKLE_BYTES,
    TOO_LARGE,
    Node,
    StandIn,
    simplify,
    unpickle,
)

_LOOK_ALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the checkpoint; `git lfs pull` fetches it",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"BZh": "compressed with bzip2; unpack it first",
    b"\x89HDF": "an HDF5 file, not a PyTorch checkpoint",
    b"GGUF": "a GGUF file, not a PyTorch checkpoint",
    b"\x93NUMPY": "a NumPy array, not a PyTorch checkpoint",
    b"\x80": "a plain pickle, which torch.save did not write",
    b"\0" * 16: "it begins with zeros, as when a machine stops during a save",
}


@contextlib.contextmanager
def opened(path: Path, complain: Callable[[str], None]) -> Iterator[Any]:
    """The file's contents. Its tensors can be read until the block ends.

    Other files that it names, and that cannot be read, go to `complain`.
    """
    try:
        if path.exists() and not path.is_file():
            raise Unreadable("not a regular file")
        with path.open("rb") as file:
            head = file.read(512)
            file.seek(0)
            if path.name.endswith(METADATA):
                yield read_distributed(file, path.parent, complain)
            elif path.suffix == DATA:  # it would pass for the last of its archives
                raise Unreadable("one part of a distributed checkpoint; name its folder")
            elif head.startswith((b"PK\3\4", b"PK\5\6")):
                yield read_zip(file)
            elif is_legacy(head):
                yield read_legacy(file)
            elif is_safetensors(head):
                yield read_safetensors(file)
            else:
                raise Unreadable(_what_it_is(head))
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise Unreadable(f"its archive cannot be unpacked ({error})") from None


def _what_it_is(head: bytes) -> str:
    if not head:
        return "the file is empty"
    for start, description in _LOOK_ALIKES.items():
        if head.startswith(start):
            return description
    if head[257:262] == b"ustar":
        return "a tar archive; unpack it first"
    text = decode_text(head).strip()
    if text.lower().startswith(("<!doctype", "<html", "<?xml")):
        return "a web page, not a checkpoint; the download probably failed"
    if "".join(text[:-1].split()).isprintable() and "\ufffd" not in text[:-1]:
        return "a text file, not a checkpoint"
    return "neither a torch.save file nor a safetensors file"


# `torch.save`: a zip archive, and before torch 1.6 a run of pickles.


_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

# A storage class's dtype, and its bytes for each element.
_STORAGES = {
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "ComplexDouble": ("complex128", 16),
    "ComplexFloat": ("complex64", 8),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "QInt32": ("qint32", 4),
    "Short": ("int16", 2),
}
_BYTES = ("uint8", 1)  # bool, the 8-bit integers, and untyped storage


def is_legacy(head: bytes) -> bool:
    """The magic number is pickled as binary from protocol 2, and as text before it."""
    spellings = (_LEGACY_MAGIC.to_bytes(10, "little"), str(_LEGACY_MAGIC).encode())
    return any(spelling in head[:32] for spelling in spellings)


def read_zip(file: IO[bytes]) -> Any:
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, ValueError):
        raise Unreadable(
            "truncated or damaged: the archive's directory is missing, "
            "as when a save or a copy is cut short"
        ) from None
    members = {member.filename: member for member in archive.infolist()}
    pickles = [name for name in members if name.rpartition("/")[2] == "data.pkl"]
    if not pickles:
        held = ", ".join(list(members)[:3]) or "nothing"
        raise Unreadable(f"a zip archive that torch.save did not write; it holds {held}")
    folder = min(pickles, key=len).removesuffix("data.pkl")
    order = "<"

    def locate(name: str, dtype: str = "") -> Storage:
        member = members.get(folder + name)
        if member is None:
            raise Unreadable(f"damaged: the archive lacks {name}")
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:  # packed again
            return Storage(dtype, archive.open(member), 0, member.file_size, order)
        # Read in place, because zipfile seeks by reading up to the position.
        file.seek(member.header_offset)
        header = file.read(30)
        if len(header) < 30 or not header.startswith(b"PK\3\4"):
            raise Unreadable(f"damaged: {name} is not where the archive's directory says")
        start = member.header_offset + 30 + sum(struct.unpack("<HH", header[26:]))
        return Storage(dtype, file, start, member.file_size, order)

    if f"{folder}byteorder" in members and locate("byteorder").read(0, 3) == b"big":
        order = ">"
    pickled = locate("data.pkl")
    if pickled.size > MAX_PICKLE_BYTES:
        raise Unreadable(TOO_LARGE)
    return simplify(
        unpickle(
            io.BytesIO(pickled.read(0, pickled.size)),
            lambda reference: locate(f"data/{reference[2]}", _storage_type(reference[1])[0]),
        )
    )


def read_legacy(file: IO[bytes]) -> Any:
    storages: dict[str, tuple[Storage, int]] = {}

    def resolve(reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":  # a module's class, saved with its source
            return reference[1]
        dtype, width = _storage_type(reference[1])
        return storages.setdefault(str(reference[2]), (Storage(dtype, file), width))[0]

    for _ in ("magic number", "format version", "system"):
        unpickle(file)
    contents = unpickle(file, resolve)
    keys = unpickle(file)
    if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(storages):
        raise Unreadable("damaged: its list of storages does not match its tensors")
    position, end = file.tell(), file.seek(0, io.SEEK_END)
    for key in keys:
        storage, width = storages[str(key)]
        file.seek(position)
        storage.start = position + 8
        storage.size = int.from_bytes(file.read(8), "little") * width
        position = storage.start + storage.size
        if position > end:
            raise Unreadable("truncated: the file ends inside a tensor")
    return simplify(contents)


def _storage_type(kind: StandIn) -> tuple[str, int]:
    return _STORAGES.get(kind.name.rpartition(".")[2].removesuffix("Storage"), _BYTES)


# safetensors: the length of a JSON header, the header, and then raw data.


_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "C64": "complex64",
}


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER_BYTES


def read_safetensors(file: IO[bytes]) -> Node:
    length = int.from_bytes(file.read(8), "little")
    text = file.read(length)
    if len(text) < length:
        raise Unreadable("truncated: the file ends inside its safetensors header")
    available = file.seek(0, io.SEEK_END) - 8 - length
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        needed = max((each["data_offsets"][1] for each in header.values()), default=0)
        if needed > available:
            raise Unreadable(
                f"truncated: it holds {available:,} of {needed:,} bytes of tensor data"
            )
        return Node({name: _tensor(file, 8 + length, each) for name, each in header.items()})
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise Unreadable("its safetensors header is damaged") from None


def _tensor(file: IO[bytes], data_start: int, described: dict[str, Any]) -> Tensor:
    code, shape = described["dtype"], tuple(described["shape"])
    begin, end = described["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (begin, end, *shape)):
        raise ValueError
    dtype = _DTYPES.get(code) or ("int" if code[0] in "IU" else code.lower())
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Tensor(Storage(dtype, file, data_start + begin, end - begin), dtype, 0, shape, strides)


# torch.distributed.checkpoint, which FSDP saves with: a pickled table of contents, and data files
# that each hold many `torch.save` archives end to end.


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
