"""CPU autocast warns that it turns itself off for fp32, and then raises

Scripts that take their precision from a setting pass `dtype=torch.float32` to mean no AMP. CUDA
accepts that. The CPU says that it disables autocast, but still sets the dtype, which fails. Pass
`enabled=False` and no dtype.
"""

from typing import Any

import torch

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train_in_fp32
from ampsuite.models.toy import regression, sgd


def fit(run: Run, **no_amp: Any) -> Steps:
    model, batches = regression(run)
    forward = torch.autocast("cpu", **no_amp)(model.forward)
    yield from train_in_fp32(forward, batches, sgd(model))


def asks_for_fp32(run: Run) -> Steps:
    yield from fit(run, dtype=torch.float32)


def turns_it_off(run: Run) -> Steps:
    yield from fit(run, enabled=False)


CASE = Case(
    Scenario(
        "fp32-setting",
        asks_for_fp32,
        turns_it_off,
        cause="torch-bug",
        fix="To turn autocast off, pass `enabled=False` and no dtype.",
        expect={
            "1.13": Raises(RuntimeError, "AutocastCPU only support Bfloat16", "__enter__"),
            "2.2": CORRECT,
        },
        needs=[needs.cpu],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/100565",
        "https://github.com/pytorch/pytorch/pull/107348",
    ],
)
