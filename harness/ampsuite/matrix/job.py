"""What a compute node does for one cell."""

import os
from dataclasses import dataclass
from pathlib import Path

from ampsuite.common.files import write_atomically
from ampsuite.matrix.cells import execute, failure_of
from ampsuite.matrix.run import Task

_FAILURE = "failure.txt"  # written last, and empty after a run that ended well


@dataclass(frozen=True)
class NodeWork:
    command: list[str]
    folder: Path
    # Only what differs from the controller's variables: the node's own name its GPUs.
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
