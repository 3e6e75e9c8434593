"""An error inside a compiled autocast block leaves the region open

Dynamo turns the `with` block into one call that enters and one that leaves, with no `finally`. If
an op between them raises and the loop carries on, autocast stays on. From torch 2.13 it is turned
off again, but still counts the region as open. Either way its cache is never cleared, and the model
keeps computing with its first weights. It takes a backend that runs Dynamo's graph as it is, such
as `eager`. Open the region outside the compiled function.
"""

import contextlib
from collections.abc import Callable

import torch

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.compat.api import autocast_state
from ampsuite.compat.state import forget_compiled_code
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd, trains_plainly


def factor(x: torch.Tensor) -> torch.Tensor:
    return torch.linalg.cholesky((x.T @ x).float())


def fit(run: Run, compiled: Callable[[torch.Tensor], torch.Tensor]) -> Steps:
    forget_compiled_code()
    compiled(torch.eye(4, device=run.device))
    with contextlib.suppress(torch.linalg.LinAlgError):
        compiled(torch.zeros(4, 4, device=run.device))
    run.note(autocast_left_on=autocast_state(run.device)[0])
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(model), run.scaler())


def compiles_the_region(run: Run) -> Steps:
    device, dtype = run.device, run.dtype

    def forward(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, dtype=dtype):
            return factor(x)

    yield from fit(run, torch.compile(forward, backend="eager"))


def compiles_inside_the_region(run: Run) -> Steps:
    region = torch.autocast(run.device, dtype=run.dtype)
    yield from fit(run, region(torch.compile(factor, backend="eager")))


CASE = Case(
    Scenario(
        "singular-matrix",
        compiles_the_region,
        compiles_inside_the_region,
        cause="torch-bug",
        fix="Open the autocast region outside the compiled function.",
        expect={
            "2.0": symptoms.noted("autocast stays on after the error", "autocast_left_on", bool),
            "2.13": symptoms.loss_worse_by(3),
        },
        twin=trains_plainly,
        needs=[needs.torch_from("2.0", "`torch.compile`")],
    ),
    sources=["https://github.com/pytorch/pytorch/issues/195488"],
)
