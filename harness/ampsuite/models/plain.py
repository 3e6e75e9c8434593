"""The toy regression with nothing added, as a twin for forms that are costly or need 16 bits."""

from ampsuite.case.run import Run, Steps
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def trains_plainly(run: Run) -> Steps:
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(model), run.scaler())
