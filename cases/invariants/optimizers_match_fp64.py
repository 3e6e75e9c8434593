"""Every optimizer, with every kernel, steps under a scaler as it does without one

The oracle is the for-loop kernel in fp64, given the true gradients, with no scaler, and not called
on the iterations that overflow. So a skipped step must leave no mark: no decay, no momentum, no
count. The run has two groups, an unused weight, early unscaling, a growing scale and a checkpoint.
"""

import copy
import math
from typing import Any

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.compat.api import at_least
from ampsuite.models.oracle import backward_with, new_weights, plant_overflow

DECAY = {"weight_decay": 0.1}
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "SGD": [
        {},
        {"momentum": 0.9, "dampening": 0.3, **DECAY},
        {"momentum": 0.8, "nesterov": True, "maximize": True},
    ],
    "Adam": [
        {},
        {"betas": (0.7, 0.6), "eps": 0.1, "amsgrad": True, **DECAY},
        {"maximize": True, "eps": 0.1},
    ],
    "AdamW": [
        {},
        {"betas": (0.7, 0.6), "eps": 0.1, "amsgrad": True, **DECAY},
        {"maximize": True, "eps": 0.1},
    ],
    "Adagrad": [
        {},
        {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1, **DECAY},
        {"maximize": True},
    ],
    "RMSprop": [{"momentum": 0.5, "centered": True, **DECAY}],
    "Adadelta": [DECAY],
    "Adamax": [DECAY],
    "NAdam": [DECAY],
    "RAdam": [DECAY],
    "ASGD": [{}],
    "Rprop": [{}],
}
OVERFLOWS = {2: 0, 5: 2, 6: 1, 9: 2}  # iteration: which weight


def build(run: Run, weights: list[torch.Tensor], **options: Any) -> Any:
    groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.02}]
    return getattr(torch.optim, run.variant)(groups, lr=0.05, **options)


def compare(run: Run, kernel: dict[str, bool], settings: dict[str, Any], phase: int = 0) -> None:
    weights = new_weights(run, 3, 70, 17, 2)
    used = weights[:3]
    references = [weight.detach().double().requires_grad_() for weight in weights]
    optimizer, oracle = (
        build(run, weights, **settings, **kernel),
        build(run, references, **settings, foreach=False),
    )
    scaler = run.scaler(init_scale=96.0, growth_interval=2)
    for step, scale in enumerate([96, 192, 96, 96, 192, 96, 48, 48, 96, 48, 48, 96]):
        slopes = backward_with(scaler, used)
        if step in OVERFLOWS:
            plant_overflow(used[OVERFLOWS[step]], value=math.nan if step % 2 else math.inf)
        else:
            for reference, slope in zip(references, slopes, strict=False):
                reference.grad = slope.double()
            oracle.step()
        if step % 3 == phase:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        what = f"after step {step} with {settings}"
        run.check(what, torch.cat(weights).double(), torch.cat(references), atol=2e-5)
        run.check(f"scale {what}", scaler.get_scale(), float(scale))
        if not settings and step not in OVERFLOWS:
            run.check(f"gradients {what}", [w.grad for w in used], slopes, rtol=1e-5)
        if step == 7:
            state = copy.deepcopy(optimizer.state_dict())
            optimizer = build(run, weights, **settings, **kernel)
            optimizer.load_state_dict(state)
            for group in (*optimizer.param_groups, *oracle.param_groups):
                group["lr"] /= 2


def unfused(run: Run) -> None:
    for kernel in ({"foreach": False}, {"foreach": True}):
        for settings in SETTINGS[run.variant]:
            compare(run, kernel, settings)


def fused(run: Run) -> None:
    for settings in SETTINGS[run.variant]:
        for phase in (0, 1):  # whether `unscale_()` comes before the step that makes the state
            compare(run, {"fused": True}, settings, phase)


def has_the_kernel(run: Run) -> str | None:
    """Before 2.0.1 fused Adam mishandles `unscale_`, which two cases of their own show."""
    return needs.fused(run.variant)(run) or needs.torch_from("2.0.1", "a sound fused Adam")(run)


def has_an_oracle(run: Run) -> str | None:
    if run.variant == "NAdam" and not at_least("2.0"):
        return "torch 1.13's for-loop NAdam counts its momentum twice, so it is no oracle"
    return None


CASE = Case(
    Invariant("for-loop-and-foreach", unfused, variants=list(SETTINGS), needs=[has_an_oracle]),
    Invariant("fused", fused, variants=["SGD", "Adam", "AdamW", "Adagrad"], needs=[has_the_kernel]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
