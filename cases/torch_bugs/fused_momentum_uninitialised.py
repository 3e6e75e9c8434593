"""Fused SGD keeps an unset momentum buffer if its first step is skipped

The buffer is allocated without a value, for the kernel to fill on the first step. If that step
overflows, as first steps do, the kernel returns early, and the next one takes whatever was in that
memory for momentum. Deterministic mode fills such memory with NaN, which makes it show every time.
Use the unfused optimizer.

The report has the same trigger and symptom, but blames the kernel for writing inf into the buffer.
That its buffer was unset instead is inferred.
"""

import torch

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import overflow_once, regression


def fit(run: Run, fused: bool) -> Steps:
    torch.use_deterministic_algorithms(True, warn_only=True)
    model, batches = regression(run)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8, fused=fused)
    overflow_once(model.get_parameter("0.weight"), at=0)
    scaler = run.scaler(enabled=True)
    yield from train(run, model, batches, optimizer, scaler)


def uses_fused_sgd(run: Run) -> Steps:
    yield from fit(run, fused=True)


def uses_plain_sgd(run: Run) -> Steps:
    yield from fit(run, fused=False)


CASE = Case(
    Scenario(
        "first-step-skipped",
        uses_fused_sgd,
        uses_plain_sgd,
        cause="fused-momentum-uninitialised",
        fix="Build SGD with `fused=False`.",
        expect=symptoms.WEIGHTS_RUINED,
        needs=[needs.fused("SGD")],
        inferred=True,
    ),
    sources=["https://github.com/LibreYOLO/libreyolo/pull/771"],
)
