"""A parameter that two optimizers share is unscaled twice

The scaler remembers which optimizers it has unscaled, not which gradients. A parameter that is in
two optimizers is divided by the scale once for each, without an error, and all but stops learning.
Give each parameter to one optimizer.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression, sgd


def shares_the_trunk(run: Run) -> Steps:
    model, batches = regression(run)
    first = sgd(model)
    second = sgd(model[0])
    scaler = run.scaler()
    trunk = model.get_parameter("0.weight").detach().clone()
    for x, y in batches:
        model.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(first)
        scaler.unscale_(second)
        scaler.step(first)
        scaler.step(second)
        scaler.update()
        yield loss
    run.note(trunk_moved_by=(model.get_parameter("0.weight") - trunk).norm())


def splits_the_model(run: Run) -> Steps:
    model, batches = regression(run)
    first = sgd(model[2])
    second = sgd(model[0])
    scaler = run.scaler()
    trunk = model.get_parameter("0.weight").detach().clone()
    for x, y in batches:
        model.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(first)
        scaler.unscale_(second)
        scaler.step(first)
        scaler.step(second)
        scaler.update()
        yield loss
    run.note(trunk_moved_by=(model.get_parameter("0.weight") - trunk).norm())


CASE = Case(
    Scenario(
        "shared-trunk",
        shares_the_trunk,
        splits_the_model,
        cause="double-unscale",
        fix="Give each parameter to one optimizer only.",
        expect=symptoms.noted(
            "the shared layer hardly moves", "trunk_moved_by", lambda by: by < 0.01
        ),
    ),
    sources=["found here"],
)
