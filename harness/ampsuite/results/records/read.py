"""Finds, validates and upgrades records. A file that is not one gives an error that says why."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ampsuite.errors import UserError
from ampsuite.results.records.decode import ShapeError, decode
from ampsuite.results.records.schema import SCHEMA, Record
from ampsuite.results.records.upgrade import upgrade, with_runner_label

MAX_BYTES = 32 * 2**20


def find_records(path: Path) -> list[Path]:
    """The file itself, or every JSON file below a folder, except hidden ones.

    Links are followed. A dangling link or an unreadable folder might hide a failing run, so it is
    listed too, and reading it then fails.
    """
    if not os.path.lexists(path):
        raise UserError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    found = sorted(_below(path, frozenset()))
    if not found:
        raise UserError(f"{path}: this folder holds no records")
    return found


def _below(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in above:  # a link to a folder that holds it
        return
    try:
        for path in (path for path in folder.iterdir() if not path.name.startswith(".")):
            if path.is_dir():
                yield from _below(path, above | {folder.resolve()})
            elif not path.exists() or (path.suffix.lower() == ".json" and path.is_file()):
                yield path
    except OSError:
        yield folder


def read_record(path: Path) -> Record:
    return _build(path, read_json(path))


def read_records(paths: Iterable[Path], complain: Callable[[str], None]) -> Iterator[Record]:
    """Each distinct record once, one at a time. What cannot be read goes to `complain`."""
    seen: set[bytes] = set()
    for path in paths:
        for _, record, digest in open_records(path, complain):
            if digest not in seen:
                seen.add(digest)
                yield record


def open_records(
    path: Path, complain: Callable[[str], None]
) -> Iterator[tuple[Path, Record, bytes]]:
    """Each file, its record, and a digest that does not depend on encoding or key order."""
    try:
        files = find_records(path)
    except UserError as error:
        complain(str(error))
        return
    for file in files:
        try:
            data = read_json(file)
            folders = file.relative_to(path.parent).parts[:-1]
            yield file, with_runner_label(_build(file, data), folders), _digest(data)
        except UserError as error:
            complain(str(error))


def _digest(data: dict[str, Any]) -> bytes:
    """Leaves out curves and cases: they are large, and two runs never differ in them alone."""
    results = [result | {"curves": None} for result in data["results"]]
    compared = data | {"results": results, "cases": None}
    return hashlib.sha256(json.dumps(compared, sort_keys=True).encode()).digest()


def read_json(path: Path) -> Any:
    """Parses UTF-8 or UTF-16, with or without a BOM. Any failure is a `UserError`."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        dangles = isinstance(error, FileNotFoundError) and path.is_symlink()
        cause = "this link leads nowhere" if dangles else error.strerror
        raise UserError(f"{path}: {cause}") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path}: larger than the {MAX_BYTES // 2**20} MB limit")
    if not raw.strip():
        raise UserError(f"{path}: the file is empty")
    try:
        return json.loads(raw)
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 or UTF-16 text") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: truncated or damaged, or not JSON ({error})") from None


def _build(path: Path, data: Any) -> Record:
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) is not int or schema < 1:
        raise UserError(f"{path}: not an ampsuite record (it has no schema number)")
    if schema > SCHEMA:
        raise UserError(
            f"{path}: schema {schema} is newer than this ampsuite reads ({SCHEMA}); upgrade it"
        )
    try:
        return upgrade(decode(Record, data))
    except ShapeError as error:
        raise UserError(f"{path}: not a valid ampsuite record ({error})") from None
