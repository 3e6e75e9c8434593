"""Fused AdamW applies an overflowed step after `unscale_`

In torch 2.0.0 the fused kernel is told of an overflow only if `unscale_` was not called before,
so every run that clips is unprotected. 2.0.1 fixed it. Only a GPU runs that kernel on that
release: the expectation comes from the report.
"""

import torch
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import overflow_once, regression


def fit(run: Run, fused: bool) -> Steps:
    model, batches = regression(run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
    scaler = run.scaler(enabled=True)
    overflow_once(model.get_parameter("0.weight"), at=5)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 5.0)
        scaler.step(optimizer)
        scaler.update()
        yield loss


def uses_fused_adamw(run: Run) -> Steps:
    yield from fit(run, fused=True)


def uses_plain_adamw(run: Run) -> Steps:
    yield from fit(run, fused=False)


CASE = Case(
    Scenario(
        "after-unscale",
        uses_fused_adamw,
        uses_plain_adamw,
        cause="torch-bug",
        fix="Build AdamW with `fused=False`.",
        expect=CORRECT,
        on_cuda={"2.0.0": symptoms.WEIGHTS_RUINED, "2.0.1": CORRECT},
        needs=[needs.fused("AdamW")],
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/95781",
        "https://github.com/pytorch/pytorch/pull/95847",
        "https://github.com/karpathy/nanoGPT/issues/167",
    ],
)
