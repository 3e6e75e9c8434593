"""A recursive function that is decorated with autocast leaves it on

The decorator is one object, and remembers one previous state. The inner call overwrites that with
"on", so both calls restore "on", and everything after runs in 16 bits. Use a `with` block, which
makes a new object each time.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.compat.api import autocast_state
from ampsuite.models.toy import regression, sgd


def fit(run: Run, forward: Callable[..., torch.Tensor]) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        loss = mse_loss(forward(model, x, depth=1).float(), y)
        run.note(autocast_left_on=autocast_state(run.device)[0])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def decorates(run: Run) -> Steps:
    @torch.autocast(run.device, dtype=run.dtype, enabled=run.scaling)
    def forward(model: nn.Module, x: torch.Tensor, depth: int) -> torch.Tensor:
        return forward(model, x, depth - 1) if depth else model(x)

    yield from fit(run, forward)


def opens_a_block(run: Run) -> Steps:
    def forward(model: nn.Module, x: torch.Tensor, depth: int) -> torch.Tensor:
        with run.autocast():
            return forward(model, x, depth - 1) if depth else model(x)

    yield from fit(run, forward)


CASE = Case(
    Scenario(
        "decorator",
        decorates,
        opens_a_block,
        cause="autocast-state-leak",
        fix="Use autocast as a `with` block inside the function instead of as a decorator.",
        expect=symptoms.noted("autocast stays on after the call", "autocast_left_on", bool),
        steps=12,
    ),
    sources=["found here"],
)
