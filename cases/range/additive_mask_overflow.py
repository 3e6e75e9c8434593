"""An additive mask silently becomes -inf, and a padded row NaN

Multiplying an fp16 mask by -1e9 raises nothing: it gives -inf. A row that is all padding was a
harmless uniform softmax in fp32, and is now NaN, which reaches every gradient. Stay within fp16.

The report's constant turns into -inf in `masked_fill`. The padded row is inferred.
"""

import torch
from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Gate(nn.Module):
    def __init__(self, constant: float) -> None:
        super().__init__()
        self.constant = constant

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        padding = torch.zeros_like(x)
        padding[-1] = 1
        return x + (x + padding * self.constant).softmax(dim=1)


def adds_a_billion(run: Run) -> Steps:
    model, batches = regression(run, Gate(-1e9))
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler)


def adds_ten_thousand(run: Run) -> Steps:
    model, batches = regression(run, Gate(-1e4))
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler)


CASE = Case(
    Scenario(
        "padded-row",
        adds_a_billion,
        adds_ten_thousand,
        cause="mask-overflow",
        fix="Use a mask constant that fits fp16, such as -1e4.",
        expect=symptoms.SCALE_COLLAPSES,
        needs=[needs.fp16],
        inferred=True,
    ),
    sources=["https://github.com/NVIDIA/apex/issues/93"],
)
