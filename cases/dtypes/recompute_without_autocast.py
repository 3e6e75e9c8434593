"""Hand-written activation checkpointing recomputes without autocast

The recompute happens during backward, outside the autocast region of the first pass, so its 16-bit
input meets fp32 weights. `torch.utils.checkpoint` restores autocast for that reason, and a copy of
it has to as well.
"""

import contextlib
from typing import Any

import torch
from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: nn.Module, context: Any) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.layer, ctx.context = layer, context
        return layer(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), ctx.context():
            output = ctx.layer(x)
        output.backward(gradient)
        return x.grad, None, None


class Checkpointed(nn.Module):
    def __init__(self, recompute_under: Any) -> None:
        super().__init__()
        self.layer, self.recompute_under = nn.Linear(32, 32), recompute_under

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return Recompute.apply(x, self.layer, self.recompute_under)


def recomputes_plainly(run: Run) -> Steps:
    model, batches = regression(run, Checkpointed(recompute_under=contextlib.nullcontext))
    yield from train(run, model, batches, sgd(model), run.scaler())


def restores_autocast(run: Run) -> Steps:
    model, batches = regression(run, Checkpointed(recompute_under=lambda: run.autocast()))
    yield from train(run, model, batches, sgd(model), run.scaler())


CASE = Case(
    Scenario(
        "own-checkpoint",
        recomputes_plainly,
        restores_autocast,
        cause="custom-function-dtype",
        fix="Run the recomputation under the same autocast as the first pass.",
        expect=symptoms.mixed_dtypes("forward"),
    ),
    sources=["https://github.com/pytorch/pytorch/issues/37730"],
)
