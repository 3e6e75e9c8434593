"""Makes `causes/recorded.json` from the shipped records and the sweep's baselines.

python -m ampsuite.diagnose.explain.digest reports/recorded
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ampsuite.causes.recorded import CASE_MARKS, DIGEST, MODE_MARKS, KnownBug, opening
from ampsuite.common.files import write_atomically
from ampsuite.common.releases import release_order
from ampsuite.errors import UserError
from ampsuite.results.baselines.known_findings import Baseline, Triage, baselines, triage
from ampsuite.results.records.read import read_records
from ampsuite.results.records.schema import CaseText, Record, Result
from ampsuite.results.torch_bugs import occurs

_FEWEST_WORDS = 4  # of a message that is to identify a bug
_Seen = list[tuple[str, Result]]  # a scenario's result on each release, oldest first


def digest(
    records: Iterable[Record], sweeps: Iterable[Baseline], triaged: dict[str, Triage]
) -> dict[str, Any]:
    texts: dict[str, CaseText] = {}
    results: dict[str, _Seen] = defaultdict(list)
    for record in sorted(records, key=lambda each: release_order(each.environment.release)):
        texts |= record.cases
        for result in record.results:
            if result.cause and occurs(result) is not None:
                name = result.id.replace("[", ":").removesuffix("]")
                results[name].append((record.environment.release, result))
    shown = {name: seen for name, seen in results.items() if any(occurs(r) for _, r in seen)}
    sweeps = list(sweeps)
    return {
        "bugs": [
            *_case_bugs(shown, texts),
            *(bug for sweep in sweeps for bug in _sweep_bugs(sweep, triaged)),
        ],
        "kernels": {dtype: _kernels(sweeps, dtype) for dtype in ("fp16", "bf16")},
        "scenarios": _scenarios(shown),
    }


def _messages(seen: _Seen) -> list[str]:
    return sorted({opening(r.raised.text) for _, r in seen if occurs(r) and r.raised} - {""})


def _scenarios(shown: dict[str, _Seen]) -> dict[str, list[dict[str, Any]]]:
    """By cause; those that still occur on the newest release come first."""
    by_cause = defaultdict(list)
    for name, seen in sorted(shown.items(), key=lambda item: (not occurs(item[1][-1][1]), item[0])):
        last = [result for _, result in seen if occurs(result)][-1]
        entry = {"id": name, "messages": _messages(seen), "silent": last.raised is None}
        by_cause[str(last.cause)].append(entry)
    return dict(by_cause)


def _case_bugs(shown: dict[str, _Seen], texts: dict[str, CaseText]) -> Iterator[dict[str, Any]]:
    for name, seen in sorted(shown.items()):
        if (case := name.partition(":")[0]) in CASE_MARKS:
            failing = [release for release, result in seen if occurs(result)]
            fixed = _next_after(failing[-1], [release for release, _ in seen])
            upstream = next((each for each in texts[case].sources if each.startswith("http")), "")
            bug = KnownBug(name, texts[case].title, failing[0], fixed, name, upstream)
            yield from _entry(bug, _messages(seen), [CASE_MARKS[case]])


def _sweep_bugs(sweep: Baseline, triaged: dict[str, Triage]) -> Iterator[dict[str, Any]]:
    """The errors triaged as real that no case stands for. Their marks are subject and mode."""
    for name, finding in sweep.findings.items():
        verdict = triaged.get(name)
        if not verdict or verdict.verdict != "real" or verdict.case or finding.emulated:
            continue
        subjects = {each.rpartition(".")[2] for each in (finding.subject, *finding.also)}
        subjects.discard("autocast")  # which is in most tracebacks
        if finding.kind == "raises" and subjects:
            # A finding may be only an older wording of a bug that lasts longer.
            root = sweep.findings.get(verdict.same_as, finding)
            last = max(finding, root, key=lambda each: release_order(each.releases[-1]))
            bug = KnownBug(
                name,
                verdict.title,
                finding.releases[0],
                _next_after(last.releases[-1], sweep.swept[last.mode]),
                "",
                verdict.upstream if verdict.upstream.startswith("http") else "",
            )
            message = finding.detail.partition(": ")[2].rsplit(" (", 1)[0]
            marks = [sorted(subjects), MODE_MARKS.get(finding.mode, ())]
            yield from _entry(bug, [opening(message)], marks)


def _entry(
    bug: KnownBug, messages: list[str], marks: Iterable[Iterable[str]]
) -> Iterator[dict[str, Any]]:
    if distinctive := [each for each in messages if len(each.split()) >= _FEWEST_WORDS]:
        yield {"bug": asdict(bug), "messages": distinctive, "marks": [list(m) for m in marks if m]}


def _kernels(sweeps: list[Baseline], dtype: str) -> dict[str, list[str]]:
    """For each op that some release refuses in this dtype alone: the first release that does not.

    Where autocast has since come to cast the op, the facts do not show whether it has a kernel.
    """
    kernels = {}
    for sweep in sweeps:
        facts = {release: sweep.facts_on(release) for release in sweep.facts}
        for op in sorted({op for each in facts.values() for op in each if " " not in op}):
            said = {release: each[op] for release, each in facts.items() if op in each}
            refusing = [each for each, fact in said.items() if f"{dtype} gives refused" in fact]
            if not refusing or "fp32 gives refused" in said[refusing[-1]]:
                continue
            first = _next_after(refusing[-1], said)
            if not first or f"{dtype} gives" not in said[first]:
                kernels[op.rpartition(".")[2].replace("_", "").lower()] = [op, first]
    return kernels


def _next_after(last: str, releases: Iterable[str]) -> str:
    later = (each for each in releases if release_order(each) > release_order(last))
    return min(later, key=release_order, default="")


def shipped_digest(folder: Path) -> dict[str, Any]:
    def refuse(complaint: str) -> None:
        raise UserError(complaint)

    on_the_cpu = [each for name, each in baselines().items() if name.startswith("cpu")]
    return digest(read_records([folder], refuse), on_the_cpu, triage())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    made = shipped_digest(parser.parse_args().records)
    write_atomically(DIGEST, json.dumps(made, indent=1, sort_keys=True) + "\n")
