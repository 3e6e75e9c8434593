"""`custom_bwd` fails on a function that has `setup_context`

`custom_fwd` notes autocast's state on the first argument of `forward`, which it takes for `ctx`.
With a separate `setup_context` that argument is the user's tensor, and `custom_bwd` finds nothing
on the real `ctx`. Let `forward` take `ctx`.
"""

from typing import Any

import torch

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.compat.api import custom_bwd, custom_fwd
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def fit(run: Run, activation: Any) -> Steps:
    model, batches = regression(run)

    def forward(x: torch.Tensor) -> torch.Tensor:
        return model[2](activation.apply(model[0](x)))

    scaler = run.scaler()
    yield from train(run, forward, batches, sgd(model), scaler)


def has_setup_context(run: Run) -> Steps:
    class Sine(torch.autograd.Function):
        @staticmethod
        @custom_fwd(run.device)
        def forward(x: torch.Tensor) -> torch.Tensor:
            return x.sin()

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
            ctx.save_for_backward(*inputs)

        @staticmethod
        @custom_bwd(run.device)
        def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
            return gradient * ctx.saved_tensors[0].cos()

    yield from fit(run, Sine)


def forward_takes_ctx(run: Run) -> Steps:
    class Sine(torch.autograd.Function):
        @staticmethod
        @custom_fwd(run.device)
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        @custom_bwd(run.device)
        def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
            return gradient * ctx.saved_tensors[0].cos()

    yield from fit(run, Sine)


CASE = Case(
    Scenario(
        "backward",
        has_setup_context,
        forward_takes_ctx,
        cause="torch-bug",
        fix="Let `forward` take `ctx`, and remove `setup_context`.",
        expect=Raises(AttributeError, "fwd_used_autocast", "decorate_bwd"),
        needs=[needs.torch_from("2.0", "`setup_context`")],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/132388"],
)
