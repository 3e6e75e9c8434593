"""The schedule advances although the scaler skipped the step

While the scale settles, the scaler skips steps and the scheduler does not know. A short schedule or
warm-up is partly spent before the first weight moves. Step the scheduler only if the scale did not
fall. That test also works with fused optimizers, whose `step()` is called even when it skips.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import Batches, mlp, regression_data, sgd


def setup(run: Run) -> tuple[nn.Module, Batches, Any, Any, Any]:
    """One batch of all the data, so that a skipped step does not change what the others see."""
    model, batches = run.track(mlp(run)), run.batches(*regression_data(), size=128)
    optimizer = sgd(model, lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.85)
    return model, batches, optimizer, schedule, run.scaler(init_scale=2.0**26)


def always_advances(run: Run) -> Steps:
    model, batches, optimizer, schedule, scaler = setup(run)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        yield loss


def advances_with_the_optimizer(run: Run) -> Steps:
    model, batches, optimizer, schedule, scaler = setup(run)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scale = scaler.get_scale()
        scaler.update()
        if scaler.get_scale() >= scale:
            schedule.step()
        yield loss


CASE = Case(
    Scenario(
        "while-settling",
        always_advances,
        advances_with_the_optimizer,
        cause="scheduler-on-skipped-step",
        fix="Step the scheduler only if `update()` did not lower the scale.",
        expect=symptoms.loss_worse_by(1.5),
        needs=[needs.fp16],
        steps=56,  # until the rate has decayed, so that the steps skipped at first no longer count
    ),
    sources=["https://github.com/huggingface/transformers/issues/11106"],
)
