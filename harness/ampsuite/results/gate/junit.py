"""JUnit XML, for runs and for comparisons. It holds only what Ant's and Jenkins' schemas share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from ampsuite.common.files import write_atomically
from ampsuite.errors import UserError
from ampsuite.results.formatting import one_line
from ampsuite.results.gate.accepted import Accepted
from ampsuite.results.gate.changes import HEADINGS, Change, EnvironmentDiff
from ampsuite.results.gate.compare import environment_name
from ampsuite.results.gate.decision import Gate, outstanding_in
from ampsuite.results.gate.render import speed_sentence, stale_line, transition
from ampsuite.results.history.problems import record_problem
from ampsuite.results.records.schema import ENVIRONMENT, Ratio, Record, Result, SweepFinding

_LONGEST_MESSAGE = 4_000
_Outcome = Literal["failure", "error", "skipped"]


@dataclass(frozen=True)
class _Test:
    name: str
    outcome: _Outcome | None = None  # None: it passed
    kind: str = ""
    message: str = ""
    seconds: float = 0.0


def write_junit(records: Iterable[Record], path: Path, accepted: Sequence[Accepted] = ()) -> None:
    """A suite for each run and a test for each result. A run with no full answer has an error."""
    suites = [(environment_name(run.environment), list(_of_run(run, accepted))) for run in records]
    try:
        write_atomically(path, _document(suites) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def as_junit(gate: Gate) -> str:
    """A suite for each diff and a test for each change. It fails where the gate does."""
    suites = [(diff.name, _of_diff(gate, diff)) for diff in gate.diffs]
    if gate.stale:
        outcome: _Outcome = "failure" if gate.fails_as_stale else "skipped"
        stale = [_Test(each.id, outcome, "stale", stale_line(each)) for each in gate.stale]
        suites.append(("stale accepted changes", stale))
    return _document(suites)


def _of_diff(gate: Gate, diff: EnvironmentDiff) -> list[_Test]:
    tests = [_of_change(gate, each) for each in diff.changes] or [_Test("no change")]
    speed, old, new = diff.speed, diff.old, diff.new
    if speed and (speed.left_out or not speed.timed) and old and new and old.torch != new.torch:
        tests.append(_Test("speed", "skipped", message=speed_sentence(speed)))
    return tests


def _of_run(record: Record, accepted: Sequence[Accepted]) -> Iterator[_Test]:
    if problem := record_problem(record):
        yield _Test(ENVIRONMENT, "error", problem.kind, str(problem))
    if paired := record.comparison:
        yield from (_of_ratio(ratio, paired.base.torch) for ratio in paired.ratios)
    failing = {change.id for change in outstanding_in(record, accepted)}
    yield from (_of_result(r, r.id in failing) for r in record.results if r.id != ENVIRONMENT)
    yield from (_Test(name, "error", "cut-short", "it was never judged") for name in record.not_run)
    if sweep := record.sweep:
        if sweep.ok:
            yield _Test("sweep", seconds=sweep.seconds)
        yield from (_of_finding(each, "failure", "new") for each in sweep.new)
        yield from (_of_finding(each, "skipped", "unreviewed") for each in sweep.unreviewed)


def _of_ratio(ratio: Ratio, base: str) -> _Test:
    """Whether a slowdown matters depends on the move, so it is for `compare` to fail on one."""
    name = f"{ratio.workload}: timed against torch {base}"
    outcome: _Outcome | None = "skipped" if ratio.ratio is None else None
    return _Test(name, "error" if ratio.verdict == "error" else outcome, "error", ratio.message)


def _of_finding(finding: SweepFinding, outcome: _Outcome, status: str) -> _Test:
    return _Test(finding.id, outcome, status, f"{status}: {finding.subject}: {finding.detail}")


def _of_result(result: Result, fails: bool) -> _Test:
    outcome: _Outcome | None = None
    if fails:
        outcome = "error" if result.verdict in ("error", "unsupported") else "failure"
    elif result.verdict == "unsupported":
        outcome = "skipped"
    name = f"{result.id} (emulated)" if result.evidence == "emulated" else result.id
    return _Test(name, outcome, result.verdict, result.message, result.seconds)


def _of_change(gate: Gate, change: Change) -> _Test:
    outcome: _Outcome | None = None
    if gate.fails(change):
        unanswered = not change.id or change.kind == "unchecked"
        outcome = "error" if unanswered else "failure"
    elif gate.group(change) != "better":
        outcome = "skipped"  # it passes the gate, and is still no success
    accepted = change.accepted and f"accepted: {change.accepted}"
    parts = (accepted, HEADINGS[change.kind], transition(change), change.detail)
    name = f"{change.id}: {change.kind}" if change.id else change.kind
    return _Test(name, outcome, change.kind, "; ".join(filter(None, parts)))


def _document(suites: list[tuple[str, list[_Test]]]) -> str:
    root = ElementTree.Element("testsuites")
    for number, (name, tests) in enumerate(suites):
        root.append(_suite(number, one_line(name), tests))
    ElementTree.indent(root)
    # In ASCII, so that a pipe or a file in any encoding holds it.
    return ElementTree.tostring(root, "us-ascii", xml_declaration=True).decode()


def _suite(number: int, name: str, tests: list[_Test]) -> ElementTree.Element:
    outcomes = Counter(test.outcome for test in tests)
    suite = ElementTree.Element(
        "testsuite",
        name=name,
        package="ampsuite",
        id=str(number),
        timestamp=f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S}",
        hostname="localhost",  # required by the schema; the real name is private
        tests=str(len(tests)),
        failures=str(outcomes["failure"]),
        errors=str(outcomes["error"]),
        skipped=str(outcomes["skipped"]),
        time=f"{sum(test.seconds for test in tests):.3f}",
    )
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="column", value=name)
    for test in tests:
        # Viewers split a class's name at its dots.
        names = {"classname": name.replace(".", "_"), "name": one_line(test.name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{test.seconds:.3f}")
        if test.outcome:
            message = one_line(test.message, _LONGEST_MESSAGE)
            element = ElementTree.SubElement(case, test.outcome, message=message)
            if test.outcome != "skipped":
                element.set("type", test.kind)
                element.text = message
    for stream in ("system-out", "system-err"):
        ElementTree.SubElement(suite, stream)
    return suite
