"""Text and figures from records, formatted for a terminal or a page."""

import functools

from ampsuite.common.files import strip_colour
from ampsuite.common.text import printable
from ampsuite.results.records.credentials import without_credentials


@functools.lru_cache(maxsize=4096)
def one_line(text: str, limit: int = 200) -> str:
    """The start of a text on one line, safe to print.

    Not all text comes from a stored record, which has no credentials: some is a child's output.
    """
    words = " ".join(strip_colour(text).split())
    searched = limit + 1000  # searching is slow, so it stops well past what could be shown
    clean = without_credentials(words[:searched])
    is_cut = len(clean) > limit or len(words) > searched
    return printable(clean[:limit]) + ("..." if is_cut else "")


def rate(value: float) -> str:
    """Samples a second, to three digits or as a whole number."""
    return f"{value:,.0f}" if 100 <= value < 1e12 else f"{value:.3g}"


def memory(size: float) -> str:
    """Bytes, in MiB or GiB."""
    megabytes = min(size, 2**63) / 2**20
    return f"{megabytes / 1024:.1f} GiB" if megabytes >= 1024 else f"{rate(megabytes)} MiB"
