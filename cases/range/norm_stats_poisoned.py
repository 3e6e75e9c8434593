"""One overflow ruins BatchNorm's running statistics

The scaler skips the optimizer's step, but the running statistics were updated in the forward pass.
Training goes on well, since it uses each batch's own statistics; evaluation is NaN from then on.
Restore the buffers after a non-finite loss.
"""

import math

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import Batches, regression, regression_data, sgd


def with_one_outlier(run: Run) -> tuple[nn.Module, Batches]:
    model, batches = regression(run, nn.BatchNorm1d(32))
    return model, ([x * 2e4 if step == 5 else x, y] for step, (x, y) in enumerate(batches))


def evaluate(run: Run, model: nn.Module) -> None:
    x, y = (each.to(run.device) for each in regression_data(seed=1))
    with torch.no_grad():
        run.note(validation_loss=mse_loss(model.eval()(x), y))


def trusts_the_skip(run: Run) -> Steps:
    model, batches = with_one_outlier(run)
    for loss in train(run, model, batches, sgd(model), run.scaler()):
        yield loss.detach()
    evaluate(run, model)


def restores_the_buffers(run: Run) -> Steps:
    model, batches = with_one_outlier(run)
    good = [buffer.clone() for buffer in model.buffers()]
    for loss in train(run, model, batches, sgd(model), run.scaler()):
        for buffer, kept in zip(model.buffers(), good, strict=True):
            kept.copy_(buffer) if loss.isfinite() else buffer.copy_(kept)
        yield loss.detach()
    evaluate(run, model)


CASE = Case(
    Scenario(
        "one-outlier",
        trusts_the_skip,
        restores_the_buffers,
        cause="norm-stats-poisoned",
        fix="Keep a copy of the buffers, and restore it after a non-finite loss.",
        expect=symptoms.noted(
            "training recovers, and validation is NaN", "validation_loss", math.isnan
        ),
        needs=[needs.fp16],
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/88474",
        "https://github.com/pytorch/pytorch/issues/90342",
    ],
)
