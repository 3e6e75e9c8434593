"""The safetensors format: the length of a JSON header, the header, and then raw data."""

import io
import json
import math
from typing import IO, Any

from ampsuite.diagnose.checkpoints.model import Unreadable
from ampsuite.diagnose.checkpoints.tensors import Storage, Tensor
from ampsuite.diagnose.checkpoints.tree import Node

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
