"""How a script is asked for, and what its header claims."""

import difflib
from pathlib import Path

import pytest

from ampsuite.errors import UserError
from ampsuite.results.records.schema import CaseText, scripts_of
from ampsuite.runner.scripts import header
from ampsuite.runner.scripts.build import find_trial, packed_scripts, script, scripts

RECORDS = Path(__file__).parents[3] / "reports" / "recorded" / "runs"


def header_of(text):
    return " ".join(line[2:] for line in text.partition("\n\n")[0].splitlines())


@pytest.mark.parametrize(
    ("wanted", "told"),
    [("fused-adm", "did you mean fused-adam"), ("fused-adam[x]", r"there are fused-adam\[")],
)
def test_an_unknown_id_is_told_the_known_ones(wanted, told):
    with pytest.raises(UserError, match=told):
        script(wanted)


def test_a_scenario_has_a_short_name():
    crash = script("optimizer-params-replaced:copied-model")
    assert crash == script("optimizer-params-replaced[copied-model]")
    assert "No inf checks" in header_of(crash)
    assert crash != script("optimizer-params-replaced")


def test_the_fixed_script_differs_by_the_fix_and_states_it():
    texts = [script("clip-before-unscale", fixed=each) for each in (False, True)]
    broken, fixed = (text.partition("\n\n")[2].splitlines() for text in texts)
    changed = [line for line in difflib.ndiff(broken, fixed) if line[0] != " "]
    assert changed == ["+         scaler.unscale_(optimizer)"]
    assert "Call `scaler.unscale_(optimizer)` before clipping." in header_of(texts[1])


def test_a_fixed_bugs_script_is_written_for_the_releases_that_have_it():
    text = script("prelu-under-autocast")
    assert "# On torch 2.0: it raises RuntimeError" in text
    assert "# On torch 1.13 and 2.1 to 2.16: it trains." in text
    assert "DTYPE = torch.bfloat16" in text


def test_a_header_leaves_out_the_releases_that_could_not_run_it():
    assert "On torch 2.0 to 2.2 and 2.4 to 2.16: it raises" in header_of(script("fused-adam"))


def test_a_case_with_no_record_claims_no_release(monkeypatch):
    monkeypatch.setattr(header, "_recorded", lambda: {"releases": ["2.14.1"], "results": {}})
    said = header_of(script("double-step"))
    assert "Expected: it raises RuntimeError" in said
    assert "torch 2" not in said


def test_what_only_a_gpu_shows_is_an_expectation():
    said = header_of(script("fused-adam-applies-overflow"))
    assert "On a CPU with torch 2.4 to 2.16: it trains." in said
    assert "Expected on a GPU (not yet run on one) from torch 2.0.0: the weights become" in said


def test_the_releases_that_headers_name_are_those_of_the_shipped_records():
    files = [*RECORDS.glob("*-cpu-*.json"), *RECORDS.glob("*-k80-*.json")]
    is_current = header.summarise(files) == header.RECORDED.read_text(encoding="utf-8")
    assert is_current, f"run `python -m {header.__name__} reports/recorded/runs`"


def test_before_the_cpu_had_a_scaler_the_script_brings_one(monkeypatch, run_script):
    monkeypatch.setattr("ampsuite.runner.scripts.build.needs_shim", lambda device: True)
    text = script("double-step")
    assert "with scaler_shim() if needs_shim(DEVICE)" in text
    assert "scaler is emulated" in header_of(text)
    assert "step() has already been called" in run_script(text).message


def test_scripts_are_packed_for_the_record():
    trial = find_trial("double-step")
    packed = packed_scripts([trial])
    assert scripts_of(CaseText(scripts=packed)) == {trial.id: scripts(trial)}
    assert scripts_of(CaseText(scripts=packed[:-20])) == scripts_of(CaseText()) == {}
