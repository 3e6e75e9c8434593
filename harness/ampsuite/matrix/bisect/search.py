"""The search itself. It knows releases only as names, and behaviours only as equal or not."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

# A release's behaviour, or None where it cannot be tested.
Behaviour = Callable[[str], Hashable | None]


@dataclass(frozen=True)
class Boundary:
    before: str
    after: str
    skipped: tuple[str, ...] = ()  # between the two, so the change may lie in any of them


def usable_ends(releases: Sequence[str], usable: Callable[[str], bool]) -> Sequence[str]:
    """The releases from the first usable one to the last."""
    first = next((at for at, release in enumerate(releases) if usable(release)), None)
    if first is None:
        return []
    last = next((at for at in range(len(releases) - 1, first, -1) if usable(releases[at])), first)
    return releases[first : last + 1]


def search(releases: Sequence[str], behaviour: Behaviour, *, every: bool = False) -> list[Boundary]:
    """Halves each gap whose ends differ, so a third behaviour is bounded on both its sides.

    Both ends must be testable. A gap whose ends agree is left alone, unless `every` is set.
    """
    seen = {at: behaviour(releases[at]) for at in (0, len(releases) - 1)}
    if every:
        seen |= {at: behaviour(releases[at]) for at in range(1, len(releases) - 1)}
    while True:
        tested = sorted(at for at in seen if seen[at] is not None)
        gaps = [(low, high) for low, high in itertools.pairwise(tested) if seen[low] != seen[high]]
        untried = ([at for at in range(low, high) if at not in seen] for low, high in gaps)
        candidates = next(filter(None, untried), None)
        if candidates is None:
            return [
                Boundary(releases[low], releases[high], tuple(releases[low + 1 : high]))
                for low, high in gaps
            ]
        middle = candidates[len(candidates) // 2]
        seen[middle] = behaviour(releases[middle])
