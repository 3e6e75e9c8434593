"""How a script is asked for, and how it reads."""

import difflib

import pytest

from ampsuite.errors import UserError
from ampsuite.results.records.schema import CaseText, scripts_of
from ampsuite.runner.scripts.build import packed_scripts, scripts
from ampsuite.runner.scripts.lookup import find_trial, script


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
    assert "No inf checks" in crash.partition("\n\n")[0]
    assert crash != script("optimizer-params-replaced")


def test_the_fixed_script_differs_by_the_fix():
    broken, fixed = (code_of(script("clip-before-unscale", fixed=each)) for each in (False, True))
    changed = [
        line for line in difflib.ndiff(broken.split("\n"), fixed.split("\n")) if line[0] != " "
    ]
    assert changed == ["+     scaler.unscale_(optimizer)"]


def test_a_mended_bugs_script_is_written_for_the_releases_that_have_it():
    text = script("prelu-under-autocast")
    assert "# On torch 2.0: it raises RuntimeError" in text
    assert "# On torch 1.13 and 2.1 to 2.16: it trains." in text
    assert "dtype=torch.bfloat16" in text


def test_before_the_cpu_had_a_scaler_the_script_brings_one(monkeypatch):
    monkeypatch.setattr("ampsuite.runner.scripts.build.running_release", lambda: "1.13.1")
    text = scripts(find_trial("double-step"), shim=True).broken
    assert "torch.cuda.amp.GradScaler(" in text
    assert "with scaler_shim() if" in text
    assert "scaler is emulated" in text


def test_scripts_are_packed_for_the_record():
    trial = find_trial("double-step")
    packed = packed_scripts([trial])
    assert scripts_of(CaseText(scripts=packed)) == {trial.id: scripts(trial)}
    assert scripts_of(CaseText(scripts=packed[:-20])) == scripts_of(CaseText()) == {}


def code_of(text):
    return text.partition("\n\n")[2]
