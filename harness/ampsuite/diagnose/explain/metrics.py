"""Reads the losses and gradient norms in a log, whether on named lines or in a table's columns.

Phrases see one place at a time. This sees how the numbers go on: when the NaN began, and whether
the run recovered from it.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ampsuite.causes import signs
from ampsuite.causes.model import Clue
from ampsuite.common.files import strip_colour

_LONGEST_ROW = 8192  # characters
_NOT_IN_A_HEADER = re.compile(r"\d\.\d|: |[.!]\s*$")  # a value, or a sentence
_BAD_VALUE = re.compile(r"[-+]?\b(?:nan|inf|infinity)\b", re.IGNORECASE)
_METRIC = re.compile(r"loss|grad.?norm|gnorm", re.IGNORECASE)
_DELIMITERS = ("|\N{BOX DRAWINGS LIGHT VERTICAL}\N{BOX DRAWINGS HEAVY VERTICAL}", "\t", ",", ";")

_IS = r"""["']?[ =:|]{1,8}(?:["']|tensor\()?"""
_NUMBER = r"([-+]?(?:nan|inf(?:inity)?|\d+(?:\.\d*)?(?:e[-+]?\d+)?))(?![a-z])"
_LOSS = re.compile(rf"(?<!best.)loss(?![ _]?scal)[\w/]{{0,30}}{_IS}{_NUMBER}")
_NORM = re.compile(rf"(?:grad(?:ient)?[ _]?norm|gnorm)\w{{0,30}}{_IS}{_NUMBER}", re.IGNORECASE)
_EPOCH = re.compile(r"epoch\W{0,4}(\d{1,9})")
# "step 7", or a progress bar's "7/500 [" or "[7/500]".
_STEP = re.compile(
    r"\b(?:(?:global_)?steps?|iter|iteration|batch|update)\W{0,4}(\d{1,9})"
    r"|\b(\d{1,9})/\d+(?: \[|\](?!.{0,12}\[ *\d+/))"
)
_SETTLING_STEPS = 16  # the halvings from the usual first scale down to 1


@dataclass(frozen=True)
class Reading:
    """What one line logs. None is for a value that the line does not give."""

    epoch: float | None
    step: float | None
    loss: float | None
    norm: float | None


class Tables:
    """Follows the header of a CSV file or a printed table through the pieces of a log."""

    def __init__(self) -> None:
        self.header = ""

    def name_cells(self, pieces: Iterable[str]) -> Iterator[str]:
        """The same lines, with `(train_loss=nan)` after a row that has NaN in such a column."""
        rest = ""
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
                    self.header = line[:_LONGEST_ROW] if _is_header(line) else self.header
                elif self.header and ("nan" in lower or "inf" in lower):
                    lines[index] = _named(self.header, line)
            yield "\n".join(lines)


def readings(text: str, header: str = "") -> Iterator[Reading]:
    """Each line that logs a loss or a gradient norm. `header` is that of a table already begun."""
    for line in re.split(r"[\r\n}]", strip_colour(text).lower()):  # "}" ends a logged dict
        line = line[:_LONGEST_ROW]
        if header and not _METRIC.search(line):
            line = " ".join(f"{name}={value}" for name, value in _cells(header, line)).lower()
        loss, norm = _number(_LOSS, line), _number(_NORM, line)
        if loss is not None or norm is not None:
            yield Reading(_number(_EPOCH, line), _number(_STEP, line), loss, norm)
        elif _is_header(line) and "=" not in line:
            header = line


def onset_of_nan(log: Iterable[Reading]) -> Clue | None:
    """The clue for a loss that is not finite from the run's first or second step, and stays so."""
    rows = list(itertools.islice((row for row in log if row.loss is not None), 8))
    good = list(itertools.takewhile(lambda row: not _is_bad(row.loss), rows))
    bad = rows[len(good) :]
    if not bad or not all(_is_bad(row.loss) for row in bad) or (rows[0].epoch or 0) > 1:
        return None
    start, onset = rows[0].step, bad[0].step
    if start is None or onset is None:
        # With no counter at all, the loss is taken to be printed on every step.
        is_second = rows[0].epoch is None and len(good) == 1 and len(bad) > 1
    elif good:
        is_second = start <= 1 and onset <= start + 1
    elif onset <= 1:
        return signs.AT_THE_START
    else:  # a script that prints only the steps that fail
        is_second = [row.step for row in bad[:2]] == [2, 3]
    return signs.AFTER_ONE_STEP if is_second else None


def overflows_are_occasional(log: Iterable[Reading]) -> bool:
    """Whether the non-finite gradient norms are what a healthy scaler leaves in a log.

    That is a short run at the start, while the scale settles, and then a few that do not last.
    """
    rows = list(log)
    overflowed = [_is_bad(row.norm) for row in rows if row.norm is not None]
    if any(_is_bad(row.loss) for row in rows):
        return False
    if all(overflowed):  # some scripts log the norm only when it overflows
        return len(overflowed) == 1 and sum(row.loss is not None for row in rows) > 1
    settled = overflowed.index(False)
    later = overflowed[settled:]
    is_rare = sum(later) <= max(1, len(later) / 4)
    return settled <= _SETTLING_STEPS and is_rare and not all(later[-3:])


def without_gradient_norms(text: str) -> str:
    return _NORM.sub("", strip_colour(text))


def _number(pattern: re.Pattern[str], line: str) -> float | None:
    found = pattern.search(line)
    return float(found[found.lastindex or 0]) if found else None


def _is_bad(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


def _is_header(line: str) -> bool:
    return not _NOT_IN_A_HEADER.search(line) and bool(_METRIC.search(line))


def _named(header: str, row: str) -> str:
    drawn_last = strip_colour(row).rstrip("\r").rpartition("\r")[2]
    if not _BAD_VALUE.search(drawn_last):
        return row
    cells = _cells(header, drawn_last)
    bad = [f"{n}={v}" for n, v in cells if _BAD_VALUE.fullmatch(v) and _METRIC.search(n)]
    return f"{row.rstrip()} ({', '.join(bad)})" if bad else row


def _cells(header: str, row: str) -> list[tuple[str, str]]:
    """Each value of a row, with the name of its column."""
    pairs = _paired(strip_colour(header).rstrip("\r"), row)
    return [(name.strip(" \"'"), value.strip(" \"'")) for name, value in pairs]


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
