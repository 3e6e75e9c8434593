"""One non-finite element anywhere skips the step, and backs the scale off once

The element is put in each tensor of each group in turn, at the start, the middle and the end, where
vectorised kernels have their seams, and in gradients of every dtype and layout.
"""

import itertools
import math
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.case.needs import scales_bf16
from ampsuite.models.loop import train
from ampsuite.models.oracle import (
    backward_with,
    gradient_of,
    new_weights,
    odd_weights,
    plant_overflow,
    share_one_buffer,
    weights_of,
)
from ampsuite.models.toy import regression, sgd

VALUES = {"inf": math.inf, "minus-inf": -math.inf, "nan": math.nan}


def anywhere(run: Run) -> None:
    weights = new_weights(run, 1, 7, 16, 33, 70_001) + new_weights(run, 9, dtype=torch.float64)
    weights += new_weights(run, *[2] * 130)
    unused = new_weights(run, 1)
    groups = [{"params": unused + weights[:2]}, {"params": weights[2:4]}, {"params": weights[4:]}]
    optimizer, before = torch.optim.SGD(groups, lr=0.1), torch.cat(weights).detach()
    for number in (*range(7), 40, 70, len(weights) - 1):
        for scale, index in ((1024.0, 0), (1.0, len(weights[number]) // 2), (0.25, -1)):
            scaler = run.scaler(init_scale=scale)
            scaler.scale(weights[0])
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            plant_overflow(weights[number], index, VALUES[run.variant])
            scaler.step(optimizer)
            scaler.update()
            where = f"{run.variant} in tensor {number} at {index}"
            run.check(f"no weight moved, with {where}", torch.cat(weights).equal(before), True)
            run.check(f"scale with {where}", scaler.get_scale(), scale / 2)
            run.check(
                f"{where} can still be seen",
                gradient_of(weights[number])[index].isfinite().item(),
                False,
            )


def in_any_layout(run: Run) -> None:
    vectors = new_weights(run, 3, 40, 5)
    weights = vectors + odd_weights(run)
    if scales_bf16(run):
        weights += new_weights(run, 40, dtype=torch.bfloat16)
    optimizer, before = torch.optim.SGD(weights, lr=0.1), weights_of(weights)
    for (number, weight), (name, value) in itertools.product(enumerate(weights), VALUES.items()):
        scaler = run.scaler()
        backward_with(scaler, weights)
        share_one_buffer(vectors)
        plant_overflow(weight, value=value)
        scaler.step(optimizer)
        scaler.update()
        run.check(f"scale with {name} in tensor {number}", scaler.get_scale(), 512.0)
    run.check("weights", weights_of(weights), before)


def in_any_of_many(run: Run) -> None:
    weights, scaler = new_weights(run, *[1] * 250), run.scaler()
    optimizer, unnoticed = torch.optim.SGD(weights, lr=0.1), []
    backward_with(scaler, weights)
    for number, weight in enumerate(weights):
        plant_overflow(weight)
        scaler.unscale_(optimizer)
        scaler.update()
        unnoticed += [number] * (scaler.get_scale() != 512)
        gradient_of(weight).zero_()
        scaler.update(1024.0)
    run.check("tensors whose overflow went unnoticed", unnoticed, [])


def everywhere(run: Run) -> None:
    scaler, weights = run.scaler(), new_weights(run, 4, 4)
    before = weights_of(weights)
    backward_with(scaler, weights)
    gradient_of(weights[0]).fill_(math.inf)
    gradient_of(weights[1]).fill_(-math.inf)
    scaler.step(torch.optim.SGD(weights, lr=0.1))
    scaler.update()
    run.check("weights", weights_of(weights), before)
    run.check("scale", scaler.get_scale(), 512.0)


def hidden_by_clipping(run: Run, **kernel: Any) -> None:
    scaler, weights = run.scaler(), new_weights(run, 4)
    optimizer, before = torch.optim.Adam(weights, lr=0.1, **kernel), weights_of(weights)
    backward_with(scaler, weights)
    plant_overflow(weights[0])
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(weights, 1.0)
    scaler.step(optimizer)
    scaler.update()
    run.check("weights", weights_of(weights), before)
    run.check("scale", scaler.get_scale(), 512.0)


def hidden_from_a_fused_step(run: Run) -> None:
    hidden_by_clipping(run, fused=True)


def from_fp16_itself(run: Run) -> None:
    model, batches = regression(run)
    scaler = run.scaler(init_scale=2.0**24)
    before, applied = parameters_to_vector(model.parameters()), []
    for _ in train(run, model, batches, sgd(model), scaler):
        after = parameters_to_vector(model.parameters())
        applied.append(not after.equal(before))
        before = after
    run.check("the first step is skipped", applied[0], False)
    run.check(
        "the scale halves for each skip", scaler.get_scale(), 2.0 ** (24 - applied.count(False))
    )
    run.check("training begins", applied[-1] and bool(before.isfinite().all()), True)


CASE = Case(
    Invariant("anywhere", anywhere, variants=list(VALUES)),
    Invariant("any-layout", in_any_layout),
    Invariant("any-of-many", in_any_of_many),
    Invariant("everywhere", everywhere),
    Invariant("hidden-by-clipping", hidden_by_clipping),
    Invariant(
        "hidden-from-fused",
        hidden_from_a_fused_step,
        needs=[needs.fused("Adam"), needs.torch_from("2.1", "a fused step after `unscale_()`")],
    ),
    Invariant("real-overflow", from_fp16_itself, needs=[needs.fp16]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
