"""A long sum overflows fp16 before it is divided into a mean

A matmul that pools over many positions returns its sum in fp16, on CUDA as on the CPU. The mean
would be small, but the sum is inf first. Divide the weights before the product.
"""

from collections.abc import Callable

import torch
from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd

POSITIONS = 512


class Pool(nn.Module):
    """Adds the mean of a bright, constant feature map."""

    def __init__(self, mean: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.mean = mean

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = torch.ones(1, POSITIONS, device=x.device)
        features = torch.full((POSITIONS, 32), 200.0, device=x.device)
        return x + self.mean(mask, features) / 1000


def divides_after(run: Run) -> Steps:
    model, batches = regression(run, Pool(lambda mask, features: (mask @ features) / POSITIONS))
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler)


def divides_before(run: Run) -> Steps:
    model, batches = regression(run, Pool(lambda mask, features: (mask / POSITIONS) @ features))
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler)


CASE = Case(
    Scenario(
        "pooling",
        divides_after,
        divides_before,
        cause="forward-overflow",
        fix="Divide the pooling weights before the product instead of the sum after it.",
        expect=symptoms.SCALE_COLLAPSES,
        needs=[needs.fp16],
        inferred=True,
    ),
    sources=["https://github.com/huggingface/transformers/issues/25938"],
)
