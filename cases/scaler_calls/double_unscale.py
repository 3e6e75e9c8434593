"""`unscale_()` runs on every micro-batch

Clipping code that worked without accumulation unscales after each backward. With two micro-batches
the second call raises, and just as well: scaled gradients would have been added to unscaled ones.
Unscale and clip once, just before the step.
"""

from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression, sgd


def unscales_every_micro_batch(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for step, (x, y) in enumerate(batches):
        with run.autocast():
            loss = mse_loss(model(x), y) / 2
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if step % 2:
            clip_grad_norm_(model.parameters(), 5.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield loss


def unscales_once(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for step, (x, y) in enumerate(batches):
        with run.autocast():
            loss = mse_loss(model(x), y) / 2
        scaler.scale(loss).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 5.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield loss


CASE = Case(
    Scenario(
        "accumulation",
        unscales_every_micro_batch,
        unscales_once,
        cause="double-unscale",
        fix="Call `unscale_()` once, just before clipping and stepping.",
        expect=symptoms.ALREADY_UNSCALED,
        inferred=True,
    ),
    sources=["https://github.com/microsoft/Swin-Transformer/issues/311"],
)
