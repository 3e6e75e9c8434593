"""The catalogue, looked up by symptom: for Python and as plain data for the report's search box."""

from dataclasses import replace
from typing import Any

from ampsuite.causes import CAUSES
from ampsuite.causes.model import Clue, LogSymptom
from ampsuite.explain.phrases import HARMLESS, NOISE, phrase


def _symptoms() -> tuple[LogSymptom, ...]:
    places: dict[LogSymptom, dict[str, float]] = {}
    for cause in CAUSES.values():
        for symptom, place in cause.symptoms.items():
            places.setdefault(symptom, {})[cause.id] = place
    return tuple(
        replace(symptom, causes=tuple(sorted(place, key=place.__getitem__)))
        for symptom, place in sorted(places.items(), key=lambda item: -item[0].weight)
    )


def _clues() -> tuple[Clue, ...]:
    return tuple(
        replace(clue, causes=tuple(each.id for each in CAUSES.values() if clue in each.clues))
        for clue in dict.fromkeys(clue for cause in CAUSES.values() for clue in cause.clues)
    )


SYMPTOMS, CLUES = _symptoms(), _clues()

# Each clue adds this many times a lead's score: enough to lift a fifth choice over a first.
CLUE_GAIN = 2


def scores(symptom: LogSymptom, leads: tuple[str, ...]) -> dict[str, int]:
    """Points for a symptom's causes or cases. Whole numbers add up alike in every language."""
    return {lead: round(symptom.weight * 0.8**place) for place, lead in enumerate(leads)}


def for_browser() -> dict[str, Any]:
    def patterns(sign: LogSymptom | Clue) -> list[str]:
        return [phrase(text).pattern.pattern for text in sign.phrases]

    return {
        "noise": NOISE,
        "harmless": HARMLESS,
        "clueGain": CLUE_GAIN,
        "symptoms": [
            {
                "title": symptom.title,
                "note": symptom.note,
                "patterns": patterns(symptom),
                "causes": scores(symptom, symptom.causes),
                "cases": scores(symptom, symptom.cases),
            }
            for symptom in SYMPTOMS
        ],
        "clues": [
            {"title": c.title, "patterns": patterns(c), "causes": c.causes, "cases": c.cases}
            for c in CLUES
        ],
    }
