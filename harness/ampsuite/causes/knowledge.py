"""The catalogue, looked up by symptom: for Python and as plain data for the report's search box."""

from dataclasses import replace
from typing import Any

from ampsuite.causes import CAUSES
from ampsuite.causes.model import ERROR, Clue, LogSymptom
from ampsuite.causes.phrases import HARMLESS, NOISE, WILDCARDS, phrase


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
    causes = CAUSES.values()
    signs = (sign for cause in causes for each in cause.situations.values() for sign in each.signs)
    named = (clue for cause in causes for clue in (*cause.clues, *cause.unlikely_with))
    return tuple(
        replace(
            clue,
            causes=tuple(each.id for each in causes if clue in each.clues),
            against=tuple(each.id for each in causes if clue in each.unlikely_with),
        )
        for clue in dict.fromkeys([*named, *signs])
        if isinstance(clue, Clue)
    )


SYMPTOMS, CLUES = _symptoms(), _clues()

# Each clue adds this many times a lead's score: enough to lift a fifth choice over a first. A clue
# against a lead divides its score as much.
CLUE_GAIN = 2


def scores(symptom: LogSymptom, leads: tuple[str, ...]) -> dict[str, int]:
    """Points for a symptom's causes or cases. Whole numbers add up alike in every language."""
    return {lead: round(symptom.weight * 0.8**place) for place, lead in enumerate(leads)}


def for_browser() -> dict[str, Any]:
    def patterns(sign: LogSymptom | Clue) -> list[str]:
        return [phrase(text).source for text in sign.phrases]

    return {
        "noise": NOISE,
        "harmless": HARMLESS,
        "wildcards": WILDCARDS,
        "clueGain": CLUE_GAIN,
        "symptoms": [
            {
                "title": symptom.title,
                "note": symptom.note,
                "patterns": patterns(symptom),
                "vague": symptom.vague,
                "isError": symptom.weight >= ERROR,
                "causes": scores(symptom, symptom.causes),
                "cases": scores(symptom, symptom.cases),
            }
            for symptom in SYMPTOMS
        ],
        "clues": [
            {
                "title": clue.title,
                "patterns": patterns(clue),
                "weight": clue.weight,
                "causes": clue.causes,
                "cases": clue.cases,
                "against": clue.against,
            }
            for clue in CLUES
        ],
    }
