"""The comments that open a script: what happens when it is run, and on which releases."""

import itertools
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from unittest import mock

import torch
from packaging.version import Version

from ampsuite.case import CORRECT, Invariant, Outcome, Raises, Run, Scenario, Symptom, needs
from ampsuite.case.spec import Need, Spec
from ampsuite.common.gpus import GpuType
from ampsuite.common.paths import is_built_in
from ampsuite.common.releases import RELEASES
from ampsuite.runner.loading import Trial
from ampsuite.runner.scripts.flatten.printing import WIDTH
from ampsuite.runner.scripts.flatten.setting import CPU_SCALER

# They ask about the machine, whatever the release.
_OF_THE_MACHINE = (needs.bf16, needs.compiler, needs.cuda_build)
_REAL_ON_A_CPU_FROM = {needs.fp16: "2.3", needs.real_scaler: "2.3", needs.cuda_policy: "2.4"}


@dataclass(frozen=True)
class Span:
    """Releases in a row on which a trial does the same."""

    first: str
    last: str
    outcome: Outcome
    unseen: bool  # it is expected of a GPU, and none has shown it


def running_release() -> str:
    return Version(str(torch.__version__)).base_version


def spans(trial: Trial, card: GpuType | None) -> list[Span]:
    """From what the case expects, which each run of the matrix holds to what torch does."""
    spec = trial.spec
    on_cuda = isinstance(spec, Scenario) and spec.expect is CORRECT and bool(spec.on_cuda)
    only_on_cuda = needs.cuda in trial.needs or on_cuda
    run = Run("cuda" if only_on_cuda else "cpu", variant=trial.variant, card=card)
    run.precision = trial.precision
    expectation = spec.expectation(run) if isinstance(spec, Scenario) else CORRECT
    releases = {each.torch for each in RELEASES}
    if isinstance(expectation, Mapping):
        releases |= {first for first in expectation if first.count(".") == 2}
    elif card and callable(expectation):  # it may depend on the kernels in this very wheel
        releases = {running_release()}
    asked = list(filter(_is_about_the_release, trial.needs)) if is_built_in(trial.path) else []
    outcomes = {each: _outcome(spec, asked, run, each) for each in sorted(releases, key=Version)}
    unseen = only_on_cuda and not getattr(spec, "seen_on_a_card", False)
    found = []
    for outcome, group in itertools.groupby(outcomes, outcomes.__getitem__):
        alike = list(group)
        found += [Span(alike[0], alike[-1], outcome, unseen)] if outcome else []
    return found


def _outcome(spec: Spec, asked: list[Need], run: Run, release: str) -> Outcome | None:
    """None where the release lacks what the trial needs."""
    with mock.patch.object(torch, "__version__", release):
        for need in asked:
            if need in _REAL_ON_A_CPU_FROM:
                too_old = Version(release) < Version(_REAL_ON_A_CPU_FROM[need])
                if run.device == "cpu" and too_old and not run.without_fp16:
                    return None
            elif need is needs.fused_flag and Version(release) < Version(CPU_SCALER):
                continue  # the shim builds such an optimizer
            elif (reason := need(run)) and ("torch " in reason or type(need) is needs.OnlyInFp16):
                return None
        return spec.expected(run) if isinstance(spec, Scenario) else CORRECT


def _is_about_the_release(need: object) -> bool:
    return need not in _OF_THE_MACHINE and not isinstance(need, needs.Library)


def header(trial: Trial, title: str, found: list[Span], fixed: bool, remarks: list[str]) -> str:
    spec = trial.spec
    lines = [title, spec.doc]
    outcomes = dict.fromkeys(span.outcome for span in found)
    for outcome in sorted(outcomes, key=lambda each: each is CORRECT):
        ranges = (
            " to ".join(
                dict.fromkeys(_short(release, found) for release in (span.first, span.last))
            )
            for span in found
            if span.outcome == outcome
        )
        start = "On" if is_built_in(trial.path) else "Expected on"
        if found[0].unseen:
            start = "Expected, and not yet seen, on a card with"
        works = "every check holds" if isinstance(spec, Invariant) else "it trains"
        where = f"{start} torch {' and '.join(ranges)}"
        if not is_built_in(trial.path) and len(found) == 1:  # nothing is known of other releases
            where = "Expected"
        lines.append(f"{where}: {_in_words(outcome) or works}.")
    name = trial.id.replace("[", ":").removesuffix("]")
    origin = f"From `ampsuite repro {name}`."
    if fixed and isinstance(spec, Scenario):
        origin = f"With the fix, it trains. From `ampsuite repro {name} --fixed`."
    lines += [" ".join(remarks), origin]
    wrapped = (textwrap.wrap(line, WIDTH - 2, break_on_hyphens=False) for line in lines)
    return "\n".join(f"# {line}" for line in itertools.chain(*wrapped))


def _short(release: str, found: list[Span]) -> str:
    """2.4 for 2.4.1, unless the patch matters."""
    minor = release.rpartition(".")[0]
    alike = [
        s for s in found if f"{minor}." in (s.first[: len(minor) + 1], s.last[: len(minor) + 1])
    ]
    return release if len(alike) > 1 else minor


def _in_words(outcome: Outcome) -> str:
    if isinstance(outcome, Symptom):
        return outcome.text.replace("fixed version", "fixed script")
    if not isinstance(outcome, Raises):
        return ""
    kind = "an error" if outcome.type is Exception else outcome.type.__name__
    wordings = re.split(r"\|(?![^(]*\))", outcome.text.replace(".*", "...").replace("\\", ""))
    whole = [each for each in wordings if "..." not in each]
    quoted = " or ".join(f'"{each}"' for each in whole or wordings)
    return f"it raises {kind}, " + (quoted if outcome.text else "with no text")
