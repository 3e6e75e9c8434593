"""The stages of a sweep: which subjects each mode takes, and in batches of what size."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ampsuite.sweep.modes.checkpointed import checkpointed
from ampsuite.sweep.modes.choosing import COMMON, MLP, has_compile
from ampsuite.sweep.modes.compiled import INDUCTOR_SAMPLE, compiled, inductor
from ampsuite.sweep.modes.distributed import distributed, two_ranks
from ampsuite.sweep.modes.eager import eager
from ampsuite.sweep.modes.exported import exported
from ampsuite.sweep.modes.func import func
from ampsuite.sweep.subjects.model import Breadth, Subject, SubjectKind
from ampsuite.sweep.trial import SweepTrial


def _is_for_every_mode(subject: Subject) -> bool:
    return subject.origin != SubjectKind.OPTIMIZER and subject.breadth != Breadth.EAGER


@dataclass(frozen=True)
class Stage:
    mode: str
    plan: Callable[[Subject, str], Iterator[SweepTrial]]
    batch: int  # subjects a fork: enough to pay for the fork, and for what it imports
    takes: Callable[[Subject], bool] = _is_for_every_mode
    exists: Callable[[], bool] = lambda: True  # on this release
    needs: str = ""  # a program, on a CPU
    time_factor: int = 1  # times the usual time limit

    def lacks(self, device: str) -> bool:
        return bool(self.needs) and device == "cpu" and not shutil.which(self.needs)


_has_distributed = torch.distributed.is_available

# The longest batches first.
STAGES = (
    Stage(
        "compile",
        inductor,
        10,
        lambda s: s.name in INDUCTOR_SAMPLE,
        has_compile,
        "g++",
        time_factor=5,
    ),
    Stage("compile", compiled, 120, exists=has_compile),
    Stage("export", exported, 200),
    Stage("distributed", distributed, 10, lambda s: s.name in COMMON, _has_distributed),
    Stage("distributed", two_ranks, 1, lambda s: s.name == MLP, _has_distributed),
    Stage("func", func, 120, exists=lambda: hasattr(torch, "func")),
    Stage("checkpoint", checkpointed, 200),
    Stage("eager", eager, 60, lambda subject: True),
)
