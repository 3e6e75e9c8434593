"""Clipping sees gradients that are still scaled

Scaled gradients are always far over the limit, so they are clipped to it and then divided by the
scale: a limit of 1.0 acts as 1/1024 here, and as 1/65536 by default. Nothing raises, and the loss
all but stops falling. Call `scaler.unscale_(optimizer)` first.
"""

from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression, sgd


def clips_scaled_gradients(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        yield loss


def unscales_first(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        yield loss


CASE = Case(
    Scenario(
        "by-norm",
        clips_scaled_gradients,
        unscales_first,
        cause="clip-before-unscale",
        fix="Call `scaler.unscale_(optimizer)` before clipping.",
        expect=symptoms.loss_worse_by(5),
    ),
    sources=[
        "https://github.com/Lightning-AI/pytorch-lightning/issues/9599",
        "https://github.com/pytorch/pytorch/issues/40907",
    ],
)
