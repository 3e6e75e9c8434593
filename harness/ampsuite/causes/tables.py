"""Names the NaN in a row of a CSV file or a printed table, by the header above it."""

import itertools
import re
from collections.abc import Iterable, Iterator

from ampsuite.common.files import strip_colour

_LONGEST_ROW = 8192  # characters
_NOT_IN_A_HEADER = re.compile(r"\d\.\d|: |[.!]\s*$")  # a value, or a sentence
_BAD_VALUE = re.compile(r"[-+]?\b(?:nan|inf|infinity)\b", re.IGNORECASE)
_METRIC = re.compile(r"loss|grad.?norm|gnorm", re.IGNORECASE)
_DELIMITERS = ("|\N{BOX DRAWINGS LIGHT VERTICAL}\N{BOX DRAWINGS HEAVY VERTICAL}", "\t", ",", ";")


def with_named_cells(pieces: Iterable[str]) -> Iterator[str]:
    """The same lines, with `(train_loss=nan)` after a row that has NaN in such a column."""
    header, rest = "", ""
    for piece, following in itertools.pairwise(itertools.chain(pieces, [None])):
        lines = f"{rest}{piece}".split("\n")
        # A row that the piece cuts short is left for the next piece.
        is_cut = following is not None and len(lines[-1]) <= _LONGEST_ROW
        rest, lines[-1] = (lines[-1], "") if is_cut else ("", lines[-1])
        for index, line in enumerate(lines):
            if "=" in line:  # it names its own values, as most lines of a log do
                continue
            lower = line.lower()
            if "loss" in lower or "norm" in lower:
                if not _NOT_IN_A_HEADER.search(line) and _METRIC.search(line):
                    header = line[:_LONGEST_ROW]
            elif header and ("nan" in lower or "inf" in lower):
                lines[index] = _named(header, line)
        yield "\n".join(lines)


def _named(header: str, row: str) -> str:
    drawn_last = strip_colour(row).rstrip("\r").rpartition("\r")[2]
    if not _BAD_VALUE.search(drawn_last):
        return row
    cells = _paired(strip_colour(header).rstrip("\r"), drawn_last)
    pairs = ((name.strip(" \"'"), value.strip(" \"'")) for name, value in cells)
    bad = [f"{n}={v}" for n, v in pairs if _BAD_VALUE.fullmatch(v) and _METRIC.search(n)]
    return f"{row.rstrip()} ({', '.join(bad)})" if bad else row


def _paired(header: str, row: str) -> Iterable[tuple[str, str]]:
    for marks in _DELIMITERS:
        names, values = (re.split(f"[{marks}]", line) for line in (header, row))
        if len(names) == len(values) > 1:
            return zip(names, values, strict=True)
    for names in (header.split(), re.split(r"\s{2,}", header.strip())):
        if len(names) == len(row.split()):
            return zip(names, row.split(), strict=True)
    # With an index or a progress bar beside it, a value belongs to the name right above it.
    return [
        (name[0], value[0])
        for value in re.finditer(r"\S+", row)
        if _BAD_VALUE.fullmatch(value[0])
        for name in re.finditer(r"\S+", header)
        if name.start() < value.end() and value.start() < name.end()
    ]
