import sys
from importlib import metadata
from pathlib import Path

import pytest
from lxml import etree

from ampsuite.results.gate.junit import write_junit
from ampsuite.results.records.schema import Sweep, SweepFinding

HOSTILE = {"verdict": "regressed", "message": "<a> & \x00 \x1b[31m é \uffff ]]>"}
RESULTS = {"bad": HOSTILE, "crash": "error", "good": "reproduced", "cannot": "unsupported"}


@pytest.fixture(scope="module")
def outcomes():
    """Validates a document and its totals, and gives each test's outcome."""
    if sys.version_info < (3, 11):
        pytest.skip("the package that holds the schema needs Python 3.11")
    file = metadata.distribution("pyEDAA.Reports").locate_file(
        "pyEDAA/Reports/Resources/Any-JUnit.xsd"
    )
    schema = etree.XMLSchema(file=str(file))

    def read(document):
        root = etree.fromstring(document)
        for suite in root:  # Ant's schema requires these two, and this one lacks them
            del suite.attrib["package"], suite.attrib["id"]
        schema.assertValid(root)
        tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        for suite in root:
            for total, tag in tags.items():
                assert int(suite.get(total)) == len(suite.findall(f".//{tag}"))
        return {c.get("name"): c[0].tag if len(c) else "passed" for c in root.iter("testcase")}

    return read


def test_runs(record, outcomes):
    new = SweepFinding("eager-x", "x", "eager", "raises", "", False)
    sweep = Sweep(["eager"], [new], baselines={"eager": "2.4.1"})
    runs = record(RESULTS, sweep=sweep), record({}, "2.5.1", partial=True, not_run=["late"])
    write_junit(runs, Path("out/junit.xml"))
    assert outcomes(Path("out/junit.xml").read_bytes()) == {
        "bad": "failure",
        "crash": "error",
        "good": "passed",
        "cannot": "skipped",
        "eager-x": "failure",
        "environment": "error",
        "late": "error",
    }


def test_a_comparison_fails_where_its_gate_does(record, save, compare, outcomes):
    save("old", record({"bad": "absent", "bug": "reproduced"}))
    save("new", record({"bad": HOSTILE, "bug": "absent"}))

    def run(words):
        status, output, _ = compare(f"{words} --format junit")
        return status, list(outcomes(output.encode()).values())

    assert run("old old") == (0, ["passed"])
    assert run("old new") == (1, ["failure", "failure"])
    assert run("old new --fail-on blocking") == (1, ["failure", "passed"])
    assert run("old new --write-accepted ok.json") == (0, ["skipped", "skipped"])
    assert run("old old --accept ok.json --fail-on stale") == (1, ["passed", "failure", "failure"])
