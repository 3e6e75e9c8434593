"""Small pieces of English, and other people's text made safe to print."""

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    """Such as "1 step" and "2,000 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(phrases: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(phrases[:-1]), *phrases[-1:])))


def printable(text: str) -> str:
    """One line that a terminal will show and not obey: control characters become escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
