"""Where the cases and the package are, in a checkout and in a wheel alike."""

import os
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parent


def cases_root() -> Path:
    # A checkout comes first: an editable install may also hold a stale copy.
    package = _PACKAGE.resolve()
    in_checkout = package.parents[1] / "cases"
    if package.parent.name == "harness" and in_checkout.is_dir():
        return in_checkout
    return package / "cases"


def is_case_file(path: Path) -> bool:
    """A case is cases/FAMILY/NAME.py, here or in a folder of the user's own."""
    return path.suffix == ".py" and path.name[0] not in "_." and path.parent.parent.name == "cases"


def case_files(own: Iterable[Path] = ()) -> list[Path]:
    """The built-in cases, then those below a team's own folders."""
    return [
        path
        for folder in (cases_root(), *own)
        for path in sorted(folder.resolve().rglob("*.py"))
        if not any(part[0] in "_." for part in path.relative_to(folder.resolve()).parts)
    ]


def case_id(path: Path) -> str:
    return path.stem.replace("_", "-")


def child_environment(**variables: str) -> dict[str, str]:
    """Variables under which a child Python imports this same package, installed or not."""
    paths = [os.environ.get("PYTHONPATH", ""), str(_PACKAGE.parent.absolute())]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}
