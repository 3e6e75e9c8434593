"""Ranks the causes of a text's symptoms, adds what the suite has recorded, and prints them."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from ampsuite.causes import CAUSES, matcher, recorded
from ampsuite.causes.model import ERROR, NOTICE, Cause, Clue, LogSymptom
from ampsuite.diagnose.explain.logs import Sighting, scan
from ampsuite.diagnose.formatting import as_terminal_text, finding_lines, wrap

_RELEASE = re.compile(r"(?i)\b(?:py)?torch(?: version)?[ =:-]{1,4}(\d\.\d+)")
_RECORDED_BUG = LogSymptom("An error of torch's own", (), causes=("torch-bug",))
_OTHER_RELEASE = Clue("a release without that bug", (), weight=3, against=("torch-bug",))
_IN_FULL = 5  # causes; the text only names the rest
_NOTHING = (
    "No known mixed-precision symptom is in this text. That does not show that the run is "
    "healthy: many faults print nothing. `ampsuite doctor train.py` watches a run for them."
)


@dataclass(frozen=True)
class Candidate:
    cause: Cause  # with the advice that fits the text, where it has several
    clues: list[str]  # what in the text made it likelier
    scenario: str  # for `ampsuite repro`: the one that is most like what the text shows


@dataclass(frozen=True)
class Explanation:
    sightings: list[Sighting]  # empty if nothing was recognised
    candidates: list[Candidate]  # likeliest first
    is_ambiguous: bool  # nothing in the text favours the first candidate over the others
    cases: list[str]  # those that show these very symptoms, closest first
    bug: recorded.KnownBug | None
    kernel: recorded.MissingKernel | None

    @property
    def is_a_finding(self) -> bool:
        """Whether something was recognised that a healthy run does not print."""
        return any(each.symptom.weight > NOTICE for each in self.sightings)


def explain(text: str | Iterable[str]) -> Explanation:
    """Takes a text, or the consecutive pieces of a long one."""
    scanned = scan([text] if isinstance(text, str) else text)
    sightings, clues = scanned.sightings, scanned.clues
    release = "".join(_RELEASE.findall(scanned.traceback)[:1])
    bug = recorded.known_bug(scanned.traceback, release)
    if bug and not any(each.symptom.weight >= ERROR for each in sightings):
        sightings = [Sighting(_RECORDED_BUG, None, ""), *sightings]
    if release and not bug and recorded.known_bug(scanned.traceback):
        clues = [*clues, _OTHER_RELEASE]
    symptoms = [each.symptom for each in sightings]
    causes = matcher.rank("causes", symptoms, clues)
    return Explanation(
        sightings,
        [_candidate(CAUSES[cause], sightings, clues, bug) for cause in causes],
        bool(causes) and matcher.is_a_guess(causes[0], symptoms, clues),
        matcher.rank("cases", symptoms, clues),
        bug,
        recorded.missing_kernel(scanned.traceback, release),
    )


def _candidate(
    cause: Cause, sightings: list[Sighting], clues: list[Clue], bug: recorded.KnownBug | None
) -> Candidate:
    seen = {clue.title for clue in clues} | {each.symptom.title for each in sightings}
    for name, situation in cause.situations.items():
        if any(sign.title in seen for sign in situation.signs):
            cause = cause.as_in(name)
            break
    own = [each for each in sightings if cause.id in each.symptom.causes]
    error = " ".join(s.quote for s in own if s.symptom.weight >= ERROR or "Error" in s.quote)
    scenario = bug.id if bug and cause.id == "torch-bug" else recorded.scenario_for(cause, error)
    return Candidate(cause, [clue.title for clue in clues if cause.id in clue.causes], scenario)


def as_json(explanation: Explanation) -> str:
    bug, kernel = explanation.bug, explanation.kernel
    found = {
        "symptoms": [
            {"symptom": each.symptom.title, "line": each.line, "text": each.quote}
            for each in explanation.sightings
        ],
        "causes": [
            {
                "cause": each.cause.id,
                "summary": each.cause.summary,
                "tell_apart": each.cause.tell_apart,
                "fix": each.cause.fix,
                "case": each.cause.case,
                "clues": each.clues,
                "scenario": each.scenario,
            }
            for each in explanation.candidates
        ],
        "ambiguous": explanation.is_ambiguous,
        "cases": explanation.cases,
        "torch_bug": bug and _documented_keys(asdict(bug)),
        "kernel": kernel and asdict(kernel),
    }
    return json.dumps(found, indent=2)


def _documented_keys(bug: dict[str, str]) -> dict[str, str]:
    keys = {"fixed_in": "mended_in", "workaround": "way_round"}
    return {keys.get(field, field): value for field, value in bug.items()}


def as_text(explanation: Explanation) -> str:
    if not explanation.sightings:
        return as_terminal_text(wrap(_NOTHING))
    lines = []
    for sighting in explanation.sightings:
        lines.append(f"Recognised: {sighting.symptom.title}")
        if sighting.line:
            lines.append(f"  line {sighting.line}: {sighting.quote}")
        lines += wrap(sighting.symptom.note, "  ")
    for known in (explanation.bug, explanation.kernel):
        lines += wrap(f"On record: {known.advice}") if known else []
    if explanation.is_ambiguous:
        lines += _possible_causes(explanation)
    elif explanation.candidates:
        lines += _ranked_causes(explanation)
    return as_terminal_text(lines)


def _possible_causes(explanation: Explanation) -> list[str]:
    """Without ranks or fixes, so that nobody acts on a guess."""
    lines = ["", *wrap(matcher.CANNOT_TELL)] if explanation.is_a_finding else []
    lines += ["", "Possible causes:"]
    for each in explanation.candidates[:_IN_FULL]:
        lines += [f"- {each.cause.id}", *wrap(each.cause.summary, "  ")]
        lines += wrap(f"Check: {each.cause.tell_apart}", "  ")
    if rest := explanation.candidates[_IN_FULL:]:
        lines += wrap(f"Also possible: {', '.join(each.cause.id for each in rest)}")
    return lines


def _ranked_causes(explanation: Explanation) -> list[str]:
    candidates = explanation.candidates
    lines = ["", "Causes, likeliest first:" if len(candidates) > 1 else "Cause:", ""]
    for place, each in enumerate(candidates[:_IN_FULL], 1):
        clue = [f"Clue: The text mentions {', and '.join(each.clues)}."] if each.clues else []
        lines += finding_lines(
            f"{place}. {each.cause.id}",
            paragraphs=[each.cause.summary, *clue, f"Check: {each.cause.tell_apart}"],
            fix=each.cause.fix,
            scenario=each.scenario,
        )
        lines.append("")
    if rest := candidates[_IN_FULL:]:
        lines += wrap(f"Less likely: {', '.join(each.cause.id for each in rest)}")
    if explanation.cases:
        lines += wrap(f"Cases with this symptom: {', '.join(explanation.cases)}")
    return [*lines, "Find the line in your own run: ampsuite doctor train.py"]
