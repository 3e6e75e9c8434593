"""What ampsuite asks of Slurm. submitit sends the jobs, and `squeue` tells how they are.

submitit's own view of a job comes from `sacct`, which knows nothing without accounting.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ampsuite.common.processes import Finished, run_child
from ampsuite.common.settings import SbatchOptions
from ampsuite.errors import UserError
from ampsuite.matrix.envs.uv import Unavailable

_ANSWER_SECONDS = 120
_WHICH_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True)
class JobState:
    name: str  # as Slurm spells it, such as "PENDING"
    reason: str = ""


def require_slurm() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise UserError("--slurm needs submitit; `pip install submitit` adds it") from None
    for program in ("sbatch", "squeue", "scancel", "srun"):
        if not shutil.which(program):
            raise UserError(f"--slurm needs Slurm's `{program}` on the PATH; use a login node")


def asks_for_gpu(options: SbatchOptions) -> bool:
    return "gpu" in str(options.get("gres", "")) or any(key.startswith("gpus") for key in options)


def submit(work: Callable[[], None], name: str, options: SbatchOptions, folder: Path) -> str:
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


def job_states(name: str) -> dict[str, JobState]:
    """By id, this user's jobs of that name. Slurm forgets one some minutes after its end."""
    listing = _ask(
        "squeue", "--all", "--states=all", "--noheader", "--format=%A %T %r", *_mine(name)
    )
    if listing.status != 0:
        raise Unavailable(f"squeue {listing.ending}: {listing.last_line}")
    rows = (line.split(maxsplit=2) for line in listing.output.splitlines())
    return {row[0]: JobState(*row[1:]) for row in rows if len(row) > 1}


def cancel(name: str, *ids: str) -> Finished:
    """These jobs, or without ids all of that name."""
    return _ask("scancel", *_mine(name), *ids)


def _mine(name: str) -> list[str]:
    return [f"--user={os.getuid()}", f"--name={name}"]


def _ask(*command: str) -> Finished:
    # These hold a user's default filters, which would hide our jobs.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    return run_child(command, variables, seconds=_ANSWER_SECONDS)
