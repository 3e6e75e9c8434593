"""Fused Adam unscales gradients that `unscale_` already has

In torch 1.13 the fused kernel divides by the scale whatever came before. Adam hides a constant
factor until the gradients sink below its epsilon, so the model merely learns worse. Use the unfused
optimizer. Only a GPU runs that kernel on that release: the expectation comes from the report.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import regression


def fit(run: Run, fused: bool) -> Steps:
    model, batches = regression(run)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3, fused=fused)
    scaler = run.scaler(init_scale=2.0**13)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        yield loss


def uses_fused_adam(run: Run) -> Steps:
    yield from fit(run, fused=True)


def uses_plain_adam(run: Run) -> Steps:
    yield from fit(run, fused=False)


CASE = Case(
    Scenario(
        "after-unscale",
        uses_fused_adam,
        uses_plain_adam,
        cause="double-unscale",
        fix="Build Adam with `fused=False`.",
        expect=CORRECT,
        on_cuda={"1.13": symptoms.loss_worse_by(5), "2.0": CORRECT},
        needs=[needs.fused("Adam")],
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/90752",
        "https://github.com/Lightning-AI/pytorch-lightning/issues/15501",
        "https://github.com/pytorch/pytorch/pull/94060",
    ],
)
