"""`update()` runs on every micro-batch, and `step()` only on the last

`update()` reads the overflow checks that `step()` or `unscale_()` recorded, and asserts when there
are none. With accumulation it belongs in the same branch as the step. A framework that already
drives the scaler leads to the same extra call.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression, sgd


def updates_every_micro_batch(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for step, (x, y) in enumerate(batches):
        with run.autocast():
            loss = mse_loss(model(x), y) / 2
        scaler.scale(loss).backward()
        if step % 2:
            scaler.step(optimizer)
            optimizer.zero_grad()
            yield loss
        scaler.update()


def updates_with_the_step(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for step, (x, y) in enumerate(batches):
        with run.autocast():
            loss = mse_loss(model(x), y) / 2
        scaler.scale(loss).backward()
        if step % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield loss


CASE = Case(
    Scenario(
        "accumulation",
        updates_every_micro_batch,
        updates_with_the_step,
        cause="update-without-step",
        fix="Call `update()` only in the iterations that call `step()`.",
        expect=symptoms.NO_CHECKS_BEFORE_UPDATE,
        inferred=True,
    ),
    sources=["https://github.com/huggingface/accelerate/issues/357"],
)
