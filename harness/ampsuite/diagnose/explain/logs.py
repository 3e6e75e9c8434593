"""Finds symptoms and clues in a text of any length, one piece at a time."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ampsuite.causes import signs
from ampsuite.causes.matcher import CLUES, SYMPTOMS, find, words
from ampsuite.causes.model import ERROR, NOTICE, WARNING, Clue, LogSymptom
from ampsuite.common.files import strip_colour
from ampsuite.diagnose.explain import metrics

_OVERLAP = 2_000  # characters; a phrase that straddles two pieces is whole in the second
_QUOTE = 240
_TRACEBACK_CHARACTERS = 30_000
_WORD_CHARACTERS = string.ascii_letters + string.digits
_Patterns = list[re.Pattern[str]]
_BAD_GRADIENT = next(each for each in SYMPTOMS if each.title == signs.BAD_GRADIENT.title)
_OCCASIONAL_OVERFLOW = LogSymptom(
    "A gradient norm is NaN or infinite now and then",
    (),
    weight=NOTICE,
    note=(
        "This is healthy under a scaler, which skips that step and lowers the scale. The logged "
        "loss stays finite."
    ),
)


@dataclass(frozen=True)
class Sighting:
    """Where a symptom first appears."""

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
    clues: set[str] = set()
    traceback, text, tables = "", "", metrics.Tables()
    for index, (first_line, text) in enumerate(_overlapping(tables.name_cells(pieces))):
        found = find([symptom for symptom in SYMPTOMS if symptom not in sightings], text)
        if _BAD_GRADIENT in found and _is_occasional(text, tables.header):
            # A lasting one is still looked for in the pieces that follow.
            patterns = found.pop(_BAD_GRADIENT)
            if _OCCASIONAL_OVERFLOW not in sightings:
                found[_OCCASIONAL_OVERFLOW] = patterns
        for symptom, patterns in found.items():
            sightings[symptom] = sighting = _locate(symptom, patterns, text, first_line)
            if symptom.weight >= ERROR and not traceback:
                lines = text.split("\n")
                # An error's text may go on for a few lines.
                end = sighting.line - first_line + 4 if sighting.line else len(lines)
                traceback = "\n".join(lines[:end])
        if found or index == 0:
            clues.update(clue.title for clue in find(CLUES, text))
        if found and index == 0 and signs.AFTER_ONE_STEP.title not in clues:
            onset = metrics.onset_of_nan(metrics.readings(text))
            clues.update([onset.title] if onset else [])
    if _BAD_GRADIENT in sightings or any(each.weight >= WARNING for each in sightings):
        sightings.pop(_OCCASIONAL_OVERFLOW, None)  # the run did not stay healthy
    return Scanned(
        [
            sightings[each]
            for each in (*SYMPTOMS, _OCCASIONAL_OVERFLOW)
            if each in sightings and not (each.vague and traceback)
        ],
        [clue for clue in CLUES if clue.title in clues],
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


def _is_occasional(text: str, header: str) -> bool:
    """Whether a bad gradient shows only in a few logged norms, in a run that carries on."""
    is_rare = metrics.overflows_are_occasional(metrics.readings(text, header))
    return is_rare and not find([_BAD_GRADIENT], metrics.without_gradient_norms(text))


def _locate(symptom: LogSymptom, patterns: _Patterns, text: str, first_line: int) -> Sighting:
    """The first line that holds the symptom, trimmed for quoting."""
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
