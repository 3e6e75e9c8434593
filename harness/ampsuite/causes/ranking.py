"""Orders the causes and cases that a text's symptoms lead to. explain.js does the same."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ampsuite.causes import CAUSES, Cause
from ampsuite.causes.knowledge import CLUE_GAIN, scores
from ampsuite.causes.model import ERROR, NOTICE, Clue, LogSymptom
from ampsuite.causes.recorded import (
    KnownBug,
    MissingKernel,
    known_bug,
    missing_kernel,
    scenario_for,
)
from ampsuite.causes.scan import Sighting, scan

_RELEASE = re.compile(r"(?i)\b(?:py)?torch(?: version)?[ =:-]{1,4}(\d\.\d+)")
_RECORDED_BUG = LogSymptom("An error of torch's own", (), causes=("torch-bug",))


@dataclass(frozen=True)
class Lead:
    cause: Cause  # with the advice that fits the text, where it has several
    clues: list[str]  # what in the text made it likelier
    scenario: str = ""  # for `ampsuite repro`: the one that is most like what the text shows


@dataclass(frozen=True)
class Explanation:
    sightings: list[Sighting]  # empty if nothing was recognised
    leads: list[Lead]  # likeliest first
    cases: list[str]  # those that show these very symptoms, closest first
    bug: KnownBug | None = None
    kernel: MissingKernel | None = None

    @property
    def is_a_finding(self) -> bool:
        """Whether something was recognised that a healthy run does not print."""
        return any(each.symptom.weight > NOTICE for each in self.sightings)


def explain(text: str | Iterable[str]) -> Explanation:
    """Takes a text, or the consecutive pieces of a long one."""
    scanned = scan([text] if isinstance(text, str) else text)
    sightings, clues = scanned.sightings, scanned.clues
    release = "".join(_RELEASE.findall(scanned.traceback)[:1])
    bug = known_bug(scanned.traceback, release)
    if bug and not any(each.symptom.weight >= ERROR for each in sightings):
        sightings = [Sighting(_RECORDED_BUG, None, ""), *sightings]
    leads = [
        _lead(CAUSES[cause], sightings, clues, bug) for cause in _ranked("causes", sightings, clues)
    ]
    kernel = missing_kernel(scanned.traceback, release)
    return Explanation(sightings, leads, _ranked("cases", sightings, clues), bug, kernel)


def _ranked(
    kind: Literal["causes", "cases"], sightings: list[Sighting], clues: list[Clue]
) -> list[str]:
    points: dict[str, float] = {}
    for sighting in sightings:
        for lead, score in scores(sighting.symptom, getattr(sighting.symptom, kind)).items():
            points[lead] = points.get(lead, 0) + score
    for lead in points:
        pro = sum(clue.weight for clue in clues if lead in getattr(clue, kind))
        contra = sum(clue.weight for clue in clues if lead in clue.against)
        points[lead] *= (1 + CLUE_GAIN * pro) / (1 + CLUE_GAIN * contra)
    return sorted(points, key=points.__getitem__, reverse=True)


def _lead(cause: Cause, sightings: list[Sighting], clues: list[Clue], bug: KnownBug | None) -> Lead:
    seen = {clue.title for clue in clues} | {each.symptom.title for each in sightings}
    for name, situation in cause.situations.items():
        if any(sign.title in seen for sign in situation.signs):
            cause = cause.as_in(name)
            break
    own = [each for each in sightings if cause.id in each.symptom.causes]
    error = " ".join(s.quote for s in own if s.symptom.weight >= ERROR or "Error" in s.quote)
    scenario = bug.id if bug and cause.id == "torch-bug" else scenario_for(cause, error)
    return Lead(cause, [clue.title for clue in clues if cause.id in clue.causes], scenario)
