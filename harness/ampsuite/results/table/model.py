"""The table's rows, columns and cells.

A row is one of the five forum scenarios, or a team's own case, in one precision. A column is an
environment. A case has several results in a precision, and its cell shows the most serious.
"""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass

from ampsuite.common.gpus import PRECISIONS, PROFILES
from ampsuite.results.history.merge import History, by_hardware, version_order
from ampsuite.results.history.paired_ratios import StepRatio, Workload
from ampsuite.results.history.problems import broken_environment, is_team_case
from ampsuite.results.history.throughput import Reading, speed_series
from ampsuite.results.history.timeline import Timeline, same_machine
from ampsuite.results.records.schema import CaseText, Result

FORUM_CASES = (
    "resume-from-checkpoint",
    "spectrogram-vit",
    "meta-learning",
    "fused-adam",
    "k80-wav2vec2",
)


@dataclass(frozen=True)
class Status:
    """What a cell says, in full and in the few letters that fit a narrow column."""

    id: str
    words: str
    short: str
    unexpected: bool = False


# Most serious first. The ids are the verdicts', where there is one.
STATUSES = {
    status.id: status
    for status in (
        Status("regressed", "fails, and should work", "regressed", unexpected=True),
        Status("fix-broken", "the fix fails", "fix fails", unexpected=True),
        Status("changed", "fails in a new way", "changed", unexpected=True),
        Status("error", "crashed", "crashed", unexpected=True),
        Status("broken", "the environment is broken", "no run", unexpected=True),
        Status("vanished", "works, and used to fail", "works now", unexpected=True),
        Status("reproduced", "fails, and the fix works", "fix works"),
        Status("silent", "fails silently, and the fix works", "fix works"),
        Status("absent", "works", "works"),
        Status("reference", "the fp32 reference", "reference"),
        Status("unusable", "this release cannot use this GPU", "can't run"),
        Status("unsupported", "skipped", "skipped"),
        Status("not-run", "not run", "not run"),
    )
}


@dataclass(frozen=True)
class Speed:
    """One workload's throughput in one precision."""

    reading: Reading
    to_reference: StepRatio | None  # from paired timing, as is `step`
    step: StepRatio | None  # against the release before
    # The reference release's figure over the paired ratio. Only these compare between releases.
    paired_rate: float | None

    @property
    def rate(self) -> float:
        return self.paired_rate or self.reading.rate


@dataclass(frozen=True)
class Cell:
    case: str
    precision: str
    column: Timeline
    status: Status
    result: Result | None  # the one that decides the status
    reason: str  # why nothing ran
    speed: Speed | None  # of the case's first workload
    slower: StepRatio | None  # the worst confirmed step from the release before, of any workload

    @property
    def emulated(self) -> bool:
        return self.column.is_profile or bool(self.result and self.result.evidence == "emulated")


