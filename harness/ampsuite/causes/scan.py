"""Finds symptoms and clues in a text of any length, one piece at a time."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ampsuite.causes.knowledge import CLUES, SYMPTOMS
from ampsuite.causes.model import ERROR, Clue, LogSymptom
from ampsuite.causes.phrases import phrase, vocabulary, words
from ampsuite.causes.tables import with_named_cells
from ampsuite.common.files import strip_colour

_OVERLAP = 2_000  # characters; a phrase that straddles two pieces is whole in the second
_QUOTE = 240
_TRACEBACK_CHARACTERS = 30_000
_WORD_CHARACTERS = string.ascii_letters + string.digits
_Patterns = list[re.Pattern[str]]
_Sign = TypeVar("_Sign", LogSymptom, Clue)


@dataclass(frozen=True)
class Sighting:
    symptom: LogSymptom
    line: int | None  # None where the phrase is wrapped over several lines
    quote: str


@dataclass(frozen=True)
class Scanned:
    sightings: list[Sighting]
    clues: list[Clue]
    traceback: str  # what leads up to the first error that is recognised, or else to the end


def scan(pieces: Iterable[str]) -> Scanned:
    """Each symptom's first sighting, and the clues.

    Clues count in the first piece, where a log states its settings, and in a piece with a new
    symptom. Far from both, they are chance.
    """
    sightings: dict[LogSymptom, Sighting] = {}
    clues: set[Clue] = set()
    traceback, text = "", ""
    for index, (first_line, text) in enumerate(_overlapping(with_named_cells(pieces))):
        unseen = [symptom for symptom in SYMPTOMS if symptom not in sightings]
        found = _search(unseen, text)
        for symptom, patterns in found.items():
            sightings[symptom] = sighting = _locate(symptom, patterns, text, first_line)
            if symptom.weight >= ERROR and not traceback:
                lines = text.split("\n")
                # An error's text may go on for a few lines.
                end = sighting.line - first_line + 4 if sighting.line else len(lines)
                traceback = "\n".join(lines[:end])
        if found or index == 0:
            clues.update(_search(CLUES, text))
    return Scanned(
        [
            sightings[each]
            for each in SYMPTOMS
            if each in sightings and not (each.vague and traceback)
        ],
        [clue for clue in CLUES if clue in clues],
        strip_colour((traceback or text)[-_TRACEBACK_CHARACTERS:]),
    )


def _overlapping(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each piece after the end of the one before, with the number of its first line."""
    line, tail = 1, ""
    for piece, following in itertools.pairwise(itertools.chain(pieces, [None])):
        text = f"{tail}{piece}"
        # Cut short, a last word could pass for another: "loss INF" of "loss INFO".
        yield line, text if following is None else text.rstrip(_WORD_CHARACTERS)
        tail = text[-_OVERLAP:]
        line += text.count("\n") - tail.count("\n")


def _search(signs: Iterable[_Sign], text: str) -> dict[_Sign, _Patterns]:
    known = vocabulary(text)
    possible = [
        (sign, each.pattern)
        for sign in signs
        for each in map(phrase, sign.phrases)
        if each.possible_in(known)
    ]
    bare = words(text) if possible else ""
    found: dict[_Sign, _Patterns] = {}
    for sign, pattern in possible:
        if pattern.search(bare):
            found.setdefault(sign, []).append(pattern)
    return found


def _locate(symptom: LogSymptom, patterns: _Patterns, text: str, first_line: int) -> Sighting:
    for number, line in enumerate(text.split("\n"), first_line):
        for part in _quotable(line):
            bare = words(f"\n{part}")
            if any(pattern.search(bare) for pattern in patterns):
                printable = "".join(c if c.isprintable() else " " for c in part)
                return Sighting(symptom, number, " ".join(printable.split()))
    return Sighting(symptom, None, "")


def _quotable(line: str) -> Iterator[str]:
    """A progress bar redraws itself many times on one line, and a line may be a whole log."""
    for part in strip_colour(line).split("\r"):
        for start in range(0, len(part), _QUOTE // 2):
            more = start + _QUOTE < len(part)
            yield "..." * (start > 0) + part[start : start + _QUOTE] + "..." * more
