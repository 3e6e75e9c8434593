"""What the list of torch's bugs adds to each bug: its script, and a text to file upstream."""

from collections.abc import Mapping
from dataclasses import dataclass

from ampsuite.results.records.schema import Result
from ampsuite.results.site.addresses import bug_address, finding_address
from ampsuite.results.site.cases import Scenario
from ampsuite.results.site.markup import clip
from ampsuite.results.site.wording import places, spans
from ampsuite.results.torch_bugs import TorchBug, occurs


@dataclass(frozen=True)
class BugRow:
    bug: TorchBug
    script_address: str
    messages: list[str]  # what a user would have seen
    issue: str  # in Markdown; empty unless it is still present and was not found upstream

    @property
    def releases(self) -> str:
        """Such as "2.0.1 to 2.1.2; fixed in 2.2.2"."""
        bug = self.bug
        if not bug.releases:
            return "not seen in these runs"
        ending = {"present": "; still present", "cannot-run": f"; {bug.reason}"}
        fate = f"; fixed in {bug.fixed_in}" if bug.fixed_in else ending.get(bug.status, "")
        return f"torch {spans(bug.releases, bug.states)}{fate}"


def bug_row(bug: TorchBug, scenarios: Mapping[str, list[Scenario]]) -> BugRow:
    """The script is the case's, if the bug has one, since that was written to be read."""
    details = [finding.newest.detail for finding in bug.findings]
    if scenarios.get(bug.case):
        scenario = scenarios[bug.case][0]
        return BugRow(bug, scenario.script_address, details, _issue_of_case(bug, scenario))
    if not bug.findings:  # a case that no current run has
        return BugRow(bug, bug_address(bug), details, "")
    finding = bug.findings[0]
    actual = f"{finding.newest.detail}\n(The script exits with status 1 when this happens.)"
    issue = _issue(bug, bug.note, finding.script, actual, places([finding.timeline]))
    return BugRow(bug, f"{finding_address(finding.newest.id)}#script", details, issue)


def _issue_of_case(bug: TorchBug, scenario: Scenario) -> str:
    scripts, symptoms = scenario.scripts, scenario.symptoms
    cells = (cell for v in scenario.variants for each in v.observations for cell in each.cells)
    return _issue(
        bug,
        description=bug.note or scenario.case.text.doc,
        script=(scripts.broken or scripts.fixed) if scripts else "",
        actual=_said(symptoms[-1][0]) if symptoms else "",
        where=places([t for t, result in cells if occurs(result) and not t.is_profile]),
    )


def _said(result: Result) -> str:
    raised = result.raised
    return f"{raised.type}: {raised.text}" if raised else result.symptom or result.message


def _issue(bug: TorchBug, description: str, script: str, actual: str, where: str) -> str:
    """Follows the headings of torch's issue form."""
    if (bug.status, bug.upstream) != ("present", "unreported") or not script:
        return ""
    absent = [release for release, state in bug.states.items() if state == "absent"]
    versions = [
        f"Seen with torch {spans(bug.releases, bug.states)}{f' on {where}' * bool(where)}.",
        *["It ran under emulation, and not on a real GPU."] * bug.emulated,
        *[f"Not seen with {spans(absent, bug.states)}."] * bool(absent),
    ]
    paragraphs = [
        f"# {bug.title}",
        "### Describe the bug",
        description,
        f"```python\n{script.strip()}\n```",
        f"Actual:\n\n```\n{clip(actual, 2000)}\n```" if actual else "",
        f"Workaround: {bug.workaround}" if bug.workaround else "",
        "### Versions",
        " ".join(versions),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"
