"""Orders the causes and cases that a text's symptoms lead to. search.js does the same."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ampsuite.causes import CAUSES, Cause
from ampsuite.causes.model import Clue
from ampsuite.explain.knowledge import CLUE_GAIN, scores
from ampsuite.explain.scan import Sighting, scan


@dataclass(frozen=True)
class Lead:
    cause: Cause
    clues: list[str]  # what in the text made it likelier


@dataclass(frozen=True)
class Explanation:
    sightings: list[Sighting]  # empty if nothing was recognised
    leads: list[Lead]  # likeliest first
    cases: list[str]  # those that show these very symptoms, closest first


def explain(text: str | Iterable[str]) -> Explanation:
    """Takes a text, or the consecutive pieces of a long one."""
    sightings, clues = scan([text] if isinstance(text, str) else text)
    leads = [
        Lead(CAUSES[cause], [clue.title for clue in clues if cause in clue.causes])
        for cause in _ranked("causes", sightings, clues)
    ]
    return Explanation(sightings, leads, _ranked("cases", sightings, clues))


def _ranked(
    kind: Literal["causes", "cases"], sightings: list[Sighting], clues: list[Clue]
) -> list[str]:
    points: Counter[str] = Counter()
    for sighting in sightings:
        points.update(scores(sighting.symptom, getattr(sighting.symptom, kind)))
    for lead in points:
        points[lead] *= 1 + CLUE_GAIN * sum(lead in getattr(clue, kind) for clue in clues)
    return [lead for lead, _ in points.most_common()]
