"""The loss scale has no floor, and at 0 the next finite step ruins the weights

From the default of 65536, 166 overflows in a row halve the scale to 0. The scaled gradients are
then 0, which is finite, so the step goes ahead after multiplying them by 1/0. Put a floor under the
scale.

The report has a tiny scale whose unscaling overflows. The step at exactly 0 is ours.
"""

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import regression, sgd


def fit(run: Run, floor: float | None) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model)
    scaler = run.scaler(init_scale=2.0**16, enabled=True)
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad(set_to_none=True)
        with run.autocast():
            loss = mse_loss(model(x), y * torch.nan if step < 166 else y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if floor:
            scaler.update(max(scaler.get_scale(), floor))
        if step >= 160:
            yield loss


def has_no_floor(run: Run) -> Steps:
    yield from fit(run, floor=None)


def keeps_a_floor(run: Run) -> Steps:
    yield from fit(run, floor=128.0)


CASE = Case(
    Scenario(
        "166-skips",
        has_no_floor,
        keeps_a_floor,
        doc="The losses are shown from step 160.",
        cause="scale-collapse",
        fix="After each `update()`, raise the scale to a floor such as 128.",
        expect=symptoms.RUINED_AT_SCALE_ZERO,
        needs=[needs.real_scaler],
        steps=184,
        inferred=True,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/99640"],
)
