"""How each verdict is shown. A glyph says whether the failure occurs, and "!" that it is news."""

from dataclasses import dataclass

from ampsuite.results.records.schema import Result


@dataclass(frozen=True)
class Appearance:
    id: str
    glyph: str
    label: str
    unexpected: bool = False

    @property
    def short(self) -> str:
        return self.label.removesuffix(", as expected")


# Most serious first: a case's cell shows the first that any of its results has.
STATES = {
    state.id: state
    for state in (
        Appearance("regressed", "✕!", "fails, and should work", unexpected=True),
        Appearance("fix-broken", "↯!", "the fix fails", unexpected=True),
        Appearance("changed", "≠!", "fails in a new way", unexpected=True),
        Appearance("error", "?!", "crashed", unexpected=True),
        Appearance("vanished", "✓!", "works, and used to fail", unexpected=True),
        Appearance("reproduced", "✕", "fails, as expected"),
        Appearance("absent", "✓", "works, as expected"),
        Appearance("unsupported", "\N{EN DASH}", "cannot run here"),
        Appearance("not-run", "·", "not run"),
    )
}
SEVERITY = {name: place for place, name in enumerate(STATES)}


def is_unexpected(result: Result) -> bool:
    return not result.ok or STATES[result.verdict].unexpected
