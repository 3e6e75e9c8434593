"""Each script runs, without ampsuite, and does what its form does under the harness."""

import builtins
import re
import subprocess
import sys
import types

import pytest

from ampsuite.case import Scenario
from ampsuite.compat.state import isolated
from ampsuite.errors import UserError
from ampsuite.repro import script
from ampsuite.runner.execute import new_run, observe_form, why_unsupported
from ampsuite.runner.loading import all_trials

TRIALS = {(trial.path, trial.scenario): trial for trial in all_trials()}.values()
FORMS = [
    pytest.param(trial, form, id=f"{trial.id}-{form}")
    for trial in TRIALS
    for form in (["broken", "fixed"] if isinstance(trial.spec, Scenario) else ["fixed"])
]


def import_without_ampsuite(name, *arguments):
    assert name.partition(".")[0] in {
        "torch",
        "torchvision",
        "torchaudio",
        *sys.stdlib_module_names,
    }
    return builtins.__import__(name, *arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("trial", "form"), FORMS)
def test_a_script_does_what_its_form_does(trial, form, capsys, monkeypatch):
    module = types.ModuleType("snippet")
    module.__builtins__ = {**vars(builtins), "__import__": import_without_ampsuite}
    monkeypatch.setitem(sys.modules, "snippet", module)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    exec(script(trial.id, fixed=form == "fixed"), vars(module))
    profile = "k80" if trial.spec.card == "any" else None
    if trial.spec.ranks or trial.spec.slow:
        pytest.skip("it compiles, but needs two processes or is slow")
    if reason := why_unsupported(trial, new_run(trial, "cpu", profile)):
        pytest.skip(f"it compiles, but {reason}")

    trace = observe_form(trial, form, "cpu", profile)
    with isolated():
        if trace.failure:
            with pytest.raises(
                Exception, match=re.escape(trace.failure.text[:40]) or None
            ) as raised:
                module.main()
            assert raised.type.__name__ == trace.failure.types[0]
            return
        module.main()
    output = capsys.readouterr().out
    assert re.findall(r"loss (\S+)", output) == [f"{loss:.4g}" for loss in trace.losses]
    assert output.count("applied") == trace.applied
    assert trace.losses or f"{trace.checks} checks held" in output


def test_a_script_with_two_ranks_runs_as_a_file(tmp_path):
    path = tmp_path / "snippet.py"
    path.write_text(script("ranks-disagree"))
    done = subprocess.run([sys.executable, "-I", path], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "scale 256 " in done.stdout
    assert "scale 1024 " in done.stdout


@pytest.mark.parametrize(
    ("wanted", "told"),
    [("fused-adm", "did you mean fused-adam"), ("fused-adam[x]", r"there are fused-adam\[")],
)
def test_an_unknown_id_is_told_the_known_ones(wanted, told):
    with pytest.raises(UserError, match=told):
        script(wanted)
