"""The code uses a name that this torch does not have yet

`torch.amp.GradScaler` came with 2.3. Before that the scaler is `torch.cuda.amp.GradScaler`, which
takes no device. Upgrade torch, or fall back on the older name.
"""

import torch

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd, trains_plainly


def uses_the_new_name(run: Run) -> Steps:
    model, batches = regression(run)
    scaler = torch.amp.GradScaler(run.device, init_scale=1024.0)
    yield from train(run, model, batches, sgd(model), scaler)


def falls_back(run: Run) -> Steps:
    model, batches = regression(run)
    if hasattr(torch.amp, "GradScaler"):
        scaler = torch.amp.GradScaler(run.device, init_scale=1024.0)
    else:
        scaler = torch.cuda.amp.GradScaler(init_scale=1024.0)
    yield from train(run, model, batches, sgd(model), scaler)


CASE = Case(
    Scenario(
        "grad-scaler",
        uses_the_new_name,
        falls_back,
        cause="torch-too-old",
        fix="Fall back to `torch.cuda.amp.GradScaler` where `torch.amp.GradScaler` is missing.",
        expect={
            "1.13": Raises(AttributeError, "has no attribute 'GradScaler'", "uses_the_new_name"),
            "2.3": CORRECT,
        },
        twin=trains_plainly,
        steps=12,
    ),
    sources=["https://github.com/huggingface/pytorch-image-models/issues/1712"],
)
