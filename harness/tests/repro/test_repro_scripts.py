"""Every built-in script is run, with no ampsuite to import, and does what the harness saw."""

import difflib
import functools
import math
import re
import statistics
import subprocess
import sys

import pytest

from ampsuite.case import CORRECT, Invariant, Raises, Scenario, symptoms
from ampsuite.compat.shim import needs_shim
from ampsuite.runner.execute import new_run, observe_role, why_unsupported
from ampsuite.runner.loading import all_trials
from ampsuite.runner.scripts.build import scripts

TRIALS = list(all_trials())
scripts_for = functools.cache(scripts)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.id)
def test_a_script_fails_as_recorded_and_its_fix_trains(trial, run_script):
    spec, profile = trial.spec, "k80" if trial.spec.card == "any" else None
    run = new_run(trial, "cpu", profile)
    if reason := why_unsupported(trial, run) or ("it is slow" if spec.slow else None):
        pytest.skip(f"not run: {reason}")
    pair = scripts_for(trial)
    expected = spec.expected(run) if isinstance(spec, Scenario) else CORRECT

    for version, text in (("fixed", pair.fixed), ("broken", pair.broken)):
        if text is None:
            continue
        seen = run_script(text)
        if version == "broken" and isinstance(expected, Raises):
            assert expected.type.__name__ in seen.raised, seen.message
            assert re.search(expected.text or r"\A\Z", seen.message)
            continue
        assert not seen.raised, (version, seen.raised[0], seen.message)
        if isinstance(spec, Invariant):
            assert seen.output.endswith("every check holds\n")
        elif version == "fixed" or expected is CORRECT:
            assert_it_trains(seen)
        elif spec.ranks:
            first, second = (
                re.findall(rf"rank {n}, .*(?:scale|moved by) (.*)", seen.output) for n in "01"
            )
            if expected is symptoms.NO_WEIGHT_MOVES:
                assert first[-1] == second[-1] == "0"
            else:
                assert first[-1] != second[-1]
        else:
            assert_it_shows(observe_role(trial, version, "cpu", profile), expected, seen)


def assert_it_trains(seen):
    """Some fixed scripts pass through an overflow, but none may end in one."""
    losses = [float(loss) for loss in seen.losses]
    assert sum(losses[-4:]) < sum(list(filter(math.isfinite, losses))[:4])
    for moved in re.findall("the weights moved by (.*)", seen.output):
        assert 0 < float(moved) < math.inf


def assert_it_shows(trace, symptom, seen):
    """A silent failure: the script prints the very numbers that its verdict rests on."""
    assert seen.losses == [f"{loss:.4g}" for loss in trace.losses]
    for name, value in trace.notes.items():
        printed = re.findall(rf"\b{name.replace('_', ' ')}: (?:tensor\()?(.*)", seen.output)[-1]
        if isinstance(value, float):
            number = float(re.split("[,)]", printed)[0])
            assert number == pytest.approx(value, rel=1e-3, abs=1e-4, nan_ok=True)
        else:
            assert printed.startswith(str(value))
    if symptom.in_scale and trace.scales:
        assert re.findall(r", scale (.*)", seen.output) == [f"{each:g}" for each in trace.scales]
    if symptom.in_weights:
        moved = float(seen.output.rpartition("the weights moved by ")[2])
        assert moved == pytest.approx(trace.travelled, rel=1e-3, abs=0, nan_ok=True)


def code_of(text):
    return text.partition("\n\n")[2].splitlines()


def test_every_script_is_plain_torch_of_a_readable_length(tmp_path):
    lengths = []
    for number, trial in enumerate(TRIALS):
        for version, text in vars(scripts_for(trial)).items():
            if text:
                (tmp_path / f"{trial.case}-{number}-{version}.py").write_text(text)
                lengths.append(text.count("\n"))
                assert not re.search(r"import ampsuite|from ampsuite|\brun\.\w", text), trial.id
    if not needs_shim("cpu"):  # whose source a script then carries
        assert statistics.median(lengths) <= 75
    pytest.importorskip("ruff")
    settings = ["--isolated", "--no-cache", "--line-length=130", "--target-version=py310"]
    done = subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--select=E,F,W", *settings, tmp_path],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def test_every_scenario_states_its_fix_and_its_scripts_differ_by_little_else():
    changed = {}
    for trial in (each for each in TRIALS if each.cause):
        assert trial.spec.fix.endswith("."), trial.id
        pair = scripts_for(trial)
        lines = difflib.unified_diff(code_of(pair.broken), code_of(pair.fixed), n=0)
        changed[trial.case] = max(
            changed.get(trial.case, 0), sum(bool(re.match(r"[-+] *\w", line)) for line in lines)
        )
    del changed["gpu-unsupported"]  # whose fix is a function that reads the wheel's list
    assert {case: count for case, count in changed.items() if not 0 < count <= 10} == {}
