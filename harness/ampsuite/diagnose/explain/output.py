"""An explanation as text for a terminal, or as JSON."""

import json
import shutil
import textwrap
from dataclasses import asdict

from ampsuite.causes.ranking import Explanation, Lead

_IN_FULL = 5
_NOTHING = (
    "No known mixed-precision symptom is in this text. That does not show that the run is "
    "healthy: many faults print nothing. `ampsuite doctor train.py` watches a run for them."
)


def as_json(explanation: Explanation) -> str:
    symptoms = [
        {"symptom": each.symptom.title, "line": each.line, "text": each.quote}
        for each in explanation.sightings
    ]
    causes = [
        {
            "cause": lead.cause.id,
            "summary": lead.cause.summary,
            "tell_apart": lead.cause.tell_apart,
            "fix": lead.cause.fix,
            "case": lead.cause.case,
            "clues": lead.clues,
            "scenario": lead.scenario,
        }
        for lead in explanation.leads
    ]
    found = {
        "symptoms": symptoms,
        "causes": causes,
        "cases": explanation.cases,
        "torch_bug": explanation.bug and asdict(explanation.bug),
        "kernel": explanation.kernel and asdict(explanation.kernel),
    }
    return json.dumps(found, indent=2)


def as_text(explanation: Explanation) -> str:
    if not explanation.sightings:
        return _wrap("", _NOTHING)
    lines = []
    for sighting in explanation.sightings:
        lines.append(f"Recognised: {sighting.symptom.title}")
        if sighting.line:
            lines.append(f"  line {sighting.line}: {sighting.quote}")
        if sighting.symptom.note:
            lines.append(_wrap("  ", sighting.symptom.note))
    lines += [
        _wrap("On record: ", each.advice) for each in (explanation.bug, explanation.kernel) if each
    ]
    leads = explanation.leads
    lines += ["", "Causes, likeliest first:" if len(leads) > 1 else "Cause:"]
    for place, lead in enumerate(leads[:_IN_FULL], 1):
        lines += ["", *_describe(place, lead)]
    lines.append("")
    if rest := leads[_IN_FULL:]:
        lines.append(_wrap("Less likely: ", ", ".join(lead.cause.id for lead in rest)))
    if explanation.cases:
        lines.append(_wrap("Cases with this symptom: ", ", ".join(explanation.cases)))
    lines.append(f"See it happen: ampsuite repro {leads[0].scenario}")
    lines.append("Find the line in your own run: ampsuite doctor train.py")
    return "\n".join(lines)


def _describe(place: int, lead: Lead) -> list[str]:
    cause = lead.cause
    lines = [f"{place}. {cause.id}", _wrap("   ", cause.summary)]
    if lead.clues:
        lines.append(_wrap("   Clue:  ", f"The text mentions {', and '.join(lead.clues)}."))
    lines += [_wrap("   Check: ", cause.tell_apart), _wrap("   Fix:   ", cause.fix)]
    return [*lines, f"   Case:  {lead.scenario}"]


def _wrap(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        max(60, min(100, shutil.get_terminal_size().columns)),
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
