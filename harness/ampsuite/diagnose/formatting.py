"""How the doctor, `explain` and `inspect` print a finding. Needs only the standard library."""

import textwrap
from collections.abc import Iterable

from ampsuite.common.text import printable

_WIDTH = 88


def wrap(text: str, indent: str = "") -> list[str]:
    """A paragraph's lines. Paths, ids and URLs are never split, so that they can be copied."""
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def finding_lines(
    title: str,
    *,
    quoted: Iterable[str] = (),
    paragraphs: Iterable[str] = (),
    fix: str,
    scenario: str,
) -> list[str]:
    """A title, the user's own lines as they are, the evidence, the fix, and how to see it happen.

    `scenario` is what `ampsuite repro` takes: a case, or `case:scenario`.
    """
    return [
        title,
        *(f"    {line}" for line in quoted),
        *(line for text in (*paragraphs, f"Fix: {fix}") for line in wrap(text, "  ")),
        f"  Case: ampsuite repro {scenario}",
    ]


def as_terminal_text(lines: Iterable[str]) -> str:
    """File names, source lines and messages come from the user, and must not drive the terminal."""
    return "\n".join(map(printable, lines))
