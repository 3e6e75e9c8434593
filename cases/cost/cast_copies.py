"""Autocast needs more memory than fp32

Each weight is cast to 16 bits, and backward keeps that copy beside the fp32 weight. Activations do
halve, but with wide layers and a small batch they are the lesser part. The case adds up what
autograd holds for backward, beyond the weights themselves.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, Symptom
from ampsuite.models.toy import regression, sgd


def fit(run: Run, enabled: bool) -> Steps:
    wide = nn.Sequential(nn.Linear(32, 256), nn.Linear(256, 256), nn.Linear(256, 32))
    model, batches = regression(run, wide)
    optimizer, scaler = sgd(model), run.scaler()
    weights = {weight.data_ptr() for weight in model.parameters()}
    held = {}

    def count(saved: torch.Tensor) -> torch.Tensor:
        if saved.data_ptr() not in weights:
            held[saved.data_ptr()] = saved.numel() * saved.element_size()
        return saved.detach()

    for x, y in batches:
        optimizer.zero_grad()
        held.clear()
        counting = torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved)
        with counting, run.autocast(enabled=enabled):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss
    run.note(bytes_held_for_backward=sum(held.values()))


def uses_autocast(run: Run) -> Steps:
    yield from fit(run, enabled=True)


def stays_in_fp32(run: Run) -> Steps:
    yield from fit(run, enabled=False)


CASE = Case(
    Scenario(
        "small-batch",
        uses_autocast,
        stays_in_fp32,
        cause="cast-copies",
        fix="Turn autocast off: at this batch size, fp32 holds less memory.",
        expect=Symptom(
            "backward holds over twice the memory that it does in fp32",
            lambda broken, fixed: (
                broken.notes["bytes_held_for_backward"] > 2 * fixed.notes["bytes_held_for_backward"]
            ),
        ),
        inferred=True,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/61173"],
)
