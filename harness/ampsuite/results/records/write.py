"""Writes a record that is safe to publish.

Every record passes through `write_record`, which removes credentials, this machine's host name,
user name and folders, and a team's source code.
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
    in_strings_and_comments,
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
_START_OF_A_LINE = 12  # characters by which a quoted line is recognised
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
    data = _Redactor.here().entries(data)
    data.get("cases", {}).update(built_in)
    path = replacing or out / "runs" / _file_name(record)
    try:
        write_atomically(path, _one_entry_a_line(data))
    except OSError as error:
        raise UserError(f"cannot write a record into {path.parent}: {error.strerror}") from None
    return path


def redact(text: str) -> str:
    """The text without colour codes, folders, credentials, or this host's and this user's names."""
    return _Redactor.here().text(text)


def publishable_result(result: Result, case_file: Path) -> Result:
    """A result for pytest's own reports, which are made before any record.

    It loses credentials and quoted source, and keeps its folders for debugging. `case_file` is
    searched for secrets too, since a case that was named by its path is in no known folder.
    """
    secrets = _Redactor.here().secrets | _secrets_in(case_file)

    def clean(text: str) -> str:
        return without_credentials(_without_quoted_source(text), secrets)

    return dataclasses.replace(
        result,
        message=clean(result.message),
        notes={name: clean(text) for name, text in result.notes.items()},
        raised=result.raised and dataclasses.replace(result.raised, text=clean(result.raised.text)),
    )


def publishes_source() -> bool:
    """Whether the project's settings have `publish-source = true`."""
    with contextlib.suppress(UserError):  # settings that cannot be read ask for nothing
        return load_settings(project_folder()).publish_source
    return False


def publishable_case(case: CaseText) -> CaseText:
    """Removes the code of a team's case, or with `publish-source` only its credentials."""
    if not case.folder:
        return case
    wanted, redactor = publishes_source(), _Redactor.here()

    def code(source: str) -> str:
        return redactor.code(source) if wanted else ""

    scenarios = {
        name: dataclasses.replace(
            each,
            doc=redactor.text(each.doc),
            fix=redactor.text(each.fix),
            broken=each.broken and code(each.broken),
            fixed=code(each.fixed),
        )
        for name, each in case.scenarios.items()
    }
    scripts = {
        redactor.name(result_id): ScriptPair(pair.broken and code(pair.broken), code(pair.fixed))
        for result_id, pair in scripts_of(case).items()
    }
    return dataclasses.replace(
        case,
        title=redactor.text(case.title),
        doc=redactor.text(case.doc),
        sources=[redactor.text(each) for each in case.sources],
        scenarios=scenarios,
        scripts=pack_scripts(scripts) if wanted and scripts else "",
    )


@dataclasses.dataclass(frozen=True)
class _Redactor:
    """Removes what identifies this machine and its user, and their secrets."""

    host: str
    user: str
    home: str
    secrets: frozenset[str]

    @staticmethod
    def here() -> "_Redactor":
        secrets = secrets_in_environment().union(*map(_secrets_in, own_folders()))
        home = os.path.expanduser("~")  # noqa: PTH111
        return _Redactor(socket.gethostname(), _user(), home, secrets)

    @functools.lru_cache(maxsize=8192)  # noqa: B019 - a run writes its record after each result
    def text(self, text: str) -> str:
        """Free text, such as an error message. Of each path only the file's name is left."""
        text = without_credentials(_without_quoted_source(strip_colour(text)), self.secrets)
        return self._without_names(_FOLDERS.sub("", self._replace_home(text, "/home")))

    @functools.lru_cache(maxsize=8192)  # noqa: B019
    def code(self, source: str) -> str:
        """Source code. Its paths stay, since a shortened one would name another file."""
        source = without_credentials(source, self.secrets, is_code=True)
        return in_strings_and_comments(self._replace_home(source, "<home>"), self._without_names)

    def _replace_home(self, text: str, mask: str) -> str:
        pattern = rf"(?:(?<![\w/])|(?<=file://)){re.escape(self.home)}(?![\w-])"
        return re.sub(pattern, mask, text) if len(self.home) > 1 else text

    def _without_names(self, text: str) -> str:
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
        """Filters every string of a record's JSON, so that a new field is safe by default.

        `free` is set inside the fields that hold free text.
        """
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
    """The secrets in a team's case file or folder. A case may quote its own token in an error."""
    found: set[str] = set()
    for file in [] if is_built_in(place) else [place, *place.rglob("*.py")]:
        with contextlib.suppress(OSError):
            found |= secrets_in_code(file.read_text(encoding="utf-8", errors="replace"))
    return frozenset(found)


def _without_quoted_source(text: str) -> str:
    """Removes the lines of a team's code that TorchScript and dynamo quote in their errors."""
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
    """A dataclass as JSON data, without the fields that have their default."""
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
