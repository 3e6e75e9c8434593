"""Rules that the cases themselves keep."""

import ast
import dataclasses
import json

import pytest
from typer.testing import CliRunner

from ampsuite.case import Scenario
from ampsuite.causes import CAUSES
from ampsuite.cli import build_app
from ampsuite.common.paths import case_files, case_id
from ampsuite.runner.execute import execute
from ampsuite.runner.loading import Trial, all_trials

SCENARIOS = {
    (trial.path, trial.scenario, trial.precision): trial
    for trial in all_trials()
    if isinstance(trial.spec, Scenario) and not trial.spec.ranks
}


def test_list_gives_a_case_for_every_cause():
    listed = json.loads(CliRunner().invoke(build_app(), ["list", "--json"]).stdout)
    causes = {each["case"]: each["causes"] for each in listed}
    assert len(causes) == len(case_files()) >= 60
    assert all(each["sources"] for each in listed)
    assert [cause.id for cause in CAUSES.values() if cause.id not in causes[cause.case]] == []


@pytest.mark.parametrize("path", case_files(), ids=case_id)
def test_a_case_knows_nothing_of_records_or_private_torch_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    parts = {module.split(".")[1] for module in imported if module.startswith("ampsuite")}
    assert parts <= {"case", "models", "compat", "common"}
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    assert not [name for name in attributes if name[0] == "_" and name[-1] != "_"]


@pytest.mark.parametrize("trial", SCENARIOS.values(), ids=lambda trial: trial.id)
def test_a_scenario_goes_red_with_its_fault_repaired_or_its_fix_removed(trial, monkeypatch):
    spec, profile = trial.spec, "k80" if trial.spec.card == "any" else None

    def verdict(**forms):
        changed = dataclasses.replace(spec, **forms)
        monkeypatch.setattr(Trial, "spec", changed)
        return execute(trial, "cpu", profile).verdict

    if (repaired := verdict(broken=spec.fixed)) in ("unsupported", "absent"):
        pytest.skip("its failure does not occur here")
    assert repaired == "vanished"
    # In a fixed form, a TypeError is taken for a mistake in the case.
    is_type_error = getattr(spec.expect, "type", None) is TypeError
    red = ("fix-broken", "vanished", *["error"] * is_type_error)
    assert verdict(fixed=spec.broken) in red
