"""The trainable parameters are fp16

Autocast expects fp32 parameters, and casts copies. `model.half()`, or a validation pass that casts
the live model, gives fp16 gradients, which the scaler refuses: unscaled in fp16 they would
underflow again. Keep whatever trains in fp32; frozen parts may be fp16.
"""

import copy
from itertools import islice

import torch

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def halves_the_model(run: Run) -> Steps:
    model, batches = regression(run)
    model.half()
    yield from train(run, model, batches, sgd(model), run.scaler())


def keeps_fp32(run: Run) -> Steps:
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(model), run.scaler())


def validates_the_live_model(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    yield from train(run, model, islice(batches, 8), optimizer, scaler)
    model.to(torch.float16).state_dict()
    yield from train(run, model, batches, optimizer, scaler)


def validates_a_copy(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    yield from train(run, model, islice(batches, 8), optimizer, scaler)
    copy.deepcopy(model).to(torch.float16).state_dict()
    yield from train(run, model, batches, optimizer, scaler)


CASE = Case(
    Scenario(
        "model-half",
        halves_the_model,
        keeps_fp32,
        cause="fp16-params",
        fix="Remove `model.half()`: autocast makes the fp16 copies.",
        expect=symptoms.FP16_GRADIENTS,
    ),
    Scenario(
        "cast-for-validation",
        validates_the_live_model,
        validates_a_copy,
        cause="fp16-params",
        fix="Cast a copy of the model for validation, and leave the one that trains in fp32.",
        expect=symptoms.FP16_GRADIENTS,
    ),
    sources=[
        "https://github.com/huggingface/diffusers/issues/6442",
        "https://github.com/huggingface/diffusers/pull/13895",
    ],
    needs=[needs.fp16],
)
