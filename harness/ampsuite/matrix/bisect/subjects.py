"""What can be bisected: a case, a script or a sweep's finding. Each is tried in one environment."""

import json
import signal
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ampsuite.common.files import read_text
from ampsuite.common.processes import Finished, run_child
from ampsuite.errors import UserError
from ampsuite.matrix.cells import Cell, case_options
from ampsuite.matrix.envs.environments import Prepared
from ampsuite.matrix.envs.uv import Unavailable
from ampsuite.results.formatting import one_line
from ampsuite.results.gate.signatures import stable_wording
from ampsuite.results.history.problems import broken_environment
from ampsuite.results.records.schema import Raised, Result

SKIP_STATUS = 125  # as in git bisect
MAX_SCRIPT_MEGABYTES = 10
_ABOUT = (
    "import platform, torch; "
    "print(f'\\ntorch {torch.__version__}, Python {platform.python_version()}')"
)


@dataclass(frozen=True)
class Trial:
    """What one try showed. Both dictionaries go by result id, and a script has the one key ""."""

    signatures: dict[str, str] = field(default_factory=dict)  # what is compared
    texts: dict[str, str] = field(default_factory=dict)  # what is shown
    skipped: str = ""  # the reason, where there are no signatures
    setting: str = ""  # the build of torch, the Python and the device


@dataclass(frozen=True)
class CaseSubject:
    """A case, or one of its results, run by `ampsuite run`."""

    name: str
    device: str | None
    seconds: float
    own: tuple[Path, ...] = ()  # a team's folders of cases

    def observe(self, prepared: Prepared) -> Trial:
        options = (*case_options(self.own), "--case", self.name, "--slow", "--no-throughput")
        records = Cell(self.device, options=options).run(prepared, self.seconds)
        if broken := next(filter(None, map(broken_environment, records)), None):
            raise Unavailable(broken.message)
        record = records[0]
        where = record.environment
        setting = f"torch {where.torch}, Python {where.python}, {where.hardware}"
        ran = [r for r in record.results if r.verdict not in ("unsupported", "error")]
        if not ran:
            reasons = (f"{result.verdict}: {result.message}" for result in record.results)
            return Trial(skipped=next(reasons, "no case ran"), setting=setting)
        return Trial(
            {result.id: _signature(result) for result in ran},
            {result.id: _text(result) for result in ran},
            setting=setting,
        )


@dataclass(frozen=True)
class ScriptSubject:
    """A user's script. `source` is read once, so an edit during the search changes nothing."""

    path: Path
    source: str
    arguments: tuple[str, ...]
    seconds: float

    @classmethod
    def checked(cls, path: Path, arguments: tuple[str, ...], seconds: float) -> "ScriptSubject":
        if not path.is_file():
            raise UserError(f"{path}: no such file")
        source = read_text(path, MAX_SCRIPT_MEGABYTES)
        try:
            compile(source, str(path), "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{path}: not a Python script ({one_line(str(error))})") from None
        return cls(path.absolute(), source, arguments, seconds)

    @property
    def name(self) -> str:
        return self.path.name

    def observe(self, prepared: Prepared) -> Trial:
        with tempfile.TemporaryDirectory(prefix="ampsuite-") as name:
            folder = Path(name)
            setting = _setting(prepared, folder)
            failure, source = folder / "failure.json", folder / self.path.name
            source.write_text(self.source, encoding="utf-8")
            path = self.path if self.path.is_absolute() else source  # a finding has no file
            launch = (prepared.python, "-m", "ampsuite.matrix.bisect.launch", failure, source, path)
            finished = run_child(
                [*launch, *self.arguments], prepared.variables, seconds=self.seconds
            )
            raised = Raised(**json.loads(failure.read_bytes())) if failure.exists() else None
        if finished.status == SKIP_STATUS:
            return Trial(skipped=f"the script exited with {SKIP_STATUS}", setting=setting)
        if finished.status == -signal.SIGKILL:
            raise Unavailable("the script was killed, perhaps for lack of memory")
        signature, text = self._behaviour(finished, raised)
        return Trial({"": signature}, {"": text}, setting=setting)

    def _behaviour(self, finished: Finished, raised: Raised | None) -> tuple[str, str]:
        """What is compared, and what is shown."""
        if raised:
            return stable_wording(_described(raised)), _described(raised)
        text = "passes" if finished.status == 0 else finished.ending
        return text, text


class FindingSubject(ScriptSubject):
    """A finding's script, which fails if the bug shows. How it fails may vary by release."""

    def _behaviour(self, finished: Finished, raised: Raised | None) -> tuple[str, str]:
        if finished.status == 0:
            return "behaves correctly", "behaves correctly"
        detail = finished.last_line if finished.status == 1 else finished.ending
        return "shows the bug", f"shows the bug: {detail}".removesuffix(": ")


Subject = CaseSubject | ScriptSubject


def _setting(prepared: Prepared, empty_folder: Path) -> str:
    """The torch and Python. It is a process of its own, so a broken torch is never the script's
    fault.
    """
    command: list[str | Path] = [prepared.python, "-c", _ABOUT]
    about = run_child(command, prepared.variables, folder=empty_folder, seconds=600)
    if about.status != 0:
        raise Unavailable(f"torch does not import: {about.last_line or about.ending}")
    return about.output.splitlines()[-1]


def _described(raised: Raised) -> str:
    where = f" in {raised.function}" if raised.function else ""
    return f"{raised.type}{where}: {raised.text}".removesuffix(": ")


def _signature(result: Result) -> str:
    """What happened, whatever was expected: a verdict would also change with the expectation."""
    if result.verdict in ("absent", "vanished"):
        return "behaves correctly"
    failure = stable_wording(_described(result.raised)) if result.raised else result.symptom
    prefix = "its fix: " if result.verdict == "fix-broken" else ""
    return prefix + (failure or "does not train")


def _text(result: Result) -> str:
    text = "behaves correctly" if result.verdict in ("absent", "vanished") else result.message
    return f"{text} (emulated)" if result.evidence == "emulated" else text
