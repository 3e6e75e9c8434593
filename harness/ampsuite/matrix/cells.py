"""The two kinds of work in a matrix, and which of them each release gets.

A `Cell` is one `ampsuite run` in one environment. A `Pair` times that environment against the
reference release. Each gives a command and gathers the records that it leaves, so that both are
run, sent to Slurm and resumed in the same way.
"""

import contextlib
import dataclasses
import difflib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ampsuite.common.gpus import ANY_PROFILE, parse_profiles
from ampsuite.common.paths import case_files, case_id, is_helper, python_files
from ampsuite.common.processes import Finished, run_child
from ampsuite.common.releases import CHANNELS
from ampsuite.common.settings import SbatchOptions, SlurmSettings, refuse_broken_links
from ampsuite.errors import REFUSAL_FILE, UserError
from ampsuite.matrix.envs.environments import OWN_VARIABLES, Environments, Prepared, Target
from ampsuite.matrix.envs.uv import Unavailable
from ampsuite.results.gate.decision import exit_status
from ampsuite.results.records.read import read_record
from ampsuite.results.records.schema import (
    Comparison,
    Environment,
    Gpu,
    Ratio,
    Record,
    environment_error,
    now,
)

_REFUSAL = "refusal.txt"


@dataclass(frozen=True)
class Cell:
    """One `ampsuite run`: on real hardware, or for a set of emulated profiles."""

    device: str | None = None  # None: a GPU if there is one
    profiles: tuple[str, ...] = ()
    channel: str | None = None  # "latest", "nightly", or the name of a user's environment
    options: tuple[str, ...] = ()  # further arguments for `ampsuite run`
    gpu_type: str | None = None  # the settings' name for the type of GPU that Slurm is asked for

    @property
    def subject(self) -> str:
        return "the GPU profiles" if self.profiles else "the cases"

    def run(self, prepared: Prepared, seconds: float | None = None) -> list[Record]:
        """Runs it on this machine, and returns its records."""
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
        """The records that a finished run left in `out`, with an error for whatever is missing.

        `failure` is how the process ended, if not well. A run that left no record raises
        `Unavailable`.
        """
        if (out / _REFUSAL).exists():
            # Every release would refuse alike, so this ends the command before another is built.
            raise UserError((out / _REFUSAL).read_text(encoding="utf-8").strip())
        records = self.written(prepared, out)
        if not records:
            raise Unavailable(failure or "the run wrote no record")
        return records + self._unreported(records, failure)

    def written(self, prepared: Prepared, out: Path) -> list[Record]:
        """The records in `out` so far, labelled with what only the controller knows."""
        records = []
        for record in map(read_record, sorted(out.glob("runs/*.json"))):
            seen = record.environment
            packages, runner = seen.packages | prepared.packages, self.gpu_type or seen.runner
            known = dataclasses.replace(
                seen, packages=packages, runner=runner, channel=self.channel
            )
            records.append(dataclasses.replace(record, environment=known))
        return records

    def _unreported(self, records: list[Record], failure: str) -> list[Record]:
        """Errors for what the records leave out, so that what did not report never passes."""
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
        """An error record for each environment that this cell would have reported on."""
        device = "cuda" if self.device == "cuda" else "cpu"
        runner = self.gpu_type or os.environ.get("AMPSUITE_RUNNER") or None
        real = Environment(torch, device, channel=self.channel, runner=runner)
        profiles = [
            dataclasses.replace(real, device=name, gpu=Gpu(ANY_PROFILE[name].name, emulated=True))
            for name in self.profiles
        ]
        return [environment_error(each, message) for each in profiles or [real]]


def execute(
    command: Sequence[str], variables: Mapping[str, str], out: Path, seconds: float | None = None
) -> Finished:
    """Runs a cell's command on this machine."""
    variables = {**variables, REFUSAL_FILE: str(out / _REFUSAL)}
    # An empty folder, so that nothing in the user's own can stand in for torch or a conftest.
    with tempfile.TemporaryDirectory(prefix="ampsuite-") as folder:
        return run_child(command, variables, folder=Path(folder), seconds=seconds)


def failure_of(finished: Finished) -> str:
    """How a run ended, or "" if it ended well."""
    if finished.status == 0:
        return ""
    return f"the run {finished.ending}: {finished.last_line}".removesuffix(": ")


def case_options(own: Sequence[Path]) -> tuple[str, ...]:
    """The arguments that add a team's folders of cases to a run."""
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


def plan_cells(
    cell: Cell, narrowing: Sequence[str], gpus: str | None, cluster: SlurmSettings, on_slurm: bool
) -> list[Cell]:
    """The cells of each release: one for each type of GPU on Slurm, or one here, and the profiles.

    `gpus` is a comma-separated list. One that Slurm is not asked for is emulated. `narrowing` holds
    the arguments that select cases.
    """
    names = [name.strip().lower() for name in (gpus or "").split(",") if name.strip()]
    every = gpus is None or names == ["all"]
    real = [name for name in cluster.cards if on_slurm and (every or name in names)]
    whole = dataclasses.replace(cell, options=(*cell.options, *narrowing))
    cells = [_on_gpu(whole, name, cluster) for name in real]
    if not real:
        cells = [_on_gpu(whole, None, cluster) if on_slurm else whole]
    # A GPU of the cluster's that has no profile can only be run there.
    not_emulated = {*real, *(cluster.cards.keys() - ANY_PROFILE.keys())}
    emulated = [name for name in names if name not in not_emulated]
    if emulated or (gpus is not None and not names):
        # Not narrowed: the profiles run a few cases of their own, which a selection would miss.
        profiles = tuple(parse_profiles(",".join(emulated)))
        cells.append(Cell(profiles=profiles, options=cell.options))
    return cells


