"""Fused Adam loads an unfused checkpoint, and applies an overflowed step

The checkpoint's groups overwrite `fused`, while the optimizer goes on telling the scaler that it
checks for overflow itself. On torch 1.13, with `unscale_` called for clipping, nothing raises and
nobody checks, so the first overflow goes into the weights. Later releases assert. Build the
optimizer as it was saved.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.case.model import save_and_load
from ampsuite.models.toy import Batches, adam, overflow_once, regression


def clipped(run: Run, model: nn.Sequential, batches: Batches, optimizer: Any) -> Steps:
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


def turns_fused_on(run: Run) -> Steps:
    model, batches = regression(run)
    saved = save_and_load(adam(model).state_dict())
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    optimizer.load_state_dict(saved)
    yield from clipped(run, model, batches, optimizer)


def builds_it_as_saved(run: Run) -> Steps:
    model, batches = regression(run)
    saved = save_and_load(adam(model).state_dict())
    optimizer = torch.optim.Adam(model.parameters(), fused=saved["param_groups"][0]["fused"])
    optimizer.load_state_dict(saved)
    yield from clipped(run, model, batches, optimizer)


CASE = Case(
    Scenario(
        "with-clipping",
        turns_fused_on,
        builds_it_as_saved,
        cause="fused-flag-mismatch",
        fix="Build the optimizer with the `fused` setting that the checkpoint was saved with.",
        expect={"1.13": symptoms.WEIGHTS_RUINED, **symptoms.UNFUSED_KERNEL_ASSERTS},
        needs=[needs.fused_flag],
    ),
    sources=["found here"],
)
