"""A custom autograd function's backward runs outside autocast

Forward runs under autocast and returns 16 bits. Backward runs with autocast off, where that 16-bit
gradient meets the saved fp32 weight. Decorate the two with `custom_fwd` and `custom_bwd`, or align
the dtypes by hand as here, which works on every release and device.
"""

from typing import Any

import torch
from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Layer(nn.Linear):
    def __init__(self, function: Any) -> None:
        super().__init__(32, 32, bias=False)
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function.apply(x, self.weight)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return x @ weight


def mixes_dtypes(run: Run) -> Steps:
    class Function(Product):
        @staticmethod
        def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            x, weight = ctx.saved_tensors
            return gradient @ weight.T, x.T @ gradient

    model, batches = regression(run, Layer(Function))
    yield from train(run, model, batches, sgd(model), run.scaler())


def aligns_dtypes(run: Run) -> Steps:
    class Function(Product):
        @staticmethod
        def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            x, weight = (saved.to(gradient.dtype) for saved in ctx.saved_tensors)
            return gradient @ weight.T, x.T @ gradient

    model, batches = regression(run, Layer(Function))
    yield from train(run, model, batches, sgd(model), run.scaler())


CASE = Case(
    Scenario(
        "backward",
        mixes_dtypes,
        aligns_dtypes,
        cause="custom-function-dtype",
        fix="In `backward`, cast the saved tensors to the gradient's dtype.",
        expect=symptoms.mixed_dtypes("backward"),
    ),
    sources=["https://github.com/pytorch/ao/issues/4616"],
)
