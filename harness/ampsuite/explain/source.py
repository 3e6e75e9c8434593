"""Turns the command's argument into pieces of text: itself, a file, or standard input."""

import codecs
import gzip
import io
import itertools
import os
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from ampsuite.errors import UserError
from ampsuite.explain.ranking import explain
from ampsuite.files import encoding_of

PIECE_BYTES = 2**20

_LONGEST_PATH = 1024
_SAMPLE_BYTES = 2**16
# One word with a folder or an extension, unless it is a value such as `train/loss=nan.0`.
_FILE_NAME = re.compile(r"(?!.*[=:]-?(?:nan|inf))\S*(?:[/\\]\S*|\.\w+)", re.IGNORECASE)
# These may be names or text: any one word, or a few that begin or end as a path does.
_POSSIBLE_NAME = re.compile(r"\S+|(?:[^\s:]+ ){1,5}\S*\.\w{1,5}|\S*[/\\]\S*(?: [^\s:]+){1,3}")
_BINARY_STARTS = (
    *(b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x89PNG", b"\xff\xd8\xff", b"%PDF", b"\x7fELF"),
    *(b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"),
)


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
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _decode(file: io.BufferedReader, name: str) -> Iterator[str]:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    blocks = _after_hole(iter(lambda: stream.read(PIECE_BYTES), b""))
    first = next(blocks, b"")
    if first.startswith(_BINARY_STARTS):
        raise UserError(f"{name}: not text. For a checkpoint, use `ampsuite inspect`")
    sample = first[:_SAMPLE_BYTES]
    while len(sample) < len(first) and sample[-1:] >= b"\x80":  # it may end inside a character
        sample = sample[:-4]
    pieces = codecs.iterdecode(itertools.chain([first], blocks), encoding_of(sample), "replace")
    return (piece.replace("\0", "").removeprefix("\ufeff") for piece in pieces)


def _after_hole(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A log that was truncated while it was being written begins with NUL bytes."""
    for block in blocks:
        # Four at a time, since a character in UTF-16 or UTF-32 may begin with one.
        if text := block.lstrip(b"\0"):
            yield block[(len(block) - len(text)) // 4 * 4 :] + next(blocks, b"")
            yield from blocks
