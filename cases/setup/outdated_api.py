"""`torch.amp.autocast` is called as `torch.cuda.amp.autocast` was

A warning tells people to change the name. The new one also takes the device type, as its first
argument, so a change of the name alone fails.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps
from ampsuite.models.toy import regression, sgd, trains_plainly


def fit(run: Run, region: Callable[..., torch.autocast]) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with region(dtype=run.dtype):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def changes_only_the_name(run: Run) -> Steps:
    yield from fit(run, region=torch.amp.autocast)


def names_the_device(run: Run) -> Steps:
    yield from fit(run, region=partial(torch.amp.autocast, run.device))


CASE = Case(
    Scenario(
        "no-device-type",
        changes_only_the_name,
        names_the_device,
        cause="outdated-api",
        fix="Pass the device type as the first argument of `torch.amp.autocast`.",
        expect=Raises(TypeError, "required positional argument: 'device_type'", "fit"),
        twin=trains_plainly,
        steps=12,
    ),
)
