"""`masked_fill` with -1e9 does not fit fp16

Under autocast the scores are fp16, whose least value is -65504, and `masked_fill` refuses to round.
Take the constant from the tensor's own dtype.
"""

from collections.abc import Callable

import torch
from torch import nn

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Gate(nn.Module):
    def __init__(self, fill: Callable[[torch.Tensor], float]) -> None:
        super().__init__()
        self.fill = fill

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        padding = torch.arange(32, device=x.device) >= 24
        return x + x.masked_fill(padding, self.fill(x)).softmax(dim=1)


def fills_with_a_billion(run: Run) -> Steps:
    model, batches = regression(run, Gate(lambda scores: -1e9))
    yield from train(run, model, batches, sgd(model), run.scaler())


def fills_with_the_least_value(run: Run) -> Steps:
    model, batches = regression(run, Gate(lambda scores: torch.finfo(scores.dtype).min))
    yield from train(run, model, batches, sgd(model), run.scaler())


CASE = Case(
    Scenario(
        "masked-fill",
        fills_with_a_billion,
        fills_with_the_least_value,
        cause="mask-overflow",
        fix="Fill with `torch.finfo(scores.dtype).min` instead of -1e9.",
        expect=Raises(
            RuntimeError, "cannot be converted to type .*Half without overflow", "forward"
        ),
        needs=[needs.fp16],
    ),
    sources=["https://github.com/NVIDIA/apex/issues/1052"],
)
