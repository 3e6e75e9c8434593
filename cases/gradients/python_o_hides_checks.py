"""`python -O` removes the "No inf checks" error, and a stale optimizer steps silently

Up to torch 2.10 the scaler's checks are `assert` statements, which `-O` and `PYTHONOPTIMIZE` strip.
An optimizer that holds the wrong tensors then passes through `step()` in silence, and in a run with
a second, healthy optimizer nothing ever raises. Here the scaler's own source is compiled as `-O`
compiles it. Build the optimizer from the model that runs.
"""

import copy
from typing import Any

from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.compat.optimized import without_asserts
from ampsuite.models.toy import mlp, regression_data, sgd


def fit(run: Run, model: nn.Module, optimizer: Any) -> Steps:
    other, scaler = mlp(run), without_asserts(run.scaler())
    other_optimizer = sgd(other)
    run.track(model)
    for x, y in run.batches(*regression_data()):
        model.zero_grad()
        other.zero_grad()
        with run.autocast():
            loss, other_loss = mse_loss(model(x), y), mse_loss(other(x), y)
        scaler.scale(loss + other_loss).backward()
        scaler.step(optimizer)
        scaler.step(other_optimizer)
        scaler.update()
        yield loss


def has_a_stale_optimizer(run: Run) -> Steps:
    model = mlp(run)
    optimizer = sgd(model)
    model = copy.deepcopy(model)
    yield from fit(run, model, optimizer)


def has_the_right_optimizer(run: Run) -> Steps:
    model = mlp(run)
    model = copy.deepcopy(model)
    optimizer = sgd(model)
    yield from fit(run, model, optimizer)


CASE = Case(
    Scenario(
        "stale-optimizer",
        has_a_stale_optimizer,
        has_the_right_optimizer,
        cause="optimizer-params-replaced",
        fix="Build the optimizer after copying the model.",
        expect={"1.13": symptoms.NO_WEIGHT_MOVES, "2.11": symptoms.NO_CHECKS_FOR_OPTIMIZER},
        steps=12,
    ),
    sources=["found here"],
)