class Table:
    """The main table of a history."""

    def __init__(self, history: History) -> None:
        self.recorded = history.timelines()
        real = [column for column in self.recorded if column.environment.device == "cuda"]
        # A profile's column, and that of the real GPU which takes its place.
        self.replaced = {p: gpu for p in self.recorded for gpu in real if _replaces(gpu, p)}
        self.columns = sorted(
            (c for c in self.recorded if c not in self.replaced), key=_column_order
        )
        self._timings = history.timings()
        texts: dict[str, CaseText] = {}
        for entry in sorted(history.entries, key=lambda entry: entry.order):
            texts |= entry.record.cases
        ran = {case for column in self.columns for case in column.by_case}
        own = {k for c in self.columns for k in c.by_case if is_team_case(k, c.current)}
        # The title of each row's case, by its id.
        self.cases = {
            case: texts.get(case, CaseText()).title or case
            for case in (*sorted(own), *FORUM_CASES)
            if case in ran
        }

    @functools.cached_property
    def by_hardware(self) -> dict[str, list[Timeline]]:
        """Real GPUs, then the CPU, then the profiles. Each has its releases, oldest first."""
        return by_hardware(self.columns)

    @functools.cached_property
    def by_release(self) -> dict[str, list[Timeline]]:
        """Oldest first. Each has its hardware, in the same order."""
        found = defaultdict(list)
        for column in sorted(self.columns, key=version_order):
            found[column.label].append(column)
        return dict(found)

    def precision_of(self, result: Result) -> str:
        """The row that a result belongs to, or "" if it belongs to all, as a failed import does.

        A scenario that lists no precisions runs in fp16, unless its variant is named after one.
        """
        if result.precision or result.case not in self.cases or result.id == result.case:
            return result.precision
        named = re.search(rf"[-\[]({'|'.join(PRECISIONS)})\]$", result.id)
        return named[1] if named else PRECISIONS[0]

    def cell(self, case: str, precision: str, column: Timeline) -> Cell:
        results = [
            result
            for result in column.by_case.get(case, [])
            if self.precision_of(result) in (precision, "")  # a failed import has no precision
        ]
        speeds = [
            speed
            for workload, speed in self.speeds[column].items()
            if (speed.reading.figure.case, workload.precision) == (case, precision)
        ]
        status, result, reason = _cell_status(case, results, column)
        if not results and speeds and precision == "fp32":
            status = "reference"
        slower = [s.step for s in speeds if s.step and s.step.verdict == "slower"]
        worst = max(slower, key=lambda s: s.interval.ratio if s.interval else 0, default=None)
        speed = next(iter(speeds), None)
        return Cell(case, precision, column, STATUSES[status], result, reason, speed, worst)

    @functools.cached_property
    def speeds(self) -> dict[Timeline, dict[Workload, Speed]]:
        return {column: self._speeds(column) for column in self.columns}

    @functools.cached_property
    def steps(self) -> dict[Timeline, dict[Workload, StepRatio]]:
        """Each workload's step time over that of the nearest older release that timed it."""
        found: dict[Timeline, dict[Workload, StepRatio]] = {column: {} for column in self.columns}
        for group in self.by_hardware.values():
            for place, column in enumerate(group):
                wanted = set() if column.is_profile else self._timings.workloads(column)
                for older in reversed(group[:place]):
                    if wanted <= found[column].keys():  # usually after the first
                        break
                    for workload, ratio in self._timings.between(older, column).items():
                        if ratio.interval:
                            found[column].setdefault(workload, ratio)
        return found

    def _speeds(self, column: Timeline) -> dict[Workload, Speed]:
        ratios = self._timings.to_reference(column) if self._readings[column] else {}
        found = {}
        for workload, reading in self._readings[column].items():
            ratio = ratios.get(workload)
            paired = self._paired_rate(column, workload, ratio) if ratio else None
            found[workload] = Speed(reading, ratio, self.steps[column].get(workload), paired)
        return found

    def _paired_rate(self, column: Timeline, workload: Workload, ratio: StepRatio) -> float | None:
        """None unless the reference release has a figure for the same work on the same machine."""
        own = self._readings[column][workload].figure
        for other in self.by_hardware[column.hardware]:
            base = self._readings[other].get(workload)
            if base and ratio.interval and other.environment.torch == ratio.old.torch:
                same_work = (base.figure.size, base.figure.batch) == (own.size, own.batch)
                if same_work and same_machine(base.run.environment, ratio.old):
                    return base.rate / ratio.interval.ratio
        return None

    @functools.cached_property
    def _readings(self) -> dict[Timeline, dict[Workload, Reading]]:
        """The current figures, in the order in which their runs timed them."""
        found: dict[Timeline, dict[Workload, Reading]] = {column: {} for column in self.columns}
        current = [series for series in speed_series(self.columns) if series.is_current]
        for series in sorted(current, key=lambda s: _timing_order(s.timeline, s.latest)):
            found[series.timeline][Workload(series.setup.name, series.precision)] = series.latest
        return found


def _timing_order(column: Timeline, reading: Reading) -> tuple[int, int]:
    run = next(n for n, entry in enumerate(column.entries) if entry.record is reading.run)
    return run, reading.run.throughput.index(reading.figure)


def _column_order(column: Timeline) -> tuple[object, ...]:
    device = column.environment.device
    profile = list(PROFILES).index(device) if device in PROFILES else len(PROFILES)
    return column.is_profile, device == "cpu", profile, column.hardware, *version_order(column)


def _replaces(gpu: Timeline, profile: Timeline) -> bool:
    """Whether a real GPU is of the profile's type, and ran its scenarios on the same release."""
    if not profile.is_gpu_profile or gpu.label != profile.label:
        return False
    is_its_type = profile.environment.device in re.split(r"\W+", gpu.environment.hardware.lower())
    scenarios = profile.by_case.keys() & FORUM_CASES
    return is_its_type and bool(gpu.results) and scenarios <= gpu.by_case.keys()


def _cell_status(
    case: str, results: list[Result], column: Timeline
) -> tuple[str, Result | None, str]:
    """The cell's status, the result that decides it, and why nothing ran if nothing did."""
    gpu, broken = column.environment.gpu, broken_environment(column.latest)
    if broken and (column.unusable or not results):
        return "unusable" if column.unusable else "broken", None, broken.message
    if gpu and gpu.kernels is False and all(result.ok for result in results):
        return "unusable", None, f"this wheel has no kernels for the {gpu.name}"
    # Controls that train do not show that the failure is gone.
    failures = [result for result in results if result.cause]
    deciding = [result for result in results if not result.ok] or failures
    deciding = deciding or ([] if case in FORUM_CASES else results)
    if not deciding:
        return "not-run", None, ""
    result = min(deciding, key=lambda each: list(STATUSES).index(each.verdict))
    if result.verdict == "reproduced" and not result.raised and result.symptom:
        return "silent", result, ""
    return result.verdict, result, result.message if result.verdict == "unsupported" else ""
