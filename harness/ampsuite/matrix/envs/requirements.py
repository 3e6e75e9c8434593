"""What to install for a release, in the table or not."""

from packaging.version import Version

from ampsuite.common.releases import RELEASES, Release, same_minor

# What `ampsuite run` needs beside torch. A test holds these to the package's own dependencies.
HARNESS = (
    "charset-normalizer>=3",
    "expecttest>=0.1.6",
    "filelock>=3.12",
    "jinja2>=3.1",
    "packaging>=23",
    "psutil>=5.9",
    "pytest>=8.1",
    "pytest-benchmark>=4",
    "pytest-timeout>=2.3",
    "pytest-xdist>=3.6",
    "pyyaml>=6",
    "rich>=13",
    "typer>=0.18",
)

# From here torchaudio declares no torch version, so a resolver cannot pair the two.
_UNPAIRED_TORCHAUDIO = Version("2.11")


def nearest_row(version: str) -> Release:
    return same_minor(version) or RELEASES[-1]


def requirement_sets(version: str) -> list[list[str]]:
    """Sets to try in order. Outside the table, the later ones do without a library."""
    row = nearest_row(version)
    core = [f"torch=={version}", "numpy", *row.also_needs]
    if Version(version).public == row.torch:
        return [[*core, f"torchvision=={row.torchvision}", f"torchaudio=={row.torchaudio}"]]
    # The bounds keep a resolver from backtracking to an ancient release that accepts any torch.
    if same_minor(version) is None or Version(version).is_devrelease:
        vision = at_least("torchvision", row.torchvision)
        audio = at_least("torchaudio", row.torchaudio)
    else:
        vision = f"torchvision=={_any_patch(row.torchvision)}"
        paired = Version(row.torchaudio) < _UNPAIRED_TORCHAUDIO
        audio = f"torchaudio=={_any_patch(row.torchaudio) if paired else row.torchaudio}"
    return [[*core, vision, audio], [*core, vision], [*core, audio], core]


def at_least(name: str, version: str) -> str:
    """A lower bound that also admits the version's own nightlies, which sort before it."""
    return f"{name}>={version}.dev0"


def _any_patch(version: str) -> str:
    return f"{version.rpartition('.')[0]}.*"
