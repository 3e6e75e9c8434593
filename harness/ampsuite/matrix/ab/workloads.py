"""Turns the command's options into the workloads that workers load."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ampsuite.errors import UserError
from ampsuite.matrix.ab.experiment import WorkOrder

PRECISIONS = ("fp32", "fp16", "bf16")


def step_workloads(steps: Sequence[str]) -> list[WorkOrder]:
    """One workload for each FILE or FILE:FUNCTION."""
    found = list(dict.fromkeys(map(_locate, steps)))
    workloads = []
    for file, function in found:
        # A record is published, so a name holds no more of the path than tells it apart.
        namesakes = [other for other, _ in found if other.name == file.name and other != file]
        label = f"{file.parent.name}/{file.name}" if namesakes else file.name
        workloads.append(WorkOrder(f"{label}:{function}", ("load_step", str(file), function)))
    return workloads


def case_order(name: str, precision: str, own: Sequence[Path]) -> WorkOrder:
    return WorkOrder(f"{name} {precision}", ("load_case", name, precision, *map(str, own)))


@dataclass(frozen=True)
class CaseChoice:
    own: Sequence[Path]  # a team's folders of cases
    wanted: Sequence[str]  # a case's name stands for all of its forms, and no name for every case
    precisions: Sequence[str]

    def among(self, known: Sequence[str]) -> list[WorkOrder]:
        chosen = [] if self.wanted else list(known)
        for name in self.wanted:
            forms = [each for each in known if name in (each, each.partition("/")[0])]
            if not forms:
                raise UserError(f"there is no workload {name!r}; choose from {', '.join(known)}")
            chosen += forms
        return [
            case_order(name, precision, self.own)
            for name in dict.fromkeys(chosen)
            for precision in self.precisions
        ]


def split_names(options: Sequence[str]) -> list[str]:
    """Options may be repeated, or hold comma-separated lists."""
    names = (name.strip() for option in options for name in option.split(","))
    return list(dict.fromkeys(filter(None, names)))


def parse_precisions(options: Sequence[str]) -> list[str]:
    precisions = split_names([option.lower() for option in options])
    for name in precisions:
        if name not in PRECISIONS:
            raise UserError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
    return precisions or ["fp16"]


def _locate(step: str) -> tuple[Path, str]:
    name, colon, function = step.rpartition(":")
    if not colon or not function.isidentifier() or Path(step).is_file():
        name, function = step, "step"
    file = Path(name.rstrip(":")).expanduser()
    if not file.is_file():
        raise UserError(f"{file}: no such file; --step takes FILE.py or FILE.py:FUNCTION")
    if file.suffix != ".py":
        raise UserError(f"{file}: not a Python file; --step takes FILE.py or FILE.py:FUNCTION")
    return file.absolute(), function
