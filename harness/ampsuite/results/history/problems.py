"""Questions about one record: when and where it ran, and why it may give no full answer."""

import functools
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal

from ampsuite.causes import FAMILIES
from ampsuite.common.gpus import CUDA_RULES
from ampsuite.common.paths import case_files, case_id
from ampsuite.results.records.schema import ENVIRONMENT, Environment, Record, Result

UNDATED = datetime.min.replace(tzinfo=timezone.utc)
GPU_UNSUPPORTED = "gpu-unsupported"  # the cause, where a build cannot use the GPU or its driver
_TIMING = "throughput"  # the case of the result that says that the timing process died

ProblemKind = Literal[
    "unreadable",
    "silent",
    "environment",
    "gpu-unsupported",
    "nothing-ran",
    "cut-short",
    "mostly-unsupported",
    "misdated",
    "untimed",
    "unswept",
]
_DESCRIPTIONS: dict[ProblemKind, str] = {
    "silent": "it never reported",
    "environment": "the environment is broken",
    "gpu-unsupported": "this release cannot use the GPU",
    "nothing-ran": "no case ran",
    "cut-short": "the run was cut short",
    "mostly-unsupported": "most results are unsupported",
    "misdated": "a run is undated or dated in the future, so the newest is not known",
    "unswept": "the sweep is incomplete",
    "untimed": "the paired comparison gave no answer",
}


@dataclass(frozen=True)
class Problem:
    """Why something that was expected was not seen. A problem is never a verdict on torch."""

    kind: ProblemKind
    detail: str = ""
    subject: str = ""  # what it is about, if not the environment that it is listed under

    def __str__(self) -> str:
        if self.kind == "unreadable":
            return self.detail
        return ": ".join(filter(None, (_DESCRIPTIONS[self.kind], self.detail)))


def started(record: Record) -> datetime:
    """When the run started, in UTC, or `UNDATED` if its record has no valid time."""
    try:
        time = datetime.fromisoformat(record.started.replace("Z", "+00:00"))
        return time.astimezone(timezone.utc) if time.tzinfo else time.replace(tzinfo=timezone.utc)
    except (ValueError, OverflowError):
        return UNDATED


def is_profile(environment: Environment) -> bool:
    """Whether it is emulated: a GPU's profile, or `cuda-rules`."""
    return environment.gpu is not None and environment.gpu.emulated


def is_gpu_profile(environment: Environment) -> bool:
    """Whether it stands in for one type of GPU, and so runs few cases. `cuda-rules` runs all."""
    return is_profile(environment) and environment.device != CUDA_RULES


def lacks_kernels(environment: Environment) -> bool:
    """Whether it is a profile of a GPU that the wheel has no kernels for."""
    gpu = environment.gpu
    return gpu is not None and gpu.emulated and gpu.kernels is False


def ran_something(record: Record) -> bool:
    """Whether any case gave an answer. For a profile, "the wheel has no kernels" is one."""
    is_answer = lacks_kernels(record.environment)
    return any(
        r.id != ENVIRONMENT and (r.verdict != "unsupported" or is_answer) for r in record.results
    )


def is_team_case(case: str, record: Record) -> bool:
    """Whether a user wrote it. A case that could not be imported has no text in the record."""
    text = record.cases.get(case)
    if text and text.folder:
        return True
    if not record.cases or case in _built_in_cases() or case in (ENVIRONMENT, _TIMING):
        return False
    # An unknown case in a built-in family is a built-in case of another release of ampsuite.
    return text is None or text.family not in FAMILIES


@functools.cache
def _built_in_cases() -> frozenset[str]:
    return frozenset(map(case_id, case_files()))


def is_complete(record: Record) -> bool:
    """Whether the run finished, was not narrowed, and ran at least one case."""
    return not record.partial and not record.selection and ran_something(record)


def broken_environment(record: Record) -> Result | None:
    """The result that says why no case could run, if there is one."""
    return next((r for r in record.results if r.id == ENVIRONMENT and not r.ok), None)


def is_superseded(result: Result, run: Record) -> bool:
    """Whether a result stood for a failed import or timing that works in `run`.

    Such a result has no successor with the same id, and must not be reported as missing.
    """
    if result.scenario or result.verdict not in ("error", "unsupported"):
        return False
    if result.id == result.case and any(other.case == result.case for other in run.results):
        return True
    timed = any(result.case in (figure.case, _TIMING) for figure in run.throughput)
    return timed and result.verdict == "error"


def run_problem(record: Record) -> Problem | None:
    """Why a run of the cases gives no full answer."""
    if broken := broken_environment(record):
        kind: ProblemKind = "gpu-unsupported" if broken.cause == GPU_UNSUPPORTED else "environment"
        return Problem(kind, broken.message)
    if record.partial:
        return Problem("cut-short", f"{len(record.not_run)} never judged" if record.not_run else "")
    if not ran_something(record):
        return Problem("nothing-ran")
    reasons = [result.message for result in record.results if result.verdict == "unsupported"]
    # A selection or a profile runs a few cases, and those may well all need one thing.
    whole_suite = not record.selection and not is_profile(record.environment)
    if whole_suite and 2 * len(reasons) > len(record.results):
        commonest = max(dict.fromkeys(reasons), key=reasons.count)
        share = f"{len(reasons)} of {len(record.results)}"
        return Problem("mostly-unsupported", f"{share} ({commonest})" if commonest else share)
    return None


def record_problem(record: Record) -> Problem | None:
    """Why any record gives no full answer: a run, its sweep, or a paired timing.

    A profile in which no case ran is fine, since it still says whether the wheel has kernels.
    """
    if record.comparison:
        return timing_problem(record)
    problem = run_problem(record)
    no_case_needed = problem and problem.kind == "nothing-ran" and is_profile(record.environment)
    return (None if no_case_needed else problem) or sweep_problem(record)


def sweep_problem(record: Record) -> Problem | None:
    problems = record.sweep.problems if record.sweep else []
    return Problem("unswept", "; ".join(problems)) if problems else None


def timing_problem(record: Record) -> Problem | None:
    """Why the record of a paired timing gives no full answer."""
    assert record.comparison is not None
    ratios = record.comparison.ratios
    subject = f"ab {record.comparison.base.torch} -> {record.environment.torch}"
    if crashed := [f"{r.workload}: {r.message}" for r in ratios if r.verdict == "error"]:
        return Problem("untimed", "; ".join(crashed), subject)
    if record.partial:
        return Problem("cut-short", subject=subject)
    if all(ratio.ratio is None for ratio in ratios):
        return Problem("untimed", "no workload was timed", subject)
    return None
