"""The AMP branch never clears its gradients

Under a scaler this mistake is oddly mild: the old gradient was unscaled in place, so it is divided
again and fades. But one overflow leaves inf in `.grad` for good. Every later step is then skipped,
and the scale halves without end. Call `zero_grad()` in every iteration.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import overflow_once, regression, sgd


def never_clears(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model)
    scaler = run.scaler(enabled=True)
    overflow_once(model.get_parameter("0.weight"), at=3)
    for x, y in batches:
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def clears(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model)
    scaler = run.scaler(enabled=True)
    overflow_once(model.get_parameter("0.weight"), at=3)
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
        "one-overflow",
        never_clears,
        clears,
        cause="grads-not-cleared",
        fix="Call `optimizer.zero_grad()` in every iteration.",
        expect=symptoms.SCALE_COLLAPSES,
    ),
    sources=["https://github.com/alibaba/EasyNLP/issues/64"],
)
