"""The cases that a history knows, each as its newest run describes it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ampsuite.causes import CAUSES, FAMILIES
from ampsuite.results.history.merge import History
from ampsuite.results.records.schema import ENVIRONMENT, CaseText, Record, ScriptPair, scripts_of
from ampsuite.results.records.write import publishable_case


@dataclass(frozen=True)
class KnownCase:
    id: str
    text: CaseText
    last_run: Record
    scripts: dict[str, ScriptPair] = field(default_factory=dict)  # by result id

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
    packed: dict[str, dict[str, CaseText]] = defaultdict(dict)  # a narrowed run has only some
    for entry in sorted(history.entries, key=lambda entry: entry.order):
        # An older ampsuite wrote a team's source into its records.
        cases = {case: publishable_case(text) for case, text in entry.record.cases.items()}
        texts |= cases
        for case, text in cases.items():
            packed[case].pop(text.scripts, None)
            packed[case][text.scripts] = text
        last_runs |= {r.case: entry.record for r in entry.record.results if r.id != ENVIRONMENT}
    return {
        case: KnownCase(case, texts.get(case, CaseText()), run, _scripts(packed[case].values()))
        for case, run in sorted(last_runs.items())
    }


def _scripts(texts: Iterable[CaseText]) -> dict[str, ScriptPair]:
    return {name: pair for text in texts for name, pair in scripts_of(text).items()}
