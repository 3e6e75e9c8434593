"""Decides whether two failures are the same one.

A failure's signature is its text without what varies between runs: numbers, addresses and paths.
Its size is those numbers. Accepted changes store both, so neither may change its meaning.
"""

import functools
import itertools
import re
from collections.abc import Sequence

from ampsuite.common.files import strip_colour
from ampsuite.results.records.schema import Result

_PATH = re.compile(r"""(?<![\w.])(?:[A-Za-z]:|\.{1,2}|~)?(?:[/\\][^\s/\\'":,()]+)+[/\\]?""")
# Digits inside a name stay: float16 and float32 are different failures.
_NUMBER = re.compile(r"(?<!\w)(?:0x[0-9a-fA-F]+|[-+]?\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?(?:\+\w+)?)")

_FIGURE = r"[-+]?(?:\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?|(?:nan|inf)\b)"
_MEASUREMENT = re.compile(rf"(?<![\w.])({_FIGURE})", re.IGNORECASE)
_FINAL_LOSS = re.compile(rf"\bloss {_FIGURE} to ({_FIGURE})")
# These numbers say where something happened, and not how large it was.
_POSITION = re.compile(r"(?:index|line|pid|port|process) \(?[\d, ]+|<path>:\d+|0x\w+", re.I)
_COMPARED = re.compile(r"\b(?:against|vs|versus|not|but|expected|got|instead|should)\b|[!=]=")
_SAME_SIZE = 3  # the factor by which an error may grow
_LARGEST = 1e300  # JSON has no infinity


@functools.lru_cache(maxsize=1024)
def stable_wording(text: str) -> str:
    """The text on one line, with placeholders for its numbers, addresses and paths."""
    return " ".join(_NUMBER.sub("<n>", _PATH.sub("<path>", strip_colour(text))).split())


def failure_of(result: Result) -> str:
    """The signature of a result: its exception, its symptom, or else its message."""
    if raised := result.raised:
        text = " ".join(raised.text.split())[:400] or "(no text)"
        return stable_wording(f"{raised.type}: {text} [in {raised.function}()]")
    return stable_wording(result.symptom or result.message)


def size_of(result: Result) -> tuple[float, ...]:
    """How large a failure is, from the measurements that `failure_of` leaves out.

    Of two numbers that the message compares, the gap counts: 1.5 against 1 is far worse than 1.002.
    """
    text = strip_colour(result.raised.text if result.raised else result.message)
    if not result.raised and len(losses := _FINAL_LOSS.findall(text)) == 2:
        return (_bounded(float(losses[0]) - float(losses[1])),)
    parts = _MEASUREMENT.split(_POSITION.sub("", _PATH.sub("<path>", text)))
    numbers = [float(part.replace(",", "")) for part in parts[1::2]]
    gaps = [
        a - b
        for (a, b), between in zip(itertools.pairwise(numbers), parts[2::2], strict=False)
        if len(numbers) == 2 or _COMPARED.search(between)
    ]
    return tuple(map(_bounded, (*numbers, *gaps)))


def _bounded(number: float) -> float:
    """The magnitude to three digits. NaN and infinity become the largest size."""
    return float(f"{abs(number):.3g}") if abs(number) < _LARGEST else _LARGEST


def has_grown(was: Sequence[float], now: Sequence[float]) -> bool:
    """Whether any of an error's measurements is over three times what it was."""
    if len(was) != len(now):
        was, now = [max(was, default=0.0)], [max(now, default=0.0)]
    return any(b > _SAME_SIZE * a for a, b in zip(was, now, strict=True))
