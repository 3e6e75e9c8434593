"""Tells a file's format by its content, and names what is not a checkpoint."""

import contextlib
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ampsuite.common.files import decode_text
from ampsuite.diagnose.checkpoints.distributed_files import DATA, METADATA, read_distributed
from ampsuite.diagnose.checkpoints.model import Unreadable
from ampsuite.diagnose.checkpoints.safetensors_files import is_safetensors, read_safetensors
from ampsuite.diagnose.checkpoints.torch_files import is_legacy, read_legacy, read_zip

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
