"""A layer is replaced after the optimizer was built, and never trains

An optimizer holds tensors, not names. Swap a layer afterwards, as fine-tuning does with a head, and
the optimizer keeps the old one. While some of its tensors still get gradients nothing raises; once
none does, the scaler's step asserts. Build the optimizer last.
"""

import copy

from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def replaces_the_head_late(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model)
    model[2] = nn.Linear(32, 1).to(run.device)
    head = model.get_parameter("2.weight").detach().clone()
    scaler = run.scaler()
    yield from train(run, run.track(model), batches, optimizer, scaler)
    run.note(head_moved_by=(model.get_parameter("2.weight") - head).norm())


def replaces_the_head_first(run: Run) -> Steps:
    model, batches = regression(run)
    model[2] = nn.Linear(32, 1).to(run.device)
    optimizer = sgd(model)
    head = model.get_parameter("2.weight").detach().clone()
    scaler = run.scaler()
    yield from train(run, run.track(model), batches, optimizer, scaler)
    run.note(head_moved_by=(model.get_parameter("2.weight") - head).norm())


def copies_the_model_late(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = sgd(model)
    model = copy.deepcopy(model)
    scaler = run.scaler()
    yield from train(run, run.track(model), batches, optimizer, scaler)


def copies_the_model_first(run: Run) -> Steps:
    model, batches = regression(run)
    model = copy.deepcopy(model)
    optimizer = sgd(model)
    scaler = run.scaler()
    yield from train(run, run.track(model), batches, optimizer, scaler)


CASE = Case(
    Scenario(
        "new-head",
        replaces_the_head_late,
        replaces_the_head_first,
        cause="optimizer-params-replaced",
        fix="Build the optimizer after replacing the head.",
        expect=symptoms.noted("the new head never moves", "head_moved_by", lambda by: by == 0),
        inferred=True,
    ),
    Scenario(
        "copied-model",
        copies_the_model_late,
        copies_the_model_first,
        cause="optimizer-params-replaced",
        fix="Build the optimizer after copying the model.",
        expect=symptoms.NO_CHECKS_FOR_OPTIMIZER,
        inferred=True,
    ),
    sources=["https://github.com/huggingface/accelerate/issues/328"],
)
