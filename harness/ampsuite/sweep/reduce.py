"""Shrinks a failing trial, and looks for a root that is not the subject's own."""

import dataclasses
from collections.abc import Callable, Iterator

import torch

from ampsuite.sweep import roots
from ampsuite.sweep.judge import Difference
from ampsuite.sweep.observe import restoring
from ampsuite.sweep.subjects import programs
from ampsuite.sweep.trial import Trial

# Runs another trial, and gives its difference if that is the same one.
ShownBy = Callable[[Trial], Difference | None]


def _simpler(trial: Trial) -> Iterator[Trial]:
    if trial.earlier:
        yield dataclasses.replace(trial, earlier=None)
    for sample in programs.smaller(trial.sample.program):
        yield dataclasses.replace(trial, sample=sample)


def shrunk(trial: Trial, found: Difference, shown_by: ShownBy) -> tuple[Trial, Difference]:
    for simpler in _simpler(trial):
        if again := shown_by(simpler):
            return shrunk(simpler, again, shown_by)
    return trial, found


def cause(trial: Trial, found: Difference, shown_by: ShownBy) -> str:
    """What cures the difference when it is taken away, or else what the message names."""
    if found.kind == "state":
        return f"leak-{roots.message_label(found.message)}"
    traces_backward = trial.way.family == "compile" and trial.training
    if traces_backward and not shown_by(dataclasses.replace(trial, backward_inside=True)):
        return "backward-under-autocast"
    if trial.sample.members and not trial.way.whole:
        with restoring(trial.device):
            torch.set_autocast_cache_enabled(False)
            if not shown_by(trial):
                return "weight-cache"
    if found.kind == "warning" or roots.names_its_cause(found.message):
        return roots.message_label(found.message)
    return ""
