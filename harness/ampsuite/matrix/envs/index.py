"""Asks a package index which torch releases it has."""

import contextlib
from collections.abc import Iterator

from packaging.version import Version

from ampsuite.common.releases import RELEASES
from ampsuite.matrix.envs.requirements import at_least
from ampsuite.matrix.envs.uv import OLDEST_PYTHON, NoSolution, Unavailable, Uv

# An index is asked on behalf of one Python at a time, and a release may drop an old one.
_PYTHONS = [
    f"3.{minor}" for minor in range(OLDEST_PYTHON.minor, Version(RELEASES[-1].python).minor + 4)
]


def _newest_torch(uv: Uv, index: str | None, specifier: str = "") -> str | None:
    """The newest torch that fits the specifier, from `index` alone if there is one."""
    return _newest(uv.only(index) if index else uv, [f"torch{specifier}"], "--no-deps")


def holds(uv: Uv, index: str, version: str) -> bool:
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
    while (version := _newest_torch(uv, index, f">{low},<{high}")) and not Version(
        version
    ).is_prerelease:
        high = Version(version).public
        found.insert(0, high)
    return found


def _newest(uv: Uv, requirements: list[str], *options: str) -> str | None:
    return max(_versions(uv, requirements, *options), key=Version, default=None)


def _versions(uv: Uv, requirements: list[str], *options: str) -> Iterator[str]:
    for python in _PYTHONS:
        with contextlib.suppress(NoSolution):
            yield uv.torch_version(requirements, python, *options)
