"""Writes a record that is fit to publish.

Every record passes through here, and loses credentials, names of this machine and a team's source.
"""

import contextlib
import dataclasses
import functools
import getpass
import json
import linecache
import os
import re
import socket
import uuid
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from ampsuite import __version__
from ampsuite.common.files import strip_colour, write_atomically
from ampsuite.common.paths import is_built_in, own_folders
from ampsuite.common.settings import load_settings, project_folder
from ampsuite.errors import UserError
from ampsuite.results.records.credentials import (
    MASK,
    is_secret,
    secrets_in_code,
    secrets_in_environment,
    without_credentials,
)
from ampsuite.results.records.schema import (
    CaseText,
    Record,
    Result,
    ScriptPair,
    pack_scripts,
    scripts_of,
)

_FOLDERS = re.compile(
    r"""(?:(?<![\w./:>)\]-])/|(?<=file:)/+|\b[A-Za-z]:\\)(?:[^\s/\\'":]+[/\\])+"""
)
_FRAME = re.compile(r'File "(?P<file>[^"\0]{1,500}\.py)", line (?P<line>\d{1,9})(, in \S+)?')
_QUOTED_LINES = 3  # on each side of the one that failed
_START_OF_A_LINE = 12  # characters
_FREE_TEXT = {"message", "text", "notes", "facts", "expected", "symptom", "selection", "problems"}
_CODE = {"script", "broken", "fixed", "scripts"}  # ampsuite's own, or left by `publishable_case`
_SHORTEST_SECRET_IN_A_NAME = 12  # a password such as "scaler" must not change an id
# Names that identify nobody, and that torch's own messages use as words.
_ALSO_PROSE = {"root", "runner", "user", "worker", "node", "cpu", "gpu", "cuda", "torch", "test"}


def write_record(record: Record, out: Path, replacing: Path | None = None) -> Path:
    """Writes into `out`/runs under a name that no other run takes, and returns the path."""
    cases = {name: publishable_case(text) for name, text in record.cases.items()}
    data = _without_defaults(dataclasses.replace(record, ampsuite=__version__, cases=cases))
    data |= {"schema": record.schema, "throughput": data.get("throughput", [])}
    for entry in (*data["results"], *data.get("comparison", {}).get("ratios", [])):
        entry.setdefault("message", "")
    built_in = {name: data["cases"][name] for name, text in cases.items() if not text.folder}
    data = _Anonymiser.here().entries(data)
    data.get("cases", {}).update(built_in)
    path = replacing or out / "runs" / _file_name(record)
    try:
        write_atomically(path, _one_entry_a_line(data))
    except OSError as error:
        raise UserError(f"cannot write a record into {path.parent}: {error.strerror}") from None
    return path


def redact(text: str) -> str:
    """The text without colour codes, folders, credentials, or this host's and this user's names."""
    return _Anonymiser.here().text(text)


def publishable_result(result: Result, case_file: Path) -> Result:
    """For pytest's own reports, which are made before any record. Folders stay, for debugging.

    Only here is a case's file known if it was named by its path.
    """
    secrets = _Anonymiser.here().secrets | _secrets_in(case_file)

    def clean(text: str) -> str:
        return without_credentials(_without_quoted_source(text), secrets)

    return dataclasses.replace(
        result,
        message=clean(result.message),
        notes={name: clean(text) for name, text in result.notes.items()},
        raised=result.raised and dataclasses.replace(result.raised, text=clean(result.raised.text)),
    )


def publishes_source() -> bool:
    with contextlib.suppress(UserError):  # settings that cannot be read ask for nothing
        return load_settings(project_folder()).publish_source
    return False


def publishable_case(case: CaseText) -> CaseText:
    """A team's case loses its code, unless the settings ask for it: then only its credentials."""
    if not case.folder:
        return case
    wanted, anonymiser = publishes_source(), _Anonymiser.here()

    def code(source: str) -> str:
        return anonymiser.text(source, is_code=True) if wanted else ""

    scenarios = {
        name: dataclasses.replace(
            each,
            doc=anonymiser.text(each.doc),
            fix=anonymiser.text(each.fix),
            broken=each.broken and code(each.broken),
            fixed=code(each.fixed),
        )
        for name, each in case.scenarios.items()
    }
    scripts = {
        anonymiser.name(result_id): ScriptPair(pair.broken and code(pair.broken), code(pair.fixed))
        for result_id, pair in scripts_of(case).items()
    }
    return dataclasses.replace(
        case,
        title=anonymiser.text(case.title),
        doc=anonymiser.text(case.doc),
        sources=[anonymiser.text(each) for each in case.sources],
        scenarios=scenarios,
        scripts=pack_scripts(scripts) if wanted and scripts else "",
    )


