"""Turns the command's argument into pieces of text: itself, a file, or standard input."""

import codecs
import importlib
import io
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from ampsuite.common.files import encoding_of
from ampsuite.diagnose.explain.explanation import explain
from ampsuite.errors import UserError

PIECE_BYTES = 2**20

_LONGEST_PATH = 1024
_SAMPLE_BYTES = 2**16
# One word with a folder or an extension, unless it is a value such as `train/loss=nan.0`.
_FILE_NAME = re.compile(r"(?!.*[=:]-?(?:nan|inf))\S*(?:[/\\]\S*|\.\w+)", re.IGNORECASE)
# These may be names or text: any one word, or a few that begin or end as a path does.
_POSSIBLE_NAME = re.compile(r"\S+|(?:[^\s:]+ ){1,5}\S*\.\w{1,5}|\S*[/\\]\S*(?: [^\s:]+){1,3}")
_UNPACKERS: dict[bytes, str] = {rb"\x1f\x8b": "gzip", rb"BZh[1-9]": "bz2", rb"\xfd7zXZ": "lzma"}
# Formats that may begin with much text, or be too short to tell by their bytes.
_BINARY_START = re.compile(
    rb"PK[\x03\x05]|\x80[\x02-\x05]|\x89(PNG|HDF)|\xff\xd8\xff|%PDF|\x7fELF|\x93NUMPY|GGUF[\x01-\x09]"
    rb"|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|\x1f\x9d|\x78[\x01\x9c\xda]|\x5d\0\0"  # packed
    rb'|.{4}\0{4}\{"|.{257}ustar',  # safetensors, tar
    re.DOTALL,
)
_CONTROL = re.compile(r"[\x01-\x06\x10-\x1a\x1c-\x1f]")  # those that no terminal's output has
_WIDE = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def read_pieces(arguments: list[str]) -> Iterator[str]:
    """Several arguments are the words of a text that was typed without quotes."""
    if options := [each for each in arguments if re.fullmatch(r"--[a-z][\w=-]*", each)]:
        raise UserError(f"no such option: {options[0]}; put a text that holds one in quotes")
    if len(arguments) > 1 and all(_is_file(a) or _FILE_NAME.fullmatch(a) for a in arguments):
        raise UserError("give one file, or join them: cat *.log | ampsuite explain")
    blank = True
    for piece in _pieces(" ".join(arguments)):
        blank = blank and not piece.strip()
        yield piece
    if blank:
        raise UserError("the input is empty; give an error's text, a log file, or - for a pipe")


def _is_file(argument: str) -> bool:
    # Unlike Path.exists, this does not raise on a text that is too long for a file name.
    return os.path.exists(argument)  # noqa: PTH110


def _pieces(argument: str) -> Iterator[str]:
    name = "standard input" if argument == "-" else argument
    try:
        if argument == "-":
            yield from _decode(cast(io.BufferedReader, sys.stdin.buffer), name)
        elif _is_file(argument):
            with Path(argument).open("rb") as file:
                yield from _decode(file, name)
        elif len(argument) <= _LONGEST_PATH and _FILE_NAME.fullmatch(argument):
            raise UserError(f"{argument}: no such file")
        elif _POSSIBLE_NAME.fullmatch(argument[:_LONGEST_PATH]) and not explain(argument).sightings:
            raise UserError(f"{argument}: no such file, and as text it holds no known symptom")
        else:
            yield argument
    except OSError as error:
        raise UserError(f"{name}: {error.strerror or error}") from None


def _decode(file: io.BufferedReader, name: str) -> Iterator[str]:
    blocks = _after_hole(_unpacked(file, name))
    first = next(blocks, b"")
    sample = first[:_SAMPLE_BYTES]
    while len(sample) < len(first) and sample[-1:] >= b"\x80":  # it may end inside a character
        sample = sample[:-4]
    if _is_binary(sample):
        raise UserError(
            f"{name}: not text. Unpack an archive first; for a checkpoint, use `ampsuite inspect`"
        )
    pieces = codecs.iterdecode(itertools.chain([first], blocks), encoding_of(sample), "replace")
    return (piece.replace("\0", "").removeprefix("\ufeff") for piece in pieces)


def _unpacked(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    head = file.peek(8)
    module = next((each for start, each in _UNPACKERS.items() if re.match(start, head)), None)
    try:
        # Imported late, since a Python may be built without bz2 or lzma.
        stream = importlib.import_module(module).open(file) if module else file
        yield from iter(lambda: stream.read(PIECE_BYTES), b"")
    except Exception as error:  # each module has errors of its own
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _is_binary(sample: bytes) -> bool:
    """By its control characters, of which packed data has 8%, and a log next to none."""
    text = sample.decode("utf-8", "replace")
    for mark, encoding in _WIDE.items():
        # Almost any bytes decode as UTF-16, but a log in it has a mark or is much in ASCII.
        wide = sample.decode(encoding, "replace")
        if sample.startswith(mark) or len(re.findall("[ -~]", wide)) > len(wide) / 4:
            text = wide
    text = text.replace("\0", "")
    controls, undecodable = len(_CONTROL.findall(text)), text.count("\ufffd")
    most = len(text) * (0.005 if undecodable > len(text) / 10 else 0.03)
    return bool(_BINARY_START.match(sample)) or controls > max(most, 1)


def _after_hole(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A log that was truncated while it was being written begins with NUL bytes."""
    for block in blocks:
        # Four at a time, since a character in UTF-16 or UTF-32 may begin with one.
        if text := block.lstrip(b"\0"):
            yield block[(len(block) - len(text)) // 4 * 4 :] + next(blocks, b"")
            yield from blocks
