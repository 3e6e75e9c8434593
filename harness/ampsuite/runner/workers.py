"""xdist's workers: which GPU each gets, and how a crash is kept to the one case that caused it.

A case may segfault, hang or corrupt its CUDA context. xdist then replaces the worker, and files in
the run's scratch folder tell the controller and the replacement what happened.
"""

import contextlib
import faulthandler
import itertools
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest

from ampsuite.runner.machine import Placement
from ampsuite.runner.plan import load_plan

BROKEN_ENVIRONMENT = 2


@dataclass(frozen=True)
class WorkerCrashFiles:
    """What one worker leaves in the scratch folder, to be read if it dies."""

    folder: Path
    worker: str  # xdist's name for it

    @contextlib.contextmanager
    def importing(self, case: Path, seconds: float) -> Iterator[None]:
        """Notes which case is being imported. A hang ends the worker, and so counts as a crash."""
        self._importing.write_text(self._crash_marker(case).name)
        with Path(os.devnull).open("w") as nowhere:
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            try:
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()
                self._importing.unlink()

    def mark_crashed_import(self) -> bool:
        """Whether the worker died importing a case, which no other worker will now import."""
        if not self._importing.exists():
            return False
        (self.folder / self._importing.read_text()).touch()
        return True

    def crashes_on_import(self, case: Path) -> bool:
        return self._crash_marker(case).exists()

    def exit_with(self, result: str) -> NoReturn:
        """Saves a result and exits: only a new worker gets a new CUDA context."""
        self._result.write_text(result)
        os._exit(1)

    def exit_result(self) -> str | None:
        return self._result.read_text() if self._result.exists() else None

    def _crash_marker(self, case: Path) -> Path:
        return self.folder / f"crashed-{zlib.crc32(os.fsencode(case)):08x}"

    @property
    def _importing(self) -> Path:
        return self.folder / f"{self.worker}-importing"

    @property
    def _result(self) -> Path:
        return self.folder / f"{self.worker}-result"


class Workers:
    """The controller's hooks for the start and the end of each worker."""

    def __init__(self, placement: Placement, scratch: Path) -> None:
        self.placement, self.scratch = placement, scratch
        self.died_outside_a_case = False
        self._indexes: dict[str, int] = {}
        self._collected: list[Any] = []

    def settings(self, index: int) -> dict[str, Any]:
        variables = self.placement.variables(index)
        return {
            "device": self.placement.device,
            "scratch": str(self.scratch),
            "variables": variables,
        }

    def crash_files(self, node: Any) -> WorkerCrashFiles:
        return WorkerCrashFiles(self.scratch, node.workerinput["workerid"])

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A replacement takes the index, and with it the GPU, of the worker that died."""
        index = next(each for each in itertools.count() if each not in self._indexes.values())
        self._indexes[node.workerinput["workerid"]] = index
        node.workerinput["ampsuite"] = self.settings(index)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._indexes.pop(node.workerinput["workerid"], None)
        blamed = error and self.crash_files(node).mark_crashed_import()
        if error and not blamed and node not in self._collected and not load_plan(self.scratch):
            self.died_outside_a_case = True
            pytest.exit("a worker died while importing torch or the cases", BROKEN_ENVIRONMENT)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self._collected.append(node)
