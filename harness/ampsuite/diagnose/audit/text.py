"""The short answer, for a terminal or a notebook."""

import textwrap
from collections.abc import Iterator

from ampsuite.diagnose.audit import wording
from ampsuite.diagnose.audit.results import AuditReport, PrecisionAudit

_MOST_ROWS = 12


def as_text(report: AuditReport) -> str:
    lines = [wording.setting(report)]
    for found in report.precisions.values():
        lines += ["", f"{found.name}: {wording.verdict(found)}"]
        last = ""
        for label, text in _rows(report, found):
            lines.append(f"  {label * (label != last):<15}{text}")
            last = label
    lines += ["", wording.recommendation(report)]
    codes: dict[str, list[str]] = {}
    for found in report.precisions.values():
        if found.plan and "" not in found.keep_in_fp32:
            codes.setdefault(wording.plain_torch(report, found.plan), []).append(found.name)
    for code, names in codes.items():
        call = f'ampsuite.audit(model, loss)["{names[0]}"].apply(model)'
        lines += ["", f"For {' and '.join(names)}, `{call}`, or in plain torch:", ""]
        lines.append(textwrap.indent(code, "    "))
    return "\n".join(lines)


def _rows(report: AuditReport, found: PrecisionAudit) -> Iterator[tuple[str, str]]:
    if found.before.fault == "unavailable":
        return
    yield from _listed("Keep in fp32", wording.units(found, found.plan))
    if found.narrower:
        yield from _listed("Or only", wording.units(found, found.narrower))
    yield from wording.evidence(found)
    yield from wording.margins(found)
    yield from wording.costs(report, found)
    yield from (("Note", text) for text in wording.cautions(report, found))


def _listed(label: str, texts: list[str]) -> list[tuple[str, str]]:
    more = [f"and {len(texts) - _MOST_ROWS} more"] * (len(texts) > _MOST_ROWS)
    return [(label, text) for text in (*texts[:_MOST_ROWS], *more)]
