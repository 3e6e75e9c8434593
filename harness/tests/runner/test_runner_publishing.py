"""A team's run, searched for what it must not publish."""

import re

from ampsuite.results.records.read import read_record
from ampsuite.results.records.schema import scripts_of

OURS = """
import pytest
DB_PASSWORD = "LEAK-1"

def our_layer(a):
    return a @ a  # OUR_SOURCE

def fetches(run):
    raise OSError(f"403 for https://example.org/w.pt?sig=LEAK-2 as {DB_PASSWORD}")

def scripted(run):
    torch.jit.script(our_layer)(torch.ones(2, 3))

def gives_up(run):
    pytest.fail("see https://example.org/log?sig=LEAK-3")  # OUR_SOURCE

def checks(run):
    run.checks += len(DB_PASSWORD)

CASE = case(*(Invariant(f.__name__, f) for f in (fetches, scripted, gives_up, checks)))
"""


def published(project):
    """Every file of a run that names its case by path, with the packed scripts unpacked."""
    path = project.add("ours", OURS)
    status, output = project.run(str(path), "-n0", "--no-throughput", "--junitxml=reports/j.xml")
    assert status == 1, output
    [record] = map(read_record, project.folder.glob("reports/runs/*.json"))
    files = [file for file in (project.folder / "reports").rglob("*") if file.is_file()]
    scripts = scripts_of(record.cases["ours"])
    return scripts, repr(scripts) + "".join(file.read_text(errors="replace") for file in files)


def test_no_file_of_a_run_holds_a_credential_or_the_teams_source(project):
    scripts, text = published(project)
    assert not scripts and not re.findall(r"LEAK-\d|OUR_SOURCE|run\.checks", text)
    assert "publish-source" in text and "shapes cannot be multiplied" in text


def test_source_that_is_asked_for_comes_without_credentials(project):
    (project.folder / "pyproject.toml").write_text("[tool.ampsuite]\npublish-source = true")
    scripts, text = published(project)
    assert "run.checks" in text and not re.findall(r"LEAK-\d", text)
    assert len(scripts) == 4 and all(compile(s.fixed, "", "exec") for s in scripts.values())
