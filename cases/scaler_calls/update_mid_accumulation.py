"""The scale changes while gradients are still accumulating

One scaler serves two models: one steps on every batch, the other on every fourth. When `update()`
changes the scale between the slow model's micro-batches, its gradient is a sum of terms at
different scales, divided by the last. Nothing raises. Give each model a scaler of its own. The
growth interval is short here so that it happens often.
"""

from typing import Any

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import mlp, regression, sgd


def accumulate(run: Run, scaler: Any, fast_scaler: Any) -> Steps:
    (model, batches), fast = regression(run), mlp(run)
    optimizer, fast_optimizer = sgd(model, lr=0.2), sgd(fast)
    for step, (x, y) in enumerate(batches):
        with run.autocast():
            loss, fast_loss = mse_loss(model(x), y) / 4, mse_loss(fast(x), y)
        scaler.scale(loss).backward()
        fast_scaler.scale(fast_loss).backward()
        fast_scaler.step(fast_optimizer)
        fast_optimizer.zero_grad()
        if step % 4 == 3:
            scaler.step(optimizer)
            optimizer.zero_grad()
            if scaler is not fast_scaler:
                scaler.update()
            yield loss
        fast_scaler.update()


def shares_one_scaler(run: Run) -> Steps:
    scaler = run.scaler(init_scale=2.0**-8, growth_interval=1)
    fast_scaler = scaler
    yield from accumulate(run, scaler, fast_scaler)


def has_a_scaler_each(run: Run) -> Steps:
    scaler = run.scaler(init_scale=2.0**-8, growth_interval=1)
    fast_scaler = run.scaler(init_scale=2.0**-8, growth_interval=1)
    yield from accumulate(run, scaler, fast_scaler)


CASE = Case(
    Scenario(
        "two-rhythms",
        shares_one_scaler,
        has_a_scaler_each,
        cause="update-mid-accumulation",
        fix="Give each model its own scaler, and update it only when that model steps.",
        expect=symptoms.loss_worse_by(1.3),
        steps=20,
    ),
    sources=["https://docs.pytorch.org/docs/stable/notes/amp_examples.html"],
)
