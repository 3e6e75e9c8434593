"""Text, dates and source code from records, as HTML. The templates use these as filters."""

import base64
import difflib
import html
import json
import keyword
import re
from collections.abc import Mapping

from markupsafe import Markup, escape

from ampsuite.common.files import strip_colour
from ampsuite.results.history.problems import UNDATED, started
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


def clip(text: str, limit: int) -> str:
    text = strip_colour(text)
    return text if len(text) <= limit else f"{text[:limit]}…"


def sentence(text: str) -> str:
    """A symptom, which is stored as a clause, as a sentence of its own."""
    keeps_its_case = re.match(r"torch\b|fp\d|bf\d", text)
    return f"{text if keeps_its_case else text[:1].upper() + text[1:]}".rstrip(".") + "."


def pairs(values: Mapping[str, object], separator: str = "; ") -> str:
    return separator.join(f"{name}: {value}" for name, value in values.items())


def date(record: Record) -> str:
    time = started(record)
    return "an unknown date" if time == UNDATED else f"{time:%Y-%m-%d %H:%M} UTC"


def day(record: Record) -> str:
    time = started(record)
    return "undated" if time == UNDATED else f"{time:%Y-%m-%d}"


def measurements(result: Result) -> dict[str, str]:
    return {
        name: value for name, value in result.notes.items() if value.lower() not in ("none", "")
    }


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


# Past this, source is cut for a diff, which can take quadratic time.
MAX_CHARACTERS = 20_000
_CONTEXT = 2  # lines around a change

# A site holds some 30,000 lines of scripts, over which Pygments takes longer than the whole build.
# Each group is named for its class in the style sheet. A string needs no end, so none backtracks.
_TOKEN = re.compile(
    r"(?P<c>\#.*)"
    r'''|(?P<s>"""[\s\S]*?(?:"""|\Z)|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?)'''
    r"|\b(?:(?P<n>\d[\w.]*)|(?P<f>(?:(?<=def )|(?<=class ))\w+)"
    rf"|(?P<k>{'|'.join(keyword.kwlist)})\b)"
)


def highlight(source: str) -> Markup:
    return Markup(_TOKEN.sub(_marked, html.escape(source, quote=False)))


def diff_lines(broken: str | None, fixed: str, whole: bool = True) -> Markup:
    """Every line of both versions, or only those around the changes."""
    new = _lines(fixed)
    old = new if broken is None else _lines(broken)
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    hunks = []
    for hunk in [matcher.get_opcodes()] if whole else matcher.get_grouped_opcodes(_CONTEXT):
        shown = []
        for kind, i1, i2, j1, j2 in hunk:
            if kind != "equal":
                shown.append(_tagged("del", old[i1:i2]))
            shown.append(_tagged("span" if kind == "equal" else "ins", new[j1:j2]))
        hunks.append("".join(shown))
    return Markup('<span class="gap">\N{MIDLINE HORIZONTAL ELLIPSIS}\n</span>'.join(hunks))


def _lines(source: str) -> list[str]:
    if len(source) > MAX_CHARACTERS:
        source = f"{source[:MAX_CHARACTERS]}\n# ... cut here; the record holds the rest"
    return source.splitlines()


def _tagged(tag: str, lines: list[str]) -> str:
    marked = str(highlight("\n".join(lines))).split("\n")[: len(lines)]
    return "".join(f"<{tag}>{line}\n</{tag}>" for line in marked)


def _marked(token: re.Match[str]) -> str:
    """Closed at each line's end, so that lines can be taken apart."""
    opening = f'<i class="{token.lastgroup}">'
    return opening + token[0].replace("\n", f"</i>\n{opening}") + "</i>"
