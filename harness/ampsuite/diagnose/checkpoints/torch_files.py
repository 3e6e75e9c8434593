"""The two formats of `torch.save`: a zip archive, and before 1.6 a run of pickles."""

import io
import struct
import zipfile
from typing import IO, Any

from ampsuite.diagnose.checkpoints.inert import MAX_PICKLE_BYTES, TOO_LARGE, StandIn, unpickle
from ampsuite.diagnose.checkpoints.model import Unreadable
from ampsuite.diagnose.checkpoints.tensors import Storage
from ampsuite.diagnose.checkpoints.tree import simplify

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
