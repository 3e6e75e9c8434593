"""Builds the virtual environment of one torch release."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ampsuite.matrix.envs.index import holds
from ampsuite.matrix.envs.requirements import HARNESS, nearest_row, requirement_sets
from ampsuite.matrix.envs.uv import NoSolution, Unavailable, Uv, listed

_COMPLETE = "ampsuite-complete"  # written last, so an interrupted build is never reused


@dataclass(frozen=True)
class Recipe:
    version: str
    index: str | None = None
    extras: Sequence[str] = ()


def python_of(folder: Path) -> Path:
    return folder / "bin" / "python"


def is_built(folder: Path) -> bool:
    return (folder / _COMPLETE).exists() and python_of(folder).exists()


def build(uv: Uv, recipe: Recipe, folder: Path, say: Callable[[str], None]) -> None:
    """Tries the table's Python, then the other installed ones."""
    wanted = nearest_row(recipe.version).python
    installed = uv.interpreters()
    advice = f"Python {wanted} was not found (`uv python install {wanted}` adds it)"
    if not installed:
        raise Unavailable(advice)
    # uv would take a torch that the index lacks from the default index: another build.
    if recipe.index and not holds(uv, recipe.index, recipe.version):
        raise Unavailable(f"the chosen index has no torch {recipe.version} for this platform")
    sets = requirement_sets(recipe.version)
    pythons = sorted(installed, key=lambda python: python != wanted)
    attempts = [(requirements, python) for requirements in sets for python in pythons]
    refusals = {}
    for requirements, python in attempts[:1] if uv.cached_only else attempts:
        try:
            _install(uv, recipe, requirements, installed[python], folder)
        except NoSolution as refusal:
            refusals[python] = refusal  # the last set is the smallest, so its refusal is the cause
            continue
        for lacking in sorted(set(sets[0]) - set(requirements)):
            say(f"no {lacking} fits torch {recipe.version}; cases that need it are unsupported")
        return
    cause = refusals[pythons[0]]
    raise Unavailable(
        str(cause) if wanted in installed else f"{advice}, and no other fits: {cause}"
    )


def _install(uv: Uv, recipe: Recipe, requirements: list[str], python: Path, folder: Path) -> None:
    options = ["--index", recipe.index] if recipe.index else []
    if Version(recipe.version).is_prerelease:
        options += ["--prerelease", "allow"]
    first = [text for text in requirements if text.startswith("torch") or not recipe.index]
    try:
        shutil.rmtree(folder, ignore_errors=True)
        uv.create(folder, python)
        if options:  # for torch alone: its indexes hold a few stale copies of common packages
            uv.install(python_of(folder), *options, "--", *first)
        # With torch's pin among them, no other requirement can move it.
        with listed([*HARNESS, *requirements, *recipe.extras]) as everything:
            uv.install(python_of(folder), "-r", everything)
        (folder / _COMPLETE).touch()
    finally:
        if not is_built(folder):
            shutil.rmtree(folder, ignore_errors=True)
