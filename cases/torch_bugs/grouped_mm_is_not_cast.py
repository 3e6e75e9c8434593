"""Autocast does not cast the operands of `grouped_mm`

It is the matmul of a mixture of experts, and has no rule as the other matmuls do. Tokens that come
from a `Linear` are 16-bit, the experts' weights are fp32, and the op refuses the pair. Cast the
weights yourself.
"""

import torch
from torch import nn

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Experts(nn.Module):
    """Two experts, each with half of the batch."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.weights, self.dtype = nn.Parameter(torch.eye(32).repeat(2, 1, 1)), dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        ends = torch.tensor([len(x) // 2, len(x)], dtype=torch.int32)
        return nn.functional.grouped_mm(x, self.weights.to(self.dtype), offs=ends)


def leaves_it_to_autocast(run: Run) -> Steps:
    model, batches = regression(run, Experts(torch.float32))
    yield from train(run, model, batches, sgd(model), run.scaler())


def casts_the_weights(run: Run) -> Steps:
    model, batches = regression(run, Experts(run.dtype))
    yield from train(run, model, batches, sgd(model), run.scaler())


CASE = Case(
    Scenario(
        "experts",
        leaves_it_to_autocast,
        casts_the_weights,
        cause="torch-bug",
        fix="Cast the experts' weights to autocast's dtype yourself.",
        expect=Raises(RuntimeError, "same dtype", "grouped_mm"),
        needs=[needs.torch_from("2.10", "`grouped_mm`"), needs.cpu],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/174763"],
)
