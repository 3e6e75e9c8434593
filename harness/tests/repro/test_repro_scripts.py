"""Every script is run, with no ampsuite to import, and does what its form does in the harness."""

import builtins
import contextlib
import functools
import io
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from ampsuite.case import CORRECT, Invariant, Raises, Scenario, symptoms
from ampsuite.compat.state import forget_compiled_code, isolated
from ampsuite.runner.execute import new_run, observe_role, why_unsupported
from ampsuite.runner.loading import all_trials
from ampsuite.runner.scripts.build import scripts
from ampsuite.runner.scripts.header import spans

TRIALS = list(all_trials())
LIBRARIES = {"torch", "torchvision", "torchaudio", *sys.stdlib_module_names}
RECORDED = Path(__file__).parents[3] / "reports" / "recorded" / "runs"
scripts_for = functools.cache(scripts)
FORK = multiprocessing.get_context("fork")


def import_without_ampsuite(name, *arguments):
    assert name.partition(".")[0] in LIBRARIES
    return builtins.__import__(name, *arguments)


def outcome_of(work):
    """What it printed, and the classes and the text of what it raised."""
    with contextlib.redirect_stdout(io.StringIO()) as output, isolated(seed=1):
        try:
            work()
        except Exception as error:
            return output.getvalue(), [kind.__name__ for kind in type(error).__mro__], str(error)
    return output.getvalue(), [], ""


def forked(main, arguments, nprocs):
    """`torch.multiprocessing.spawn`, without importing torch anew in each rank."""
    answers = FORK.SimpleQueue()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def rank_main(rank):
        torch.set_num_threads(1)  # a fork has none of its parent's OpenMP threads to wait for
        answers.put(outcome_of(lambda: main(rank, *arguments)))

    ranks = [FORK.Process(target=rank_main, args=(rank,)) for rank in range(nprocs)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(90)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * nprocs
    outcomes = [answers.get() for _ in ranks]
    print(*(output for output, _, _ in outcomes), sep="", end="")
    for _, kinds, text in outcomes:
        if kinds:
            raise getattr(builtins, kinds[0])(text)


@pytest.fixture
def run_script(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.multiprocessing.spawn", forked)

    def run(text):
        module = types.ModuleType("__main__")
        module.__builtins__ = {**vars(builtins), "__import__": import_without_ampsuite}
        monkeypatch.setitem(sys.modules, "__main__", module)
        forget_compiled_code()
        return outcome_of(
            functools.partial(exec, compile(text, "snippet.py", "exec"), vars(module))
        )

    return run


def losses_in(output):
    return re.findall(r"^(?:rank 0: )?loss ([^\s,]+)", output, re.MULTILINE)


def assert_it_trains(output):
    losses = [float(loss) for loss in losses_in(output) if loss not in ("nan", "inf")]
    assert sum(losses[-4:]) < sum(losses[:4])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.id)
def test_a_script_fails_as_recorded_and_its_fix_trains(trial, run_script):
    spec, profile = trial.spec, "k80" if trial.spec.card == "any" else None
    run = new_run(trial, "cpu", profile)
    if reason := why_unsupported(trial, run) or ("it is slow" if spec.slow else None):
        pytest.skip(f"not run: {reason}")
    pair = scripts_for(trial)
    expected = spec.expected(run) if isinstance(spec, Scenario) else CORRECT

    for form, text in (("fixed", pair.fixed), ("broken", pair.broken)):
        if text is None:
            continue
        output, raised, message = run_script(text)
        if form == "broken" and isinstance(expected, Raises):
            assert expected.type.__name__ in raised, message
            assert re.search(expected.text or r"\A\Z", message)
            continue
        assert not raised, (form, raised[0], message)
        if isinstance(spec, Invariant):
            assert output.endswith("every check holds\n")
        elif form == "broken" and expected is not CORRECT and spec.ranks:
            first, second = (
                re.findall(rf"rank {n}: .*(?:scale|moved by) (.*)", output) for n in "01"
            )
            if expected is symptoms.NO_WEIGHT_MOVES:
                assert first[-1] == second[-1] == "0"
            else:
                assert first[-1] != second[-1]
        elif form == "broken" and expected is not CORRECT:
            assert_it_shows(observe_role(trial, form, "cpu", profile), expected, output)
        else:
            assert_it_trains(output)


def assert_it_shows(trace, symptom, output):
    """A silent failure: the script prints the very numbers that its verdict rests on."""
    assert losses_in(output) == [f"{loss:.4g}" for loss in trace.losses]
    for name, value in trace.notes.items():
        printed = re.findall(rf"^{name.replace('_', ' ')}: (.*)", output, re.MULTILINE)[-1]
        assert printed == str(value) or float(printed) == pytest.approx(value, nan_ok=True)
    if len(set(trace.scales)) > 1:
        assert re.findall(r", scale (.*)", output) == [f"{scale:g}" for scale in trace.scales]
    if symptom.in_weights:
        moved = torch.tensor(float(output.rpartition("the weights moved by ")[2]))
        torch.testing.assert_close(moved.item(), trace.travelled, rtol=1e-3, atol=0, equal_nan=True)


def test_every_script_is_short_flat_and_as_ruff_would_leave_it(tmp_path):
    lengths = {}
    for number, trial in enumerate(TRIALS):
        for form, text in vars(scripts_for(trial)).items():
            if text:
                (tmp_path / f"{trial.case}-{number}-{form}.py").write_text(text)
                lengths[trial.id, form] = text.count("\n")
                assert not re.search(r"from ampsuite|\brun\.\w", text), trial.id
    assert {name: length for name, length in lengths.items() if length > 100} == {}
    assert statistics.median(lengths.values()) <= 45
    pytest.importorskip("ruff")
    settings = ["--isolated", "--no-cache", "--line-length=100", "--target-version=py310", tmp_path]
    for command in (["format", "--diff"], ["check", "--select=E501,F,I"]):
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *command, *settings], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout


def test_a_header_names_the_releases_that_the_records_show():
    named = {
        trial.id: spans(trial, None)
        for trial in TRIALS
        if isinstance(trial.spec, Scenario) and not trial.spec.card
    }
    compared = {}
    for path in RECORDED.glob("*-cpu-*.json"):
        record = json.loads(path.read_bytes())
        release = Version(record["environment"]["torch"].partition("+")[0])
        for result in record["results"]:
            found = named.get(result["id"])
            if found and not found[0].unseen:
                said = [s.outcome for s in found if Version(s.first) <= release <= Version(s.last)]
                verdict = (
                    "unsupported" if not said else "absent" if said[0] is CORRECT else "reproduced"
                )
                compared[result["id"], release] = result["verdict"] == verdict
    assert [name for name, agrees in compared.items() if not agrees] == []
    assert len(compared) > 1000
