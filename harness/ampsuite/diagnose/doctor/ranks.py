"""Merges what each process of a run saw into one diagnosis. Needs no torch."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from ampsuite.diagnose.doctor.findings import Diagnosis, Finding, arrange


class RankStep(NamedTuple):
    """One step of one rank, as `checks.rank_log` wrote it."""

    number: int
    collectives: int | None
    scale: float | None
    skipped: bool
    file: str
    line: int


def merge(folder: Path, failed: bool) -> Diagnosis:
    reports = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
    reports = sorted(reports, key=lambda report: report["log"]["rank"] or 0)
    parts = [
        Diagnosis.from_json(report["if_it_failed" if failed else "diagnosis"]) for report in reports
    ]
    if not parts:
        return Diagnosis()
    # A launcher's own crash only repeats its worker's.
    if any(part.crash and not _is_launchers(part) for part in parts):
        for launcher in filter(_is_launchers, parts):
            launcher.findings, launcher.crash, launcher.crash_explained = [], None, False
    findings = [
        dataclasses.replace(finding, ranks=() if rank is None else (rank,))
        for part, rank in zip(parts, (report["log"]["rank"] for report in reports), strict=True)
        for finding in part.findings
    ]
    logs = [report["log"] for report in reports if report["log"]["steps"]]
    disagreements = (
        _disagreement(logs[0], other) for other in logs[1:] if other["rank"] != logs[0]["rank"]
    )
    findings += [each for each in disagreements if each is not None][:1]

    busiest = max(parts, key=_work_done)
    crashed = sorted(
        (part for part in parts if part.crash), key=lambda p: not p.seen.backward_passes
    )
    is_relayed = len(parts) > 1 and not any(part.seen.backward_passes for part in crashed)
    return Diagnosis(
        findings=findings if len(parts) == 1 else arrange(findings),
        seen=busiest.seen,
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        crash=crashed[0].crash if crashed else None,
        crash_explained=any(part.crash_explained for part in parts)
        or bool(findings and is_relayed),
        own_faults=sum(part.own_faults for part in parts),
    )


def _is_launchers(part: Diagnosis) -> bool:
    return (part.crash or "").startswith(("ProcessRaisedException", "ChildFailedError"))


def _work_done(part: Diagnosis) -> tuple[int, int, int]:
    return part.seen.steps_applied, part.seen.backward_passes, part.seen.forward_passes


def _disagreement(one: dict[str, Any], other: dict[str, Any]) -> Finding | None:
    mine, theirs = ([RankStep(*row) for row in log["steps"]] for log in (one, other))
    ranks = (one["rank"], other["rank"])
    # With uneven inputs a step's number differs between ranks; the count of collectives does not.
    by_number = one["done"] == other["done"] or not all(row.collectives for row in mine + theirs)
    their_rows = _keyed(theirs, by_number)
    for key, row in _keyed(mine, by_number).items():
        peer = their_rows.get(key)
        if peer is None or None in (row.scale, peer.scale):
            continue
        if row.skipped != peer.skipped:
            skipping, stepping = ranks if row.skipped else reversed(ranks)
            evidence = f"Rank {skipping} skipped this step, and rank {stepping} applied it."
        elif row.scale != peer.scale:
            evidence = (
                f"Rank {ranks[0]} scaled by {row.scale:g}, and rank {ranks[1]} by {peer.scale:g}."
            )
        else:
            continue
        return Finding("ranks-disagree", row.file, row.line, row.number, evidence, ranks=ranks)
    return None


def _keyed(rows: list[RankStep], by_number: bool) -> dict[tuple[Any, ...], RankStep]:
    return {(row.number if by_number else row.collectives, row.line): row for row in rows}
