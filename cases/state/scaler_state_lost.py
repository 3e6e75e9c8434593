"""The scaler is left out of the checkpoint

A resumed run starts again from the default scale of 65536, and has to find its way down to where it
was. Those steps are skipped, so it no longer equals the uninterrupted run. Save and load the
scaler's state with the rest.
"""

from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.case.model import save_and_load
from ampsuite.models.loop import train
from ampsuite.models.toy import Batches, regression, sgd


def steep_loss(predicted: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return 200 * mse_loss(predicted, y)


def first_part(run: Run) -> tuple[nn.Module, Batches, Any, Any]:
    model, batches = regression(run)
    optimizer, scaler = sgd(model, lr=1e-4), run.scaler(init_scale=2.0**16)
    list(train(run, model, islice(batches, 16), optimizer, scaler, steep_loss))
    return run.track(model), batches, optimizer, scaler


def uninterrupted(run: Run) -> Steps:
    yield from train(run, *first_part(run), steep_loss)


def starts_a_fresh_scaler(run: Run) -> Steps:
    model, batches, optimizer, scaler = first_part(run)
    saved = save_and_load({"model": model.state_dict()})
    model.load_state_dict(saved["model"])
    scaler = run.scaler(init_scale=2.0**16)
    yield from train(run, model, batches, optimizer, scaler, steep_loss)


def restores_the_scaler(run: Run) -> Steps:
    model, batches, optimizer, scaler = first_part(run)
    saved = save_and_load({"model": model.state_dict(), "scaler": scaler.state_dict()})
    model.load_state_dict(saved["model"])
    scaler = run.scaler(init_scale=2.0**16)
    scaler.load_state_dict(saved["scaler"])
    yield from train(run, model, batches, optimizer, scaler, steep_loss)


CASE = Case(
    Scenario(
        "not-checkpointed",
        starts_a_fresh_scaler,
        restores_the_scaler,
        cause="scaler-state-lost",
        fix="Save `scaler.state_dict()` in the checkpoint, and load it when resuming.",
        expect=symptoms.MORE_STEPS_SKIPPED,
        twin=uninterrupted,
        exact=True,
        needs=[needs.fp16],
    ),
    sources=[
        "https://github.com/huggingface/transformers/issues/34053",
        "https://github.com/ultralytics/ultralytics/pull/22189",
    ],
)
