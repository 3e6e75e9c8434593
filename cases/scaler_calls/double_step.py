"""One optimizer is stepped twice in an iteration

A loop over parameter groups or sub-models that steps "its" optimizer steps a shared one more than
once. Without AMP that silently doubles the learning rate; the scaler refuses. Step each once.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import regression, sgd


def steps_for_each_layer(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    optimizers = {"trunk": optimizer, "head": optimizer}
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        for each in optimizers.values():
            scaler.step(each)
        scaler.update()
        yield loss


def steps_each_once(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    optimizers = {"trunk": optimizer, "head": optimizer}
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        for each in set(optimizers.values()):
            scaler.step(each)
        scaler.update()
        yield loss


CASE = Case(
    Scenario(
        "shared-optimizer",
        steps_for_each_layer,
        steps_each_once,
        cause="double-step",
        fix="Step each distinct optimizer once per iteration.",
        expect=symptoms.ALREADY_STEPPED,
    ),
    sources=["https://github.com/HorizonRobotics/alf/pull/1770"],
)
