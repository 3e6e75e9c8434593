"""Backward runs on the unscaled loss, and the scaler then steps

If `scale()` was never called, the scaler says so. If it was called and its result thrown away, as
though it worked in place, nothing raises: the true gradients are divided by the scale, and the
model learns a thousand times more slowly. Call backward on what `scale()` returns.

The report shows only the error. The silent variant is ours.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, symptoms
from ampsuite.compat.api import SCALE_CHECK_FUNCTION
from ampsuite.models.toy import regression, sgd


def never_scales(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        loss.backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def drops_the_scaled_loss(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss)
        loss.backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def scales(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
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
        "never-scaled",
        never_scales,
        scales,
        cause="loss-not-scaled",
        fix="Call `backward()` on the result of `scaler.scale(loss)`.",
        expect=Raises(AssertionError, "Attempted step but _scale is None", SCALE_CHECK_FUNCTION),
        inferred=True,
    ),
    Scenario(
        "result-dropped",
        drops_the_scaled_loss,
        scales,
        cause="loss-not-scaled",
        fix="Call `backward()` on the result of `scaler.scale(loss)`.",
        expect=symptoms.loss_worse_by(5),
        inferred=True,
    ),
    sources=["https://github.com/Lightning-AI/pytorch-lightning/issues/18510"],
)
