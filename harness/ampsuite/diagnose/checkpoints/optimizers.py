"""`fused` flags. Loading a state dict overwrites each group's flags, but not the optimizer's claim
to unscale for itself, which only its constructor sets."""

from collections.abc import Sequence
from typing import Any

from ampsuite.diagnose.checkpoints.model import Finding, Inspection
from ampsuite.diagnose.checkpoints.tree import Entry, Node


def is_optimizer(value: Any) -> bool:
    return isinstance(value, Node) and "state" in value and "param_groups" in value


def is_fused_sgd(optimizer: Node) -> bool:
    return any(group.get("fused") and group.get("momentum") for group in _groups(optimizer))


def check_fused(optimizers: Sequence[Entry], resumes_fused: bool, inspection: Inspection) -> None:
    unfused = []
    for entry in optimizers:
        groups = _groups(entry.value)
        fused = [bool(group.get("fused")) for group in groups]
        defaults = entry.value.get("defaults")  # only a pickled optimizer has them
        built_fused = isinstance(defaults, Node) and defaults.get("fused")
        if any(group.get("fused") and group.get("foreach") for group in groups):
            message = "A group has both `fused` and `foreach` set."
        elif all(fused):
            continue
        elif any(fused):
            message = "Only some groups are fused, so a fused optimizer fails in `scaler.step()`."
        elif built_fused or resumes_fused:
            message = "No group is fused, so a fused optimizer will fail in `scaler.step()`."
        else:
            unfused += [entry.path or "the optimizer"] if "fused" in groups[0] else []
            continue
        where = [
            f"{entry.path}/param_groups/{number}: ".lstrip("/")
            + f"fused={group.get('fused')}, foreach={group.get('foreach')}"
            for number, group in enumerate(groups)
        ]
        inspection.findings.append(Finding("fused-flag-mismatch", message, where))
    if unfused:
        inspection.notes.append(
            f"Saved unfused: {', '.join(unfused)}. If you will resume with `fused=True`, set each "
            "group's `fused` again after loading (--fused checks this)."
        )


def _groups(optimizer: Node) -> list[Node]:
    groups = optimizer["param_groups"]
    return [g for g in groups.values() if isinstance(g, Node)] if isinstance(groups, Node) else []
