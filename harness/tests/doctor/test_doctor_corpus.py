"""The benchmark's scripts, each run in this process as the command would watch it."""

import ast
import runpy
from pathlib import Path

import pytest

from ampsuite.causes import CAUSES
from ampsuite.diagnose.doctor.observe import op_log

READER = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "doctor_scripts.py"))
SCRIPTS = list(READER["scripts"]())


def each_of(scripts):
    missed = pytest.mark.xfail(reason="a known miss", strict=True)
    cases = [pytest.param(s, id=s.name, marks=[missed] * s.known_miss) for s in scripts]
    return pytest.mark.parametrize("script", cases)


@pytest.mark.filterwarnings("ignore")
@each_of(SCRIPTS)
def test_script(script, in_this_process):
    diagnosis = in_this_process(script.source)
    assert script.problems(diagnosis) == [], diagnosis.crash or diagnosis
    for finding in diagnosis.findings[:1]:  # the advice names only what the script has
        assert "scaler." not in finding.fix or diagnosis.seen.has_scaler, finding.fix
        assert "autocast off" not in finding.fix or diagnosis.seen.precisions, finding.fix


def is_traced_through_ops(script):
    """The rest are judged from the ledger, whatever the op log holds."""
    # The documented limit: their cast is many ops back.
    if script.name in ("timesteps-rounded", "ids-upcast-too-late"):
        return False
    if "autograd.grad(" in script.source:
        return True
    return script.cause == "graph-detached" or (
        script.cause and CAUSES[script.cause].family == "range"
    )


@pytest.mark.filterwarnings("ignore")
@each_of(filter(is_traced_through_ops, SCRIPTS))
def test_script_as_if_its_activations_were_large(script, in_this_process, monkeypatch):
    monkeypatch.setattr(op_log, "MOST_BYTES", 0)
    test_script(script, in_this_process)


@pytest.mark.filterwarnings("ignore")
@each_of(
    s
    for s in SCRIPTS
    if s.name in ("arc-face", "attention-bias", "gan-detached", "gradient-penalty")
)
def test_script_that_is_hard_on_a_gpu(script, in_this_process, gpu, monkeypatch):
    monkeypatch.setattr(op_log, "MOST_BYTES", 2000)
    test_script(script, in_this_process)


def test_names_are_unique_and_causes_are_real():
    assert len({script.name for script in SCRIPTS}) == len(SCRIPTS)
    assert {script.cause for script in SCRIPTS} <= {None, *CAUSES}


def test_a_script_for_cuda_names_no_cpu_and_keeps_its_lines():
    for script in SCRIPTS:
        source = script.source_for("cuda")
        assert "cpu" not in source.replace(".cpu().numpy()", ""), script.name
        assert ast.parse(source).body[-1].end_lineno == ast.parse(script.source).body[-1].end_lineno
