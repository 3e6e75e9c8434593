"""A new scaler is made for every epoch

Each one starts at 65536 and skips steps until it is back where the last one was. With short epochs
that is most of the run. Make one scaler, outside the loop.
"""

from itertools import islice

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def steep_loss(predicted: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return 20 * mse_loss(predicted, y)


def makes_one_each_epoch(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model, lr=0.0025)
    for _ in range(6):
        scaler = run.scaler(init_scale=2.0**16)
        yield from train(run, model, islice(batches, 8), optimizer, scaler, steep_loss)


def makes_one(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model, lr=0.0025)
    scaler = run.scaler(init_scale=2.0**16)
    for _ in range(6):
        yield from train(run, model, islice(batches, 8), optimizer, scaler, steep_loss)


CASE = Case(
    Scenario(
        "inside-the-loop",
        makes_one_each_epoch,
        makes_one,
        cause="scaler-state-lost",
        fix="Create one scaler, outside the loop over epochs.",
        expect=symptoms.MORE_STEPS_SKIPPED,
        needs=[needs.fp16],
        steps=48,
    ),
    sources=["https://github.com/conservationtechlab/animl-py/pull/304"],
)
