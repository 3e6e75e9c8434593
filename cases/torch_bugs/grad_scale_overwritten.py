"""The scaler overwrites an optimizer's own `grad_scale`

An optimizer that unscales for itself divides its gradients by `optimizer.grad_scale`, which a user
may also set, here to normalise by a token count. From torch 2.0 to 2.4 the scaler replaces that
value with its own rather than multiplying the two, and the steps come out that many times too
large. Divide the loss instead.
"""

from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.compat.api import unscales_for_itself
from ampsuite.models.toy import regression

TOKENS = 32


class SelfUnscalingSGD(torch.optim.SGD):
    """Follows the fused optimizers' protocol, on any device."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        divisor = getattr(self, "grad_scale", 1.0)
        for weight in self.param_groups[0]["params"]:
            weight -= self.defaults["lr"] * weight.grad / divisor


def sets_grad_scale(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = unscales_for_itself(SelfUnscalingSGD(model.parameters(), lr=0.05))
    scaler = run.scaler(init_scale=16.0)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            total = mse_loss(model(x), y, reduction="sum")
        scaler.scale(total).backward()
        optimizer.grad_scale = torch.tensor(float(TOKENS), device=run.device)
        scaler.step(optimizer)
        scaler.update()
        yield total


def divides_the_loss(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = unscales_for_itself(SelfUnscalingSGD(model.parameters(), lr=0.05))
    scaler = run.scaler(init_scale=16.0)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            total = mse_loss(model(x), y, reduction="sum")
        scaler.scale(total / TOKENS).backward()
        scaler.step(optimizer)
        scaler.update()
        yield total


CASE = Case(
    Scenario(
        "token-count",
        sets_grad_scale,
        divides_the_loss,
        cause="torch-bug",
        fix="Divide the loss by the token count instead of setting `optimizer.grad_scale`.",
        expect={"2.0": symptoms.DIVERGES, "2.5": CORRECT},
        needs=[needs.torch_from("2.0", "`optimizer.grad_scale`")],
        steps=16,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/123428"],
)
