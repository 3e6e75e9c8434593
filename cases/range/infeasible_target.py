"""The target is a class that the model has masked out

Masking a class with -inf is fine until a label names it. That loss is infinite in any precision.
Unlike CTC's, its gradient is finite, so the scaler skips nothing: the mean loss reads inf and hides
whatever the model does. Leave such labels out with `ignore_index`.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression_data, sgd


def classify(run: Run, ignore_index: int) -> Steps:
    model = run.track(nn.Linear(8, 3).to(run.device))
    x, y = regression_data()
    labels = (y.squeeze(1) > 0).long()
    labels[::16] = 2
    retired = torch.tensor([0, 0, -torch.inf], device=run.device)

    def criterion(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(logits.float() + retired, labels, ignore_index=ignore_index)

    scaler = run.scaler()
    yield from train(run, model, run.batches(x, labels), sgd(model, 0.5), scaler, criterion)


def keeps_retired_labels(run: Run) -> Steps:
    yield from classify(run, ignore_index=-100)


def ignores_retired_labels(run: Run) -> Steps:
    yield from classify(run, ignore_index=2)


CASE = Case(
    Scenario(
        "masked-class",
        keeps_retired_labels,
        ignores_retired_labels,
        cause="infeasible-target",
        fix="Leave the masked class's labels out of the loss with `ignore_index`.",
        expect=symptoms.NAN_LOSS,
    ),
    sources=["found here"],
)
