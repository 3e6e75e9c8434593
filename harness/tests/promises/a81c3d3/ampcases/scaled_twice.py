"""The loss is scaled twice

A helper already scales the loss, and the loop does so again. The scaler undoes only one of the two.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def scales_twice(run: Run) -> Steps:
    model, batches = regression(run)
    scaler = run.scaler(init_scale=64.0)
    yield from train(run, model, batches, sgd(model), scaler, lambda *p: scaler.scale(mse_loss(*p)))


def scales_once(run: Run) -> Steps:
    model, batches = regression(run)
    scaler = run.scaler(init_scale=64.0)
    yield from train(run, model, batches, sgd(model), scaler, mse_loss)


CASE = Case(
    Scenario(
        "helper", scales_twice, scales_once, cause="scaler-bypassed", expect=symptoms.DIVERGES
    ),
    sources=["found here"],
)
