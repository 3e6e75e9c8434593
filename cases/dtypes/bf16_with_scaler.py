"""bf16 parameters under a scaler

bf16 has fp32's range, so it needs no scaler, and CUDA's unscale kernel does not take it. The CPU's
does, and fake CUDA tensors run no kernel, so only a GPU can show this. Turn the scaler off.
"""

from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.compat.api import UNSCALING_FUNCTION
from ampsuite.models.toy import regression, sgd, trains_plainly


def fit(run: Run, scaler: Any) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(run.track(model.to(torch.bfloat16)))
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast(run.device, dtype=torch.bfloat16):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def scales_bf16(run: Run) -> Steps:
    yield from fit(run, run.scaler())


def has_no_scaler(run: Run) -> Steps:
    yield from fit(run, run.scaler(enabled=False))


CASE = Case(
    Scenario(
        "bf16-model",
        scales_bf16,
        has_no_scaler,
        cause="bf16-with-scaler",
        fix="Disable the scaler: bf16 does not need one.",
        expect=Raises(
            RuntimeError, "unscale_cuda.* not implemented for 'BFloat16'", UNSCALING_FUNCTION
        ),
        twin=trains_plainly,
        needs=[needs.cuda, needs.bf16],
    ),
    sources=["https://github.com/decoderesearch/SAELens/pull/723"],
)
