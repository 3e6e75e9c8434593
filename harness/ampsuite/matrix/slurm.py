"""Runs the tasks of a matrix as Slurm jobs.

Every environment is built first, since a node may have no network. submitit sends the jobs, and
`squeue` is polled for their states: submitit's own view comes from `sacct`, which knows nothing on
a cluster without accounting. A job's records come back through the shared file system.
"""

import contextlib
import dataclasses
import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ampsuite.common.files import write_atomically
from ampsuite.common.processes import Finished, end_of, run_child
from ampsuite.common.settings import SbatchOptions, SlurmSettings
from ampsuite.errors import UserError
from ampsuite.matrix.cells import Pair, execute, failure_of
from ampsuite.matrix.envs.uv import Unavailable
from ampsuite.matrix.run import Matrix, Task
from ampsuite.matrix.summary import tally
from ampsuite.results.gate.decision import exit_status

_ANSWER_SECONDS = 120
_WHICH_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

_FAILURE = "failure.txt"  # written last, and empty after a run that ended well


@dataclass(frozen=True)
class JobState:
    name: str  # as Slurm spells it, such as "PENDING"
    reason: str = ""


_FORGOTTEN = JobState("FORGOTTEN")  # by Slurm, which no longer lists the job
_WORTH_A_RETRY = {
    "PREEMPTED": "was pre-empted",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "got a node that did not boot",
    _FORGOTTEN.name: "left the queue with no result",
}
_ENDINGS = {
    **_WORTH_A_RETRY,
    "TIMEOUT": "ran past its time limit",
    "DEADLINE": "missed its deadline",
    "OUT_OF_MEMORY": "ran out of memory",
    "CANCELLED": "was cancelled",
    "FAILED": "failed",
    "COMPLETED": "ended with no result",
}
_FILE_DELAY_SECONDS = 60  # a shared file system may show a node's files this late
_OUTAGE_SECONDS = 600
_LONGEST_PAUSE_SECONDS = 30


def require_slurm() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise UserError("--slurm needs submitit; `pip install submitit` adds it") from None
    for program in ("sbatch", "squeue", "scancel", "srun"):
        if not shutil.which(program):
            raise UserError(f"--slurm needs Slurm's `{program}` on the PATH; use a login node")


def with_sbatch_flags(cluster: SlurmSettings, flags: Sequence[str]) -> SlurmSettings:
    """Each flag is NAME=VALUE or NAME, and wins over the settings for every job."""
    given: dict[str, str | int] = {}
    for flag in flags:
        name, equals, value = flag.removeprefix("--").partition("=")
        if not name or not flag.isprintable():
            raise UserError(f"--sbatch takes NAME=VALUE, such as partition=gpu, not {flag!r}")
        given[name.replace("_", "-")] = value if equals else True
    cards: dict[str, SbatchOptions] = {
        name: {**options, **given} for name, options in cluster.cards.items()
    }
    return dataclasses.replace(cluster, options={**cluster.options, **given}, cards=cards)


@dataclass(frozen=True)
class NodeWork:
    """What a compute node does for one task. submitit pickles it, and calls it there."""

    command: list[str]
    folder: Path
    # Only what differs from the controller's variables: the node sets its own, such as its GPUs.
    changed: dict[str, str]
    removed: set[str]

    @classmethod
    def of(cls, task: Task, folder: Path) -> "NodeWork":
        variables = task.prepared.variables
        changed = dict(variables.items() - os.environ.items())
        removed = os.environ.keys() - variables.keys()
        return cls(task.cell.command(task.prepared, folder), folder, changed, removed)

    def __call__(self) -> None:
        variables = {name: text for name, text in os.environ.items() if name not in self.removed}
        try:
            failure = failure_of(execute(self.command, variables | self.changed, self.folder))
        except OSError as error:
            failure = f"the node cannot use {error.filename}: {error.strerror}"
        write_atomically(self.folder / _FAILURE, failure)


def reported_failure(folder: Path) -> str | None:
    """How the run ended badly, "" if it ended well, and None if the job has not said."""
    file = folder / _FAILURE
    return file.read_text(encoding="utf-8") if file.exists() else None


@dataclass
class _Job:
    task: Task
    id: str
    folder: Path
    attempt: int
    waiting_since: float  # for a start; or, once it has ended, for its files
    state: str = "PENDING"


