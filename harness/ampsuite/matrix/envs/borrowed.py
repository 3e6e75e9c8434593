"""An environment that the user already has. It is read and never written."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ampsuite.common.processes import run_child
from ampsuite.matrix.envs.extras import named
from ampsuite.matrix.envs.requirements import HARNESS
from ampsuite.matrix.envs.uv import OLDEST_PYTHON, Unavailable

# Any Python can run this, so that an old one is told apart from a broken one.
_PROBE = """
import json, platform, sys, sysconfig
packages, origins = [], []
if sys.version_info >= (3, 10):
    from importlib.metadata import distributions
    sys.path = [folder for folder in sys.path if folder]
    packages = [(each.metadata["Name"], each.metadata["Version"]) for each in distributions()]
    origins = [json.loads(each.read_text("direct_url.json") or "{}") for each in distributions()]
editable = [each["url"] for each in origins if each.get("dir_info", {}).get("editable")]
abi = sysconfig.get_config_var("SOABI")
print("\\n" + json.dumps([platform.python_version(), abi, packages] + editable))
"""


@dataclass(frozen=True)
class Borrowed:
    python: Path
    abi: str
    packages: dict[str, str]  # name to version
    editable: Sequence[str] = ()  # the addresses of the folders that some are imported from

    def lacking(self) -> list[str]:
        """What to install elsewhere: missing or outdated packages, fitted to the user's pytest."""
        wanted = [text for text in HARNESS if not self.has(text)]
        if wanted and not any(Requirement(text).name == "pytest" for text in wanted):
            wanted.append(f"pytest=={self.packages['pytest']}")
        return wanted

    def has(self, line: str) -> bool:
        """Whether a requirement is known to be met, without asking an index."""
        requirement = named(line)
        if requirement is None or requirement.extras or requirement.url:
            return False
        try:
            version = Version(self.packages.get(requirement.name, ""))
        except InvalidVersion:
            return False
        return requirement.specifier.contains(version, prereleases=True)


def inspect_interpreter(given: Path, variables: Mapping[str, str] = os.environ) -> Borrowed:
    """`given` is an interpreter, an environment's folder, or a command on the PATH."""
    python = _locate(given)
    try:
        finished = run_child([python, "-B", "-c", _PROBE], variables, seconds=120)
    except OSError as error:
        raise Unavailable(f"{given} cannot be run: {error.strerror}") from None
    try:
        version, abi, packages, *editable = json.loads(finished.output.splitlines()[-1])
    except (ValueError, TypeError, IndexError):
        raise Unavailable(
            f"{given} is not a working Python: it {finished.ending}. {finished.last_line}".strip()
        ) from None
    if Version(version.rstrip("+")).release < OLDEST_PYTHON.release:
        raise Unavailable(f"{given} is Python {version}; ampsuite needs {OLDEST_PYTHON} or later")
    # Reversed, so that the copy that Python would import wins.
    versions = {str(canonicalize_name(n)): v for n, v in reversed(packages) if n and v}
    return Borrowed(python, str(abi), versions, editable)


def _locate(given: Path) -> Path:
    path = given.expanduser()
    if path.is_dir():
        path = path / "bin" / "python"
    elif not path.exists():
        path = Path(shutil.which(path) or path)
    if not path.exists():
        raise Unavailable(f"there is no interpreter at {path}")
    return path.absolute()  # not resolved: a virtual environment's python is a link out of it
