"""A plain `optimizer.step()` is left beside the scaler's

The scaler protects only the step that it takes itself. A leftover `optimizer.step()` after it looks
harmless, since the gradients are unscaled by then, until the first overflow: the scaler skips its
step, and the plain one writes inf into the weights. Remove it.

The report removes such calls but shows no failed run, so the damage is inferred.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import overflow_once, regression, sgd


def also_steps_plainly(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler(enabled=True)
    overflow_once(model.get_parameter("0.weight"), at=9)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        optimizer.step()
        scaler.update()
        yield loss


def leaves_it_to_the_scaler(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler(enabled=True)
    overflow_once(model.get_parameter("0.weight"), at=9)
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


CASE = Case(
    Scenario(
        "leftover-step",
        also_steps_plainly,
        leaves_it_to_the_scaler,
        cause="scaler-bypassed",
        fix="Remove the plain `optimizer.step()`.",
        expect=symptoms.WEIGHTS_RUINED,
        inferred=True,
    ),
    sources=["https://github.com/IAHispano/Applio/pull/860"],
)
