"""`zero_grad()` runs between backward and step

Up to torch 1.13 `zero_grad()` fills gradients with zeros, so the step is taken and changes nothing.
From 2.0 it sets them to None, and the same code meets the scaler's assertion. That is why an
upgrade seems to cause the error: it only brings it to light. Clear before backward or after step.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression, sgd


def clears_before_the_step(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        optimizer.zero_grad()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def clears_after_the_step(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()
        scaler.update()
        yield loss


CASE = Case(
    Scenario(
        "default-zero-grad",
        clears_before_the_step,
        clears_after_the_step,
        cause="grads-cleared-before-step",
        fix="Move `zero_grad()` after `scaler.step()`.",
        expect={"1.13": symptoms.NO_WEIGHT_MOVES, "2.0": symptoms.NO_CHECKS_FOR_OPTIMIZER},
    ),
    sources=["found here"],
)
