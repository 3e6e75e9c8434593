"""Brings what an earlier ampsuite stored up to date, as it is read.

This is the only module that knows how old records differ from new ones. Files are never rewritten.
Each step leaves an up-to-date record unchanged, so none needs to know which release wrote it.
"""

import functools
import re
from dataclasses import replace
from typing import Any, TypeVar

from ampsuite.results.records.credentials import without_credentials
from ampsuite.results.records.schema import REFERENCE_DOES_NOT_LEARN, Raised, Record, Result

T = TypeVar("T")

# Symptoms and skip reasons identify a failure: `compare` reports a change when they differ, and
# accepted changes match on them. So whenever one is reworded, its old wording needs a row here.
REWORDED = {
    "its twin does not learn": REFERENCE_DOES_NOT_LEARN,
    "from its twin's": "from the reference run's",
    "error that its twin raises": "error that its reference raises",
    "; its twin: ": "; reference run: ",
    "the fixed form does not train": "the fixed version does not train",
    "the broken form trains": "the broken version trains",
    "times the fixed form's": "times the fixed version's",
    "form yields no loss": "function yields no loss",
    "a form yields its losses, and this one": "it has to yield its losses, and it",
    "a form yields each loss": "yield each loss",
    "the form trains nothing": "the case function trains nothing",
    "needs a card": "needs a GPU",
    "needs a CUDA card": "needs a CUDA GPU",
    "needs a real card": "needs a real GPU",
    "only a card runs": "only a GPU runs",
    "a machine without a card": "a machine without a GPU",
    "native on this card": "native on this GPU",
    "check refuses the card": "check refuses the GPU",
    "since a card does not promise": "since a GPU does not promise",
}
_OLD_WORDING = re.compile("|".join(map(re.escape, REWORDED)))
_EXCEPTION = re.compile(r"(?P<type>\w+): (?P<text>.*) \[in (?P<function>\S*)\(\)\]")
# The nightly's folder for a GPU job. It once was the only place that held the runner's label.
_JOB_FOLDER = re.compile(r"records-.+?-gpu-(.+)")


def upgrade(record: Record) -> Record:
    sweep, comparison = record.sweep, record.comparison
    if sweep:
        findings = [_with_new_text(each, "detail") for each in sweep.findings]
        sweep = _with_new_text(replace(sweep, findings=findings), "problems")
    if comparison:
        ratios = [_with_new_text(each, "message") for each in comparison.ratios]
        comparison = replace(comparison, ratios=ratios)
    return replace(
        record,
        environment=_with_new_text(record.environment, "packages"),
        results=list(map(_upgrade_result, record.results)),
        selection=upgrade_text(record.selection),
        sweep=sweep,
        comparison=comparison,
    )


def with_runner_label(record: Record, folders: tuple[str, ...]) -> Record:
    """Gives an unlabelled record the label of the nightly's GPU job in whose folder it lies."""
    job = next(filter(None, map(_JOB_FOLDER.fullmatch, folders)), None)
    if job is None or record.environment.runner:
        return record
    return replace(record, environment=replace(record.environment, runner=job[1]))


@functools.lru_cache(maxsize=2**15)  # most text repeats from one record to the next
def upgrade_text(text: str) -> str:
    """In today's wording, and without the credentials that early writers left in."""
    return without_credentials(_OLD_WORDING.sub(lambda old: REWORDED[old[0]], text))


def _upgrade_result(result: Result) -> Result:
    result = _with_new_text(result, "message", "expected", "symptom", "notes", "facts")
    if result.raised:
        raised = _with_new_text(result.raised, "text")
        return result if raised is result.raised else replace(result, raised=raised)
    if result.symptom or result.verdict in ("absent", "vanished", "unsupported"):
        return result
    # The first records held the exception or the symptom only inside the message.
    if parts := _EXCEPTION.fullmatch(result.message):
        return replace(result, raised=Raised(**parts.groupdict()))
    for symptom in filter(None, (result.expected, REFERENCE_DOES_NOT_LEARN)):
        if result.message.startswith(symptom):
            return replace(result, symptom=symptom)
    return result


def _with_new_text(item: T, *fields: str) -> T:
    """The dataclass with `upgrade_text` applied to these fields; itself if that changes nothing."""
    old = {name: getattr(item, name) for name in fields}
    new = {name: _upgrade_strings(value) for name, value in old.items()}
    return item if new == old else replace(item, **new)  # type: ignore[type-var]


def _upgrade_strings(value: str | list[str] | dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {upgrade_text(key): upgrade_text(text) for key, text in value.items()}
    return upgrade_text(value) if isinstance(value, str) else list(map(upgrade_text, value))
