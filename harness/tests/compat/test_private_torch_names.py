"""Only `compat` may name what is private to torch, whether in code or in a string."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "harness" / "ampsuite"
# `causes` quotes what torch prints, to find it in logs, and never looks a name up.
EXEMPT = (PACKAGE / "compat", PACKAGE / "causes")
DOTTED = re.compile(r"\btorch(?:\.\w+)*\._(?!_)\w+")


@functools.cache
def private_names():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    owners = (torch, torch._C, torch.cuda, model, model.weight, optimizer, scaler)
    names = {name for owner in owners for name in dir(owner)}
    names |= {"_step_supports_amp_scaling", "_orig_mod", "_step_count"}  # set on some objects only
    names |= set(scaler.__init__.__code__.co_names)
    return {name for name in names if re.fullmatch(r"_(?!_)\w+", name)}


def offences(source):
    tree = ast.parse(source)
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            texts = [] if is_own or node.attr[0] != "_" else [node.attr, ast.unparse(node)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            texts = [prefix + each.name for each in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in prose:
            texts = [node.value]
        else:
            continue
        if found := [text for text in texts if text in private_names() or DOTTED.search(text)]:
            yield node.lineno, found[0]


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything()",
        "import torch._dynamo",
        "from torch.optim.adam import _fused_adam",
        "scaler._scale",
        "state['_growth_tracker']",
        "getattr(tensor, '_version')",
        "import_module('torch._dynamo')",
    ],
)
def test_each_way_to_name_one_is_seen(source):
    assert list(offences(source))


def test_no_other_package_and_no_case_names_one():
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name[:80]}"
        for folder in (PACKAGE, ROOT / "cases")
        for path in sorted(folder.rglob("*.py"))
        if not any(map(path.is_relative_to, EXEMPT))
        for line, name in offences(path.read_text(encoding="utf-8"))
    ]
    assert not found, "\n".join(["move these into ampsuite.compat:", *found])
