"""fp16 autocast with no scaler, and the gradients underflow

CUDA's autocast means fp16 unless told otherwise. A loss that is averaged over millions of elements
has gradients below 6e-8, the least that fp16 holds, and they become 0 on their way back. Adam would
have coped with their size. Add a scaler, or use bf16.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression


def faint_loss(predicted: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return mse_loss(predicted, y) * 1e-7


def has_no_scaler(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-14)
    scaler = run.scaler(enabled=False)
    yield from train(run, model, batches, optimizer, scaler, faint_loss)


def has_a_scaler(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-14)
    scaler = run.scaler(init_scale=2.0**16)
    yield from train(run, model, batches, optimizer, scaler, faint_loss)


CASE = Case(
    Scenario(
        "faint-loss",
        has_no_scaler,
        has_a_scaler,
        cause="fp16-without-scaler",
        fix="Enable the `GradScaler`.",
        expect=symptoms.loss_worse_by(10),
        needs=[needs.fp16],
        inferred=True,
    ),
    sources=["https://github.com/engichang1467/Open-Rig3R/issues/35"],
)
