"""An epsilon of 1e-8 rounds to zero in fp16

The guard in `x / (y + 1e-8)` is gone when `y` is fp16, whose least positive value is 6e-8. A zero
then divides a zero. Do the division in fp32.
"""

from collections.abc import Callable

import torch
from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Sign(nn.Module):
    def __init__(self, divide: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.divide = divide

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        positive = x.detach().relu()
        return x * self.divide(positive)


def guards_in_fp16(run: Run) -> Steps:
    model, batches = regression(run, Sign(lambda x: x / (x + 1e-8)))
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler)


def guards_in_fp32(run: Run) -> Steps:
    model, batches = regression(run, Sign(lambda x: x / (x.float() + 1e-8)))
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler)


CASE = Case(
    Scenario(
        "epsilon",
        guards_in_fp16,
        guards_in_fp32,
        cause="underflow",
        fix="Cast the denominator to fp32 before adding the epsilon.",
        expect=symptoms.SCALE_COLLAPSES,
        needs=[needs.fp16],
    ),
    sources=["https://github.com/rwightman/efficientdet-pytorch/issues/291"],
)