def channel_names(
    environments: Environments, targets: Sequence[Target]
) -> dict[Target, str | None]:
    """The name that each target's records go by, where its torch version is not enough.

    That is so for `latest` and `nightly`, and for an interpreter with the same torch as another.
    """
    for path in (target for target in targets if isinstance(target, Path)):
        with contextlib.suppress(Unavailable):  # reported when its turn comes
            environments.identity(path)
    releases = {target: environments.version(target).partition("+")[0] for target in targets}
    counts = Counter(releases.values())
    paths = [each for each in targets if isinstance(each, Path) and counts[releases[each]] > 1]
    found = {target: str(target) if target in CHANNELS else None for target in targets}
    return found | dict(zip(paths, _short_names(paths), strict=True))


def _short_names(interpreters: Sequence[Path]) -> list[str]:
    """Records are published, so a name holds as little of the path as will tell it apart."""
    paths = [path.expanduser().absolute() for path in interpreters]
    folders = [path.parents[1] if path.parent.name == "bin" else path for path in paths]
    for depth in (1, 2):
        names = ["/".join(folder.parts[-depth:]) for folder in folders]
        if len(set(names) - set(CHANNELS)) == len(names):
            return names
    return [f"{folder.name}-{number}" for number, folder in enumerate(folders, 1)]


def _on_gpu(cell: Cell, gpu_type: str | None, cluster: SlurmSettings) -> Cell:
    """A job that asks for a GPU must not fall back to the CPU, unless `--device` says so."""
    options = {**cluster.options, **cluster.cards.get(gpu_type or "", {})}
    device = cell.device or ("cuda" if asks_for_gpu(options) else None)
    return dataclasses.replace(cell, device=device, gpu_type=gpu_type)


@dataclass(frozen=True)
class Pairing:
    """What the command line says about paired timing."""

    cases: Sequence[Path] = ()  # a team's folders of cases, and single files
    reference: Target | None = None  # None: the newest target that was timed on that hardware


@dataclass(frozen=True)
class Reference:
    """The environment that the others are timed against, on one kind of hardware."""

    target: Target
    environment: Environment  # as far as it is known before the pair runs
    workloads: frozenset[str] | None = None  # those that its own run timed; None if it had none


@dataclass(frozen=True)
class Pair:
    """The paired timing of one environment against the reference.

    Separate runs on a shared machine cannot be compared, so each environment is timed again, taking
    turns with the reference. Any two then compare through their ratios to it.
    """

    cell: Cell  # whose run it follows
    run: Record  # says what the selection held, and what this torch can time
    reference: Reference
    cases: Sequence[Path]
    base: Prepared | None = None  # the reference's environment, once that is open

    @property
    def gpu_type(self) -> str | None:
        return self.cell.gpu_type

    @property
    def subject(self) -> str:
        own = self.cell.channel or self.run.environment.release
        return f"the paired timing of {own} against {self.reference.target}"

    @property
    def workloads(self) -> list[str]:
        return timed_in(self.run)

    def command(self, prepared: Prepared, out: Path) -> list[str]:
        assert self.base is not None
        gpu = self.run.environment.gpu
        request = {
            "python": str(self.base.python),
            "variables": {name: self.base.variables.get(name) for name in OWN_VARIABLES},
            "gpu": gpu.name if gpu else None,
            "workloads": [name for name in self.workloads if self._is_shared(name)],
            "cases": list(map(str, self.cases)),
            "out": str(out),
        }
        return [str(prepared.python), "-m", "ampsuite.matrix.ab.compare", json.dumps(request)]

    def gather(self, prepared: Prepared, out: Path, failure: str) -> list[Record]:
        records = self.written(prepared, out)
        if failure or not records:
            return self.errors(self.run.environment.torch, failure or "the timing wrote no record")
        return records

    def written(self, prepared: Prepared, out: Path) -> list[Record]:
        return [self._labelled(read_record(file)) for file in out.glob("runs/*.json")]

    def errors(self, torch: str, message: str) -> list[Record]:
        ratios = [Ratio(name, "error", message=message) for name in self.workloads]
        comparison = Comparison(self.reference.environment, ratios)
        return [Record(self.run.environment, [], started=now(), comparison=comparison)]

    def _is_shared(self, workload: str) -> bool:
        return self.reference.workloads is None or workload in self.reference.workloads

    def _labelled(self, record: Record) -> Record:
        """Labels both sides as their runs are, so that the history can match them up."""
        assert record.comparison is not None and self.base is not None
        own = self.run.environment
        base = dataclasses.replace(
            record.comparison.base,
            channel=self.reference.environment.channel,
            runner=own.runner,
            packages=self.base.packages,
        )
        new = dataclasses.replace(
            record.environment, channel=own.channel, runner=own.runner, packages=own.packages
        )
        ratios = record.comparison.ratios + [
            Ratio(name, "inconclusive", message="the reference's own run did not time it")
            for name in self.workloads
            if not self._is_shared(name)
        ]
        comparison = dataclasses.replace(record.comparison, base=base, ratios=ratios)
        return dataclasses.replace(
            record, environment=new, comparison=comparison, selection=self.run.selection
        )


def timed_in(run: Record) -> list[str]:
    """Each workload and precision that has a figure, by the name that its ratio gets."""
    return [f"{each.workload or each.case} {each.precision}" for each in run.throughput]


def asks_for_gpu(options: SbatchOptions) -> bool:
    return "gpu" in str(options.get("gres", "")) or any(key.startswith("gpus") for key in options)
