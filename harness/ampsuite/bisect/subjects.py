"""What can be bisected, a case or a script, and what one try of it shows."""

import hashlib
import json
import re
import signal
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ampsuite.bisect.launch import compile_script
from ampsuite.compare.difference import broken_environment
from ampsuite.compare.wording import one_line, stable_wording
from ampsuite.envs import Prepared, Unavailable
from ampsuite.envs.children import Finished, run_child
from ampsuite.errors import UserError
from ampsuite.matrix.cells import Cell
from ampsuite.records import Result

SKIP_STATUS = 125  # as in git bisect
MAX_SCRIPT_BYTES = 10 * 2**20
_MEASUREMENTS = re.compile(r"(^|: )loss \S+ to \S+, \d+ of \d+ steps.*", re.DOTALL)
_ABOUT = (
    "import platform, torch; "
    "print(f'\\ntorch {torch.__version__}, Python {platform.python_version()}')"
)


@dataclass(frozen=True)
class Trial:
    """Both dictionaries go by result id. A script has the one key ""."""

    signatures: dict[str, str] = field(default_factory=dict)  # what is compared
    texts: dict[str, str] = field(default_factory=dict)  # what is shown
    skipped: str = ""  # the reason, where there are no signatures
    setting: str = ""  # the build of torch, the Python and the device


@dataclass(frozen=True)
class CaseSubject:
    name: str
    device: str | None
    seconds: float

    def observe(self, prepared: Prepared) -> Trial:
        cell = Cell(self.device, options=("--case", self.name, "--slow", "--no-throughput"))
        record = cell.run(prepared, self.seconds)[0]
        if broken := broken_environment(record):
            raise Unavailable(broken.message)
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
    path: Path
    contents: str  # a digest, so that an edited script starts afresh
    arguments: tuple[str, ...]
    seconds: float

    @classmethod
    def checked(cls, path: Path, arguments: tuple[str, ...], seconds: float) -> "ScriptSubject":
        if not path.is_file():
            raise UserError(f"{path}: no such file")
        try:
            if path.stat().st_size > MAX_SCRIPT_BYTES:
                raise UserError(f"{path}: over the {MAX_SCRIPT_BYTES >> 20} MB limit for a script")
            compile_script(path)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{path}: not a Python script ({one_line(str(error))})") from None
        contents = hashlib.sha256(path.read_bytes()).hexdigest()
        return cls(path.absolute(), contents, arguments, seconds)

    @property
    def name(self) -> str:
        return self.path.name

    def observe(self, prepared: Prepared) -> Trial:
        # Asked apart, so that a broken torch is never taken for a failure of the script.
        about = run_child([prepared.python, "-I", "-c", _ABOUT], prepared.variables, seconds=600)
        if about.status != 0:
            raise Unavailable(f"torch does not import: {about.last_words or about.ending}")
        setting = about.output.splitlines()[-1]
        with tempfile.TemporaryDirectory(prefix="ampsuite-") as folder:
            file = Path(folder, "failure.json")
            launch = (prepared.python, "-m", "ampsuite.bisect.launch", file, self.path)
            finished = run_child(
                [*launch, *self.arguments], prepared.variables, seconds=self.seconds
            )
            failure = json.loads(file.read_bytes()) if file.exists() else None
        if finished.status == SKIP_STATUS:
            return Trial(skipped=f"the script exited with {SKIP_STATUS}", setting=setting)
        if finished.status == -signal.SIGKILL:
            raise Unavailable("the script was killed, perhaps for lack of memory")
        text = _ending(finished, failure)
        signature = stable_wording(text) if failure else text
        return Trial({"": signature}, {"": text}, setting=setting)


def _ending(finished: Finished, failure: dict[str, str] | None) -> str:
    if failure is None:
        return "passes" if finished.status == 0 else finished.ending
    return f"{failure['type']} in {failure['function']}: {failure['text']}".removesuffix(": ")


def _signature(result: Result) -> str:
    """What happened, whatever was expected: a verdict would also change with the expectation."""
    if result.verdict in ("absent", "vanished"):
        return "behaves correctly"
    # A silent failure is its symptom, without the measurements that the message goes on to.
    return stable_wording(_MEASUREMENTS.sub("", result.message)) or "does not train"


def _text(result: Result) -> str:
    text = "behaves correctly" if result.verdict in ("absent", "vanished") else result.message
    return f"{text} (emulated)" if result.evidence == "emulated" else text
