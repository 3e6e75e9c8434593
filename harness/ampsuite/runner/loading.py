"""Imports case files, and describes them for the record."""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ampsuite.case import Case, Control, Invariant, Scenario, needs
from ampsuite.case.spec import Spec
from ampsuite.causes import CAUSES
from ampsuite.common.paths import case_files, case_id, is_built_in, own_folder, project_root
from ampsuite.common.settings import project_folder
from ampsuite.compat.state import switches_restored
from ampsuite.errors import UserError
from ampsuite.results.records.schema import CaseText, ScenarioText
from ampsuite.runner.observe import is_ctrl_c


@dataclass(frozen=True)
class Trial:
    """One scenario in one variant and precision: the unit that gets a verdict."""

    path: Path
    scenario: str
    variant: str
    precision: str = ""

    @property
    def case(self) -> str:
        return case_id(self.path)

    @property
    def id(self) -> str:
        return f"{self.case}[{self.spec.label(self.variant, self.precision)}]"

    @property
    def spec(self) -> Scenario | Control | Invariant:
        return next(each for each in load(self.path).scenarios if each.name == self.scenario)

    @property
    def needs(self) -> list:
        of_the_precision = [needs.bf16] if self.precision == "bf16" else []
        return [*load(self.path).needs, *self.spec.needs, *of_the_precision]

    @property
    def cause(self) -> str | None:
        return self.spec.cause if isinstance(self.spec, Scenario) else None


def _module_name(path: Path) -> str:
    """Two folders may each hold a file of this name."""
    return f"ampsuite_case_{zlib.crc32(os.fsencode(path)):08x}_{path.stem}".replace("-", "_")


def module_of(path: Path) -> ModuleType:
    load(path)
    return sys.modules[_module_name(path)]


def import_places(path: Path) -> list[Path]:
    """Where a team's case looks for its imports. The first is its project's root."""
    beside = path.resolve().parent
    folder = own_folder(path) or beside
    root = project_root(folder)
    return list(dict.fromkeys(filter(Path.is_dir, (root, root / "src", folder, beside))))


@contextlib.contextmanager
def in_its_project(path: Path) -> Iterator[None]:
    """A team's case imports from its project's root, and opens files from there, wherever it runs.

    No case leaves the next in another working folder.
    """
    here = Path.cwd()
    if not is_built_in(path):
        places = import_places(path)
        sys.path[:0] = [str(place) for place in places if str(place) not in sys.path]
        os.chdir(places[0] if own_folder(path) else project_folder())
    try:
        yield
    finally:
        os.chdir(here)


@functools.cache
def load(path: Path) -> Case:
    """Imports a case file, once, and refuses one that declares something that would not run."""
    spec = importlib.util.spec_from_file_location(_module_name(path), path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with in_its_project(path), switches_restored():
        spec.loader.exec_module(module)
    case = getattr(module, "CASE", None)
    if not isinstance(case, Case) or not module.__doc__:
        raise ValueError(f"{path.name} needs a docstring, and CASE = Case(...)")
    if left_out := _left_out(case, module):
        raise ValueError(
            f"{path.name} declares {', '.join(left_out)} outside its CASE, where nothing would "
            "run it. A file holds one Case: add it to CASE, or move it to a file of its own"
        )
    for scenario in case.scenarios if is_built_in(path) else ():
        if isinstance(scenario, Scenario) and scenario.cause not in CAUSES:
            raise ValueError(f"{path.name}: {scenario.cause!r} is not in the catalogue of causes")
    return case


def _left_out(case: Case, module: ModuleType) -> list[str]:
    """Scenarios that stand alone, or in another Case of the file, and that CASE does not reuse."""
    others = Case.declared.pop(module.__file__ or "", [])
    unused = [o for o in others if not any(each in case.scenarios for each in o.scenarios)]
    names = {each.name for each in case.scenarios}
    alone = [v for v in vars(module).values() if isinstance(v, Spec) and v.name not in names]
    return [repr(each.name) for each in (*alone, *(other.scenarios[0] for other in unused))]


def require_case(path: Path) -> None:
    """For a command that reads a case without running it."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what it prints is not the command's output
            describe(path)
    except BaseException as error:
        if is_ctrl_c(error):
            raise
        raise UserError(f"{path.name} cannot be imported: {why_not(path, error)}") from None


def why_not(path: Path, error: BaseException) -> str:
    """An error from importing a case, with the case's own line."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
    return f"{type(error).__name__}: {error}" + (f" ({path.name}:{lines[-1]})" if lines else "")


def trials(path: Path) -> list[Trial]:
    return [Trial(path, s.name, *each) for s in load(path).scenarios for each in s.parameters()]


def all_trials() -> Iterator[Trial]:
    for path in case_files():
        yield from trials(path)


def describe(path: Path) -> CaseText:
    """`folder` marks a team's case, whose source `write_record` then keeps out of the record."""
    case = load(path)
    folder = own_folder(path) or (None if is_built_in(path) else path.resolve().parent)
    title, _, doc = inspect.cleandoc(module_of(path).__doc__ or "").partition("\n")
    scenarios = {}
    for spec in case.scenarios:
        if isinstance(spec, Scenario):
            sources = _source(spec.broken), _source(spec.fixed)
            scenarios[spec.name] = ScenarioText(
                spec.doc, spec.cause, *sources, spec.inferred, spec.fix
            )
        else:
            scenarios[spec.name] = ScenarioText(spec.doc, fixed=_source(spec.form))
    return CaseText(
        title.rstrip("."),
        path.parent.name.replace("_", "-"),
        doc.strip(),
        case.sources,
        scenarios,
        folder.relative_to(project_root(folder)).as_posix() if folder else "",
    )


def _source(function: Callable[..., Any]) -> str:
    """A case function may be any callable, and not every callable has source."""
    if isinstance(function, functools.partial):
        return _source(function.func)
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        return ""
