"""What an inspection reports."""

from dataclasses import dataclass, field

from ampsuite.causes import CAUSES


class Unreadable(Exception):
    """A file cannot be read as a checkpoint. The message names the cause."""


@dataclass(frozen=True)
class Finding:
    cause: str
    message: str
    where: list[str]  # the entries at fault, each with its evidence
    fix: str = ""  # the cause's own, unless given

    def __post_init__(self) -> None:
        if not self.fix:
            object.__setattr__(self, "fix", CAUSES[self.cause].fix)


@dataclass
class Inspection:
    layout: str = "plain"
    files: list[str] = field(default_factory=list)
    tensors: int = 0
    values: int = 0  # floating-point values that were checked
    optimizers: int = 0
    scales: list[float] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # root cause first
    notes: list[str] = field(default_factory=list)  # what the file alone cannot settle
    unreadable: list[str] = field(default_factory=list)
