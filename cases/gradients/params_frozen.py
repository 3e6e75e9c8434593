"""Every parameter of the optimizer is frozen

Adapters that are loaded for inference come back with `requires_grad=False`. Backward still runs if
anything else needs a gradient, as inputs do under activation checkpointing, so the first sign is
the scaler's assertion. Make the parameters trainable again after loading.
"""

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def stays_frozen(run: Run) -> Steps:
    model, batches = regression(run)
    model.requires_grad_(False)
    batches = ([x.clone().requires_grad_(), y] for x, y in batches)
    yield from train(run, model, batches, sgd(model), run.scaler())


def thaws_after_loading(run: Run) -> Steps:
    model, batches = regression(run)
    model.requires_grad_(False)
    model.requires_grad_(True)
    batches = ([x.clone().requires_grad_(), y] for x, y in batches)
    yield from train(run, model, batches, sgd(model), run.scaler())


CASE = Case(
    Scenario(
        "all-frozen",
        stays_frozen,
        thaws_after_loading,
        cause="params-frozen",
        fix="Call `requires_grad_(True)` on the parameters after loading them.",
        expect=symptoms.NO_CHECKS_FOR_OPTIMIZER,
    ),
    sources=["https://github.com/thisserand/alpaca-lora-finetune-language/issues/4"],
)
