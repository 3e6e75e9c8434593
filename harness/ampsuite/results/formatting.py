"""Text and figures from records, formatted for a terminal or a page."""

import functools

from ampsuite.common.files import strip_colour
from ampsuite.results.records.credentials import without_credentials


@functools.lru_cache(maxsize=4096)
def one_line(text: str, limit: int = 200) -> str:
    """The start of a text, with no credential in it, and nothing that a terminal would obey."""
    words = " ".join(strip_colour(text).split())
    # Searching is slow, so it stops well past the last credential that could be shown.
    words = without_credentials(words[: limit + 1000]) + "..." * (len(words) > limit + 1000)
    shown = words[:limit]
    if not shown.isprintable():
        shown = "".join(letter if letter.isprintable() else "?" for letter in shown)
    return shown if len(words) <= limit else f"{shown}..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rate(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e12 else f"{value:.3g}"


def memory(size: float) -> str:
    megabytes = min(size, 2**63) / 2**20
    return f"{megabytes / 1024:.1f} GiB" if megabytes >= 1024 else f"{rate(megabytes)} MiB"
