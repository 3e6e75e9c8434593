"""`make_graphed_callables` refuses autocast's default cache

A graph that was captured with the cache on replayed the casts of the old weights, and gave other
results than the plain model. Every release from 1.13 refuses such a capture instead. Capture with
`cache_enabled=False`.
"""

import torch

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd, trains_plainly


def fit(run: Run, cache_enabled: bool) -> Steps:
    model, batches = regression(run)
    with run.autocast(cache_enabled=cache_enabled):
        torch.cuda.make_graphed_callables(model, (torch.ones(32, 8, device=run.device),))
    yield from train(run, model, batches, sgd(model), run.scaler())


def captures_with_the_cache(run: Run) -> Steps:
    yield from fit(run, cache_enabled=True)


def captures_without_it(run: Run) -> Steps:
    yield from fit(run, cache_enabled=False)


CASE = Case(
    Scenario(
        "capture",
        captures_with_the_cache,
        captures_without_it,
        cause="torch-bug",
        fix="Capture the graph under autocast with `cache_enabled=False`.",
        expect=Raises(
            RuntimeError, "does not support the autocast caching", "make_graphed_callables"
        ),
        twin=trains_plainly,
        needs=[needs.cuda],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/71631",
        "https://github.com/pytorch/pytorch/pull/84289",
    ],
)
