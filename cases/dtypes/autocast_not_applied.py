"""Autocast is on, and the model runs in fp32

A region casts only what runs inside it. With the forward pass before the region, training is
healthy, and as slow and as large as in fp32. Move the forward pass in.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression, sgd


def wraps_only_the_loss(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        prediction = model(x)
        with run.autocast():
            loss = mse_loss(prediction, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.note(model_ran_in_fp32=prediction.dtype == torch.float32)
        yield loss


def wraps_the_model_too(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            prediction = model(x)
            loss = mse_loss(prediction, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.note(model_ran_in_fp32=prediction.dtype == torch.float32)
        yield loss


CASE = Case(
    Scenario(
        "only-the-loss",
        wraps_only_the_loss,
        wraps_the_model_too,
        cause="autocast-not-applied",
        fix="Move the forward pass inside the autocast region.",
        expect=symptoms.noted("the model's output is fp32", "model_ran_in_fp32", bool),
        steps=12,
    ),
)
