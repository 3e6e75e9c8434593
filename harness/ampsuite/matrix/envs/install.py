"""Builds the virtual environment of one torch release, and asks an index which releases it has."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ampsuite.common.releases import RELEASES
from ampsuite.matrix.envs.requirements import HARNESS, at_least, nearest_row, requirement_sets
from ampsuite.matrix.envs.uv import OLDEST_PYTHON, NoSolution, Unavailable, Uv, listed

_COMPLETE = "ampsuite-complete"  # written last, so an interrupted build is never reused

# An index is asked on behalf of one Python at a time, and a release may drop an old one.
_PYTHONS = [
    f"3.{minor}" for minor in range(OLDEST_PYTHON.minor, Version(RELEASES[-1].python).minor + 4)
]


@dataclass(frozen=True)
class Recipe:
    """What to install: a torch, the index to take it from, and a team's further requirements."""

    version: str
    index: str | None = None
    extras: Sequence[str] = ()


def python_of(folder: Path) -> Path:
    return folder / "bin" / "python"


def is_built(folder: Path) -> bool:
    return (folder / _COMPLETE).exists() and python_of(folder).exists()


def build(uv: Uv, recipe: Recipe, folder: Path, say: Callable[[str], None]) -> None:
    """Installs the first set of requirements that resolves, on the first Python that fits.

    The release table's Python is tried first, and then the other installed ones.
    """
    wanted = nearest_row(recipe.version).python
    installed = uv.interpreters()
    advice = f"Python {wanted} was not found (`uv python install {wanted}` adds it)"
    if not installed:
        raise Unavailable(advice)
    # uv would take a torch that the index lacks from the default index: another build.
    if recipe.index and not _index_has(uv, recipe.index, recipe.version):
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


def _newest_torch(uv: Uv, index: str | None, specifier: str = "") -> str | None:
    """The newest torch that fits the specifier, from `index` alone if there is one."""
    return _newest(uv.only(index) if index else uv, [f"torch{specifier}"], "--no-deps")


def _index_has(uv: Uv, index: str, version: str) -> bool:
    return any(_versions(uv.only(index), [f"torch=={version}"], "--no-deps"))


def channel_version(uv: Uv, channel: str, index: str | None) -> str:
    """The version that "latest" or "nightly" stands for now."""
    if channel == "latest":
        if version := _newest_torch(uv, index):
            return version
        raise Unavailable("the index has no torch for this platform")
    if index is None:
        raise Unavailable(
            "nightly needs an index of pre-release wheels: "
            "pass --nightly-index, or set AMPSUITE_NIGHTLY_INDEX"
        )
    # torchvision's nightly follows torch's by some hours, so prefer a torch that has one.
    paired = ["torch", at_least("torchvision", RELEASES[-1].torchvision)]
    alone = _newest(uv.only(index), ["torch"], "--no-deps", "--prerelease", "allow")
    if alone is None or not Version(alone).is_prerelease:
        raise Unavailable("the nightly index has no pre-release of torch newer than its releases")
    version = _newest(uv, paired, "--index", index, "--prerelease", "allow")
    return version if version and Version(version).is_prerelease else alone


def patches_between(uv: Uv, index: str | None, low: str, high: str) -> list[str]:
    """The index's releases strictly between two, oldest first."""
    found: list[str] = []
    low, high = Version(low).public, Version(high).public
    while version := _newest_torch(uv, index, f">{low},<{high}"):
        if Version(version).is_prerelease:
            break
        high = Version(version).public
        found.insert(0, high)
    return found


def _newest(uv: Uv, requirements: list[str], *options: str) -> str | None:
    return max(_versions(uv, requirements, *options), key=Version, default=None)


def _versions(uv: Uv, requirements: list[str], *options: str) -> Iterator[str]:
    """The torch that these requirements resolve to on each Python for which they do."""
    for python in _PYTHONS:
        with contextlib.suppress(NoSolution):
            yield uv.torch_version(requirements, python, *options)
