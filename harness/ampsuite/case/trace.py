"""What was seen when one function of a scenario ran: its losses, its scales, and any failure."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Failure:
    types: tuple[str, ...]  # the exception's class, then its bases
    text: str
    function: str  # the innermost Python function
    by_case: bool = False  # a `raise` of ours, not torch's
    fatal: bool = False  # the machine's fault or the case's own, which says nothing about AMP
    poisons: bool = False  # its process can no longer use the GPU
    traceback: str = field(default="", compare=False)

    @property
    def brief(self) -> str:
        return " ".join(self.text.split())[:400]

    def __str__(self) -> str:
        return f"{self.types[0]}: {self.brief or '(no text)'} [in {self.function}()]"


@dataclass
class Trace:
    losses: list[float] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    moved: list[bool] = field(default_factory=list)
    weights: torch.Tensor = field(default_factory=lambda: torch.zeros(0))
    finite: bool = True  # weights and buffers, at the end
    notes: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    checks: int = 0
    failure: Failure | None = None
    emulated: bool = False
    peer: "Trace | None" = None  # the second rank's
    travelled: float = 0.0  # the distance from the first weights to the last
    used_the_gpu: bool = False

    @property
    def applied(self) -> int:
        return sum(self.moved)

    @property
    def skipped(self) -> int:
        return len(self.moved) - self.applied

    @property
    def first_loss(self) -> float:
        return _mean(list(filter(math.isfinite, self.losses))[: self._round])

    @property
    def final_loss(self) -> float:
        return _mean(list(filter(math.isfinite, self.losses[-self._round :])))

    @property
    def _round(self) -> int:
        """Losses are averaged over one round of the batches, which differ in difficulty."""
        return max(1, min(4, len(self.losses) // 2))

    def __str__(self) -> str:
        if self.failure:
            return str(self.failure)
        if not self.moved:
            return f"{self.checks} checks held"
        parts = [
            f"loss {self.first_loss:.3g} to {self.final_loss:.3g}",
            f"{self.applied} of {len(self.moved)} steps applied",
        ]
        if self.scales and min(self.scales) != max(self.scales):
            parts.append(f"scale {self.scales[0]:g} to {self.scales[-1]:g}")
        if not self.finite:
            parts.append("non-finite weights or buffers")
        measured = {name: value for name, value in self.notes.items() if value is not None}
        parts += [f"{name.replace('_', ' ')}: {show(value)}" for name, value in measured.items()]
        return ", ".join(parts)


def _mean(values: list[float]) -> float:
    return statistics.fmean(values) if values else math.nan


def show(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
