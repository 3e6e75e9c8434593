"""A user's form may be any Python, so its script is the whole file."""

import re
import sys
import textwrap
import types

import pytest

from ampsuite.compat.state import isolated
from ampsuite.runner.execute import observe_role
from ampsuite.runner.loading import trials
from ampsuite.runner.scripts.build import scripts

FILE = '''"""Ours"""

import random

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Control, Invariant
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd
{}
CASE = Case({}("it", form, steps=4))
'''
WITH_A_FACTOR = """
{top}
def form(run):
    model, batches = regression(run)
{body}
    criterion = lambda p, y: factor * mse_loss(p, y)
    yield from train(run, model, batches, sgd(model), run.scaler(), criterion)
"""
# What is defined beside the form, and how the form works out a factor for its loss.
FACTORS = {
    "order of random draws": (
        "def draw():\n    x = torch.rand(())\n    return x",
        "factor = torch.rand(()) - draw() / 9 + random.random()",
    ),
    "a changed table": ("TABLE = {'k': 2.0}", "TABLE['k'] = 0.5\nfactor = TABLE['k']"),
    "code at the top": ("for FACTOR in (1, 2):\n    pass", "factor = FACTOR"),
    "names that the script uses too": (
        "main = prepared = Run = 0.5",
        "factor = main + prepared + Run",
    ),
    "a changed dtype": ("", "factor = 1\nif torch.rand(()) >= 0:\n    run.dtype = torch.bfloat16"),
}


def only_trial(tmp_path, code, kind="Control"):
    (tmp_path / "ours.py").write_text(FILE.format(code, kind))
    return trials(tmp_path / "ours.py")[0]


@pytest.fixture
def printed_by(capsys, monkeypatch):
    def run(text):
        module = types.ModuleType("__main__")
        monkeypatch.setattr(sys, "path", sys.path[:])
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        with isolated(seed=1):
            exec(text, vars(module))
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", FACTORS)
def test_its_script_has_the_forms_losses(name, tmp_path, printed_by):
    top, body = FACTORS[name]
    trial = only_trial(tmp_path, WITH_A_FACTOR.format(top=top, body=textwrap.indent(body, "    ")))
    text, trace = scripts(trial).fixed, observe_role(trial, "fixed", "cpu")
    assert "# Expected: it trains." in text
    assert len(trace.losses) == 4
    assert re.findall(r"loss ([^\s,]+)", printed_by(text)) == [f"{x:.4g}" for x in trace.losses]


@pytest.mark.parametrize("value", ["torch.ones(2)", "[torch.half]", "{'a': 'text'}", "1.5"])
def test_a_check_compares_whatever_the_harness_compares(value, tmp_path, printed_by):
    code = f"def form(r):\n    a, b = {value}, {value}\n    r.check('alike', a, b)\n"
    code += "    r.check('unlike', [a], [torch.zeros(2) if torch.is_tensor(b) else 0.0])"
    with pytest.raises(AssertionError, match="unlike"):
        printed_by(scripts(only_trial(tmp_path, code, "Invariant")).fixed)
