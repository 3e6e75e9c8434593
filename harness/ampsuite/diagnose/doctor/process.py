"""The doctor inside a process that `ampsuite doctor` started, or one that it started in turn."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from ampsuite.compat.patching import erase_hidden_frames
from ampsuite.diagnose.doctor.findings import Diagnosis
from ampsuite.diagnose.doctor.observe.events import StepAttempt
from ampsuite.diagnose.doctor.observe.listener import Listener
from ampsuite.diagnose.doctor.session import Session
from ampsuite.errors import UserError

_SECONDS_BETWEEN_REPORTS = 2.0
_PROMPT_REPORTS = 64
_until_exit = contextlib.ExitStack()


def emulate_cuda(folder: Path) -> None:
    """Ends the process if it cannot, since the script would only fail for want of a GPU."""
    from ampsuite.compat.emulation import emulated_cuda

    try:
        _until_exit.enter_context(emulated_cuda())
    except UserError as error:
        (folder / "refused.txt").write_text(str(error), encoding="utf-8")
        os._exit(2)


class Reporter(Listener):
    """Keeps this process's report on disk, so that it survives a kill or a crash in C."""

    def __init__(self, folder: Path, max_steps: int | None) -> None:
        self._folder = folder
        self._path = self._folder / f"{uuid.uuid4().hex}.json"
        self._crash: BaseException | None = None
        self._written, self._writes, self._has_news, self._over = 0.0, 0, False, False
        self._session = session = Session(max_steps)
        session.start(midway=False)
        session.run.on_news = self._news
        session.run.tell.subscribe(self)
        atexit.register(self.finish)
        os.register_at_fork(after_in_child=self._forked)
        multiprocessing.util.register_after_fork(self, Reporter._finish_with_worker)
        self._print_exception, sys.excepthook = sys.excepthook, self._uncaught

    def _forked(self) -> None:
        """The child may be a rank, or only a loader's worker: it starts a report of its own."""
        self._path = self._folder / f"{uuid.uuid4().hex}.json"

    def _finish_with_worker(self) -> None:
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def _news(self) -> None:
        self._has_news = True
        if self._writes < _PROMPT_REPORTS:
            self._write(self._session.diagnosis())

    def on_step_ends(self, step: StepAttempt) -> None:
        is_due = time.monotonic() - self._written > _SECONDS_BETWEEN_REPORTS
        if is_due or (self._has_news and self._writes < _PROMPT_REPORTS):
            self._has_news = False
            self._write(self._session.diagnosis())

    def _uncaught(self, kind: Any, error: BaseException, traceback: Any) -> None:
        self._crash = error
        erase_hidden_frames(error)
        self._print_exception(kind, error, error.__traceback__)

    def finish(self) -> None:
        if self._over or self._session.is_idle_fork():
            return
        self._over = True
        self._write(self._session.stop(self._crash or getattr(sys, "last_value", None)))

    def _write(self, diagnosis: Diagnosis) -> None:
        self._written, self._writes = time.monotonic(), self._writes + 1
        report = {
            "diagnosis": diagnosis.to_json(),
            # A process cannot see its own exit status, and `sys.exit(1)` on a NaN loss matters.
            "if_it_failed": self._session.diagnosis_if_it_failed().to_json(),
            "log": self._session.log.to_json(),
        }
        try:
            draft = self._path.with_suffix(".draft")
            draft.write_text(json.dumps(report), encoding="utf-8")
            draft.replace(self._path)
        except OSError:  # the disk is full: that must not stop the training
            return
