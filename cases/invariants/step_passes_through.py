"""`step()` calls the optimizer once, with the caller's arguments, and returns its result

On an overflow it does not call it at all, and returns None. An optimizer that unscales for itself
is always called, and is told the scale and the overflow for the length of that call.
"""

import itertools
from typing import Any

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.compat.api import growth_counter, unscales_for_itself
from ampsuite.models.oracle import backward_with, gradient_of, new_weights, plant_overflow


class Spy(torch.optim.Optimizer):
    def __init__(self, weights: list[torch.Tensor], **defaults: bool) -> None:
        super().__init__(weights, defaults)
        self.calls: list[Any] = []

    def step(self, *args: Any, **kwargs: Any) -> Any:
        told = [getattr(self, name, None) for name in ("grad_scale", "found_inf")]
        self.calls.append((args, kwargs, [None if each is None else float(each) for each in told]))
        return "result"


def ordinary(run: Run) -> None:
    """An option's name, such as `fused`, is no promise to unscale."""
    for enabled, option in itertools.product((True, False), ("fused", "foreach", "capturable")):
        scaler = run.scaler(enabled=enabled)
        weights = new_weights(run, 3)
        optimizer, slopes = Spy(weights, **{option: True}), backward_with(scaler, weights)
        run.check("the result", scaler.step(optimizer, "first", second="2"), "result")
        run.check("the calls", optimizer.calls, [(("first",), {"second": "2"}, [None, None])])
        run.check("the gradient", weights[0].grad, slopes[0])


def skipped(run: Run) -> None:
    scaler, weights = run.scaler(), new_weights(run, 3)
    optimizer = Spy(weights)
    backward_with(scaler, weights)
    plant_overflow(weights[0])
    run.check("the result is None", scaler.step(optimizer) is None, True)
    run.check("calls", len(optimizer.calls), 0)
    run.check("the scale waits for update()", scaler.get_scale(), 1024.0)


def zero_gradients(run: Run) -> None:
    scaler, weights = run.scaler(), new_weights(run, 3)
    optimizer = Spy(weights)
    scaler.scale(weights[0].sum() * 0).backward()
    scaler.step(optimizer)
    scaler.update()
    run.check(
        "calls, scale and counter",
        [len(optimizer.calls), scaler.get_scale(), growth_counter(scaler)],
        [1, 1024.0, 1],
    )


def self_unscaling(run: Run) -> None:
    scaler, weights = run.scaler(), new_weights(run, 3)
    optimizer = unscales_for_itself(Spy(weights))
    for unscale, overflow in itertools.product([False, True], repeat=2):
        scale, slopes = scaler.get_scale(), backward_with(scaler, weights)
        if overflow:
            plant_overflow(weights[0])
        if unscale:
            scaler.unscale_(optimizer)
        run.check("the result", scaler.step(optimizer, "first", second="2"), "result")
        told = [None if unscale else scale, float(overflow)]
        run.check("the call", optimizer.calls.pop(), (("first",), {"second": "2"}, told))
        run.check(
            "the gradient", gradient_of(weights[0])[0], slopes[0][0] * (1 if unscale else scale)
        )
        run.check(
            "left behind", [hasattr(optimizer, n) for n in ("grad_scale", "found_inf")], [False] * 2
        )
        with run.refuses("a second step", RuntimeError, "already been called"):
            scaler.step(optimizer)
        scaler.update()
        run.check("the scale", scaler.get_scale(), scale / 2 if overflow else scale)


def self_unscaling_in_fp16(run: Run) -> None:
    """Such an optimizer may hold fp16 weights. A sparse gradient's repeats overflow when summed."""
    for rows, overflow in (([0, 1], 0.0), ([1, 1], 1.0)):
        scaler = run.scaler()
        (weight,) = new_weights(run, 2, dtype=torch.float16)
        optimizer, values = unscales_for_itself(Spy([weight])), torch.full_like(weight, 40000)
        scaler.scale(weight)
        weight.grad = torch.sparse_coo_tensor(torch.tensor([rows]), values, (2,), device=run.device)
        scaler.step(optimizer)
        run.check(f"scale and overflow for rows {rows}", optimizer.calls[0][2], [1024.0, overflow])


TOLD = needs.torch_from("2.0.1", "`optimizer.found_inf`")

CASE = Case(
    Invariant("ordinary", ordinary),
    Invariant("skipped", skipped),
    Invariant("zero-gradients", zero_gradients),
    Invariant("self-unscaling", self_unscaling, needs=[TOLD]),
    Invariant("self-unscaling-fp16", self_unscaling_in_fp16, needs=[TOLD, needs.fp16]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
