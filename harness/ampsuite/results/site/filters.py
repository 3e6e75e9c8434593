"""The templates' ways of formatting text and numbers."""

import base64
import functools
import json
import re
from collections.abc import Mapping, Sequence

from markupsafe import Markup, escape

from ampsuite.common.files import strip_colour
from ampsuite.results.history.problems import UNDATED, started
from ampsuite.results.records.credentials import without_credentials
from ampsuite.results.records.schema import Record, Result


def inline(text: str) -> Markup:
    """Plain text in which backticks mark code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def prose(text: str) -> Markup:
    """Paragraphs of such text. One whose lines begin with dashes is a list."""
    blocks = []
    for paragraph in filter(str.strip, re.split(r"\n[ \t\r]*\n", text)):
        lead, *items = re.split(r"(?m)^[ \t]*- ", paragraph)
        if lead.strip():
            blocks.append(f"<p>{inline(lead)}</p>")
        if items:
            blocks.append(f"<ul>{''.join(f'<li>{inline(item)}</li>' for item in items)}</ul>")
    return Markup("".join(blocks))


@functools.lru_cache(maxsize=4096)
def clip(text: str, limit: int) -> str:
    """Also without credentials, which an older ampsuite left in its records."""
    text = without_credentials(strip_colour(text))
    return text if len(text) <= limit else f"{text[:limit]}…"


def pairs(values: Mapping[str, object], separator: str = "; ") -> str:
    return separator.join(f"{name}: {value}" for name, value in values.items())


def listed(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), *phrases[-1:])))


def date(record: Record) -> str:
    time = started(record)
    return "an unknown date" if time == UNDATED else f"{time:%Y-%m-%d %H:%M} UTC"


def day(record: Record) -> str:
    time = started(record)
    return "undated" if time == UNDATED else f"{time:%Y-%m-%d}"


def measurements(result: Result) -> dict[str, str]:
    return {name: value for name, value in result.notes.items() if value not in ("None", "")}


def observed(result: Result) -> str:
    """The message without the notes that it repeats, which are shown by their names."""
    message = result.message
    for name, value in result.notes.items():
        message = message.replace(f", {re.sub(r' [(](broken|fixed)[)]$', '', name)} {value}", "", 1)
    return message


def as_download(script: str) -> str:
    """An address that holds the file. From disk, a browser opens a linked file and saves none."""
    return f"data:text/x-python;base64,{base64.b64encode(script.encode(errors='replace')).decode()}"


def as_script(name: str, data: object) -> str:
    """A script and not JSON, since a page that is opened from disk cannot fetch."""
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f"const {name} = {text};\n"
