"""One autocast region spans the optimizer's steps

Autocast casts each weight once and keeps the copy until the outermost region ends. With the whole
loop inside one region, every forward uses the first step's weights. The real ones move, so the run
looks healthy, and the loss stays flat. Open a region for each forward.
"""

from ampsuite.case import Case, Run, Scenario, Steps, Symptom
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def wraps_the_loop(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    with run.autocast():
        yield from train(run, model, batches, optimizer, scaler)


def wraps_each_forward(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    yield from train(run, model, batches, optimizer, scaler)


CASE = Case(
    Scenario(
        "region-around-loop",
        wraps_the_loop,
        wraps_each_forward,
        cause="stale-autocast-cache",
        fix="Remove the autocast region around the loop, and keep one around each forward pass.",
        expect=Symptom(
            "the weights move, and each batch gives the same loss as before",
            lambda broken, _: all(broken.moved) and broken.losses[-4:] == broken.losses[:4],
            in_weights=True,
        ),
    ),
    sources=["https://github.com/X-GenGroup/Flow-Factory/pull/186"],
)
