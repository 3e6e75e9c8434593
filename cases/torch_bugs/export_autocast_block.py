"""Strict export fails on a module that holds an autocast block

Rotary embeddings and many heads turn autocast off for a few lines. Strict export records the entry
to that block as a node, which its own verifier then rejects. Export with `strict=False`.
"""

import torch
from torch import nn

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


class Fp32Sine(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return x.float().sin()


def fit(run: Run, strict: bool) -> Steps:
    model, batches = regression(run, Fp32Sine())
    yield from train(run, model, batches, sgd(model), run.scaler())
    torch.export.export(model[1], (torch.ones(2, 32, device=run.device),), strict=strict)


def exports_strictly(run: Run) -> Steps:
    yield from fit(run, strict=True)


def exports_loosely(run: Run) -> Steps:
    yield from fit(run, strict=False)


CASE = Case(
    Scenario(
        "disabled-block",
        exports_strictly,
        exports_loosely,
        cause="torch-bug",
        fix="Export with `strict=False`.",
        expect={
            "2.2": CORRECT,
            "2.4": Raises(Exception, "enter_autocast is missing val field", "_check_val"),
            "2.5": CORRECT,
        },
        needs=[needs.torch_from("2.2", "`torch.export` with `strict`")],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/131829",
        "https://github.com/pytorch/pytorch/issues/128394",
    ],
)
