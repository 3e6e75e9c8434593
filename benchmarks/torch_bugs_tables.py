"""Rewrites the lists in docs/torch-bugs.md from the data that the report shows.

python benchmarks/torch_bugs_tables.py [RECORDS...]     # by default, reports/recorded
"""

import sys
from pathlib import Path

from ampsuite.common.releases import release_order
from ampsuite.results.baselines.known_findings import Triage
from ampsuite.results.history.merge import History
from ampsuite.results.site.columns import spans
from ampsuite.results.site.sweep import build_sweep
from ampsuite.results.torch_bugs import TorchBug, torch_bugs

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "torch-bugs.md"
MARKER = "<!-- The rest is written by benchmarks/torch_bugs_tables.py. -->\n"


def section(title: str, header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *cells)]
    return f"\n## {title} ({len(rows)})\n\n{''.join(lines)}"


def account(bug: TorchBug) -> str:
    """A case's title and first paragraph, which holds the way round."""
    return f"**{bug.text.title}.** " + bug.text.doc.partition("\n\n")[0]


def case_sections(bugs: list[TorchBug], releases: list[str]) -> str:
    def rows(status: str) -> list[list[str]]:
        return [
            [
                f"`{bug.case}`",
                account(bug),
                (spans(bug.releases, releases) or "no run") + ", emulated" * bug.emulated,
            ]
            for bug in bugs
            if bug.status == status
        ]

    header = ["Case", "What happens, and the way round", "Seen in"]
    return "".join(
        section(status.capitalize(), header, rows(status))
        for status in ("alive", "mended", "unverified")
    )


def sweep_sections(findings: dict[str, Triage]) -> str:
    """A row for each real root."""
    unreported, others = [], []
    for name, each in sorted(findings.items()):
        if each.verdict != "real" or each.same_as:
            continue
        row = [f"`{name}`", each.title, each.first_release, each.case and f"`{each.case}`"]
        if each.upstream == "none found":
            unreported.append(row)
        else:
            others.append([*row, each.upstream or "not searched for"])
    header = ["Finding", "What happens", "First release", "Case"]
    return section("Found by the sweep, with no report", header, unreported) + section(
        "Also found by the sweep", [*header, "Report"], others
    )


def main(paths: list[Path]) -> None:
    history = History()
    for path in paths:
        history.read(path)
    if history.problems:
        sys.exit("\n".join(map(str, history.problems)))
    columns = history.timelines()
    releases = sorted({column.environment.release for column in columns}, key=release_order)
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    alive = {row.finding.id: row.triage for row in build_sweep(columns).real if row.alive}
    lists = case_sections(torch_bugs(columns), releases) + sweep_sections(alive)
    PAGE.write_text(introduction + MARKER + lists, encoding="utf-8")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]] or [ROOT / "reports" / "recorded"])