class Cluster:
    """Sends a job for each task, follows them to their end, and retries those that were unlucky."""

    def __init__(self, matrix: Matrix, settings: SlurmSettings) -> None:
        self._matrix, self._settings = matrix, settings
        self._root = matrix.out.absolute() / ".slurm" / matrix.name
        self._jobs: dict[str, _Job] = {}  # by the task's key
        self._earlier_logs = set(self._root.glob("*"))

    def run(self) -> None:
        tasks = list(self._matrix.tasks())  # builds them all here: a node may have no network
        try:
            self._run_jobs(tasks)
            # Only now is it known what each release can time, and so which is the reference.
            self._run_jobs(list(self._matrix.pairs()))
            for folder in self._earlier_logs:
                shutil.rmtree(folder, ignore_errors=True)
        except KeyboardInterrupt:
            self._keep_what_is_there()
            raise
        finally:
            self._cancel_all()

    def _run_jobs(self, tasks: list[Task]) -> None:
        for task in [task for task in tasks if not self._adopt(task)]:
            self._submit(task, attempt=1)
        self._wait()

    def _adopt(self, task: Task) -> bool:
        """Takes over the task's job, if a controller that was killed left one running."""
        if entry := self._matrix.journal.recall(_journal_key(task)):
            job_id, folder, attempt = entry
            self._jobs[task.key] = _Job(task, job_id, self._root / folder, attempt, time.time())
            self._earlier_logs.discard(self._root / folder)
            self._say(task, f"job {job_id} was sent before the interruption")
        return bool(entry)

    def _submit(self, task: Task, attempt: int) -> None:
        folder = self._root / uuid.uuid4().hex[:12]
        of_gpu = self._settings.cards.get(task.cell.gpu_type or "", {})
        options = {"time": self._settings.minutes, **self._settings.options, **of_gpu}
        try:
            job_id = _sbatch(NodeWork.of(task, folder), self._matrix.name, options, folder)
        except Unavailable as error:
            self._complete(task, folder, str(error))
            return
        self._jobs[task.key] = _Job(task, job_id, folder, attempt, time.time())
        self._matrix.journal.remember(_journal_key(task), [job_id, folder.name, attempt])
        self._say(task, f"sent as job {job_id}")

    def _wait(self) -> None:
        """Polls, ever less often, until no job is left."""
        started = answered = time.monotonic()
        while self._jobs:
            time.sleep(min(0.5 + (time.monotonic() - started) / 30, _LONGEST_PAUSE_SECONDS))
            try:
                states = _job_states(self._matrix.name)
            except Unavailable as error:
                if time.monotonic() - answered > _OUTAGE_SECONDS:
                    raise UserError(f"Slurm has stopped answering: {error}") from None
                continue
            answered = time.monotonic()
            for job in list(self._jobs.values()):
                self._follow(job, states.get(job.id, _FORGOTTEN))

    def _follow(self, job: _Job, state: JobState) -> None:
        """Acts on a job's state: completes it, sends it again, or goes on waiting."""
        if state.name != job.state:
            job.state, job.waiting_since = state.name, time.time()
            if state.name == "RUNNING":
                self._say(job.task, f"job {job.id} is running")
        waited = time.time() - job.waiting_since
        if state.name == "PENDING" and waited > self._settings.queue_minutes * 60:
            _scancel(self._matrix.name, job.id)
            limit = f"{self._settings.queue_minutes:g} minutes"
            failure = f"Slurm job {job.id} did not start in {limit} ({state.reason})"
            self._complete(job.task, job.folder, failure)
        elif state.name in ("COMPLETED", _FORGOTTEN.name):
            if (reported := reported_failure(job.folder)) is not None:
                self._complete(job.task, job.folder, reported)
            elif waited > _FILE_DELAY_SECONDS:
                self._retry_or_fail(job)
        elif state.name in _ENDINGS:
            self._retry_or_fail(job)

    def _retry_or_fail(self, job: _Job) -> None:
        failure = f"Slurm job {job.id} {_ENDINGS[job.state]}"
        if job.state in _WORTH_A_RETRY and job.attempt <= self._settings.retries:
            self._say(job.task, f"{failure}; trying again")
            self._submit(job.task, job.attempt + 1)
            shutil.rmtree(job.folder, ignore_errors=True)
        else:
            cause = f": {_last_log_line(job.folder)}" if job.state == "FAILED" else ""
            self._complete(job.task, job.folder, failure + cause)

    def _complete(self, task: Task, folder: Path, failure: str) -> None:
        self._jobs.pop(task.key, None)
        self._matrix.journal.forget(_journal_key(task))
        records = self._matrix.complete(task, folder, failure)
        self._say(task, tally(records))
        if exit_status(records) == 2:
            self._matrix.say(f"  its script and log are in {folder}")
        else:
            shutil.rmtree(folder, ignore_errors=True)

    def _keep_what_is_there(self) -> None:
        """After an interruption, saves the records that the jobs have written so far."""
        for job in list(self._jobs.values()):
            if (reported := reported_failure(job.folder)) is not None:
                self._complete(job.task, job.folder, reported)
            else:
                self._matrix.rescue(job.task, job.folder)

    def _cancel_all(self) -> None:
        # By name, which also reaches a job whose id the interruption kept us from learning.
        name = self._matrix.name
        if _scancel(name).status != 0:
            self._matrix.say(f"Jobs may be left; `scancel --name={name}` cancels them.")
            return
        for job in self._jobs.values():
            self._matrix.journal.forget(_journal_key(job.task))
            self._say(job.task, f"job {job.id} is cancelled")
        with contextlib.suppress(OSError):  # the logs of failed jobs stay
            self._root.rmdir()
            self._root.parent.rmdir()

    def _say(self, task: Task, text: str) -> None:
        where = f" on {task.cell.gpu_type or 'Slurm'}"
        if isinstance(task.cell, Pair):
            where += f", against {task.cell.reference.target}"
        elif task.cell.profiles:
            where = ", GPU profiles"
        self._matrix.say(f"{task.target}{where}: {text}")


