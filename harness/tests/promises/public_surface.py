"""Prints what a release offers to programs, as JSON.

At each release: python harness/tests/promises/public_surface.py > .../released/COMMIT.json
"""

import importlib
import inspect
import json
import pkgutil

import pytest
import typer

import ampsuite
from ampsuite.causes import CAUSES
from ampsuite.cli import build_app
from ampsuite.runner.loading import all_trials

# Beside each package's `__all__`: what the docs name, and what a user's case file imports.
FOR_CASE_FILES = (
    *("case.needs", "case.symptoms", "case.trace", "compat.api", "gpus"),
    *("models.audio", "models.loop", "models.oracle", "models.text", "models.toy", "models.vision"),
)


def parameters(value):
    """Each one's name, after `*` if it is keyword-only, and before `=` if it may be left out."""
    try:
        found = inspect.signature(value).parameters.values() if callable(value) else []
    except ValueError:
        return []
    return [
        f"{'*' * (each.kind >= each.KEYWORD_ONLY)}{each.name}"
        + "=" * (each.default is not each.empty or "VAR" in each.kind.name)
        for each in found
    ]


def is_ours(value):
    return not inspect.ismodule(value) and getattr(value, "__module__", "").startswith("ampsuite")


def names():
    offered = {"ampsuite.watch": ampsuite.watch}
    packages = [each.name for each in pkgutil.iter_modules(ampsuite.__path__) if each.ispkg]
    for name in (*packages, *FOR_CASE_FILES):
        module = importlib.import_module(f"ampsuite.{name}")
        public = getattr(module, "__all__", [])
        if name in FOR_CASE_FILES:
            source = inspect.getsource(module)
            starts = ("\ndef {}(", "\nclass {}", "\n{} =", "\n{},", ", {} =")
            defined = (n for n in vars(module) if any(s.format(n) in source for s in starts))
            public = [each for each in defined if each[0] != "_"]
        offered |= {f"{module.__name__}.{each}": getattr(module, each) for each in public}
    for name, value in list(offered.items()):
        if inspect.isclass(value) and is_ours(value):
            members = (n for n in dir(value) if n[0] != "_" and not hasattr(Exception, n))
            offered |= {f"{name}.{member}": getattr(value, member) for member in members}
    return {name: " ".join(parameters(v) if is_ours(v) else []) for name, v in offered.items()}


def flags():
    commands = typer.main.get_command(build_app()).commands
    found = [
        f"{name} {flag}"
        for name, command in commands.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag[0] == "-"
    ]
    parser = pytest.Parser(_ispytest=True)
    importlib.import_module("ampsuite.runner.plugin").pytest_addoption(parser)
    ours = parser.getgroup("ampsuite").options
    return [*commands, *found, *(f"pytest {name}" for each in ours for name in each.names())]


def surface():
    results = [trial.id for trial in all_trials()]
    return {"names": names(), "flags": flags(), "results": results, "causes": list(CAUSES)}


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
