"""A `no_grad` forward cuts the graph of a later forward in the same autocast region

Autocast keeps the 16-bit copy of each weight for the rest of the region. Up to torch 2.10, a copy
made under `no_grad` has no graph, and the forward pass that trains then reuses it. Teacher passes,
pseudo-labels and target networks all do this. Give the `no_grad` pass a region of its own.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps
from ampsuite.models.toy import regression, sgd


def shares_the_region(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            with torch.no_grad():
                guess = model(x)
            loss = mse_loss(model(x), 0.9 * y + 0.1 * guess)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def has_two_regions(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast(), torch.no_grad():
            guess = model(x)
        with run.autocast():
            loss = mse_loss(model(x), 0.9 * y + 0.1 * guess)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


CASE = Case(
    Scenario(
        "teacher-pass",
        shares_the_region,
        has_two_regions,
        cause="stale-autocast-cache",
        fix="Give the `no_grad` pass an autocast region of its own.",
        expect={
            "1.13": Raises(RuntimeError, "does not require grad", "backward|_engine_run_backward"),
            "2.11": CORRECT,
        },
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/112583",
        "https://github.com/Lightning-AI/pytorch-lightning/issues/19810",
    ],
)