def _journal_key(task: Task) -> str:
    return f"job-{task.key}"


def _last_log_line(folder: Path) -> str:
    for log in folder.glob("*_log.out"):
        with log.open("rb") as file:
            return Finished(None, end_of(file), "").last_line
    return "it wrote no log; is --out on a file system that the nodes share?"


def _sbatch(work: Callable[[], None], name: str, options: SbatchOptions, folder: Path) -> str:
    """Sends a job, whose files and log go into `folder`, and returns its id."""
    import submitit
    from submitit.core.utils import FailedJobError

    given = {key: value for key, value in options.items() if value is not False}
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(
        job_name=name,
        wckey=None,
        stderr_to_stdout=True,
        # As a step of its own, the job would get submitit's signal to requeue itself.
        use_srun=False,
        # A retry is a new job, with a folder of its own.
        additional_parameters={**given, "no-requeue": True},
    )
    cluster = {key: os.environ[key] for key in _WHICH_CLUSTER if key in os.environ}
    try:
        with submitit.helpers.clean_env():  # this command may itself run inside a job
            os.environ.update(cluster)  # which that removes too
            return str(executor.submit(work).job_id)
    except FailedJobError as error:
        raise Unavailable(f"Slurm refused the job: {' '.join(str(error).split())}") from None


def _job_states(name: str) -> dict[str, JobState]:
    """By id, this user's jobs of that name. Slurm forgets one some minutes after its end."""
    listing = _run_slurm(
        "squeue", "--all", "--states=all", "--noheader", "--format=%A %T %r", *_our_jobs(name)
    )
    if listing.status != 0:
        raise Unavailable(f"squeue {listing.ending}: {listing.last_line}")
    rows = (line.split(maxsplit=2) for line in listing.output.splitlines())
    return {row[0]: JobState(*row[1:]) for row in rows if len(row) > 1}


def _scancel(name: str, *ids: str) -> Finished:
    """These jobs, or without ids all of that name."""
    return _run_slurm("scancel", *_our_jobs(name), *ids)


def _our_jobs(name: str) -> list[str]:
    return [f"--user={os.getuid()}", f"--name={name}"]


def _run_slurm(*command: str) -> Finished:
    # These hold a user's default filters, which would hide our jobs.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    return run_child(command, variables, seconds=_ANSWER_SECONDS)
