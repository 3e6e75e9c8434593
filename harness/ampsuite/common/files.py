"""Reading text as people really save it, and writing files that are never seen half done."""

import re
import uuid
from pathlib import Path

from ampsuite.errors import UserError

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def encoding_of(raw: bytes) -> str:
    # Imported here: records are also written where only the standard library is at hand.
    from charset_normalizer import from_bytes

    match = from_bytes(raw, cp_isolation=_ENCODINGS).best()
    return match.encoding if match else "utf_8"


def decode_text(raw: bytes) -> str:
    return raw.decode(encoding_of(raw), errors="replace").removeprefix("\ufeff")


def read_text(path: Path, max_megabytes: int = 1) -> str:
    """A file that a user wrote. One that cannot be read, or is too large, is a `UserError`."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_megabytes * 2**20 + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    if len(raw) > max_megabytes * 2**20:
        raise UserError(f"{path}: over the limit of {max_megabytes} MB")
    return re.sub(r"\r\n?", "\n", decode_text(raw))


def strip_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", newline="\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
