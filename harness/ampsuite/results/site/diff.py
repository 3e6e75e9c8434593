"""Source code as highlighted HTML: a whole script, or the broken form against the fixed one."""

import difflib
import html
import keyword
import re

from markupsafe import Markup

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
    """Every line of both forms, or only those around the changes."""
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
