"""A closure optimizer is used with an enabled scaler

LBFGS evaluates the loss several times inside one step, and the scaler cannot check or unscale in
between, so it refuses. Use bf16, which needs no scaler.
"""

from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.toy import mlp, regression_data


def step_with_closure(run: Run, scaler: Any, dtype: torch.dtype) -> Steps:
    model, (x, y) = run.track(mlp(run)), (each.to(run.device) for each in regression_data())
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=2)

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        with run.autocast(dtype):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        return loss

    for _ in range(run.steps):
        yield scaler.step(optimizer, closure=closure)
        scaler.update()


def with_a_scaler(run: Run) -> Steps:
    scaler = run.scaler()
    yield from step_with_closure(run, scaler, dtype=run.dtype)


def in_bf16_without_one(run: Run) -> Steps:
    scaler = run.scaler(enabled=False)
    yield from step_with_closure(run, scaler, dtype=torch.bfloat16)


CASE = Case(
    Scenario(
        "lbfgs",
        with_a_scaler,
        in_bf16_without_one,
        cause="closure-unsupported",
        fix="Use bf16 autocast, and disable the scaler.",
        expect=Raises(RuntimeError, "Closure use is not currently supported", "step"),
        needs=[needs.bf16],
        steps=12,
    ),
    sources=["https://github.com/skorch-dev/skorch/pull/826"],
)
