"""What a worker leaves in the run's scratch folder, so that its death costs one case alone."""

import contextlib
import faulthandler
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn


@dataclass(frozen=True)
class LastWords:
    folder: Path
    worker: str  # xdist's name for it

    @contextlib.contextmanager
    def importing(self, case: Path, seconds: float) -> Iterator[None]:
        """A hang ends the worker too, and is then told apart as a crash is."""
        self._importing.write_text(self._deadly(case).name)
        with Path(os.devnull).open("w") as nowhere:
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            try:
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()
                self._importing.unlink()

    def blame_its_import(self) -> bool:
        """Whether the worker died importing a case, which no other worker will now import."""
        if not self._importing.exists():
            return False
        (self.folder / self._importing.read_text()).touch()
        return True

    def is_deadly(self, case: Path) -> bool:
        return self._deadly(case).exists()

    def retire(self, result: str) -> NoReturn:
        """Only a new process gets a new CUDA context, and xdist replaces only a dead worker."""
        self._result.write_text(result)
        os._exit(1)

    def retired_with(self) -> str | None:
        return self._result.read_text() if self._result.exists() else None

    def _deadly(self, case: Path) -> Path:
        return self.folder / f"deadly-{zlib.crc32(os.fsencode(case)):08x}"

    @property
    def _importing(self) -> Path:
        return self.folder / f"{self.worker}-importing"

    @property
    def _result(self) -> Path:
        return self.folder / f"{self.worker}-result"
