"""Loss scalers that have collapsed, were disabled, or were never saved."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ampsuite.causes.numbers import has_collapsed
from ampsuite.compat import saved_names
from ampsuite.diagnose.checkpoints.model import Finding, Inspection
from ampsuite.diagnose.checkpoints.tensors import Tensor
from ampsuite.diagnose.checkpoints.tree import Entry, Node

# Lightning files the scaler under its precision plugin's class.
_SCALER_KEY = re.compile(r"scaler|MixedPrecision|amp_scaling|^amp(_state(_dict)?)?$", re.IGNORECASE)


@dataclass(frozen=True)
class SavedScaler:
    path: str
    scale: float | None  # None: it was disabled
    last_step_skipped: bool = False


def as_scaler(entry: Entry) -> SavedScaler | None:
    node, path = entry.value, entry.path or "the scaler"
    if not isinstance(node, Node):
        return None
    if not node:
        return SavedScaler(path, None) if _SCALER_KEY.search(entry.key) else None
    if "GradScaler" in node.kind and node.get(saved_names.SCALER_ENABLED) is False:
        return SavedScaler(path, None)
    keys = [saved_names.SCALER_SCALE, "cur_scale"]  # the second is DeepSpeed's
    if "growth_factor" in node or _SCALER_KEY.search(entry.key):
        keys.append("scale")
    if "param_groups" in node or _SCALER_KEY.search(entry.key):
        keys.append("loss_scale")  # apex's and fairseq's
    scales = [scale for key in keys if (scale := _number(node.get(key))) is not None]
    if not scales:
        return None
    skipped = any(node.get(key) == 0 for key in saved_names.SCALER_CLEAN_STEPS)
    return SavedScaler(path, scales[0], skipped)


def check_scalers(
    scalers: Sequence[SavedScaler], precision: tuple[str, str] | None, inspection: Inspection
) -> None:
    """`precision` is the run's, with how that is known."""
    name, reason = precision or ("", "")
    for scaler in scalers:
        if scaler.scale is not None:
            inspection.scales.append(scaler.scale)
            _check_scale(scaler, scaler.scale, inspection)
        elif name in ("bf16", "fp32"):
            inspection.notes.append(f"{scaler.path} was disabled, as suits {name} ({reason}).")
        else:
            message = "The scaler was disabled, and an enabled one will refuse its state."
            where = [f"{scaler.path}: no scale"]
            inspection.findings.append(Finding("empty-scaler-state", message, where))
    # A file of weights alone is not meant for resuming, and an unread file may hold the scaler.
    if scalers or not inspection.optimizers or inspection.unreadable:
        return
    if name == "fp16":
        message = "This fp16 run saved its optimizer and not its scaler."
        inspection.findings.append(Finding("scaler-state-lost", message, [reason]))
    elif not name:
        inspection.notes.append(
            "The scaler's state is missing. That is right for fp32 and bf16, but an fp16 run "
            "would resume at the initial scale (--precision fp16 checks this)."
        )


def _check_scale(scaler: SavedScaler, scale: float, inspection: Inspection) -> None:
    if not math.isfinite(scale):
        message = "The loss scale is not finite, so every step will be skipped."
    elif scale <= 0:
        message = "The loss scale has collapsed to 0, so the next finite step ruins the weights."
    elif has_collapsed(scale, is_falling=scaler.last_step_skipped):
        halvings = round(16 - math.log2(scale))
        message = f"The loss scale has collapsed, {halvings} halvings below the usual 65536."
    else:
        return
    where = [f"{scaler.path}: scale {scale:.3g}"]
    inspection.findings.append(Finding("scale-collapse", message, where))


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        return value.item()
    if type(value) is float or (type(value) is int and abs(value) < 2**1023):
        return float(value)
    return None
