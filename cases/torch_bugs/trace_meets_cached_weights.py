"""`torch.jit.trace` fails under autocast

Tracing runs the model again to check the trace. That run is handed the weights that the first one
cast, so the tracer sees constants where parameters should be. Trace with `cache_enabled=False`.
"""

import torch

from ampsuite.case import Case, Raises, Run, Scenario, Steps
from ampsuite.compat.api import at_least
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def has_trace(run: Run) -> str | None:
    return "torch 2.16 removed `torch.jit.trace`" if at_least("2.16") else None


def fit(run: Run, cache_enabled: bool) -> Steps:
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(model), run.scaler())
    with run.autocast(cache_enabled=cache_enabled):
        torch.jit.trace(model, torch.ones(2, 8, device=run.device))


def traces_with_the_cache(run: Run) -> Steps:
    yield from fit(run, cache_enabled=True)


def traces_without_it(run: Run) -> Steps:
    yield from fit(run, cache_enabled=False)


CASE = Case(
    Scenario(
        "after-training",
        traces_with_the_cache,
        traces_without_it,
        cause="torch-bug",
        fix="Trace under autocast with `cache_enabled=False`.",
        expect=Raises(
            RuntimeError, "Cannot insert a Tensor that requires grad as a constant", "forward"
        ),
        needs=[has_trace],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/84092",
        "https://github.com/pytorch/pytorch/issues/50231",
    ],
)
