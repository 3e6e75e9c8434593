"""A finite loss has a NaN gradient at any scale

The square root has an infinite slope at 0, and a distance matrix has zeros on its diagonal. The
loss looks fine, the gradient is NaN, and the scaler skips every step as if it were an overflow. Add
a small constant under the root.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def learn(run: Run, distance: Callable[[torch.Tensor], torch.Tensor]) -> Steps:
    model, batches = regression(run)

    def criterion(predicted: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        gaps = predicted.float() - predicted.float().T
        return mse_loss(predicted, y) + 0.01 * distance(gaps).mean()

    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler, criterion)


def roots_zero(run: Run) -> Steps:
    yield from learn(run, distance=lambda gaps: (gaps * gaps).sqrt())


def guards_the_root(run: Run) -> Steps:
    yield from learn(run, distance=lambda gaps: (gaps * gaps + 1e-6).sqrt())


CASE = Case(
    Scenario(
        "sqrt-of-zero",
        roots_zero,
        guards_the_root,
        cause="nonfinite-gradient",
        fix="Add a small constant under the square root.",
        expect=symptoms.SCALE_COLLAPSES,
    ),
    sources=["found here"],
)
