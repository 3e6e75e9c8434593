"""A cell of the matrix is one `ampsuite run` in one environment."""

import dataclasses
import difflib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ampsuite.common.gpus import ANY_PROFILE
from ampsuite.common.paths import case_files, case_id, is_helper, python_files
from ampsuite.common.processes import Finished, run_child
from ampsuite.common.releases import CHANNELS
from ampsuite.common.settings import refuse_broken_links
from ampsuite.errors import REFUSAL_FILE, UserError
from ampsuite.matrix.envs.environments import Prepared
from ampsuite.matrix.envs.uv import Unavailable
from ampsuite.results.gate.outstanding import exit_status
from ampsuite.results.records.model import Environment, Gpu, Record, environment_error
from ampsuite.results.records.read import read_record

_REFUSAL = "refusal.txt"


@dataclass(frozen=True)
class Cell:
    device: str | None = None  # None: a GPU if there is one
    profiles: tuple[str, ...] = ()
    channel: str | None = None  # "latest", "nightly", or the name of a user's environment
    options: tuple[str, ...] = ()  # further words for `ampsuite run`
    card: str | None = None  # the settings' name for the type of GPU that Slurm is asked for

    @property
    def subject(self) -> str:
        return "the GPU profiles" if self.profiles else "the cases"

    def run(self, prepared: Prepared, seconds: float | None = None) -> list[Record]:
        with tempfile.TemporaryDirectory(prefix="ampsuite-") as name:
            out = Path(name)
            finished = execute(self.command(prepared, out), prepared.variables, out, seconds)
            return self.gather(prepared, out, failure_of(finished))

    def command(self, prepared: Prepared, out: Path) -> list[str]:
        arguments = ["run", "--no-report", *self.options]
        if self.profiles:
            arguments += ["--gpu", ",".join(self.profiles)]
        elif self.device:
            arguments += ["--device", self.device]
        if self.channel in CHANNELS:
            arguments += ["--channel", self.channel]
        return prepared.command(*arguments, f"--out={out}")

    def gather(self, prepared: Prepared, out: Path, failure: str) -> list[Record]:
        """What a run that has ended left in `out`. `failure` is how it ended, if not well.

        One that left no record raises `Unavailable`.
        """
        if (out / _REFUSAL).exists():
            # Every release would refuse alike, so this ends the command before another is built.
            raise UserError((out / _REFUSAL).read_text(encoding="utf-8").strip())
        records = self.written(prepared, out)
        if not records:
            raise Unavailable(failure or "the run wrote no record")
        return records + self._unreported(records, failure)

    def written(self, prepared: Prepared, out: Path) -> list[Record]:
        """The records in `out` so far, with what only the controller knows of their column."""
        records = []
        for record in map(read_record, sorted(out.glob("runs/*.json"))):
            seen = record.environment
            packages, runner = seen.packages | prepared.packages, self.card or seen.runner
            known = dataclasses.replace(
                seen, packages=packages, runner=runner, channel=self.channel
            )
            records.append(dataclasses.replace(record, environment=known))
        return records

    def _unreported(self, records: list[Record], failure: str) -> list[Record]:
        """Errors for what the records leave out, so that a silent column is never green."""
        first = records[0].environment
        if self.profiles:
            reported = {record.environment.device for record in records}
            errors = self.errors(first.torch, "the run wrote no record for this profile")
            return [error for error in errors if error.environment.device not in reported]
        if cut_short := [record.environment for record in records if record.partial]:
            return [environment_error(cut_short[0], failure)] if failure else []
        if failure and exit_status(records) == 0:  # as when a second GPU's run dies
            return [environment_error(dataclasses.replace(first, gpu=None), failure)]
        return []

    def errors(self, torch: str, message: str) -> list[Record]:
        """A record for each column that this cell would have filled."""
        device = "cuda" if self.device == "cuda" else "cpu"
        runner = self.card or os.environ.get("AMPSUITE_RUNNER") or None
        column = Environment(torch, device, channel=self.channel, runner=runner)
        columns = [
            dataclasses.replace(column, device=name, gpu=Gpu(ANY_PROFILE[name].name, emulated=True))
            for name in self.profiles
        ] or [column]
        return [environment_error(column, message) for column in columns]


def execute(
    command: Sequence[str], variables: Mapping[str, str], out: Path, seconds: float | None = None
) -> Finished:
    """Runs a cell's command on this machine."""
    variables = {**variables, REFUSAL_FILE: str(out / _REFUSAL)}
    # An empty folder, so that nothing in the user's own can stand in for torch or a conftest.
    with tempfile.TemporaryDirectory(prefix="ampsuite-") as folder:
        return run_child(command, variables, folder=Path(folder), seconds=seconds)


def failure_of(finished: Finished) -> str:
    if finished.status == 0:
        return ""
    return f"the run {finished.ending}: {finished.last_line}".removesuffix(": ")


def case_options(own: Sequence[Path]) -> tuple[str, ...]:
    """The words that add a team's folders of cases to a run."""
    return tuple(f"--cases={folder}" for folder in own)


def cases_at(path: Path) -> list[Path]:
    """The case files that a path on the command line stands for."""
    refuse_broken_links(path)
    if not path.exists():
        raise UserError(f"{path}: no such file or folder of cases")
    files = [file for file in python_files(path) if file.suffix == ".py" and not is_helper(file)]
    if not files:
        raise UserError(f"{path} holds no case: no Python file there declares a CASE")
    return files


def check_case(wanted: str, own: Sequence[Path]) -> None:
    """Catches a misspelt case before gigabytes are installed for it."""
    known = [case_id(file) for file in case_files(own)]
    case = wanted.partition("[")[0]
    if case not in known:
        guesses = " or ".join(difflib.get_close_matches(case, known, n=2))
        hint = f"did you mean {guesses}?" if guesses else "`ampsuite list` names them all"
        raise UserError(f"there is no case {case!r}; {hint}")


def check_device(device: str | None) -> None:
    if device not in (None, "auto", "cpu", "cuda"):
        raise UserError(f"unknown device {device!r}; choose auto, cpu or cuda")
