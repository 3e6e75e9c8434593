"""The points of a search, oldest first: releases between two ends, or existing environments."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from ampsuite.common.releases import RELEASES, release_order
from ampsuite.errors import UserError
from ampsuite.matrix.envs.environments import Environments, Target

Points = dict[str, Target]  # by the name that the answer gives each


def releases_between(environments: Environments, start: str, end: str) -> Points:
    names = [environments.resolve(name) if name == "latest" else name for name in (start, end)]
    first, last = sorted(names, key=lambda name: public_version(environments, name))
    low, high = public_version(environments, first), public_version(environments, last)
    if low == high:
        raise UserError(f"both ends are torch {low}; name two releases")
    inner = [row.torch for row in RELEASES if low < Version(row.torch) < high]
    return {name: name for name in (first, *inner, last)}


def existing(environments: Environments, interpreters: Sequence[Path]) -> Points:
    """By torch's version. Builds of one version, such as of several commits, stay as given."""
    paths = list(dict.fromkeys(interpreters))
    if len(paths) < 2:
        raise UserError("give --python for each of two or more environments")
    for path in paths:
        environments.identity(path)  # looks into it, and refuses one that does not work
    paths.sort(key=lambda path: release_order(environments.version(path).partition("+")[0]))
    names = [environments.version(path) for path in paths]
    for suffixes in ([_folder_name(path) for path in paths], range(1, len(paths) + 1)):
        counts = Counter(names)
        names = [f"{n} ({s})" if counts[n] > 1 else n for n, s in zip(names, suffixes, strict=True)]
    return dict(zip(names, paths, strict=True))


def public_version(environments: Environments, name: str) -> Version:
    return Version(Version(environments.resolve(name)).public)


def _folder_name(path: Path) -> str:
    return path.parent.parent.name if path.parent.name == "bin" else path.name
