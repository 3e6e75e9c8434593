"""Remembers finished work until its command has ended, so that an interrupted one can resume."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ampsuite.common.files import write_atomically
from ampsuite.errors import UserError


class Journal:
    """A file for each entry, so that two commands at once lose none of each other's."""

    def __init__(self, folder: Path, *, fresh: bool = False) -> None:
        self._folder, self._fresh = folder, fresh
        self._touched: set[Path] = set()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot write into {folder.parent}: {error.strerror}") from None

    def recall(self, key: str) -> Any:
        """The entry, or None where there is none that can be read."""
        file = self._file(key)
        with contextlib.suppress(OSError, ValueError):
            if self._fresh:
                file.unlink()
            return json.loads(file.read_bytes())
        return None

    def remember(self, key: str, entry: object) -> None:
        write_atomically(self._file(key), json.dumps(entry))

    def forget(self, key: str) -> None:
        self._file(key).unlink(missing_ok=True)

    def finish(self) -> None:
        """The same command again is then a new measurement, and not a replay of this one."""
        for file in self._touched:
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _file(self, key: str) -> Path:
        file = self._folder / f"{key}.entry"
        self._touched.add(file)
        return file
