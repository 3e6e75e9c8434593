"""`update()` refuses a new scale of shape [1]

The documentation asks for a tensor of one element, which is also what one broadcasts to keep ranks
at one scale. The scale itself has no dimensions, and the copy into it fails. Pass a float.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.toy import regression, sgd

REFUSED = Raises(RuntimeError, "doesn't match the broadcast shape", "update")


def fit(run: Run, convert: Callable[[torch.Tensor], Any]) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    agreed = torch.tensor([512.0], device=run.device)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update(convert(agreed))
        yield loss


def passes_the_tensor(run: Run) -> Steps:
    yield from fit(run, convert=lambda scale: scale)


def passes_a_float(run: Run) -> Steps:
    yield from fit(run, convert=lambda scale: scale.item())


CASE = Case(
    Scenario(
        "new-scale",
        passes_the_tensor,
        passes_a_float,
        cause="torch-bug",
        fix="Pass the new scale as a float, with `.item()`.",
        expect=REFUSED,
        on_cuda={"1.13": CORRECT, "2.1": REFUSED},  # until then the scale had that shape too
        needs=[needs.real_scaler],
        steps=12,
    ),
    sources=["found here"],
)
