"""Shrinks a failing trial, and looks for a root that is not the subject's own."""

import dataclasses
from collections.abc import Callable, Iterator

from ampsuite.sweep import grouping, shortcuts
from ampsuite.sweep.judge import Difference
from ampsuite.sweep.modes.choosing import halves
from ampsuite.sweep.subjects import programs
from ampsuite.sweep.trial import SweepTrial

# Runs another trial, and gives its difference if that is the same one.
ShownBy = Callable[[SweepTrial], Difference | None]


def _simpler(trial: SweepTrial) -> Iterator[SweepTrial]:
    if trial.earlier:
        yield dataclasses.replace(trial, earlier=None)
    for sample in programs.smaller(trial.sample.program):
        # torch.export would fail on such a program for a reason of its own.
        if (
            trial.transform.family != "export"
            or not programs.features(sample.program) & programs.BY_HAND
        ):
            yield dataclasses.replace(trial, sample=sample)


def shrunk(
    trial: SweepTrial, found: Difference, shown_by: ShownBy
) -> tuple[SweepTrial, Difference]:
    for simpler in _simpler(trial):
        if again := shown_by(simpler):
            return shrunk(simpler, again, shown_by)
    return trial, found


def _with_block_outside(trial: SweepTrial) -> SweepTrial:
    sample = dataclasses.replace(trial.sample, body=trial.sample.plain, plain=())
    amp = None if trial.amp else halves(trial.device)[0]
    return dataclasses.replace(trial, sample=sample, amp=amp)


def cause(trial: SweepTrial, found: Difference, shown_by: ShownBy) -> str:
    """What cures the difference when it is taken away."""
    if found.kind == "state":
        return f"leak-{grouping.message_label(found.message)}"
    if trial.transform.cause:
        return trial.transform.cause
    in_backward = found.place[0] == 1 or found.kind == "raises"
    traces_backward = trial.transform.family == "compile" and trial.training and in_backward
    if traces_backward and not shown_by(dataclasses.replace(trial, backward_inside=True)):
        return "backward-under-autocast"
    for name, without in shortcuts.turned_off(trial):
        with without:
            if not shown_by(trial):
                return name
    has_own_block = trial.transform.controlled and trial.sample.plain and not trial.sample.program
    if has_own_block and found.kind != "raises" and not shown_by(_with_block_outside(trial)):
        return "disabled-block-inside" if trial.amp else "block-inside"
    for name, tried in trial.transform.workarounds:
        worked_around = dataclasses.replace(trial.transform, tried=tried)
        if not shown_by(dataclasses.replace(trial, transform=worked_around)):
            return name
    return ""
