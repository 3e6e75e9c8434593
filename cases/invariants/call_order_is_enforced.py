"""Every order of scaler calls is accepted or refused as documented

All sequences of four calls to `unscale_`, `step` and `update`, with or without a new scale, are
tried on a clean iteration and on an overflowed one, against a three-state model. A refused call
changes nothing.
"""

import contextlib
import itertools
import pickle
from typing import Any

import torch

from ampsuite.case import Case, Invariant, Run
from ampsuite.compat.api import growth_counter
from ampsuite.models.oracle import backward_with, gradient_of, new_weights, plant_overflow

REFUSALS = {
    ("unscaled", "unscale_"): (RuntimeError, r"unscale_\(\) has already been called"),
    ("stepped", "unscale_"): (RuntimeError, r"unscale_\(\) is being called after step"),
    ("stepped", "step"): (RuntimeError, r"step\(\) has already been called"),
    ("ready", "update"): (AssertionError, "No inf checks were recorded prior to update"),
}
NEXT_STATE = {"unscale_": "unscaled", "step": "stepped", "update": "ready", "set": "ready"}


def visible(scaler: Any, weight: torch.Tensor) -> list[float]:
    return [
        scaler.get_scale(),
        growth_counter(scaler),
        *weight.tolist(),
        *gradient_of(weight).tolist(),
    ]


def every_order(run: Run) -> None:
    for calls in itertools.product(NEXT_STATE, repeat=4):
        scaler, weights = run.scaler(), new_weights(run, 2)
        optimizer, state = torch.optim.SGD(weights, lr=0.1), "ready"
        backward_with(scaler, weights)
        if run.variant == "overflow":
            plant_overflow(weights[0])
        for call in calls:
            refusal, before = REFUSALS.get((state, call)), visible(scaler, weights[0])
            with (
                run.refuses(f"{call} in {calls}", *refusal) if refusal else contextlib.nullcontext()
            ):
                if call in ("update", "set"):
                    scaler.update(64.0 if call == "set" else None)
                else:
                    getattr(scaler, call)(optimizer)
                state = NEXT_STATE[call]
            if refusal:
                run.check(f"after a refused {call}", visible(scaler, weights[0]), before)


def before_any_scale(run: Run) -> None:
    optimizer = torch.optim.SGD(new_weights(run, 2), lr=0.1)
    for call, arguments in (("unscale_", [optimizer]), ("step", [optimizer]), ("update", [])):
        with run.refuses(call, AssertionError, f"Attempted {call} but _scale is None"):
            getattr(run.scaler(), call)(*arguments)


def pickled_mid_iteration(run: Run) -> None:
    scaler, weights = run.scaler(), new_weights(run, 2)
    backward_with(scaler, weights)
    scaler.unscale_(torch.optim.SGD(weights, lr=0.1))
    with run.refuses("pickling", AssertionError, "may only be pickled"):
        pickle.dumps(scaler)


CASE = Case(
    Invariant("every-order", every_order, variants=["clean", "overflow"]),
    Invariant("before-any-scale", before_any_scale),
    Invariant("pickled-mid-iteration", pickled_mid_iteration),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
