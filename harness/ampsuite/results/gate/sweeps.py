"""The changes between two columns' sweeps."""

from ampsuite.results.gate.change import Change, Kind, moved_facts
from ampsuite.results.history.sweeps import StandingFinding, Swept
from ampsuite.results.records.model import Verdict

FACTS = "sweep-facts"  # the id of the change that holds the facts that moved


def sweep_changes(
    old: Swept | None, new: Swept | None, *, same_release: bool = False
) -> list[Change]:
    if new is None:
        return [Change("not-compared", detail="only the old side has a sweep")] if old else []
    earlier = old.findings if old else {}
    # Another kind of processor shows other findings, with the same torch.
    alike = old if old and old.hardware == new.hardware else None
    found = [
        change
        for name, each in new.findings.items()
        if (change := _change(earlier.get(name), each, alike))
    ]
    gone = {
        name: each.finding.detail
        for name, each in earlier.items()
        if alike and name not in new.findings and new.could_show(each)
    }
    for name, detail in (dict.fromkeys(new.gone, "a known finding") | gone).items():
        found.append(Change("gone", name, "", "reproduced", "absent", f"was: {detail}", sweep=True))
    if alike:
        found += _moved(alike.first_facts if same_release else alike.facts, new.facts)
    if old and not alike:
        detail = f"the sweeps ran on {old.hardware} and on {new.hardware}"
        found.append(Change("not-compared", detail=detail))
    elif old and (lacking := sorted(old.whole.keys() ^ new.whole.keys())):
        detail = f"only one side swept {', '.join(lacking)} in full"
        found.append(Change("not-compared", detail=detail))
    return found


def sweep_lapses(swept: Swept | None) -> list[Change]:
    """Facts that differ from the column's first sweep on this hardware."""
    return _moved(swept.first_facts, swept.facts) if swept else []


def _change(
    old: StandingFinding | None, new: StandingFinding, alike: Swept | None
) -> Change | None:
    was: Verdict | None = None
    if old:
        was = _verdict(old)
    elif alike and alike.could_show(new):
        was = "absent"
    kind: Kind = "unreviewed" if new.status == "unreviewed" else "regressed"
    if new.status == "known" and was != "absent":
        return None
    if old and old.status == new.status == "new":
        kind = "still-failing" if _failure(old) == _failure(new) else "changed"
    finding = new.finding
    return Change(
        kind,
        finding.id,
        old=was,
        new=_verdict(new),
        detail=f"{finding.subject}: {finding.detail}",
        known=new.status == "known",
        emulated=finding.emulated,
        failure=_failure(new),
        sweep=True,
    )


def _verdict(standing: StandingFinding) -> Verdict:
    return "regressed" if standing.status == "new" else "reproduced"


def _failure(standing: StandingFinding) -> str:
    """The id names the root. One that spreads to another subject is another failure."""
    return ", ".join(sorted({standing.finding.subject, *standing.finding.also}))


def _moved(old: dict[str, str], new: dict[str, str]) -> list[Change]:
    """A fact that one side lacks has not moved: that op or that mode was not swept there."""
    names = (name for name, fact in old.items() if new.get(name, fact) != fact)
    facts, detail = moved_facts(old, new, names)
    change = Change("moved", FACTS, detail=detail, facts=facts, failure=detail, sweep=True)
    return [change] if facts else []
