"""`torch.cat` refuses fp16 tensors under bf16 CPU autocast

The CPU's autocast promotes the operands of `cat` to the widest dtype, and knows only its own 16-bit
one. Features that were stored in fp16 raise, though `cat` takes them with autocast off. Make them
fp32 first.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.toy import regression, sgd


def fit(run: Run, dtype: torch.dtype) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model)
    for x, y in batches:
        stored = x.half().chunk(2, dim=1)
        optimizer.zero_grad()
        with run.autocast(torch.bfloat16):
            loss = mse_loss(model(torch.cat([part.to(dtype) for part in stored], dim=1)), y)
        loss.backward()
        optimizer.step()
        yield loss


def joins_fp16(run: Run) -> Steps:
    yield from fit(run, dtype=torch.float16)


def joins_fp32(run: Run) -> Steps:
    yield from fit(run, dtype=torch.float32)


CASE = Case(
    Scenario(
        "stored-features",
        joins_fp16,
        joins_fp32,
        cause="torch-bug",
        fix="Cast the fp16 tensors to fp32 before `torch.cat`.",
        expect={
            "1.13": CORRECT,
            "2.0": Raises(RuntimeError, "Unexpected floating ScalarType in at::autocast", "fit"),
        },
        needs=[needs.cpu],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/100932"],
)
