"""The comment that opens a script: what happens when it is run, and on which releases.

A release is named only if `recorded.json` shows that the scenario ran on it. Anything else is
worded as an expectation. To rewrite that file from the shipped records:

    python -m ampsuite.runner.scripts.header reports/recorded/runs
"""

import functools
import inspect
import itertools
import json
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from packaging.version import Version

from ampsuite.case import ANY_CARD, CORRECT, Invariant, Outcome, Raises, Run, Scenario, needs
from ampsuite.common.gpus import PROFILES
from ampsuite.common.paths import is_built_in
from ampsuite.results.records.read import find_records, read_record
from ampsuite.runner.loading import Trial, module_of

FIRST_CPU_SCALER = "2.3"  # the first release with a GradScaler, and fp16, for the CPU
RECORDED = Path(__file__).with_name("recorded.json")
_WIDTH = 100
_FAILS, _WORKS, _UNKNOWN = "F", "W", "-"


def header(trial: Trial, fixed: bool, remarks: list[str]) -> str:
    spec = trial.spec
    title = inspect.cleandoc(module_of(trial.path).__doc__ or "").partition("\n")[0]
    command = f"ampsuite repro {trial.id.replace('[', ':').removesuffix(']')}"
    if fixed and isinstance(spec, Scenario):
        lines = [title, f"This is the fixed version. {spec.fix}"]
        command += " --fixed"
    else:
        lines = [title, spec.doc, *_what_happens(trial)]
    lines += [" ".join(remarks), f"From `{command}`."]
    wrapped = (textwrap.wrap(line, _WIDTH - 2, break_on_hyphens=False) for line in lines)
    return "\n".join(f"# {line}" for line in itertools.chain(*wrapped))


def recorded_before(trial: Trial, release: str) -> bool:
    marks = _marks(trial).items()
    return any(mark != _UNKNOWN and Version(each) < Version(release) for each, mark in marks)


def _what_happens(trial: Trial) -> Iterator[str]:
    spec = trial.spec
    run = Run(variant=trial.variant, precision=trial.precision)
    run.card = PROFILES.get("k80" if spec.card == ANY_CARD else spec.card or "")
    needs_gpu = needs.cuda in trial.needs
    differs_on_gpu = needs_gpu or (isinstance(spec, Scenario) and spec.on_cuda is not None)
    if recorded := _recorded_ranges(trial, run):
        for outcome in sorted(recorded, key=lambda each: each is CORRECT):
            where = "On a CPU with" if differs_on_gpu else "On"
            yield f"{where} torch {' and '.join(recorded[outcome])}: {_in_words(trial, outcome)}."
    elif not needs_gpu:
        yield from _expectations(trial, run, "Expected")
    if differs_on_gpu:
        run.device = "cuda"
        unseen = "" if getattr(spec, "seen_on_a_card", False) else " (not yet run on one)"
        yield from _expectations(trial, run, f"Expected on a GPU{unseen}")


def _expectations(trial: Trial, run: Run, opening: str) -> Iterator[str]:
    spec = trial.spec
    expectation = spec.expectation(run) if isinstance(spec, Scenario) else CORRECT
    if isinstance(expectation, Mapping):
        for release, outcome in expectation.items():
            yield f"{opening} from torch {release}: {_in_words(trial, outcome)}."
    else:
        outcome = spec.expected(run) if isinstance(spec, Scenario) else CORRECT
        yield f"{opening}: {_in_words(trial, outcome)}."


def _recorded_ranges(trial: Trial, run: Run) -> dict[Outcome, list[str]]:
    """For each outcome, the runs of releases that showed it, such as "2.1 to 2.16"."""

    def outcome_on(release: str) -> Outcome | None:
        if marks[release] == _WORKS:
            return CORRECT
        if marks[release] == _UNKNOWN or not isinstance(trial.spec, Scenario):
            return None
        # It failed as the case expected it to on that release.
        with mock.patch.object(torch, "__version__", release):
            expected = trial.spec.expected(run)
        return None if expected is CORRECT else expected

    marks = _marks(trial)
    ranges: dict[Outcome, list[str]] = {}
    for outcome, group in itertools.groupby(marks, outcome_on):
        minors = [release.rpartition(".")[0] for release in group]
        if outcome:
            ranges.setdefault(outcome, []).append(
                " to ".join(dict.fromkeys([minors[0], minors[-1]]))
            )
    return ranges


def _in_words(trial: Trial, outcome: Outcome) -> str:
    if outcome is CORRECT:
        return "every check holds" if isinstance(trial.spec, Invariant) else "it trains"
    if not isinstance(outcome, Raises):
        return str(outcome)
    kind = "an error" if outcome.type is Exception else outcome.type.__name__
    wordings = re.split(r"\|(?![^(]*\))", outcome.text.replace(".*", "...").replace("\\", ""))
    whole = [each for each in wordings if "..." not in each]
    quoted = " or ".join(f'"{each}"' for each in whole or wordings)
    return f"it raises {kind}, " + (quoted if outcome.text else "with no text")


def _marks(trial: Trial) -> dict[str, str]:
    """What the records show of this trial, by release."""
    recorded = _recorded()
    marks = recorded["results"].get(trial.id, "") if is_built_in(trial.path) else ""
    return dict(zip(recorded["releases"], marks, strict=False))


@functools.cache
def _recorded() -> Any:
    return json.loads(RECORDED.read_bytes())


def summarise(files: Iterable[Path]) -> str:
    """The text of `recorded.json`: one letter for each result and release, from its newest record.

    The scenarios that take any GPU profile count as they ran on the K80's, which scripts use.
    """
    marks: dict[str, dict[str, str]] = {}
    for record in sorted(map(read_record, files), key=lambda each: each.started):
        if record.environment.device not in ("cpu", "k80"):
            continue
        for result in record.results:
            if result.verdict != "unsupported":
                mark = {"reproduced": _FAILS, "absent": _WORKS}.get(result.verdict, _UNKNOWN)
                marks.setdefault(result.id, {})[record.environment.release] = mark
    releases = sorted({release for each in marks.values() for release in each}, key=Version)
    results = {
        name: "".join(marks[name].get(release, _UNKNOWN) for release in releases)
        for name in sorted(marks)
    }
    return json.dumps({"releases": releases, "results": results}, indent=0) + "\n"


if __name__ == "__main__":
    RECORDED.write_text(summarise(find_records(Path(sys.argv[1]))), encoding="utf-8")
