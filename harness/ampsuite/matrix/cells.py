"""A cell of the matrix is one `ampsuite run` in one environment."""

import dataclasses
import difflib
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ampsuite.envs.children import Finished, run_child
from ampsuite.envs.environments import Prepared
from ampsuite.envs.uv import Unavailable
from ampsuite.errors import UserError
from ampsuite.gpus import PROFILES
from ampsuite.locate import case_files, case_id
from ampsuite.matrix.summary import exit_status
from ampsuite.records import Environment, Gpu, Record, environment_error, read_record

# Every release would refuse these alike, so they end the command before another is installed.
_BAD_SELECTION = re.compile(
    r"^(?:ampsuite: |ERROR: )?((?:no case |No case was selected|Wrong expression).*)", re.MULTILINE
)


@dataclass(frozen=True)
class Cell:
    device: str | None = None  # None: a card if there is one
    profiles: tuple[str, ...] = ()
    channel: str | None = None
    options: tuple[str, ...] = ()  # further words for `ampsuite run`

    def run(self, prepared: Prepared, seconds: float | None = None) -> list[Record]:
        """The records that the run wrote. One that wrote none raises `Unavailable`."""
        arguments = ["run", "--no-report", *self.options]
        if self.profiles:
            arguments += ["--gpu", ",".join(self.profiles)]
        elif self.device:
            arguments += ["--device", self.device]
        if self.channel:
            arguments += ["--channel", self.channel]
        # An empty folder, so that nothing in the user's own can stand in for torch or a conftest.
        with tempfile.TemporaryDirectory(prefix="ampsuite-") as name:
            folder = Path(name)
            command = prepared.command(*arguments, f"--out={folder}")
            finished = run_child(command, prepared.variables, folder=folder, seconds=seconds)
            records = [read_record(file) for file in sorted(folder.glob("runs/*.json"))]
        if not records:
            if refusal := _BAD_SELECTION.search(finished.output + finished.errors):
                raise UserError(refusal[1])
            raise Unavailable(f"the run {finished.ending} with no record: {finished.last_words}")
        return records + self._unreported(records, finished)

    def _unreported(self, records: list[Record], finished: Finished) -> list[Record]:
        """Errors for what the records leave out, so that a silent column is never green."""
        first = records[0].environment
        if self.profiles:
            reported = {record.environment.device for record in records}
            errors = self.errors(first.torch, "the run wrote no record for this profile")
            return [error for error in errors if error.environment.device not in reported]
        if finished.status != 0 and exit_status(records) == 0:  # as when a second card's run dies
            message = f"the run {finished.ending}: {finished.last_words}"
            return [environment_error(dataclasses.replace(first, gpu=None), message)]
        return []

    def errors(self, torch: str, message: str) -> list[Record]:
        """A record for each column that this cell would have filled."""
        column = Environment(
            torch, "cuda" if self.device == "cuda" else "cpu", channel=self.channel
        )
        columns = [
            dataclasses.replace(column, device=name, gpu=Gpu(PROFILES[name].name, emulated=True))
            for name in self.profiles
        ] or [column]
        return [environment_error(column, message) for column in columns]


def check_case(wanted: str) -> None:
    """Catches a misspelt case before gigabytes are installed for it."""
    known = [case_id(file) for file in case_files()]
    case = wanted.partition("[")[0]
    if case not in known:
        guesses = " or ".join(difflib.get_close_matches(case, known, n=2))
        hint = f"did you mean {guesses}?" if guesses else "`ampsuite list` names them all"
        raise UserError(f"there is no case {case!r}; {hint}")


def check_device(device: str | None) -> None:
    if device not in (None, "auto", "cpu", "cuda"):
        raise UserError(f"unknown device {device!r}; choose auto, cpu or cuda")
