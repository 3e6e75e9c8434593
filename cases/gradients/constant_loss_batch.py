"""One batch has no valid sample, and its stand-in loss has no graph

A loss function that returns a constant zero when every sample was dropped works for epochs, until
that batch comes. No parameter then gets a gradient, and the scaler asserts. Skip the batch whole.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import Batches, regression, sgd


def with_one_empty_batch(run: Run) -> tuple[nn.Module, Batches]:
    model, batches = regression(run)
    return model, ([x, y, y.isfinite() & (step != 9)] for step, (x, y) in enumerate(batches))


def masked_loss(predicted: torch.Tensor, y: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    if not valid.any():
        return torch.zeros((), device=y.device, requires_grad=True)
    return mse_loss(predicted[valid], y[valid])


def steps_on_a_constant(run: Run) -> Steps:
    model, batches = with_one_empty_batch(run)
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler, masked_loss)


def skips_the_batch(run: Run) -> Steps:
    model, batches = with_one_empty_batch(run)
    batches = (batch for batch in batches if batch[2].any())
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler, masked_loss)


CASE = Case(
    Scenario(
        "empty-batch",
        steps_on_a_constant,
        skips_the_batch,
        cause="graph-detached",
        fix="Skip a batch that has no valid sample, with its backward pass and its step.",
        expect=symptoms.NO_CHECKS_FOR_OPTIMIZER,
        inferred=True,
    ),
    sources=["https://github.com/ecmwf/WeatherGenerator/issues/356"],
)
