"""Where the cases and the package are, in a checkout and in a wheel alike."""

import ast
import os
import re
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_OWN_FOLDERS = "AMPSUITE_CASES"  # a variable, so that ranks and the timing process inherit it
_PROJECT_MARKERS = ("pyproject.toml", "setup.py", ".git")
_SCENARIOS = ("Scenario", "Control", "Invariant")


def cases_root() -> Path:
    # A checkout comes first: an editable install may also hold a stale copy.
    package = _PACKAGE.resolve()
    in_checkout = package.parents[1] / "cases"
    if package.parent.name == "harness" and in_checkout.is_dir():
        return in_checkout
    return package / "cases"


def is_built_in(path: Path) -> bool:
    return path.resolve().is_relative_to(cases_root())


def is_private(path: Path) -> bool:
    return path.name.startswith(("_", "."))


def is_helper(path: Path) -> bool:
    """Code that lies among cases and declares none. At cases/FAMILY/NAME.py, that is a mistake."""
    if path.parent.parent.name == "cases" or not os.access(path, os.R_OK):
        return False
    source = path.read_bytes().replace(b"\0", b"")
    if re.search(rb"\bCASE\b|\b(Case|model_case)\(", source):
        return False
    try:
        return not _builds_scenarios(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):  # a case that imports it will say so
        return not re.search(rf"\b({'|'.join(_SCENARIOS)})\(".encode(), source)


def _builds_scenarios(node: ast.AST) -> bool:
    """As the module is imported. A function that builds them may be there for cases to call."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return False
    called = node.func if isinstance(node, ast.Call) else None
    name = getattr(called, "id", None) or getattr(called, "attr", None)
    return name in _SCENARIOS or any(map(_builds_scenarios, ast.iter_child_nodes(node)))


def python_files(place: Path) -> list[Path]:
    """A file, or those below a folder that are not private. A link to nothing is among them."""
    if not place.is_dir():
        return [place]
    return [
        path
        for path in sorted(place.rglob("*.py"))
        if not path.is_dir()
        and not any(is_private(Path(part)) for part in path.relative_to(place).parts)
    ]


def case_files(own: Iterable[Path] = ()) -> list[Path]:
    """The built-in cases, then those in a team's own folders and files."""
    places = (cases_root(), *(each.resolve() if each.is_dir() else each for each in own))
    found = dict.fromkeys(path for place in places for path in python_files(place))
    return [path for path in found if not is_helper(path)]


def case_id(path: Path) -> str:
    return path.stem.replace("_", "-")


def adopt(folders: Iterable[Path]) -> None:
    """Makes these the team's folders of cases, for this process and all that it starts."""
    os.environ[_OWN_FOLDERS] = os.pathsep.join(map(str, folders))


def own_folders() -> list[Path]:
    return [Path(name) for name in os.environ.get(_OWN_FOLDERS, "").split(os.pathsep) if name]


def own_folder(case: Path) -> Path | None:
    return next(filter(case.resolve().is_relative_to, own_folders()), None)


def project_root(folder: Path) -> Path:
    """Where the team's own code is imported from, for cases in this folder."""
    places = (folder, *folder.parents)
    marked = (each for each in places if any((each / m).exists() for m in _PROJECT_MARKERS))
    return next(marked, folder.parent)


def child_environment(**variables: str) -> dict[str, str]:
    """Variables under which a child Python imports this same package, installed or not."""
    paths = [os.environ.get("PYTHONPATH", ""), str(_PACKAGE.parent.absolute())]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}
