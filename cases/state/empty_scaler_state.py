"""AMP is turned on when resuming from an fp32 run

A disabled scaler saves an empty dictionary, and an enabled one refuses to load it. There is no
state to lose, so load only when there is some.
"""

from ampsuite.case import Case, Raises, Run, Scenario, Steps
from ampsuite.case.model import save_and_load
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def loads_whatever_was_saved(run: Run) -> Steps:
    model, batches = regression(run)
    saved = save_and_load({"scaler": run.scaler(enabled=False).state_dict()})
    scaler = run.scaler()
    scaler.load_state_dict(saved["scaler"])
    yield from train(run, model, batches, sgd(model), scaler)


def skips_an_empty_state(run: Run) -> Steps:
    model, batches = regression(run)
    saved = save_and_load({"scaler": run.scaler(enabled=False).state_dict()})
    scaler = run.scaler()
    if saved["scaler"]:
        scaler.load_state_dict(saved["scaler"])
    yield from train(run, model, batches, sgd(model), scaler)


CASE = Case(
    Scenario(
        "from-fp32",
        loads_whatever_was_saved,
        skips_an_empty_state,
        cause="empty-scaler-state",
        fix="Load the scaler's state only if it is not empty.",
        expect=Raises(RuntimeError, "The source state dict is empty", "load_state_dict"),
        inferred=True,
    ),
    sources=["https://github.com/lucidrains/lightweight-gan/issues/103"],
)
