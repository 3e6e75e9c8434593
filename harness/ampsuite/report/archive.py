"""The cases that a history knows, each as its newest run describes it."""

from dataclasses import dataclass

from ampsuite.causes import CAUSES, FAMILIES
from ampsuite.records import ENVIRONMENT, CaseText, Record
from ampsuite.records.history import History


@dataclass(frozen=True)
class KnownCase:
    id: str
    text: CaseText
    last_run: Record

    @property
    def family(self) -> str:
        """A record need not describe its cases."""
        return self.text.family or (CAUSES[self.id].family if self.id in CAUSES else "other")

    @property
    def family_title(self) -> str:
        return FAMILIES.get(
            self.family, self.family.replace("-", " ").replace("_", " ").capitalize()
        )


def known_cases(history: History) -> dict[str, KnownCase]:
    texts: dict[str, CaseText] = {}
    last_runs: dict[str, Record] = {}
    for entry in sorted(history.entries, key=lambda entry: entry.order):
        texts |= entry.record.cases
        last_runs |= {r.case: entry.record for r in entry.record.results if r.id != ENVIRONMENT}
    return {
        case: KnownCase(case, texts.get(case, CaseText()), run)
        for case, run in sorted(last_runs.items())
    }
