"""A column with no variance is normalised to NaN

Every batch then holds NaN. The scaler takes the NaN gradients for overflows, skips each step and
halves the scale, so the run looks like an fp16 problem and goes on without learning. Guard the
division, and check the inputs with `torch.isfinite`.
"""

from collections.abc import Callable

import torch

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import mlp, regression_data, sgd


def learn(run: Run, normalise: Callable[[torch.Tensor], torch.Tensor]) -> Steps:
    model, (x, y) = run.track(mlp(run)), regression_data()
    x[:, 3] = 1.0
    scaler = run.scaler()
    yield from train(run, model, run.batches(normalise(x), y), sgd(model), scaler)


def divides_by_zero(run: Run) -> Steps:
    yield from learn(run, normalise=lambda x: (x - x.mean(0)) / x.std(0))


def guards_the_division(run: Run) -> Steps:
    yield from learn(run, normalise=lambda x: (x - x.mean(0)) / x.std(0).clamp(min=1e-6))


CASE = Case(
    Scenario(
        "constant-column",
        divides_by_zero,
        guards_the_division,
        cause="nonfinite-input",
        fix="Clamp the standard deviation away from zero before dividing by it.",
        expect=symptoms.SCALE_COLLAPSES,
    ),
    sources=["found here"],
)
