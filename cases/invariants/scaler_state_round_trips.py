"""The scaler's state is plain, complete, and its own

`state_dict()` holds five Python numbers. Saving disturbs nothing, loading changes no argument, and
a scale that is set by hand is copied, not shared.
"""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.compat.api import GROWTH_COUNTER_KEY
from ampsuite.models.oracle import backward_with, new_weights


def used_scaler(run: Run) -> tuple[Any, Callable[..., None]]:
    scaler = run.scaler(init_scale=0.375, growth_factor=3.0, backoff_factor=0.25, growth_interval=5)
    weights = new_weights(run, 2)
    optimizer = torch.optim.SGD(weights, lr=0.1)

    def iterate(**update: Any) -> None:
        backward_with(scaler, weights)
        scaler.step(optimizer)
        scaler.update(**update)

    iterate()
    iterate()
    return scaler, iterate


def saved_state(run: Run) -> None:
    scaler, iterate = used_scaler(run)
    state = scaler.state_dict()
    expected = {
        "scale": 0.375,
        "growth_factor": 3.0,
        "backoff_factor": 0.25,
        "growth_interval": 5,
        GROWTH_COUNTER_KEY: 2,
    }
    run.check("the state", state, expected)
    run.check("its types", [type(state[key]) for key in expected], [float] * 3 + [int] * 2)
    pickle.dumps(scaler)
    for _ in range(3):
        iterate()
    run.check("the scale, after being saved", scaler.get_scale(), 1.125)
    scaler.state_dict()  # must not write into the first
    run.check("the saved state, later", state, expected)
    for other in (run.scaler(), scaler):
        other.load_state_dict(state)
        run.check("the loaded state", other.state_dict(), expected)
        run.check("the argument of load_state_dict", state, expected)


def copies_are_their_own(run: Run) -> None:
    for copier in (copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        scaler, iterate = used_scaler(run)
        other, state = copier(scaler), scaler.state_dict()
        for _ in range(3):
            iterate()
        run.check("the copy, after its original went on", other.state_dict(), state)
        other.scale(torch.ones(1, device=run.device))
        other.update(torch.tensor(64.0, device=run.device))
        run.check("the two scales", [other.get_scale(), scaler.get_scale()], [64.0, 1.125])


def scale_set_by_hand(run: Run) -> None:
    scaler, iterate = used_scaler(run)
    given = torch.tensor(64.0, device=run.device)
    iterate(new_scale=given)
    given.fill_(1.0)
    run.check("the scale, after its tensor changed", scaler.get_scale(), 64.0)
    for _ in range(3):
        iterate()
    run.check("the scale goes on growing", scaler.get_scale(), 192.0)
    run.check("the tensor, after the scale changed", given.item(), 1.0)
    for bad in (torch.ones(2, device=run.device), given.clone().requires_grad_()):
        with run.refuses("a bad tensor", AssertionError, "new_scale should be a float"):
            scaler.update(bad)


CASE = Case(
    Invariant("saved-state", saved_state),
    Invariant("copies", copies_are_their_own, needs=[needs.real_scaler]),
    Invariant("tensor-scale", scale_set_by_hand, needs=[needs.real_scaler]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
