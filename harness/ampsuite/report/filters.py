"""The templates' ways of formatting text and numbers."""

import re
from collections.abc import Mapping

from markupsafe import Markup, escape

from ampsuite.files import strip_colour
from ampsuite.records import Record
from ampsuite.records.problems import UNDATED, started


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


def clip(text: str, limit: int) -> str:
    text = strip_colour(text)
    return text if len(text) <= limit else f"{text[:limit]}…"


def pairs(values: Mapping[str, object], separator: str = "; ") -> str:
    return separator.join(f"{name}: {value}" for name, value in values.items())


def date(record: Record) -> str:
    time = started(record)
    return "an unknown date" if time == UNDATED else f"{time:%Y-%m-%d %H:%M} UTC"


def rate(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e12 else f"{value:.3g}"


def memory(size: int) -> str:
    megabytes = min(size, 2**63) / 2**20
    return f"{megabytes / 1024:.1f} GiB" if megabytes >= 1024 else f"{rate(megabytes)} MiB"
