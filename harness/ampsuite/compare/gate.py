"""Turns a comparison into an answer: what blocks, what got better, and whether it fails."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ampsuite.compare.accepted import Accepted, entry_for, reason_for
from ampsuite.compare.change import HEADINGS, Change
from ampsuite.compare.pairing import Column
from ampsuite.errors import UserError

Group = Literal["blocks", "better", "rest", "accepted"]

# Nothing was seen, so no choice of kinds can make it pass.
_UNANSWERED = ("incomplete", "environment")
_BETTER = ("vanished", "gone", "recovered", "supported")
_CHOICES = ("blocking", "findings", "stale", *HEADINGS)


def parse_fail_on(texts: Iterable[str]) -> frozenset[str] | None:
    names = [name for text in texts for name in text.replace(",", " ").split()]
    for name in names:
        if name not in _CHOICES:
            raise UserError(f"--fail-on does not know {name!r}; choose from {', '.join(_CHOICES)}")
    return frozenset(names) or None


def is_harmful(change: Change) -> bool:
    """A known failure in other words broke before too, and a moved fact breaks nothing itself."""
    reworded = change.kind == "changed" and change.known
    return change.finding and change.kind not in ("vanished", "moved") and not reworded


@dataclass(frozen=True)
class Gate:
    columns: Sequence[Column]
    stale: Sequence[Accepted] = ()  # accepted changes that did not occur
    fail_on: frozenset[str] | None = None  # None: every finding

    def entries(self) -> Iterator[tuple[Column, Change]]:
        return ((column, change) for column in self.columns for change in column.changes)

    def fails(self, change: Change) -> bool:
        chosen = self.fail_on or {"findings"}
        return not change.accepted and (
            change.kind in (*_UNANSWERED, *chosen)
            or ("findings" in chosen and change.finding)
            or ("blocking" in chosen and is_harmful(change))
        )

    def group(self, change: Change) -> Group:
        if change.accepted:
            return "accepted"
        if self.fails(change) if self.fail_on else is_harmful(change):
            return "blocks"
        now_shows_a_failure = change.kind == "supported" and change.new == "reproduced"
        return "better" if change.kind in _BETTER and not now_shows_a_failure else "rest"

    def accepting(self, earlier: Sequence[Accepted], reason: str) -> list[Accepted]:
        """The earlier entries, and one for each change that fails or has been accepted."""
        entries = list(earlier)
        for column, change in self.entries():
            wanted = change.id and (change.accepted or self.fails(change))
            if wanted and column.new and not reason_for(change, column.new, entries):
                entries.append(entry_for(change, column.new, change.accepted or reason))
        return entries

    @property
    def findings(self) -> int:
        return sum(change.finding and not change.accepted for _, change in self.entries())

    @property
    def fails_as_stale(self) -> bool:
        return bool(self.stale) and "stale" in (self.fail_on or ())

    @property
    def passes(self) -> bool:
        return not self.fails_as_stale and not any(self.fails(c) for _, c in self.entries())

    @property
    def answer(self) -> Literal["yes", "no", "unknown"]:
        blocking = [change for _, change in self.entries() if self.group(change) == "blocks"]
        if any(change.kind not in _UNANSWERED for change in blocking):
            return "no"
        return "unknown" if blocking else "yes"
