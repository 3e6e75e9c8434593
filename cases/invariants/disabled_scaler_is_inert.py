"""A disabled scaler does nothing but call the optimizer

`enabled=False` is how one script serves with and without AMP, so it has to equal plain training.
"""

import pickle
import warnings

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.compat.api import grad_scaler
from ampsuite.models.oracle import backward_with, new_weights, plant_overflow, weights_of


def inert(run: Run) -> None:
    scaler, weights = run.scaler(enabled=False), new_weights(run, 3)
    optimizer, before = torch.optim.SGD(weights, lr=0.5), weights_of(weights)
    run.check("is_enabled", scaler.is_enabled(), False)
    run.check("scale() returns its argument", scaler.scale(weights[0]) is weights[0], True)
    scaler.update()
    slopes = backward_with(scaler, weights)
    scaler.unscale_(optimizer)
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update(8.0)
    run.check("the weights", weights[0].detach(), before[0] - 0.5 * slopes[0], atol=1e-6)
    run.check("a closure's result", scaler.step(optimizer, closure=lambda: 3.0), 3.0)
    scaler.load_state_dict(run.scaler().state_dict())
    scaler.load_state_dict({})
    run.check("the scale", scaler.get_scale(), 1.0)
    run.check("the state", scaler.state_dict(), {})
    run.check(
        "still disabled after pickling", pickle.loads(pickle.dumps(scaler)).is_enabled(), False
    )
    plant_overflow(weights[0])
    scaler.step(optimizer)
    run.check("an overflow is not skipped", weights[0].isfinite().all().item(), False)


def without_a_gpu(run: Run) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scaler = grad_scaler("cuda")
    run.check("a CUDA scaler disables itself", scaler.is_enabled(), False)
    run.check("and says so", any("Disabling" in str(each.message) for each in caught), True)


def no_gpu(run: Run) -> str | None:
    return "concerns a machine without a GPU" if torch.cuda.is_available() else None


CASE = Case(
    Invariant("inert", inert),
    Invariant("no-card", without_a_gpu, needs=[no_gpu, needs.real_scaler]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
