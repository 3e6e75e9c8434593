"""`torch.load` refuses a checkpoint that holds the scaler itself

A scaler can be pickled, so some checkpoints hold the object. From torch 2.6 `torch.load` reads only
weights by default, and such a checkpoint no longer opens. Save `scaler.state_dict()`.
"""

import pickle

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps
from ampsuite.case.model import save_and_load
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def saves_the_object(run: Run) -> Steps:
    model, batches = regression(run)
    scaler = run.scaler()
    scaler = save_and_load({"scaler": scaler})["scaler"]
    yield from train(run, model, batches, sgd(model), scaler)


def saves_its_state(run: Run) -> Steps:
    model, batches = regression(run)
    scaler = run.scaler()
    scaler.load_state_dict(save_and_load({"scaler": scaler.state_dict()})["scaler"])
    yield from train(run, model, batches, sgd(model), scaler)


CASE = Case(
    Scenario(
        "default-load",
        saves_the_object,
        saves_its_state,
        cause="scaler-state-lost",
        fix="Save and load `scaler.state_dict()` instead of the scaler object.",
        expect={
            "1.13": CORRECT,
            "2.6": Raises(pickle.UnpicklingError, "Weights only load failed", "load"),
        },
        steps=12,
    ),
    sources=["found here"],
)
