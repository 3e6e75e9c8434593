"""What a checkpoint's saved arguments say about its run."""

from collections.abc import Iterator, Sequence
from typing import Any

from ampsuite.diagnose.checkpoints.tree import Entry, Node

_SWITCHES = {"fp16": "fp16", "use_fp16": "fp16", "bf16": "bf16", "use_bf16": "bf16"}
_CHOICES = {"precision", "mixed_precision", "dtype", "amp_dtype", "autocast_dtype"}
_SPELLINGS = {
    **dict.fromkeys(("16", "16-mixed", "fp16", "amp_fp16", "float16", "torch.float16"), "fp16"),
    **dict.fromkeys(("bf16", "bf16-mixed", "amp_bf16", "bfloat16", "torch.bfloat16"), "bf16"),
}


def stated_precision(entries: Sequence[Entry]) -> tuple[str, str] | None:
    """The run's 16-bit precision and the setting that gives it, unless settings disagree."""
    stated: dict[str, str] = {}
    for entry, key, value in _settings(entries):
        precision = _SWITCHES.get(key) if value is True else None
        if key in _CHOICES:
            precision = _SPELLINGS.get(str(value).lower())
        if precision:
            stated.setdefault(precision, f"{entry.path}/{key} is {value}".lstrip("/"))
    return stated.popitem() if len(stated) == 1 else None


def asks_for_fused(entries: Sequence[Entry]) -> bool:
    return any(
        (key == "fused" and value is True) or (key == "optim" and value == "adamw_torch_fused")
        for entry, key, value in _settings(entries)
        if "params" not in entry.value  # a group's own flag is not a request
    )


def _settings(entries: Sequence[Entry]) -> Iterator[tuple[Entry, str, Any]]:
    for entry in entries:
        if not isinstance(entry.value, Node):
            continue
        for key, value in entry.value.items():
            if isinstance(value, Node) and value.kind and list(value) == ["0"]:  # an enum's member
                value = value["0"]
            if isinstance(value, str | int):
                yield entry, key, value
