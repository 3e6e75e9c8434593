"""`unscale_()` divides every gradient of one optimizer by the scale, in place

That holds for every group, dtype and layout, and for nothing that the optimizer does not own.
"""

import itertools
from typing import Any

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.models.oracle import (
    backward_with,
    gradient_of,
    gradients_of,
    new_weights,
    odd_weights,
    share_one_buffer,
)


def assorted(run: Run) -> list[torch.Tensor]:
    vectors = new_weights(run, *range(1, 70), 70_000, 0)
    return vectors + new_weights(run, 5, 33, dtype=torch.float64) + odd_weights(run)


def every_gradient(run: Run) -> None:
    scaler = run.scaler(init_scale=float(run.variant))
    weights, (unused, foreign, late) = assorted(run), new_weights(run, 2, 2, 2)
    groups: list[dict[str, Any]] = [
        {"params": [unused, *weights[:3]]},
        {"params": weights[3:40], "lr": 0.0},
        {"params": weights[40:]},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    for step in range(2):
        slopes = backward_with(scaler, [foreign, *weights])
        share_one_buffer(weights[10:14])
        held, foreign_before = [weight.grad for weight in weights], gradient_of(foreign).clone()
        weights[5].requires_grad_(False)  # frozen after backward, and still stepped
        scaler.unscale_(optimizer)
        weights[5].requires_grad_(True)
        run.check("gradients", gradients_of(weights), slopes[1:], rtol=1e-6)
        run.check("in place", held, slopes[1:], rtol=1e-6)
        run.check("another optimizer's gradient", foreign.grad, foreign_before)
        run.check("an unused weight has no gradient", unused.grad is None, True)
        scaler.step(optimizer)
        run.check("gradients after the step", gradients_of(weights), slopes[1:], rtol=1e-6)
        scaler.update()
        run.check("gradients after the update", gradients_of(weights), slopes[1:], rtol=1e-6)
        if step == 0:
            optimizer.add_param_group({"params": [late]})
            weights.append(late)


def many_gradients(run: Run) -> None:
    """More than one launch of a multi-tensor kernel holds."""
    scaler, weights = run.scaler(), new_weights(run, *[2] * 1100)
    slopes = backward_with(scaler, weights)
    scaler.unscale_(torch.optim.SGD(weights, lr=0.1))
    run.check("gradients", torch.cat(gradients_of(weights)), torch.cat(slopes))


def extreme_values(run: Run) -> None:
    scaler, (weight,) = run.scaler(), new_weights(run, 64)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    backward_with(scaler, [weight])
    values = torch.tensor([0.0, 1e-30, -1e-9, 70000.0, 1e20, 3e38, 3e38, -3e38], device=run.device)
    weight.grad, before = values.repeat(8), weight.detach().clone()
    scaler.step(optimizer)
    scaler.update()
    run.check("gradients", weight.grad, values.repeat(8) / 1024)
    run.check("a large, finite step is taken", weight.detach(), before - values.repeat(8) / 1024)
    run.check("and is no overflow", scaler.get_scale(), 1024.0)


def fp16_gradients(run: Run) -> None:
    for call, position in itertools.product(("unscale_", "step"), range(4)):
        scaler, weights = run.scaler(), new_weights(run, 2, 2, 2)
        backward_with(scaler, weights)
        weights[position:position] = new_weights(run, 2, dtype=torch.float16)
        weights[position].grad = torch.ones_like(weights[position])
        optimizer = torch.optim.SGD([{"params": weights[:2]}, {"params": weights[2:]}], lr=0.1)
        what = f"{call}, at {position}"
        with run.refuses(what, ValueError, "Attempting to unscale FP16 gradients"):
            getattr(scaler, call)(optimizer)


def bf16_gradients(run: Run) -> None:
    scaler = run.scaler()
    weights = new_weights(run, 40, dtype=torch.bfloat16)
    slopes = backward_with(scaler, weights)
    scaler.unscale_(torch.optim.SGD(weights, lr=0.1))
    run.check("gradients", gradients_of(weights), slopes)


def bf16_rounding(run: Run) -> None:
    """Such gradients are rounded once, after the division, whatever the scale."""
    for scale in (1000.0, 3.0, 77777.0):
        scaler = run.scaler(init_scale=scale)
        (weight,) = new_weights(run, 400, dtype=torch.bfloat16)
        backward_with(scaler, [weight])
        true = gradient_of(weight).double() / scale
        scaler.unscale_(torch.optim.SGD([weight], lr=0.1))
        run.check("gradients", gradient_of(weight).double(), true, rtol=2**-8)


def gradients_with_a_graph(run: Run) -> None:
    scaler, (weight,) = run.scaler(), new_weights(run, 3)
    scaler.scale((weight * weight).sum()).backward(create_graph=True)
    scaler.unscale_(torch.optim.SGD([weight], lr=0.1))
    run.check("the gradient", weight.grad, 2 * weight)


CASE = Case(
    Invariant("scale", every_gradient, variants=["65536", "1000.3", "1", "0.001", "1e20"]),
    Invariant("many", many_gradients),
    Invariant("extreme-values", extreme_values),
    Invariant("create-graph", gradients_with_a_graph),
    Invariant("fp16-refused", fp16_gradients),
    Invariant("bf16", bf16_gradients, needs=[needs.cpu]),
    Invariant("bf16-rounding", bf16_rounding, needs=[needs.cpu, needs.real_scaler]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
