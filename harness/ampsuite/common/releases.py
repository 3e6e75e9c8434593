"""The torch releases that the suite is recorded on, and what installs beside each."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from ampsuite.errors import UserError

# Names whose version moves: the index's newest release, and its newest pre-release.
CHANNELS = ("latest", "nightly")


@dataclass(frozen=True)
class Release:
    torch: str
    torchvision: str
    torchaudio: str
    python: str
    also_needs: tuple[str, ...] = ("setuptools",)  # inductor imports it, and few releases say so


_BEFORE_NUMPY_2 = ("numpy<2", "setuptools<70")

RELEASES = (
    Release("1.13.1", "0.14.1", "0.13.1", "3.10", _BEFORE_NUMPY_2),
    Release("2.0.1", "0.15.2", "2.0.2", "3.10", _BEFORE_NUMPY_2),
    Release("2.1.2", "0.16.2", "2.1.2", "3.10", _BEFORE_NUMPY_2),
    Release("2.2.2", "0.17.2", "2.2.2", "3.10", _BEFORE_NUMPY_2),
    Release("2.3.1", "0.18.1", "2.3.1", "3.10"),
    Release("2.4.1", "0.19.1", "2.4.1", "3.10"),
    Release("2.5.1", "0.20.1", "2.5.1", "3.10"),
    Release("2.6.0", "0.21.0", "2.6.0", "3.10"),
    Release("2.7.1", "0.22.1", "2.7.1", "3.10"),
    Release("2.8.0", "0.23.0", "2.8.0", "3.10"),
    Release("2.9.1", "0.24.1", "2.9.1", "3.10"),
    Release("2.10.0", "0.25.0", "2.10.0", "3.10"),
    Release("2.11.0", "0.26.0", "2.11.0", "3.10"),
    Release("2.12.1", "0.27.1", "2.11.0", "3.10"),  # torchaudio 2.11.1 fails to import here
    Release("2.13.0", "0.28.0", "2.11.1", "3.10"),
    Release("2.14.1", "0.29.1", "2.11.1", "3.10"),
    Release("2.15.0", "0.29.2", "2.11.1", "3.11"),
    Release("2.16.0", "0.29.2", "2.11.1", "3.11"),
)


# The last release whose wheel on PyPI has kernels for GPUs under each compute capability.
_LAST_WITH_KERNELS = {(5, 0): "2.0.1", (7, 0): "2.7.1", (7, 5): "2.10.0"}


def last_with_kernels(capability: tuple[int, ...]) -> str | None:
    """None unless a later release has dropped such GPUs."""
    return next((last for under, last in _LAST_WITH_KERNELS.items() if capability < under), None)


def release_name(text: str) -> str:
    """A channel, or a full version. "2.4" means the table's patch of 2.4, or else 2.4.0."""
    name = text.strip().lower()
    if name in CHANNELS:
        return name
    try:
        version = Version(name)
    except InvalidVersion:
        version = None
    if version is None or len(version.release) not in (2, 3):
        raise UserError(
            f"{text!r} is not a torch release; name one such as {RELEASES[-1].torch}, "
            "or latest or nightly"
        )
    if version.release[:2] < Version(RELEASES[0].torch).release[:2]:
        raise UserError(f"torch {version} is older than 1.13, the oldest that the cases support")
    if len(version.release) == 2 and str(version) == version.base_version:
        sibling = same_minor(str(version))
        return sibling.torch if sibling else f"{version}.0"
    return str(version)


def release_names(text: str) -> list[str]:
    """Each release of a comma-separated list once; "all" stands for the table."""
    names = []
    for part in filter(None, map(str.strip, text.split(","))):
        names += [r.torch for r in RELEASES] if part.lower() == "all" else [release_name(part)]
    if not names:
        raise UserError(f"no torch release is named; try {RELEASES[-1].torch}, or all")
    return list(dict.fromkeys(names))


def same_minor(version: str) -> Release | None:
    """The table's row for this release or for another patch of it."""
    minor = Version(version).release[:2]
    return next((row for row in RELEASES if Version(row.torch).release[:2] == minor), None)


def release_order(name: str) -> tuple[int, Version, str]:
    """A sort key: versions in order, then channels and any other name."""
    try:
        return 0, Version(name), name
    except InvalidVersion:
        return 1, Version("0"), name
