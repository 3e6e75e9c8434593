"""The loss is rebuilt as a fresh leaf, so backward reaches no parameter

A loss that went through NumPy or `.item()` has no graph, and backward says so. Wrapping it in a
tensor with `requires_grad=True` silences that error and connects nothing. The scaler then asserts;
without one, the run goes on and learns nothing. Keep the loss in torch's own ops.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def rewraps_the_loss(run: Run) -> Steps:
    model, batches = regression(run)

    def criterion(predicted: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        loss = mse_loss(predicted, y)
        return torch.tensor(loss.item(), device=run.device, requires_grad=True)

    scaler = run.scaler(enabled=run.scaling and run.variant == "scaler")
    yield from train(run, model, batches, sgd(model), scaler, criterion)


def keeps_the_graph(run: Run) -> Steps:
    model, batches = regression(run)

    def criterion(predicted: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        loss = mse_loss(predicted, y)
        return loss

    scaler = run.scaler(enabled=run.scaling and run.variant == "scaler")
    yield from train(run, model, batches, sgd(model), scaler, criterion)


CASE = Case(
    Scenario(
        "fresh-leaf",
        rewraps_the_loss,
        keeps_the_graph,
        cause="graph-detached",
        fix="Return the loss as torch computed it, without rebuilding it from `.item()`.",
        variants=["scaler", "no-scaler"],
        expect=lambda run: (
            symptoms.NO_CHECKS_FOR_OPTIMIZER
            if run.variant == "scaler"
            else symptoms.NO_WEIGHT_MOVES
        ),
        inferred=True,
    ),
    sources=["https://github.com/open-mmlab/mmsegmentation/issues/3230"],
)