@dataclasses.dataclass(frozen=True)
class _Anonymiser:
    host: str
    user: str
    home: str
    secrets: frozenset[str]

    @staticmethod
    def here() -> "_Anonymiser":
        secrets = secrets_in_environment().union(*map(_secrets_in, own_folders()))
        home = os.path.expanduser("~")  # noqa: PTH111
        return _Anonymiser(socket.gethostname(), _user(), home, secrets)

    @functools.lru_cache(maxsize=8192)  # noqa: B019 - a run writes its record after each result
    def text(self, text: str, is_code: bool = False) -> str:
        text = without_credentials(
            _without_quoted_source(strip_colour(text)), self.secrets, is_code=is_code
        )
        if len(self.home) > 1:
            text = re.sub(rf"(?<![\w/]){re.escape(self.home)}(?![\w-])", "/home", text)
        text = _FOLDERS.sub("", text)
        host, user = self.host, self.user
        for name, mask in ((host, "<host>"), (host.partition(".")[0], "<host>"), (user, "<user>")):
            word = rf"(?<![\w-]){re.escape(name)}(?![\w-])"
            if name in _ALSO_PROSE:
                word = rf"{word}(?=@)|(?<=@){word}|(?<=(?:user|host)[ =]){word}"
            text = re.sub(word, mask, text) if name else text
        return text

    @functools.lru_cache(maxsize=8192)  # noqa: B019
    def name(self, name: str) -> str:
        """An id, a label or a version, which loses nothing but credentials."""
        long = (each for each in self.secrets if len(each) >= _SHORTEST_SECRET_IN_A_NAME)
        return without_credentials(name, long)

    def entries(self, data: Any, free: bool = False) -> Any:
        """A record's JSON with every string filtered, so that a new field is safe by default."""
        if isinstance(data, str):
            return self.text(data) if free else self.name(data)
        if isinstance(data, list):
            return [self.entries(each, free) for each in data]
        if not isinstance(data, dict):
            return data
        return {
            self.name(key): self._entry(key, value, free or key in _FREE_TEXT)
            for key, value in data.items()
        }

    def _entry(self, key: str, value: Any, free: bool) -> Any:
        if not free:
            is_code = key in _CODE and isinstance(value, str)
            return value if is_code or key == "curves" else self.entries(value)
        is_a_secret = isinstance(value, str) and is_secret(key, value)  # in a case's notes
        return MASK if is_a_secret else self.entries(value, free)


@functools.cache
def _secrets_in(place: Path) -> frozenset[str]:
    """Of a case file, or a folder of them. A case may quote its own token in an error."""
    found: set[str] = set()
    for file in [] if is_built_in(place) else [place, *place.rglob("*.py")]:
        with contextlib.suppress(OSError):
            found |= secrets_in_code(file.read_text(encoding="utf-8", errors="replace"))
    return frozenset(found)


def _without_quoted_source(text: str) -> str:
    """TorchScript's and dynamo's errors quote the lines around a place in the team's code."""
    for frame in reversed(list(_FRAME.finditer(text))):
        file, number = Path(frame["file"]), int(frame["line"])
        is_a_librarys = {"site-packages", "dist-packages"} & set(file.parts)
        if is_a_librarys or not file.is_absolute() or is_built_in(file) or publishes_source():
            continue
        rest = text[frame.end() :]
        for at in range(number - _QUOTED_LINES, number + _QUOTED_LINES + 1):
            line = " ".join(linecache.getline(str(file), at).split())
            if len(line) > 3 and (start := rest.find(line[:_START_OF_A_LINE])) >= 0:
                # The message may end in the middle of the line.
                quoted = os.path.commonprefix([line, rest[start:]])  # noqa: RUF071
                rest = f"{rest[:start]}...{rest[start + len(quoted) :]}"
        text = text[: frame.end()] + rest
    return text


def _user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        return ""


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
