"""An inspection as text and as JSON."""

import dataclasses
import json
import math

from ampsuite.causes import CAUSES
from ampsuite.diagnose.checkpoints.model import Inspection

_SHOWN = 5  # entries for each finding; JSON has them all


def as_json(inspection: Inspection) -> str:
    data = dataclasses.asdict(inspection)
    data["scales"] = [scale if math.isfinite(scale) else None for scale in inspection.scales]
    for finding in data["findings"]:
        finding["case"] = CAUSES[finding["cause"]].case
    return json.dumps(data, indent=2)


def as_text(inspection: Inspection) -> str:
    seen = [
        _counted(len(inspection.files), "file"),
        _counted(inspection.tensors, "tensor"),
        _counted(inspection.values, "floating-point value"),
        _counted(inspection.optimizers, "optimizer"),
        *(f"loss scale {scale:g}" for scale in inspection.scales),
    ]
    lines = [f"Read {', '.join(seen)} ({inspection.layout} layout)."]
    for finding in inspection.findings:
        lines += ["", f"{finding.cause}: {finding.message}"]
        lines += [f"    {where}" for where in finding.where[:_SHOWN]]
        if len(finding.where) > _SHOWN:
            lines.append(f"    and {len(finding.where) - _SHOWN:,} more")
        lines += [f"  Fix: {finding.fix}", f"  Case: {CAUSES[finding.cause].case}"]
    if not inspection.findings:
        lines.append(
            "No finding in what could be read." if inspection.unreadable else "No finding."
        )
    if inspection.notes:
        lines += ["", *(f"Note: {note}" for note in inspection.notes)]
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Names come from the file, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
