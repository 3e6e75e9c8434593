"""Audits what the user's FILE:FUNCTION returns. With `--python`, this runs in the child."""

import contextlib
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

from ampsuite.diagnose.audit.report import AuditReport
from ampsuite.errors import UserError

_USAGE = "FILE.py:FUNCTION, where the function returns (model, loss)"


def locate_target(target: str) -> tuple[Path, str]:
    name, _, function = target.rpartition(":")
    if not name or not function.isidentifier():
        raise UserError(f"{target}: name a function, as in {_USAGE}")
    file = Path(name).expanduser()
    if not file.is_file():
        raise UserError(f"{file}: no such file")
    if file.suffix == ".ipynb":
        raise UserError(f"{file} is a notebook: call `ampsuite.audit(model, loss)` in it")
    if file.suffix != ".py":
        raise UserError(f"{file}: not a Python file; give {_USAGE}")
    return file.absolute(), function


class TargetAudit:
    """An `Audit` of a target. The user's own prints go to stderr, to keep stdout for the answer."""

    def __init__(self, file: str, function: str, options: dict[str, Any]) -> None:
        self._file, self._function, self._options = Path(file), function, options

    def judge(self) -> AuditReport:
        with contextlib.redirect_stdout(sys.stderr):
            made = _call(self._file, self._function)
            if not isinstance(made, tuple | list) or len(made) not in (2, 3):
                raise UserError(
                    f"{self._function}() must return (model, loss) or (model, loss, optimizer); "
                    f"got {type(made).__name__}"
                )
            # Only now, since the user's file may set variables that torch reads as it is imported.
            from ampsuite.diagnose.audit.api import Audit

            self._audit = Audit(made[0], made[1], made[2] if made[2:] else None, **self._options)
            return self._audit.judge()

    def finish(self) -> AuditReport:
        with contextlib.redirect_stdout(sys.stderr):
            return self._audit.finish()


def _call(file: Path, function: str) -> Any:
    sys.argv = [str(file)]
    sys.path[:0] = [str(file.parent), str(Path.cwd())]
    spec = importlib.util.spec_from_file_location("__ampsuite_audit__", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        make = getattr(module, function, None)
        if callable(make):
            return make()
    except (Exception, SystemExit) as error:
        lines = [
            e.lineno for e in traceback.extract_tb(error.__traceback__) if e.filename == str(file)
        ]
        at = f"{file.name}:{lines[-1]}" if lines else file.name
        raise UserError(f"{at}: {type(error).__name__}: {error}") from error
    raise UserError(f"{file.name} has no function named {function}")
