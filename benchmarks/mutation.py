"""Plants one fault at a time in torch, and reports the first case that goes red.

    python benchmarks/mutation.py [WORD]

The faults in mutation_faults/ are edits to the source of the newest release in the table: in the
function `in`, as ast.unparse prints it, the first `old` becomes `new`. WORD picks a file, or the
faults with that word in their name. Each is planted in a forked process, so nothing on disk
changes. Exit 1 if one survives.
"""

import __future__

import ast
import inspect
import multiprocessing
import pkgutil
import sys
import textwrap
from pathlib import Path

import tomllib
import torch

from ampsuite.runner.execute import execute
from ampsuite.runner.loading import Trial, all_trials

FILES = sorted(Path(__file__).with_name("mutation_faults").glob("*.toml"))


def plant(fault: dict[str, str]) -> None:
    function = inspect.unwrap(pkgutil.resolve_name(fault["in"]))
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    if ast.get_docstring(definition):
        del definition.body[0]
    source = ast.unparse(definition)  # so that the edits do not depend on torch's line breaks
    if fault["old"] not in source:
        raise LookupError(f"{fault['name']}: torch {torch.__version__} has no {fault['old']!r}")
    source = source.replace(fault["old"], fault["new"], 1)
    namespace = dict(function.__globals__)
    exec(
        compile(source, inspect.getfile(function), "exec", __future__.annotations.compiler_flag),
        namespace,
    )
    function.__code__ = namespace[function.__name__].__code__
    function.__defaults__ = namespace[function.__name__].__defaults__


def first_to_fail(fault: dict[str, str] | None, trials: list[Trial]) -> str | None:
    if fault:
        plant(fault)
    results = (execute(trial, "cpu") for trial in trials)
    return next((f"{result.id}: {result.verdict}" for result in results if not result.ok), None)


def main(word: str = "") -> int:
    torch.set_num_threads(1)
    files = {path.stem: tomllib.loads(path.read_text())["fault"] for path in FILES}
    faults = files.get(word) or [f for each in files.values() for f in each if word in f["name"]]
    if not faults:
        sys.exit(f"{word!r} is in no fault's name, and the files are {', '.join(files)}")
    # Ranks would import an unharmed torch. Compiling is slow, and goes last.
    trials = [trial for trial in all_trials() if not trial.spec.ranks and not trial.spec.slow]
    trials.sort(key=lambda trial: (trial.path.parent.name != "invariants", "compile" in trial.case))
    torch.optim.SGD([torch.zeros(1)], lr=1)  # its lazy imports, once and not in every child

    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        if red := pool.apply(first_to_fail, (None, trials)):
            sys.exit(f"red without any fault: {red}")
        survivors = 0
        for fault in faults:
            caught = pool.apply(first_to_fail, (fault, trials))
            survivors += caught is None
            print(f"{fault['name']:64}{caught or 'SURVIVED'}", flush=True)
    print(f"{len(faults) - survivors} of {len(faults)} caught on torch {torch.__version__}")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
