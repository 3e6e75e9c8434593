"""ampsuite installed beside a project's own pytest suite."""

import os

import pytest

from ampsuite.common.paths import child_environment

PYTEST = ("pytest", "-p", "no:ampsuite", "-p", "ampsuite.runner.entry")  # once, installed or not


def add_suite(project, flag, folder="."):
    folder = project.folder / folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "conftest.py").write_text(
        f"def pytest_addoption(parser): parser.addoption({flag!r}, default='ours')"
    )
    (folder / "test_ours.py").write_text(
        f"def test_it(pytestconfig): assert pytestconfig.getoption({flag!r}) == 'ours'"
    )


@pytest.mark.parametrize("flag", ["--device", "--runner"])
def test_an_option_of_ours_is_left_to_the_project_until_the_cases_are_asked_for(project, flag):
    add_suite(project, flag)
    assert project.run(command=PYTEST)[0] == 0
    status, output = project.run("--cases=cases", command=PYTEST)
    assert (status, "Traceback" in output) == (4, False)
    assert f"its own pytest option {flag}" in output and "`ampsuite run`" in output


@pytest.mark.parametrize(("flag", "plugin"), [("--timeout", "timeout"), ("--dist", "xdist")])
def test_a_clash_with_a_dependency_gets_advice_that_works(project, flag, plugin):
    add_suite(project, flag)
    status, output = project.run(command=PYTEST)
    assert (status, "Traceback" in output, f"`-p no:{plugin}`" in output) == (4, False, True)
    assert project.run("-p", f"no:{plugin}", command=PYTEST)[0] == 0


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 8 does not notice this clash")
def test_a_conftest_further_down_gets_the_same_advice(project):
    add_suite(project, "--timeout", "checks/unit")
    status, output = project.run(command=PYTEST)
    assert (status, "`-p no:timeout`" in output) == (4, True), output


def install_as_a_wheel_does(project):
    """pytest marks a plugin's package for rewriting only where the metadata lists its files."""
    files = {
        "ampsuite.py": "",
        "wheel_like-1.dist-info/METADATA": "Name: wheel-like\nVersion: 1",
        "wheel_like-1.dist-info/RECORD": "ampsuite.py,,",
        "wheel_like-1.dist-info/entry_points.txt": "[pytest11]\nwheel_like = colorsys",
    }
    for name, text in files.items():
        project.install(f"last/{name}", text)
    paths = [child_environment()["PYTHONPATH"], str(project.folder / "site" / "last")]
    project.variables["PYTHONPATH"] = os.pathsep.join(paths)


def test_ampsuite_run_works_in_such_a_project_and_warns_of_nothing(project):
    add_suite(project, "--timeout")
    (project.folder / "pytest.ini").write_text("[pytest]\naddopts = -p no:timeout")
    project.add("any", "CASE = case(Invariant('s', holds))")
    status, output = project.run("--cases=cases", command=PYTEST)
    assert (status, "`ampsuite run`" in output) == (4, True)
    install_as_a_wheel_does(project)
    status, output = project.run("cases", "-n0", "--device=cpu", "--timeout=60", "--no-report")
    assert (status, "Warning" in output) == (0, False), output
