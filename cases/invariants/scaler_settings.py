"""The scaler's defaults, getters and limits are the documented ones

It starts at 65536, halves on overflow, and doubles after 2000 clean steps, no sooner and no later.
The scale may go far below 1 and far above fp16's range, and never grows to inf.
"""

import math
from typing import Any

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.compat.api import GROWTH_COUNTER_KEY, grad_scaler, growth_counter
from ampsuite.models.oracle import backward_with, new_weights


def iterate(scaler: Any, optimizer: Any, weight: torch.Tensor, gradient: float = 0.0) -> None:
    scaler.scale(weight)
    weight.grad = torch.full_like(weight, gradient)
    scaler.step(optimizer)
    scaler.update()


def one_weight(run: Run) -> tuple[Any, torch.Tensor]:
    weights = new_weights(run, 1)
    return torch.optim.SGD(weights, lr=0.1), weights[0]


def settings(scaler: Any) -> list[float]:
    return [
        scaler.get_scale(),
        scaler.get_growth_factor(),
        scaler.get_backoff_factor(),
        scaler.get_growth_interval(),
    ]


def defaults(run: Run) -> None:
    scaler, training = grad_scaler(run.device), one_weight(run)
    run.check("enabled", scaler.is_enabled(), True)
    found = settings(scaler)
    run.check("scale, growth, backoff, interval", found, [65536.0, 2.0, 0.5, 2000])
    for _ in range(1999):
        iterate(scaler, *training)
    run.check("scale after 1999 clean steps", scaler.get_scale(), 65536.0)
    run.check("saved growth counter", growth_counter(scaler), 1999)
    iterate(scaler, *training)
    run.check("scale after 2000", scaler.get_scale(), 131072.0)
    iterate(scaler, *training, gradient=math.inf)
    run.check("scale after an overflow", scaler.get_scale(), 65536.0)


def arguments(run: Run) -> None:
    scaler = run.scaler(init_scale=12.5, growth_factor=3.0, backoff_factor=0.25, growth_interval=7)
    run.check("before the first use", settings(scaler), [12.5, 3.0, 0.25, 7])
    scaler.scale(torch.ones(1, device=run.device))
    scaler.set_growth_factor(1.5)
    scaler.set_backoff_factor(0.75)
    scaler.set_growth_interval(9)
    run.check("after the setters", settings(scaler), [12.5, 1.5, 0.75, 9])
    whole = run.scaler(init_scale=3, growth_factor=2, growth_interval=1)
    for gradient, scale in ((math.inf, 1.5), (0.0, 3.0)):
        iterate(whole, *one_weight(run), gradient=gradient)
        run.check("settings given as integers", whole.get_scale(), scale)
    run.check("get_scale's type", type(scaler.get_scale()), float)
    with run.refuses("a growth factor of 1", AssertionError, "growth factor"):
        run.scaler(growth_factor=1.0)
    with run.refuses("a backoff factor of 1", AssertionError, "backoff factor"):
        run.scaler(backoff_factor=1.0)


def whole_range(run: Run) -> None:
    scaler = run.scaler(init_scale=1.0, growth_interval=1)
    training = one_weight(run)
    for power in range(1, 121):
        iterate(scaler, *training)
        run.check("a growing scale", scaler.get_scale(), 2.0**power)
    before = training[1].detach().clone()
    for power in range(119, -121, -1):
        iterate(scaler, *training, gradient=math.nan)
        run.check("a falling scale", scaler.get_scale(), 2.0**power)
    run.check("the weight after 240 overflows in a row", training[1].detach(), before)


def long_intervals(run: Run) -> None:
    for interval in (5000, 100_000, 2**31 - 1):
        scaler = run.scaler(growth_interval=interval)
        training = one_weight(run)
        scaler.load_state_dict({**scaler.state_dict(), GROWTH_COUNTER_KEY: interval - 2})
        for scale in (1024.0, 2048.0, 2048.0):
            iterate(scaler, *training)
            run.check(f"the scale around step {interval}", scaler.get_scale(), scale)


def other_default_dtypes(run: Run) -> None:
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        training = one_weight(run)
        torch.set_default_dtype(dtype)
        scaler = run.scaler(init_scale=100_001.0, growth_interval=1)
        before = training[1].item()
        iterate(scaler, *training, gradient=100_001.0)
        run.check(f"the step under {dtype}", training[1].item(), before - 0.1, atol=1e-6)
        run.check(f"growth under {dtype}", scaler.get_scale(), 200_002.0)
        iterate(scaler, *training, gradient=math.inf)
        scaler.update(scaler.get_scale() + 2)
        run.check(f"backoff and a new scale under {dtype}", scaler.get_scale(), 100_003.0)


def never_infinite(run: Run) -> None:
    scaler = run.scaler(init_scale=2.0**126, growth_interval=1)
    training = one_weight(run)
    for _ in range(3):
        iterate(scaler, *training)
    run.check("the largest scale", scaler.get_scale(), 2.0**127)


def scalers_are_independent(run: Run) -> None:
    first = run.scaler()
    second = run.scaler()
    training = one_weight(run)
    backward_with(second, training[1:])
    second.step(training[0])
    iterate(first, *training, gradient=math.inf)
    second.update()
    run.check("the two scales", [first.get_scale(), second.get_scale()], [512.0, 1024.0])


CASE = Case(
    Invariant("defaults", defaults),
    Invariant("arguments", arguments),
    Invariant("whole-range", whole_range),
    Invariant("long-intervals", long_intervals),
    Invariant("default-dtype", other_default_dtypes),
    Invariant(
        "never-infinite",
        never_infinite,
        needs=[needs.real_scaler, needs.torch_from("2.1", "a capped scale")],
    ),
    Invariant("independent", scalers_are_independent),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
