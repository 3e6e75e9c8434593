"""A diagnosis as plain text."""

import linecache
import textwrap
from pathlib import Path

from ampsuite.diagnose.doctor.findings import Diagnosis, Finding, Seen

_WIDTH = 88
_HEADLINES = {
    "healthy": "no fault found",
    "ignored": "no finding but those that you ignore",
    "doctor-failed": "the doctor itself failed, so it may have missed a fault",
    "no-training": "saw no training, so there is nothing to judge",
    "unexplained-nan": "a loss or an output was not finite, for no cause that the doctor saw",
    "many-skips": "a large share of the steps was skipped, for no cause that the doctor knows",
    "no-step-applied": "no optimizer step was applied, and no known cause explains it",
    "scaler-disabled": "the GradScaler disabled itself, so loss scaling was never tested",
    "unexplained-crash": "the run ended early, for no cause that the doctor knows",
}


def render(diagnosis: Diagnosis) -> str:
    roots = sum(finding.consequence_of is None for finding in diagnosis.findings)
    headline = _HEADLINES.get(diagnosis.status) or _count(roots, "fault")
    if diagnosis.status == "no-training" and diagnosis.seen.forward_passes:
        headline = "no fault found, in a run that only infers"
    elif diagnosis.status == "healthy" and not (diagnosis.seen.precisions or diagnosis.seen.policy):
        headline = "no fault found, but autocast was never on"
    lines = [f"ampsuite doctor{' (CUDA emulated on the CPU)' * diagnosis.emulated}: {headline}"]
    for finding in diagnosis.findings:
        lines += _consequence(finding) if finding.consequence_of else ["", *_root(finding)]
    if diagnosis.findings:
        lines.append("")
    if diagnosis.crash:
        unknown = diagnosis.findings and not diagnosis.crash_explained
        lines += _wrap(f"Ended{', for no known cause,' if unknown else ''} with {diagnosis.crash}")
    if diagnosis.status != "no-training" or diagnosis.seen.forward_passes:
        lines += _wrap(_seen(diagnosis.seen))
    if diagnosis.ignored:
        lines += _wrap(f"Ignored: {', '.join(diagnosis.ignored)}.")
    for note in diagnosis.notes:
        lines += _wrap(f"Note: {note}")
    # File names, source lines and error texts are the user's: none of them may drive a terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _root(finding: Finding) -> list[str]:
    source = linecache.getline(finding.file, finding.line).strip().expandtabs()
    lines = [_title(finding), *([f"    {source[:200]}"] if source else [])]
    lines += _wrap(finding.evidence, "  ")
    if finding.also_at:
        lines += _wrap(f"Also at {', '.join(map(_short, finding.also_at))}.", "  ")
    lines += _wrap(f"Fix: {finding.fix}", "  ")
    if finding.cause == "forward-overflow":
        lines.append("  To find every layer that must stay in fp32: ampsuite audit FILE:FUNCTION")
    return [*lines, f"  Case: ampsuite repro {finding.scenario or finding.case}"]


def _consequence(finding: Finding) -> list[str]:
    return [f"  Then: {_title(finding)}", *_wrap(finding.evidence, "    ")]


def _title(finding: Finding) -> str:
    title = f"{finding.cause}, {_short(finding.file)}:{finding.line}, step {finding.step}"
    if finding.ranks:
        title += f", rank {', '.join(map(str, finding.ranks))}"
    return title + (f" ({finding.count} times)" if finding.count > 1 else "")


def _seen(seen: Seen) -> str:
    parts = [f"{_count(seen.steps_applied, 'step')} applied, {seen.steps_skipped} skipped"]
    if seen.forward_passes and not (seen.backward_passes or seen.steps_applied):
        parts = [f"{_count(seen.forward_passes, 'call')} of a model, and no backward pass"]
    parts += [seen.policy] if seen.policy else []
    parts.append(f"{' and '.join(seen.precisions)} autocast" if seen.precisions else "no autocast")
    if seen.lowest_scale is None and seen.scaler_disabled_itself:
        parts.append("the scaler disabled itself")
    elif seen.lowest_scale is None:
        parts.append("a scaler that had scaled nothing" if seen.has_scaler else "no loss scaling")
    elif seen.lowest_scale == seen.highest_scale:
        parts.append(f"loss scale {seen.lowest_scale:g}")
    else:
        parts.append(f"loss scale from {seen.lowest_scale:g} to {seen.highest_scale:g}")
    return f"Seen: {'; '.join(parts)}."


def _short(file: str) -> str:
    try:
        return str(Path(file).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
