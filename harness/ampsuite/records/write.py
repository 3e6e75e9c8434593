"""Writes a record that is fit to publish."""

import dataclasses
import functools
import getpass
import json
import os
import re
import socket
import uuid
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from ampsuite import __version__
from ampsuite.errors import UserError
from ampsuite.files import strip_colour, write_atomically
from ampsuite.records.model import Record

_FOLDERS = re.compile(
    r"""(?:(?<![\w./:>)\]-])/|(?<=file:)/+|\b[A-Za-z]:\\)(?:[^\s/\\'":]+[/\\])+"""
)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]+@")
_FREE_TEXT = {"message", "text", "notes", "facts", "expected", "symptom", "selection", "problems"}
# Names that identify nobody, and that torch's own messages use as words.
_ALSO_PROSE = {"root", "runner", "user", "worker", "node", "cpu", "gpu", "cuda", "torch", "test"}


def write_record(record: Record, out: Path, replacing: Path | None = None) -> Path:
    """Writes into `out`/runs under a name that no other run takes, and returns the path."""
    data = _without_defaults(dataclasses.replace(record, ampsuite=__version__))
    data |= {"schema": record.schema, "throughput": data.get("throughput", [])}
    for entry in (*data["results"], *data.get("comparison", {}).get("ratios", [])):
        entry.setdefault("message", "")
    _anonymise(data)
    path = replacing or out / "runs" / _file_name(record)
    try:
        write_atomically(path, _one_entry_a_line(data))
    except OSError as error:
        raise UserError(f"cannot write a record into {path.parent}: {error.strerror}") from None
    return path


def anonymous(text: str) -> str:
    """The text without colour codes, folders, credentials, or this host's and this user's names."""
    return _without(text, socket.gethostname(), _user(), os.path.expanduser("~"))  # noqa: PTH111


@functools.lru_cache(maxsize=4096)  # a run writes its record again after each result
def _without(text: str, host: str, user: str, home: str) -> str:
    text = strip_colour(text)
    if len(home) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w-])", "/home", text)
    text = _FOLDERS.sub("", _CREDENTIALS.sub("", text))
    for name, mask in ((host, "<host>"), (host.partition(".")[0], "<host>"), (user, "<user>")):
        word = rf"(?<![\w-]){re.escape(name)}(?![\w-])"
        if name in _ALSO_PROSE:
            word = rf"{word}(?=@)|(?<=@){word}|(?<=(?:user|host)[ =]){word}"
        text = re.sub(word, mask, text) if name else text
    return text


def _user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        return ""


def _anonymise(data: Any, free: bool = False) -> Any:
    """Changes the free text in place. Ids and a case's source are left as they are."""
    if isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            if key not in ("cases", "curves"):
                data[key] = _anonymise(value, free or key in _FREE_TEXT)
    return anonymous(data) if free and isinstance(data, str) else data


def _file_name(record: Record) -> str:
    kind = "ab" if record.comparison else record.environment.device
    stamp = re.sub(r"\D", "", record.started)[:14]
    name = f"{stamp}-torch{record.environment.release}-{kind}"
    return f"{re.sub(r'[^A-Za-z0-9.-]', '_', name)[:80]}-{uuid.uuid4().hex[:8]}.json"


def _without_defaults(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_defaults(each) for each in value]
    if isinstance(value, dict):
        return {key: _without_defaults(each) for key, each in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    kind: Any = type(value)
    values = ((name, getattr(value, name), default) for name, default in _defaults(kind))
    return {name: _without_defaults(each) for name, each, default in values if each != default}


@functools.cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    return [
        (each.name, each.default if each.default_factory is MISSING else each.default_factory())
        for each in dataclasses.fields(kind)
    ]


def _one_entry_a_line(data: dict[str, Any]) -> str:
    """Compact JSON that still greps and diffs by result."""

    def compact(value: Any) -> str:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)

    def section(key: str, value: Any) -> str:
        if isinstance(value, list) and all(isinstance(each, dict) for each in value):
            return "[\n" + ",\n".join(map(compact, value)) + "\n]"
        if key in ("cases", "sweep"):
            entries = (f"{compact(name)}:{section(name, each)}" for name, each in value.items())
            return "{\n" + ",\n".join(entries) + "\n}"
        return compact(value)

    ordered = {"schema": data["schema"], **data}
    return "{" + ",\n".join(f'"{key}":{section(key, v)}' for key, v in ordered.items()) + "}\n"
