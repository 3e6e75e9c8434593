"""The gate's answer as text, Markdown or JSON. The site uses the same sentences."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ampsuite.common.text import counted
from ampsuite.results.formatting import one_line
from ampsuite.results.gate.accepted import Accepted
from ampsuite.results.gate.changes import HEADINGS, Change, EnvironmentDiff, Kind, SpeedCoverage
from ampsuite.results.gate.decision import Gate, Group
from ampsuite.results.gate.speed import SpeedFlag
from ampsuite.results.history.problems import is_profile, started
from ampsuite.results.history.timeline import StoredRun, hardware_of
from ampsuite.results.records.schema import OK_VERDICTS

# GitHub drops a job summary that is over 1 MB.
_MARKDOWN_ROWS = 40
# These can run to hundreds, and call for no action unless they fail.
_ONLY_COUNTED: tuple[Kind, ...] = ("supported", "added")
_GROUPS: dict[Group, str] = {
    "blocks": "What blocks",
    "better": "What got better",
    "rest": "The rest",
    "accepted": "Accepted",
}
_STALE = "Stale: accepted, and not found"

_Section = tuple[
    str, list[tuple[EnvironmentDiff, Change]]
]  # its heading, and the changes that it lists


def answer(gate: Gate, names: tuple[str, str] | None = None) -> list[str]:
    """The answer in one line, then what qualifies it. `names` replace those of the two releases."""
    passing = [change for _, change, group in gate.grouped if group in ("better", "rest")]
    lines = [_headline(gate, passing, _move(gate, names))]
    if failing := sum(
        change.new is not None and change.new not in OK_VERDICTS for change in passing
    ):
        lines.append(f"Not all is well: {counted(failing, 'result')} below not as expected.")
    if newly_seen := sum(map(_is_new_failure, passing)):
        lines.append(f"Known failures that the old side did not run: {newly_seen}, listed below.")
    lines += _speed_lines(gate)
    if unreviewed := [change for change in passing if change.kind == "unreviewed"]:
        new = sum(change.old == "absent" for change in unreviewed)
        only_new = f", {new} of them only on the new side" if new else ""
        lines.append(f"Unreviewed: {counted(len(unreviewed), 'finding')} of the sweep{only_new}.")
    if gate.answer == "yes" and not gate.passes and not gate.fail_on:
        lines.append("The exit status is 1 for any finding. `--fail-on blocking` passes these.")
    if gate.stale:
        lines.append(f"Stale: {counted(len(gate.stale), 'accepted change')} did not occur.")
    if gate.unbounded:
        lines.append(
            f"Accepted at any size: {counted(len(gate.unbounded), 'change')}. "
            "`--write-accepted` gives each entry the size that it has now."
        )
    return lines


def _headline(gate: Gate, passing: Sequence[Change], move: str) -> str:
    if gate.answer == "unknown":
        return "No answer: some of what was expected was not seen."
    if gate.answer == "no":
        count = sum(group == "blocks" for _, _, group in gate.grouped)
        verb = "blocks" if count == 1 else "block"
        return f"No: {counted(count, 'change')} {f'{verb} {move}' if move else 'to look into'}."
    in_part = any(c.kind in ("not-compared", "unsupported", "unusable") for c in passing)
    yes = "Yes, in the part that could be compared" if in_part else "Yes"
    return f"{yes}: nothing blocks {move}." if move else f"{yes}: nothing new blocks."


def _speed_lines(gate: Gate) -> list[str]:
    """Where speed was compared and where not. Emulation is named only if nothing else ran."""
    asked = [(diff.new, diff.speed) for diff in gate.diffs if diff.new and diff.speed]
    real = [(new, speed) for new, speed in asked if not is_profile(new)]
    places: dict[SpeedCoverage, list[str]] = defaultdict(list)
    for new, speed in real or asked[:1]:
        places[speed].append(code(hardware_of(new)) if real else "")
    lines = [speed_sentence(s, ", ".join(dict.fromkeys(names))) for s, names in places.items()]
    if names := [c.id for _, c in gate.entries() if c.kind == "suspected" and not c.accepted]:
        lines.append(f"Suspected to be slower: {code(', '.join(dict.fromkeys(names)))}.")
    return lines


def speed_sentence(speed: SpeedCoverage, hardware: str = "") -> str:
    where = f" on {hardware}" if hardware else ""
    if not speed.timed and not speed.left_out:
        return f"Speed was not compared{where}: {speed.why_not}."
    timed = f"was compared{where} for {counted(speed.timed, 'workload')}"
    parts = [f"Speed {timed if speed.timed else f'was not compared{where}'}."]
    return " ".join(parts + [f"{why}: {code(names)}." for why, names in speed.left_out])


def _is_new_failure(change: Change) -> bool:
    return change.kind in _ONLY_COUNTED and change.new == "reproduced"


def as_text(gate: Gate) -> str:
    lines = [*answer(gate), ""]
    for title, sections in groups(gate):
        lines.append(f"== {title} ==")
        for heading, entries in sections:
            lines.append(heading)
            shown = None
            for diff, change in entries:
                if diff is not shown:
                    shown = diff
                    lines.append(f"  {one_line(diff.name)}")
                if change.id:
                    lines.append(f"    {one_line(change.id)}: {transition(change)}".rstrip())
                if detail := change.accepted or change.detail:
                    indent = " " * (6 if change.id else 4)
                    lines.append(indent + one_line(detail, 900))
            lines.append("")
    if gate.stale:
        lines += [f"== {_STALE} ==", *(f"  {stale_line(entry)}" for entry in gate.stale), ""]
    if used := _records(gate):
        lines += ["== Records used ==", *(f"  {one_line(each, 900)}" for each in used), ""]
    return "\n".join([*lines, tally(gate)])


def as_markdown(gate: Gate) -> str:
    first, *notes = answer(gate)
    lines = [f"## {first}", "", " ".join([f"{tally(gate)}.", *notes])]
    for title, sections in groups(gate):
        lines += ["", f"### {title}"]
        for heading, entries in sections:
            lines += ["", f"#### {heading}"]
            if entries:
                lines += [
                    "",
                    "| Environment | Result | Verdict | Detail |",
                    "| --- | --- | --- | --- |",
                ]
            for diff, change in entries[:_MARKDOWN_ROWS]:
                detail = code(change.accepted or change.detail)
                cells = (code(diff.name), code(change.id), transition(change), detail)
                lines.append(f"| {' | '.join(cells)} |")
            lines += _overflow_note(len(entries))
    for title, items in (
        (_STALE, [*map(stale_line, gate.stale)]),
        ("Records used", _records(gate)),
    ):
        if items:
            lines += ["", f"### {title}", "", *(f"- {code(i)}" for i in items[:_MARKDOWN_ROWS])]
            lines += _overflow_note(len(items))
    return "\n".join(lines)


def speed_flags_as_markdown(flags: Sequence[SpeedFlag]) -> str:
    lines = [f"### Speed and memory ({len(flags)})", ""]
    lines += [
        "| Flag | Environment | Workload | Run of | Seen | To confirm it |",
        "| --- " * 6 + "|",
    ]
    for each in flags[:_MARKDOWN_ROWS]:
        cells = (
            *(each.kind.capitalize(), code(each.timeline.name), code(each.workload)),
            *(f"{started(each.run):%Y-%m-%d}", code(each.seen), code(each.command)),
        )
        lines.append(f"| {' | '.join(cells)} |")
    if len(flags) > _MARKDOWN_ROWS:
        lines += ["", f"And {len(flags) - _MARKDOWN_ROWS} more."]
    return "\n".join(lines)


def as_json(gate: Gate) -> str:
    changes = [
        {
            "column": diff.name,
            **dataclasses.asdict(change),
            "finding": change.finding,
            "group": group,
            "fails": gate.fails(change),
        }
        for diff, change, group in gate.grouped
    ]
    data = {
        "answer": gate.answer,
        "passes": gate.passes,
        "findings": gate.findings,
        "columns": [diff.name for diff in gate.diffs],
        "changes": changes,
        "speed": [
            {
                "column": diff.name,
                "compared": bool(speed.timed),
                "workloads": speed.timed,
                "detail": speed_sentence(speed),
            }
            for diff in gate.diffs
            if (speed := diff.speed)
        ],
        "stale": list(map(dataclasses.asdict, gate.stale)),
        "records": [str(entry.path) for entry in _sources(gate)],
    }
    return json.dumps(data, indent=2)


def code(text: str) -> str:
    """A code span for a Markdown table, in which no link, tag or mention takes effect."""
    shown = re.sub(r"\\*\|", r"\\|", one_line(text, 500).replace("`", "'"))
    return f"`{shown}`" if shown else ""


def transition(change: Change) -> str:
    """Such as "absent -> regressed (emulated)". Empty for a change that has no verdicts."""
    if not (change.old or change.new):
        return ""
    verdicts = f"{change.old or 'no result'} -> {change.new or 'no result'}"
    if change.old == change.new:
        verdicts = str(change.new)
    return f"{verdicts} ({', '.join(marks(change))})" if marks(change) else verdicts


def marks(change: Change) -> list[str]:
    applying = {"known for these releases": change.known, "emulated": change.emulated}
    return [mark for mark, applies in applying.items() if applies]


def stale_line(entry: Accepted) -> str:
    place = f"torch {entry.torch or '(any)'} on {entry.hardware or 'any hardware'}"
    return one_line(f"{entry.id}: {entry.kind}, {place}: {entry.reason}", 400)


def groups(gate: Gate) -> Iterator[tuple[str, list[_Section]]]:
    """The changes under their titles, and within those under a heading for each kind."""
    found: dict[tuple[Group, Kind], list[tuple[EnvironmentDiff, Change]]] = defaultdict(list)
    for diff, change, group in gate.grouped:
        found[group, change.kind].append((diff, change))
    for group, title in _GROUPS.items():
        sections: list[_Section] = []
        for kind, heading in HEADINGS.items():
            if not (entries := found.get((group, kind))):
                continue
            only_counted = kind in _ONLY_COUNTED and group != "blocks"
            if failing := [each for each in entries if only_counted and _is_new_failure(each[1])]:
                sections.append((f"{heading}, with a known failure ({len(failing)})", failing))
            if count := len(entries) - len(failing):
                sections.append((f"{heading} ({count})", [] if only_counted else entries))
        if sections:
            yield title, sections


def _move(gate: Gate, names: tuple[str, str] | None) -> str:
    """Such as "the move from torch 2.4.1 to 2.5.1". Empty unless each side is one release."""
    pairs = {(c.old.release, c.new.release) for c in gate.diffs if c.old and c.new}
    old, new = pairs.pop() if len(pairs) == 1 else ("", "")
    shown = names or (plain(old), plain(new))
    return "the move from torch {} to {}".format(*shown) if old != new else ""


def plain(version: str) -> str:
    """A version from a record, made safe for Markdown outside a code span."""
    return re.sub(r"[^\w. ]", "?", version)


def _sources(gate: Gate) -> list[StoredRun]:
    return list({e.path: e for diff in gate.diffs for e in diff.sources if e.path}.values())


def _records(gate: Gate) -> list[str]:
    return [
        str(entry.path)
        + (" (shipped with ampsuite)" if entry.shipped else "")
        + (" (undated, or dated in the future)" if entry.misdated else "")
        for entry in _sources(gate)
    ]


def _overflow_note(count: int) -> list[str]:
    more = count - _MARKDOWN_ROWS
    return ["", f"And {more} more: text and JSON list them all."] if more > 0 else []


def tally(gate: Gate) -> str:
    """Such as "2 findings in 3 environments, 1 accepted"."""
    findings = counted(gate.findings, "finding") if gate.findings else "No findings"
    environments = sum(bool(diff.old or diff.new) for diff in gate.diffs)
    text = f"{findings} in {counted(environments, 'environment')}"
    accepted = sum(bool(change.accepted) for _, change in gate.entries())
    return f"{text}, {accepted} accepted" if accepted else text
